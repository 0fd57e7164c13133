"""A list that forked workers can read without each ending up with a copy."""

import array
import operator
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, overload

import numpy as np

from shm.tensors import Tensor

T = TypeVar("T")


class SharedList(Sequence[T]):
    """A read-only list of picklable objects, packed in shared memory.

    Reading a `list` writes to the reference count of each item, so a forked worker slowly copies
    all of it. Here the items are bytes, and each read makes a new object.
    """

    def __init__(self, items: Iterable[T] = ()) -> None:
        data, ends = bytearray(), array.array("q", [0])
        for item in items:
            try:
                data += pickle.dumps(item, 3)  # later protocols add a frame of 9 bytes to each
            except Exception as error:
                error.add_note(f"Item {len(ends) - 1} of the SharedList cannot be pickled.")
                raise
            ends.append(len(data))
        arrays = np.frombuffer(data, np.uint8), np.frombuffer(ends, np.int64)
        self.__setstate__([Tensor.adopt(array) for array in arrays])

    def __getstate__(self) -> list[Tensor]:
        return self._tensors

    def __setstate__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._data, self._ends = (tensor.share_memory_().numpy().data for tensor in tensors)
        self._length = len(self._ends) - 1

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(self._length)[index]]
        at = operator.index(index)
        if not -self._length <= at < self._length:
            raise IndexError(f"index {at} is out of range for a SharedList of {self._length} items")
        at %= self._length
        return pickle.loads(self._data[self._ends[at] : self._ends[at + 1]])

    def __repr__(self) -> str:
        return f"<shm.SharedList of {self._length:,} items in {len(self._data):,} bytes>"
