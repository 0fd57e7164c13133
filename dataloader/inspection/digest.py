"""The one checksum of a value's content.

It reads whatever pickle can, and gives None for anything else. None is never a sign of equality.
"""

import contextlib
import functools
import io
import marshal
import math
import operator
import os
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any
from zlib import crc32

import numpy as np

from dataloader.interrupts import raise_if_interrupt
from shm import Tensor
from shm.segment import address_of, root_of

Digest = int | None
StandIn = Callable[[object], object]
"""Gives a plain value to read in an object's place, or None to read the object itself."""

array_readers: dict[type, Callable[[Any], np.ndarray]] = {Tensor: Tensor.peek}
"""For the arrays of libraries whose pickles depend on where an array lies in memory."""

_ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None)})
_dtype_of = operator.attrgetter("dtype")
_LONGEST_PICKLE = 16 << 20  # a sample may refer to its whole dataset
_LONGEST_MAP = 1 << 20  # more of a mapped file is known by its place, and stays on the disk


def digest(value: Any) -> Digest:
    """For a sample or an index. It is the same in every process."""
    kind = type(value)
    if kind in _ATOMS or (kind in (list, tuple) and _ATOMS.issuperset(map(type, value))):
        return crc32(marshal.dumps(value, 2))  # later versions depend on which objects are one
    try:
        if kind is np.ndarray and value.flags.owndata and not value.dtype.hasobject:
            return _array_digest(value)
        try:
            return _PortableReader(fast=True).read(value)
        except (ValueError, RecursionError):  # it refers to itself
            return _PortableReader(fast=False).read(value)
    except Exception as error:
        raise_if_interrupt(error)
        return None


def digest_column(values: Sequence[Any]) -> Digest:
    """For one field of a batch's samples. Numbers, strings and arrays are read all at once."""
    kinds = set(map(type, values))
    if kinds <= _ATOMS:
        return digest(values)
    with contextlib.suppress(TypeError, ValueError, BufferError, RuntimeError, AttributeError):
        if len(kinds) == 1 and issubclass(kind := kinds.pop(), np.number | np.bool_):
            return digest(np.array(values, kind))
        arrays = list(map(read, values)) if (read := array_readers.get(type(values[0]))) else values
        dtypes = set(map(_dtype_of, arrays)) if set(map(type, arrays)) == {np.ndarray} else ()
        if dtypes and not any(dtype.hasobject for dtype in dtypes):
            return functools.reduce(lambda crc, array: crc32(array, crc), arrays, 0)
    checksums = list(map(digest, values))
    return None if None in checksums else digest(checksums)


def local_digest(value: object, stand_in: StandIn) -> Digest:
    """For a value of any size. It compares only with others that this process has made."""
    try:
        return _Reader(math.inf, stand_in).read(value)
    except Exception:
        return None


class _Sink:
    def __init__(self, room: float) -> None:
        self.room, self.crc = room, 0

    def write(self, data: bytes) -> None:
        self.room -= memoryview(data).nbytes
        if self.room < 0:
            raise OverflowError
        self.crc = crc32(data, self.crc)


class _Reader(pickle.Pickler):
    def __init__(self, room: float, stand_in: StandIn | None = None) -> None:
        self._sink, self._stand_in = _Sink(room), stand_in
        super().__init__(self._sink, 4)

    def read(self, value: object) -> int:
        self.dump(value)
        return self._sink.crc

    def reducer_override(self, obj: Any) -> Any:
        if obj is tuple:
            return NotImplemented
        plain = self._stand_in(obj) if self._stand_in else None
        plain = _essence(obj) if plain is None else plain
        return NotImplemented if plain is None else (tuple, (), plain)


class _PortableReader(_Reader):
    """With `fast`, it does not matter which equal parts are one object."""

    def __init__(self, *, fast: bool) -> None:
        super().__init__(_LONGEST_PICKLE)
        self.fast = fast

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) in (set, frozenset):  # each process has an order of its own
            return sorted(_PortableReader(fast=False).read(item) for item in obj)
        return digest(obj) if type(obj) is str and not self.fast else None


def _essence(obj: Any) -> object:
    """What to read in place of an object whose pickle depends on the process or on a version."""
    if isinstance(obj, np.ndarray | np.generic):
        return _array_essence(obj)
    if isinstance(obj, type):
        return obj.__name__
    if isinstance(obj, types.FunctionType):
        cells = [cell.cell_contents for cell in obj.__closure__ or ()]
        return obj.__qualname__, cells, obj.__defaults__
    if isinstance(obj, os.PathLike):
        return os.fspath(obj)
    if isinstance(obj, io.IOBase) and type(name := getattr(obj, "name", None)) is str:
        return name
    for kind, read in array_readers.items():
        if isinstance(obj, kind):
            return _array_essence(read(obj))
    return None


def _array_essence(values: Any) -> object:
    array = np.asarray(values)
    if array.dtype.hasobject:
        return array.tolist()
    root = root_of(array)
    if array.nbytes > _LONGEST_MAP and isinstance(root, np.memmap) and root.mode != "c":
        offset = root.offset + address_of(array) - address_of(root)
        return os.path.basename(root.filename or ""), offset, array.shape, array.strides
    return _array_digest(array), getattr(values, "mask", None)


def _array_digest(array: np.ndarray) -> int:
    layout = crc32(marshal.dumps((array.dtype.char, array.shape), 2))
    return crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, layout)
