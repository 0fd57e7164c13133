"""Frozen samples by index, in memory that all workers share.

An entry is appended, and then published by one store to the table. Nothing is ever evicted, which
gives the most hits under shuffling. So readers need no lock, and a killed writer leaves only a gap.
"""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataloader.data.freezing import Frames
from dataloader.data.ranks import count_local_ranks
from shm import forks, system
from shm.shared_file import SharedFile

_USED, _BUDGET, _SPARE, _SPOILED = range(4)
_COUNTERS = 4096  # of each kind. A process counts in its own, so that none has to wait
_HITS, _MISSES, _KEPT, _TABLE = range(8, 8 + 4 * _COUNTERS, _COUNTERS)
_LOOK_EVERY = 32 << 20  # bytes, at the machine's free memory
_ALIGNED = 64

_lock = forks.new_lock()


@dataclass(frozen=True)
class CacheStats:
    """The figures of a `CachedDataset`, over all its workers and epochs."""

    hits: int
    """Reads that found their sample in the cache."""
    misses: int
    """Reads that had to make their sample."""
    samples: int
    """How many samples the cache holds."""
    bytes: int
    """How much memory they take."""
    max_bytes: int
    """How much they may take."""


class SampleStore:
    def __init__(self, length: int, max_bytes: int | None, file: SharedFile | None = None) -> None:
        self.length, self._max_bytes, self._file = length, max_bytes, file or SharedFile()
        self._start = system.round_up(8 * (_TABLE + length))
        self._file.extend_to(self._start)
        self._cells = self._file.view(0, self._start).data.cast("q")
        if max_bytes is not None:
            self._cells[_BUDGET] = max_bytes
        elif not self._cells[_BUDGET]:  # else it has come from another process
            free = system.free_memory()
            self._cells[_BUDGET] = free // 2 // count_local_ranks()
            self._cells[_SPARE] = free // 4  # other caches, and the training itself, grow too

    def __reduce__(self) -> tuple[Any, ...]:
        return SampleStore, (self.length, self._max_bytes, self._file)

    def get(self, index: int) -> Frames | None:
        """A copy of the sample's frames. It counts as a hit or a miss."""
        file, offset = self._file, self._cells[_TABLE + index]
        self._count(_HITS if offset else _MISSES)
        if not offset:
            return None
        sizes = file.read_numbers(offset + 8, file.read_numbers(offset, 1)[0])
        places = zip(_lay_out(offset, sizes), sizes, strict=False)
        return [file.read(*next(places)), *(file.copy(*place) for place in places)]

    def put(self, index: int, frames: Frames) -> None:
        """Keep the sample, if there is room."""
        sizes = list(map(len, frames))
        if (offset := self._reserve(_lay_out(0, sizes)[-1])) is None:
            return
        with contextlib.suppress(OSError):  # the system has no room after all
            self._file.write_numbers(offset, len(sizes), *sizes)
            for place, frame in zip(_lay_out(offset, sizes), frames, strict=False):
                self._file.write(place, frame)
            if not self._cells[_TABLE + index]:  # else another worker was faster
                self._cells[_TABLE + index] = offset
                self._count(_KEPT)

    def _reserve(self, size: int) -> int | None:
        cells = self._cells
        if cells[_USED] + size > cells[_BUDGET]:
            return None
        with _lock:
            try:
                self._file.lock(0)
                used = cells[_USED]
                is_due = cells[_SPARE] and used // _LOOK_EVERY != (used + size) // _LOOK_EVERY
                if is_due and system.free_memory() - size < cells[_SPARE]:
                    cells[_BUDGET] = max(used, 1)
                if used + size > cells[_BUDGET]:
                    return None
                cells[_USED] = used + size
            finally:
                self._file.unlock()
        return self._start + used

    def _count(self, kind: int) -> None:
        self._cells[kind + os.getpid() % _COUNTERS] += 1

    def spoil(self, index: int) -> None:
        self._cells[_SPOILED] = index + 1

    def spoiled_at(self) -> int | None:
        """The sample that has shown the cache to be wrong, if one has."""
        return self._cells[_SPOILED] - 1 if self._cells[_SPOILED] else None

    def stats(self) -> CacheStats:
        counts = np.array(self._cells[_HITS:_TABLE]).reshape(3, -1).sum(axis=1).tolist()
        return CacheStats(*counts, self._cells[_USED], self._cells[_BUDGET])  # type: ignore[call-arg, unused-ignore]


def _lay_out(offset: int, sizes: list[int]) -> list[int]:
    """Where each frame of an entry starts, and where the last ends. The sizes come first."""
    places = [offset + 8 * (1 + len(sizes))]
    for size in sizes:
        places.append(system.round_up(places[-1] + size, _ALIGNED))
    return places
