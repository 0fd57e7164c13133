"""A sample as bytes that other processes can thaw, with its large arrays apart."""

import copyreg
import functools
import pickle
import sys
import types
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from dataloader.bridge import TorchSlot
from shm.pickling import Reducers, reduce_array

Frames = Sequence[Any]
"""Buffers of bytes: a pickle, and then the values of its large arrays."""

_APART = 4096  # bytes


class TorchFreezing(Protocol):
    def kept_reducers(self) -> Reducers: ...


torch_freezing: TorchSlot[TorchFreezing] = TorchSlot()


@functools.cache
def _reducers(has_torch: bool) -> Reducers:
    torchs = torch_freezing.require().kept_reducers() if has_torch else {}
    return {np.ndarray: reduce_array} | torchs


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        pillow = sys.modules.get("PIL.Image")
        if pillow and isinstance(obj, pillow.Image) and getattr(obj, "is_animated", False):
            raise ValueError("Pillow pickles only one frame of an image. Return a list of them")
        return NotImplemented


def freeze(sample: object, *, whole: bool = False) -> Frames:
    """The frames may be views of the sample. With `whole`, there is only the pickle."""
    pieces: list[bytes] = []
    arrays: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if whole or (raw := buffer.raw()).nbytes < _APART:
            return True
        arrays.append(raw)
        return False

    file = types.SimpleNamespace(write=pieces.append)
    pickler = _Pickler(file, 5, buffer_callback=stays_inside)
    pickler.dispatch_table = copyreg.dispatch_table | _reducers(bool(torch_freezing.get()))
    pickler.dump(sample)
    return [b"".join(pieces), *arrays]


def thaw(frames: Frames) -> Any:
    """The sample. Its large arrays are views of the frames."""
    return pickle.loads(frames[0], buffers=frames[1:])
