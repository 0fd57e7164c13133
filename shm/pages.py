"""Memory with a fixed address, which can turn from private to shared under its users.

A raw pointer cannot be updated, so the address stays and the pages behind it are exchanged: the
bytes are copied to a segment, and the segment is mapped over them.
"""

import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from shm import forks, system
from shm.segment import Bytes, Mapping, Segment, Span
from shm.system import PAGE, round_up
from shm.weak import WeakList, WeakValues

_SLAB = 64 << 20


class _Slab:
    """A reserved address range that is handed out from front to back, and only once.

    Shared pages sit in the segment at their offset in the slab. The kernel therefore merges
    neighbours into one mapping, and they all need one descriptor.
    """

    def __init__(self, size: int) -> None:
        self.mapping = Mapping(size, shared=False)
        self.used = 0
        self._segment: Segment | None = None
        self._pid = 0

    def share(self, offset: int, size: int, data: Bytes | None) -> Segment:
        """Back whole pages by shared memory that starts with `data`."""

        def fill(segment: Segment) -> None:
            if data is None:
                segment.commit(offset, size)
            else:
                segment.write(offset, data)

        # After a fork, parent and child each share their own copies at the same offsets.
        if self._segment is None or self._pid != os.getpid():
            self._segment, self._pid = Segment.create(fill), os.getpid()
        else:
            try:
                fill(self._segment)
            except OSError:
                self._segment = Segment.create(fill)
        at = self.mapping.address + offset
        system.map_pages(size, self._segment.fd, offset, shared=True, at=at)
        return self._segment


class Region(Span):
    """`size` bytes that never move. Shared regions sit at `offset` in `segment`."""

    copy_on_write = False
    """Set once this process's writes have stopped reaching the segment."""
    packed = False
    """Whether other regions lie on the same pages."""
    mover: int | None = None
    """The process that shared it for its workers, unless the user has shared it since."""

    def __init__(self, home: object, address: int, size: int, offset: int) -> None:
        self.address, self.size, self.offset = address, size, offset
        self.segment: Segment | None = None
        self._home = home

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (self.segment, self.offset, self.size, self.packed, self.mover)


class Pages(Region):
    """Whole pages, zeroed and private until `share`."""

    _home: object = None

    def __init__(self, size: int) -> None:
        self._padded = round_up(max(size, 1))
        self._slab, offset = _reserve(self._padded)
        self._generation: int | None = None  # when it became shared, unless it was sent since
        super().__init__(self._slab, self._slab.mapping.address + offset, size, offset)

    def share(self, data: Bytes | None) -> None:
        """Turn shared, holding `data` or zeros. If this raises, nothing has changed."""
        with _lock:
            data = data if self.size else None
            self.segment = self._slab.share(self.offset, self._padded, data)
            self._generation = forks.generation
            _register(self)

    def sent(self) -> None:
        """Note that another process may see these pages for longer than this one does."""
        self._generation = None

    def __reduce__(self) -> tuple[Any, ...]:
        self.sent()
        return super().__reduce__()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if finalizing() or self._home is None:
            return
        if self._generation == forks.generation and not self.copy_on_write:
            system.discard_shared_pages(self.address, self._padded)
        else:
            system.discard_private_pages(self.address, self._padded)


class Packing:
    """Packs small shared regions side by side, so that none needs a page of its own."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._pages: weakref.ref[Pages] | None = None
        self._used = 0

    def add(self, data: Bytes) -> Region:
        with _lock:
            pages = self._pages() if self._pages else None
            if pages is None or self._used + data.size > pages.size:
                pages = Pages(16 * PAGE)
                pages.share(None)
                pages.sent()  # any of its regions may be
                _shared.discard(id(pages))  # its regions are listed instead
                self._pages, self._used = weakref.ref(pages), 0
            start, self._used = self._used, self._used + round_up(max(data.size, 1), 64)
        region = Region(pages, pages.address + start, data.size, pages.offset + start)
        region.segment, region.packed = pages.segment, True
        region.bytes()[:] = data
        _register(region)
        return region


_lock = forks.new_lock()
# Regions, not storages: an export keeps its region alive, but not its storage.
_shared: WeakList[Region] = WeakList()


def _register(region: Region) -> None:
    with _lock:
        _shared.add(region)


def shared_regions() -> list[Region]:
    """The regions in which this process's writes can reach another process, by address."""
    with _lock:
        regions = [region for region in _shared if region.size and not region.copy_on_write]
    return sorted(regions, key=lambda region: region.address)


def count_shared_regions() -> int:
    return len(_shared)


# Small and large apart, or short-lived large ones would spread the small over many segments.
_open_slabs: WeakValues[bool, _Slab] = WeakValues()


def _reserve(size: int) -> tuple[_Slab, int]:
    with _lock:
        slab = _open_slabs.get(small := size < _SLAB // 64)
        if size > _SLAB // 2:
            slab = _Slab(size)
        elif slab is None or slab.used + size > _SLAB:
            slab = _open_slabs[small] = _Slab(_SLAB)
        offset, slab.used = slab.used, slab.used + size
    return slab, offset


_windows: WeakValues[tuple[Segment, int], Mapping] = WeakValues()


def _attach(segment: Segment, offset: int, size: int, packed: bool, mover: int | None) -> Region:
    """Another process's region. All regions of a segment share one mapping."""
    extent = max(_SLAB, round_up(size))
    if (window := _windows.get((segment, extent))) is None:
        window = _windows[segment, extent] = segment.map(extent)
    region = Region(window, window.address + offset, size, offset)
    region.segment, region.packed, region.mover = segment, packed, mover
    _register(region)
    return region


def map_copy_on_write(regions: Iterable[Region]) -> None:
    """Keep this process's later writes to the pages of `regions`, sorted by address, to itself."""
    runs: list[tuple[int, int, Segment, int]] = []  # first page, end page, segment, its shift
    for region in regions:
        assert region.segment is not None
        region.copy_on_write = True
        pages = range(region.address // PAGE, round_up(region.address + region.size) // PAGE)
        origin = region.segment, region.offset - region.address
        if runs and pages.start <= runs[-1][1] and origin == runs[-1][2:]:
            runs[-1] = (runs[-1][0], max(runs[-1][1], pages.stop), *origin)
        else:
            runs.append((pages.start, pages.stop, *origin))
    for start, stop, segment, shift in runs:
        at = start * PAGE
        system.map_pages((stop - start) * PAGE, segment.fd, at + shift, shared=False, at=at)
    _windows.clear()  # regions that arrive later must not land on these pages
