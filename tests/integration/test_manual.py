"""The public names and the pages of the manual that need the extras."""

import pytest
import torch.utils.data

from tests import test_project
from tests.helpers import ROOT, run_python, write_script

OURS = """DataLoader DistributedSampler WeightedRandomSampler default_collate default_convert
    install use_in_accelerate BucketBatchSampler CachedDataset ChunkedDataset"""
TORCHS = """BatchSampler ChainDataset ConcatDataset Dataset IterDataPipe
    IterableDataset MapDataPipe RandomSampler Sampler SequentialSampler StackDataset Subset
    SubsetRandomSampler TensorDataset get_worker_info random_split"""


def test_public_names():
    test_project.check_public_names("dataloader.ray", "RayOptions")
    test_project.check_public_names("dataloader.torch", f"{OURS} {TORCHS}")
    assert set(TORCHS.split()) < set(torch.utils.data.__all__)


@pytest.mark.timeout(180)
@pytest.mark.parametrize("page", test_project.pages(with_extras=True), ids=lambda page: page.name)
def test_the_manuals_code_runs(page, tmp_path):
    script = write_script(tmp_path, test_project.code_of(page))
    done = run_python(script, cwd=tmp_path, timeout=170, prefix=[ROOT / "tools/loopback-only"])
    assert "Traceback" not in done.stderr
