"""Ways to make a tensor. `from_numpy`, `from_dlpack` and `frombuffer` borrow; the rest own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shm.segment import Footprint
from shm.storage import Storage
from shm.tensors import Tensor, check_dtype


def tensor(data: Any, dtype: DTypeLike | None = None) -> Tensor:
    """A copy of `data`: nested sequences, an array of any library, or a scalar."""
    try:
        array = np.asarray(data.peek() if isinstance(data, Tensor) else data, dtype)
    except ValueError as error:
        if "inhomogeneous" not in str(error):
            raise
        raise ValueError(
            "cannot make a tensor of ragged data: the nested sequences differ in length. "
            "Pad them, or keep them in shm.SharedList."
        ) from error
    result = empty(array.shape, dtype=array.dtype)
    result[...] = array
    return result


def zeros(*shape: int | Sequence[int], dtype: DTypeLike = float) -> Tensor:
    """A tensor of zeros. The shape is a sequence or several arguments."""
    lengths: Any = shape[0] if len(shape) == 1 else shape
    layout = np.broadcast_to(np.zeros((), dtype), lengths)
    check_dtype(layout.dtype)
    return Tensor.on(Storage(layout.nbytes), layout.shape, layout.dtype)


def empty(*shape: int | Sequence[int], dtype: DTypeLike = float) -> Tensor:
    """A tensor whose values are unspecified."""
    return zeros(*shape, dtype=dtype)


def ones(*shape: int | Sequence[int], dtype: DTypeLike = float) -> Tensor:
    """A tensor of ones."""
    result = empty(*shape, dtype=dtype)
    result[...] = 1
    return result


def arange(*bounds: float, dtype: DTypeLike | None = None) -> Tensor:
    """Evenly spaced values, with the arguments of `np.arange`."""
    return tensor(np.arange(*bounds, dtype=dtype))  # type: ignore[call-overload, misc, unused-ignore]


def from_numpy(array: np.ndarray) -> Tensor:
    """A tensor on the memory of `array`. It keeps `array` alive and cannot be shared."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy takes an ndarray, not {type(array).__name__}: use shm.tensor")
    return _borrow(array, array.flags.writeable)


def _borrow(array: np.ndarray, writable: bool) -> Tensor:
    check_dtype(array.dtype)
    footprint = Footprint(array)
    memory = footprint.bytes()
    if not writable:
        memory.flags.writeable = False
    storage = Storage.wrap(memory, borrowed=True)
    return Tensor.on(storage, array.shape, array.dtype, footprint.first, array.strides)


def from_dlpack(source: Any) -> Tensor:
    """A tensor on the memory of any CPU array that speaks DLPack. It borrows, as `from_numpy`."""
    if isinstance(source, Tensor):
        return source[...]
    array = np.from_dlpack(source)
    # Older NumPy marks all that it takes from DLPack as read-only, so there the mark says nothing.
    return _borrow(array, array.flags.writeable or not np.from_dlpack(np.ones(1)).flags.writeable)


def frombuffer(buffer: Any, dtype: DTypeLike = float, count: int = -1, offset: int = 0) -> Tensor:
    """A 1-D tensor on a buffer, with the arguments of `np.frombuffer`. It borrows."""
    return from_numpy(np.frombuffer(buffer, dtype, count, offset))
