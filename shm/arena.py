"""Recycled blocks of shared memory, as the process that fills them sees them.

A block has one owner at a time. It is the producer's while a view of it lives there, then the
consumer's from `Arena.lend` until `Arena.take_back`. `shm.leases` is the consumer's side.
"""

import math
import os
import resource
import threading
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from shm import system
from shm.segment import Bytes, Segment, Span
from shm.weak import WeakValues

LARGE = 32 << 10
"""Arrays from this size up travel in blocks. Smaller ones are cheaper to copy."""

_UNIT = max(16 << 10, system.PAGE)
_RESERVE = 4 << 30

Place = tuple[int, int, int]
"""A block: the number of its segment, its offset and its size."""


class Opened(NamedTuple):
    """A segment that the consumer has yet to map."""

    segment: Segment
    size: int


class Block(Span):
    """The base of every array in a block. The block is recycled when it dies, unless lent."""

    def __init__(self, address: int, place: Place, home: "Arena") -> None:
        self.address, self.size = address, place[2]
        self.place = place
        self.home: Arena | None = home

    def __del__(self) -> None:
        if self.home is not None:
            self.home.take_back(self.place)


class _Extent:
    """One segment in a reserved address range, with a byte of bookkeeping for each unit."""

    def __init__(self, segment: Segment, size: int) -> None:
        self.segment = segment
        self.mapping = segment.map(size)
        self.used = bytearray(size // _UNIT)
        self.backed = bytearray(size // _UNIT)
        self.recent = bytearray(size // _UNIT)

    def claim(self, units: int) -> int | None:
        """The lowest free offset that fits, which keeps the working set small."""
        start = self.used.find(bytes(units), max(self.used.find(0), 0))
        if start < 0:
            return None
        stop, ones = start + units, b"\1" * units
        if (missing := self.backed.find(0, start, stop)) >= 0:
            offset, size = missing * _UNIT, (stop - missing) * _UNIT
            try:
                self.segment.commit(offset, size)
            except OSError:
                return None
            system.populate_pages(self.mapping.address + offset, size)
            self.backed[start:stop] = ones
        self.used[start:stop] = self.recent[start:stop] = ones
        return start * _UNIT

    def trim(self) -> bool:
        end = self.backed.rfind(1) + 1
        used, backed, recent = (
            np.frombuffer(flags, bool)[:end] for flags in (self.used, self.backed, self.recent)
        )
        idle = backed & ~recent & ~used
        edges = np.flatnonzero(np.diff(idle, prepend=False, append=False)) * _UNIT
        for start, stop in edges.reshape(-1, 2).tolist():
            system.discard_shared_pages(self.mapping.address + start, stop - start)
        backed[idle] = False
        recent[:] = used
        return bool((backed & ~used).any())


class Arena:
    """Hands out blocks. It never waits for one: it grows."""

    def __init__(self) -> None:
        self.opened: list[Opened] = []
        self._extents: list[_Extent] = []
        # Blocks die at any moment, also inside `allocate`, so they only queue up here.
        self._returned: deque[tuple[Place, bool]] = deque()
        self._lock = threading.Lock()
        self._roots: WeakValues[int, Bytes] = WeakValues()

    def allocate(self, size: int) -> Bytes:
        units = -(-size // _UNIT)
        with self._lock:
            self._recycle()
            number, offset = self._claim(units)
        address = self._extents[number].mapping.address + offset
        root = Block(address, (number, offset, units * _UNIT), self).bytes()
        self._roots[address] = root
        return root[:size]

    def root_at(self, address: int) -> Bytes | None:
        """The array that all views of the block at `address` lead to, if that is in use here.

        It goes by address, since a view that has been through another library hides its base.
        """
        if (root := self._roots.get(address)) is not None:
            return root
        if any(0 <= address - e.mapping.address < e.mapping.size for e in self._extents):
            inside = (r for r in self._roots.values() if 0 <= address - r.ctypes.data < r.size)
            return next(inside, None)
        return None

    def in_use(self) -> bool:
        return bool(self._extents)

    def lend(self, block: Block) -> Place:
        block.home = None
        return block.place

    def view(self, place: Place) -> Bytes:
        """The bytes of a block that is lent, for a consumer that cannot map it."""
        number, offset, size = place
        return self._extents[number].mapping.bytes()[offset : offset + size]

    def take_back(self, place: Place, emptied: bool = False) -> None:
        """`emptied` says that the consumer has freed the block's pages."""
        self._returned.append((place, emptied))

    def trim(self) -> bool:
        """Free the pages that were idle since the last call. True if free pages remain."""
        with self._lock:
            self._recycle()
            return sum(extent.trim() for extent in self._extents) > 0

    def _recycle(self) -> None:
        while self._returned:
            (number, offset, size), emptied = self._returned.popleft()
            extent, units = self._extents[number], slice(offset // _UNIT, (offset + size) // _UNIT)
            extent.used[units] = zeros = bytes(size // _UNIT)
            if emptied:
                extent.backed[units] = zeros

    def _claim(self, units: int) -> tuple[int, int]:
        for number, extent in enumerate(self._extents):
            if (offset := extent.claim(units)) is not None:
                return number, offset
        size = units * _UNIT
        limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
        reserve = max(4 * size, 64 << 20 if limited else _RESERVE)
        segment = Segment.create(lambda segment: segment.commit(0, size))
        self._extents.append(_Extent(segment, reserve))
        self.opened.append(Opened(segment, reserve))
        return self._claim(units)


_current: Arena | None = None


def use(arena: Arena | None) -> None:
    """Make `empty` allocate from `arena` in this process."""
    global _current
    _current = arena


os.register_at_fork(after_in_child=lambda: use(None))


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """Like `np.empty`, but a large array is 64-byte aligned, and in the arena if there is one."""
    size = math.prod(shape) * dtype.itemsize
    if size < LARGE or dtype.hasobject:
        return np.empty(shape, dtype)
    if _current is not None:
        return np.ndarray(shape, dtype, _current.allocate(size))
    memory = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)
