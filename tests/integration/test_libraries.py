"""Scripts that know nothing of this package, under Python and under the command."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.helpers import run_python

SCRIPTS = Path(__file__).parent / "libraries"
ON_OUR_ENGINE = {
    "timm": ["DataLoader"] * 2 + ["MultiEpochsDataLoader"] * 2,
    "monai": ["DataLoader"] * 2,
    "geometric": ["DataLoader", "NodeLoader", "NodeLoader"],
    "opacus": ["DPDataLoader"],
    "ignite": ["DataLoader"] * 2,
    "lightning": ["DataLoader"] * 2,
    "transformers": ["DataLoader"] * 4,
    "litdata": ["DataLoader"],
}
ON_THEIR_OWN = {"litdata": ["StreamingDataLoader"], "monai": ["ThreadDataLoader"]}


def found(word, done):
    return re.findall(rf"{word} (\S+)$", done.stdout, re.M)


@pytest.mark.timeout(240)
@pytest.mark.parametrize("library", ON_OUR_ENGINE)
def test_our_engine_gives_torchs_batches(library, tmp_path_factory):
    def run(command, folder):
        return run_python(*command, SCRIPTS / f"train_{library}.py", cwd=folder, timeout=230)

    folders = [tmp_path_factory.mktemp(library) for _ in range(2)]
    with ThreadPoolExecutor() as threads:
        theirs, ours = threads.map(run, [(), ("-m", "dataloader.torch")], folders)
    arrange = sorted if library == "lightning" else list  # two ranks print, each with its step
    assert arrange(found("batch", ours)) == arrange(found("batch", theirs)) != []
    assert set(found("worker", ours)) == {"dataloader-worker-0", "dataloader-worker-1"}
    assert not any(name.startswith("dataloader") for name in found("worker", theirs))
    lines = re.findall(r"dataloader: (\w+)\(.*\) runs on shm-dataloader", ours.stderr)
    assert lines == ON_OUR_ENGINE[library]
    others = re.findall(r"dataloader: (\w+)\(.*\) makes its own iterator", ours.stderr)
    assert others == ON_THEIR_OWN.get(library, [])
