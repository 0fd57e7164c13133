"""Pickling for objects whose large arrays travel in the blocks of an arena."""

import copyreg
import io
import pickle
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from shm import arena
from shm.arena import LARGE, Arena, Block, Place
from shm.segment import Bytes, address_of, root_of
from shm.storage import Storage
from shm.tensors import Tensor
from shm.weak import WeakValues

Reduced = tuple[Any, ...]
Reducers = dict[type, Callable[[Any], Reduced]]


class Packet(NamedTuple):
    data: bytes | None
    """The pickle. A long one is the last buffer instead."""
    lent: list[Place]
    buffers: list[tuple[int, int, int]]
    """For each, its block's position in `lent`, and its start and stop there."""


_PROCESS_REDUCERS: Reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
"""How `multiprocessing` sends pipes, shared values and the like. It has no public name."""

_BY_VALUE: Reducers = {Tensor: Tensor.__reduce__, Storage: Storage.__reduce__}
"""Sent as by `multiprocessing`, a batch's tensors would arrive as if the user had shared them."""

_classes: WeakValues[int, type] = WeakValues()


def number_classes(classes: Iterable[type]) -> dict[str, int]:
    """Number classes for a `BlockPickler`, so that local ones come back as themselves."""
    by_name: dict[str, set[int]] = {}
    for cls in classes:
        _classes[id(cls)] = cls
        by_name.setdefault(_name(cls), set()).add(id(cls))
    return {name: numbers.pop() for name, numbers in by_name.items() if len(numbers) == 1}


def _name(cls: type) -> str:
    return type.__repr__(cls)


def with_reducers(pickler: Any, reducers: Reducers) -> Any:
    """A subclass, since a pickler reads its table once, before `__init__` returns."""
    table = ChainMap(reducers, _PROCESS_REDUCERS, pickler.dispatch_table)
    return type(pickler.__name__, (pickler,), {"dispatch_table": table})


def reduce_array(array: np.ndarray) -> Reduced:
    """With its values in a buffer of their own. It comes back writable, with its order of axes."""
    dtype, flags = array.dtype, array.flags
    if not array.nbytes:
        return np.empty, (array.shape, dtype)
    if dtype.hasobject:
        return array.__reduce__()  # type: ignore[return-value]
    if not flags.c_contiguous:
        usual, strides = list(range(array.ndim)), array.strides
        if (axes := sorted(usual, key=lambda axis: -abs(strides[axis]))) != usual:  # channels-last
            return np.ndarray.transpose, (array.transpose(axes), list(map(axes.index, usual)))
    if not (flags.c_contiguous and flags.writeable):
        source, array = array, arena.empty(array.shape, dtype)
        array[...] = source
    if dtype.isbuiltin == 1:
        return np.ndarray, (array.shape, dtype.char, pickle.PickleBuffer(array))  # type: ignore[arg-type, unused-ignore]
    raw = array.reshape(-1).view(np.uint8)
    return np.ndarray, (array.shape, dtype, pickle.PickleBuffer(raw))  # type: ignore[arg-type, unused-ignore]


def _numbered_class(number: int) -> type:
    return _classes[number]


class _ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """The slower pickler, for objects that hold lambdas or instances of local classes."""

    class_numbers: dict[str, int]

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, type) and (number := self.class_numbers.get(_name(obj))):
            return _numbered_class, (number,)
        return super().reducer_override(obj)


class BlockPickler:
    """Turns objects into packets, in two steps: `pickle`, drop the object, then `seal`.

    Between the two, a block that is still in use here shows itself. It is copied instead of lent,
    so the producer and the consumer never see each other's writes.
    """

    def __init__(self, arena: Arena, class_numbers: dict[str, int]) -> None:
        self._arena = arena
        self._class_numbers = class_numbers
        self._file = io.BytesIO()
        self._found: list[tuple[weakref.ref[Bytes] | None, Block, int, int]] = []
        self._reducers: Reducers = {}
        self.extend({})

    def extend(self, reducers: Reducers) -> None:
        """Add reducers for other libraries' arrays. They should reduce to NumPy arrays."""
        self._reducers = self._reducers | reducers | {np.ndarray: reduce_array}
        self._pickler = pickle.Pickler(self._file, 5, buffer_callback=self._in_band)
        self._pickler.dispatch_table = copyreg.dispatch_table | self._reducers

    def pickle(self, obj: object) -> None:
        try:
            self._dump(self._pickler, obj)
        except Exception:
            self._dump(self._value_pickler(), obj)

    def seal(self) -> Packet:
        data = self._file.getvalue()
        if long := len(data) >= 2 * LARGE:
            self._in_band(pickle.PickleBuffer(data))
        found, self._found = self._found, []
        lent: dict[Block, int] = {}
        buffers = []
        for root, block, start, stop in found:
            if root is not None and root() is not None:
                block, start, stop = self._copy(block.bytes()[start:stop]), 0, stop - start
            buffers.append((lent.setdefault(block, len(lent)), start, stop))
        return Packet(None if long else data, list(map(self._arena.lend, lent)), buffers)

    def _dump(self, pickler: Any, obj: object) -> None:
        self._file.seek(0)
        self._file.truncate()
        self._found.clear()
        try:
            pickler.dump(obj)
        finally:
            pickler.clear_memo()

    def _value_pickler(self) -> _ValuePickler:
        pickler = with_reducers(_ValuePickler, _BY_VALUE | self._reducers)(
            self._file, 5, buffer_callback=self._in_band
        )
        pickler.class_numbers = self._class_numbers
        return pickler  # type: ignore[no-any-return]

    def _in_band(self, buffer: "pickle.PickleBuffer") -> bool:  # type: ignore[name-defined, unused-ignore]
        raw = buffer.raw()
        if raw.nbytes < LARGE:
            return True
        data = np.frombuffer(raw, np.uint8)
        if (root := self._arena.root_at(address := address_of(data))) is None:
            self._found.append((None, self._copy(data), 0, data.size))
        else:
            block: Any = root.base
            start = address - block.address
            self._found.append((weakref.ref(root), block, start, start + data.size))
        return False

    def _copy(self, data: Bytes) -> Block:
        memory = self._arena.allocate(data.size)
        memory[:] = data
        return root_of(memory).base  # type: ignore[return-value]


def unpack(packet: Packet, lease: Callable[[Place], Bytes]) -> Any:
    """The packed object. Its large arrays are views of leased blocks, and the rest are copies."""
    data, places, ranges = packet
    if not places:
        return pickle.loads(data)  # type: ignore[arg-type]
    blocks = [lease(place) for place in places]
    buffers: list[Any] = [blocks[number][start:stop] for number, start, stop in ranges]
    return pickle.loads(buffers.pop() if data is None else data, buffers=buffers)
