"""Generators inside OpenCV and CUDA. They can be seeded but not put back, so only workers do it."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from dataloader.seeding.generators import narrow_seed, torch_generators
from dataloader.seeding.seeds import derive

Reseed = Callable[[int, int], None]
OPENCV, CUDA = "cv2", "torch.cuda"


def native_generators(*, running: bool) -> dict[str, Reseed]:
    """Those of the libraries that are loaded. With `running`, not CUDA's before it has started."""
    found: dict[str, Reseed] = {}
    if hasattr(sys.modules.get(OPENCV), "setRNGSeed"):
        found[OPENCV] = _seed_opencv
    if (torch := torch_generators.get()) and (not running or torch.accelerators_run()):
        found[CUDA] = torch.seed_accelerators
    return found


def _seed_opencv(key: int, step: int) -> None:
    # Its first numbers are nearly linear in the seed, and the seed has to be a C int.
    mixed = narrow_seed(key, step)
    mixed = (mixed ^ mixed >> 16) * 0x45D9F3B & 0xFFFFFFFF
    sys.modules[OPENCV].setRNGSeed((mixed ^ mixed >> 16) - 2**31)


def seed_this_thread(*key: object) -> None:
    """OpenCV has a generator for each thread, and all start alike."""
    if hasattr(sys.modules.get(OPENCV), "setRNGSeed"):
        _seed_opencv(derive(*key), 0)


def next_of_opencv() -> Any:
    """It shows its state only by a draw."""
    if OPENCV not in native_generators(running=True):
        return None
    return sys.modules[OPENCV].randu(np.zeros(2, np.int32), 0, 2**31 - 1).tolist()
