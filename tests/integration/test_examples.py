import pytest

from tests.helpers import ROOT, run_python
from tests.integration.launching import torchrun

pytestmark = pytest.mark.timeout(180)
EXAMPLES = ROOT / "examples" / "frameworks"
LAST_LINES = {
    "with_accelerate.py": "loss 0.000 after 768 samples",
    "with_hdf5.py": "180 batches, each with at least 10 of 10 labels",
    "with_parquet.py": "10500 rows, 10500 different ones",
    "with_huggingface.py": "40 samples, then 120: 160 different ones",
    "with_jax.py": "loss 0.000, inputs copied: False",
    "with_lightning.py": "24 samples, then 40: 64 different ones",
    "with_torchvision.py": "(32, 3, 64, 64), the same with 1 and 2 workers: True",
    "with_transformers.py": "trained for 8 steps, past a damaged sample",
    "with_webdataset.py": "40 samples, then 120: 160 different ones",
}


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("with_*.py")))
def test_an_example_runs_and_leaves_no_files(name, tmp_path):
    done = run_python(EXAMPLES / name, cwd=tmp_path, timeout=150)
    assert done.stdout.splitlines()[-1] == LAST_LINES[name]
    assert not list(tmp_path.iterdir())


def test_the_torchrun_example_resumes_with_more_ranks(tmp_path):
    command = EXAMPLES / "torchrun.py", tmp_path / "run.pt"
    assert "2 ranks trained on 120 samples" in torchrun(2, *command, "--stop-after=10").stdout
    assert "3 ranks trained on 360 samples" in torchrun(3, *command).stdout
