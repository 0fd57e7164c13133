"""One shared-memory object, and the address ranges that show it."""

import errno
import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import reduction
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shm import system
from shm.weak import WeakValues

Bytes = NDArray[np.uint8]


_watching: dict[object, object] = {}


def run_when_dropped(owner: object, work: Iterator[object]) -> Callable[[], object]:
    """Take one step of `work` when `owner` dies, or when the result is called, but only once.

    Unlike `weakref.finalize` it runs no Python code, in which an interrupt would be swallowed.
    """
    key = object()
    once = zip(map(_watching.pop, [key]), work, strict=False)
    _watching[key] = weakref.ref(owner, functools.partial(next, once))
    return functools.partial(next, once, None)


def finalize(owner: object, free: Callable[..., object], *args: object) -> Callable[[], object]:
    return run_when_dropped(owner, itertools.starmap(free, [args]))


def address_of(array: np.ndarray) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def root_of(array: np.ndarray) -> np.ndarray:
    """The outermost array that `array` is a view of. Its `base` owns the memory."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class Span:
    """A range of addresses. Arrays made from it keep it, and so its memory, alive."""

    address: int
    size: int

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "typestr": "|u1",
            "shape": (self.size,),
            "data": (self.address, False),
        }

    def bytes(self) -> Bytes:
        return np.asarray(self)


class Footprint(Span):
    """The bytes from the lowest element of an array to its highest. It keeps the array alive."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        axes = zip(array.shape, array.strides, strict=True) if array.size else ()
        reaches = [(length - 1) * stride for length, stride in axes]
        self.first = -sum(reach for reach in reaches if reach < 0)
        """The offset of the array's first element, which negative strides move up."""
        self.address = address_of(array) - self.first
        self.size = sum(map(abs, reaches)) + array.itemsize if array.size else 0


class Mapping(Span):
    """Pages mapped from a descriptor, or fresh ones without. Unlike `mmap`, it holds none open."""

    def __init__(
        self, size: int, fd: int = -1, offset: int = 0, *, shared: bool, writable: bool = True
    ) -> None:
        self.size = size
        self.address = system.map_pages(size, fd, offset, shared=shared, writable=writable)
        self._range = [self.address, size]
        run_when_dropped(self, itertools.starmap(system.unmap_pages, [self._range]))

    def shrink(self, size: int) -> None:
        """Give up the addresses beyond `size`."""
        # First, so that a child forked by another thread never claims addresses that are gone.
        surplus, self.size, self._range[1] = self.size - size, size, size
        system.unmap_pages(self.address + size, surplus)

    def move_over(self, other: "Mapping") -> None:
        """Hand these pages over to `other`, in place of its first ones, and make them writable."""
        size, self.size, self._range[1] = self.size, 0, 0
        system.move_pages(self.address, size, other.address)


class Segment:
    """A nameless shared-memory object that grows in place.

    It may be mapped far beyond its end, but only ranges that were committed or written may be
    touched. Those calls fail when memory is short; touching other pages would be a SIGBUS.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.close = finalize(self, os.close, fd)

    @classmethod
    def create(cls, fill: Callable[[Self], object]) -> Self:
        """A new segment that `fill` has written or committed to, in /dev/shm if that has room."""
        try:
            return cls(system.open_shared_object())._filled(fill)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
        return cls(system.open_anonymous_object())._filled(fill)

    def _filled(self, fill: Callable[[Self], object]) -> Self:
        try:
            fill(self)
        except BaseException:
            self.close()
            raise
        _known[_identity(self)] = self
        return self

    def commit(self, offset: int, size: int) -> None:
        system.commit_pages(self.fd, offset, size)

    def write(self, offset: int, data: Bytes | memoryview) -> None:
        """Copy `data` in. Faster than storing to a mapping, which traps and zeroes each page."""
        rest = memoryview(data)  # type: ignore[arg-type, unused-ignore]
        while rest:
            written = os.pwrite(self.fd, rest, offset)
            rest, offset = rest[written:], offset + written

    def map(self, size: int, offset: int = 0, *, shared: bool = True) -> Mapping:
        return Mapping(size, self.fd, offset, shared=shared)

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (reduction.DupFd(self.fd),)


_known: WeakValues[tuple[int, int], Segment] = WeakValues()


def _identity(segment: Segment) -> tuple[int, int]:
    status = os.fstat(segment.fd)
    return status.st_dev, status.st_ino


def _receive(handle: Any) -> Segment:
    """An object that arrives many times, or comes back, costs one descriptor."""
    segment = Segment(handle.detach())
    os.set_inheritable(segment.fd, False)
    if (known := _known.get(_identity(segment))) is None:
        known = _known[_identity(segment)] = segment
    return known
