"""Programs on real libraries that read files, each in several forms.

A program is a module with `write(folder)`, which makes its files, and `make(form, folder)`, which
returns its loader.
"""

import importlib
from collections import deque
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.timing import passes, throughput

SIZE = "files"
CLASS = "with-class"
"""The drop-in, and the one of our classes that suits the work."""
PEER, MONAI = "torch-tuned", "torch-monai"
"""torch's loader, with what its users do about such work."""

PROGRAMS = {
    "imagefolder": ("torch", "drop-in", CLASS, PEER, MONAI),
    "albumentations": ("torch", "drop-in", CLASS, PEER, MONAI),
    "hdf5": ("torch", "drop-in", CLASS),
    "zarr": ("torch", "drop-in", CLASS),
    "huggingface": ("torch", "drop-in", CLASS, PEER),
}
_WHOLE_EPOCHS = "imagefolder", "albumentations"


def program(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.with_{name}")


def write(name: str, folder: Path) -> None:
    program(name).write(folder)


def make_loader(form: str, dataset: Any, **options: Any) -> Any:
    data = importlib.import_module("torch.utils.data" if "torch" in form else "dataloader.torch")
    return data.DataLoader(dataset, num_workers=2, persistent_workers=True, **options)


def rate(name: str, form: str, folder: Path, seconds: float) -> float:
    """Samples per second. Images are timed from the second epoch on, when caches are full."""
    loader = program(name).make(form, folder)
    if name in _WHOLE_EPOCHS:
        deque(loader, maxlen=0)
    return throughput(passes(loader), seconds, len(loader) if name in _WHOLE_EPOCHS else 2)
