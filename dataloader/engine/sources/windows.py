"""Telling each task which windows of chunks it needs, and where the workers share them."""

import bisect
import itertools

import numpy as np

from dataloader.data.orders import Windows
from dataloader.worker.messages import Task, Window

_REGIONS = 4
_keys = itertools.count(1)


class WindowPlan:
    """Windows take turns in as many regions as the batches that are read ahead can reach."""

    def __init__(self, windows: Windows, batch_size: int, depth: int, whole_rows: int) -> None:
        """`depth` is the least that would be read ahead, and `whole_rows` what a region holds."""
        ends, self._chunks, self._batch_size = windows.ends, windows.chunks, batch_size
        self._ends: list[int] = ends.tolist()
        usual = int(np.median(np.diff(ends, prepend=0))) if len(ends) else 0
        # A subset may want few rows of each chunk. It reads less far ahead, to take no more memory.
        most_regions = _REGIONS + max(depth, 1) * batch_size // whole_rows
        wanted = max(usual // 2 // batch_size, depth) if depth else 1
        fitting = (most_regions - 1) * usual // batch_size if len(ends) > most_regions else wanted
        self.most_ahead = max(min(wanted, fitting), 1)
        furthest = ends[:-1].searchsorted(ends + self.most_ahead * batch_size - 2, "right")
        reached = int((furthest - np.arange(len(ends))).max(initial=0)) + 1
        self._regions = min(reached, most_regions + 1)
        self._latest: tuple[int, Window] | None = None

    def attach(self, task: Task) -> Task:
        """Tasks have to come in their order."""
        first = bisect.bisect_right(self._ends, task.first)
        last = bisect.bisect_right(self._ends, task.first + self._batch_size - 1, first)
        numbers = range(first, min(last + 1, len(self._ends), first + self._regions))
        return Task(*task[:4], tuple(map(self._window, numbers)))

    def _window(self, number: int) -> Window:
        if self._latest is None or self._latest[0] != number:
            chunks = self._chunks(number).astype(np.int64).tobytes()
            self._latest = number, (next(_keys), number % self._regions, chunks)
        return self._latest[1]
