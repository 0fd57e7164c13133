"""Reading one batch's samples on several threads."""

import contextvars
import functools
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from dataloader.seeding import native, sample
from dataloader.worker.messages import Cell, Task
from dataloader.worker.threads import Threads

Read = Callable[[list[tuple[int, Any]], Cell, list[Any], list[str]], object]
"""Takes offsets with their indices, a cell for the offset, and lists for samples and for skips."""


class ThreadedBatch:
    """Threads begin on it as soon as they find nothing left of the batch before."""

    def __init__(self, task: Task, indices: Any, read: Read, *, in_worker: bool) -> None:
        scope = sample.current.get()
        assert scope is not None
        self.task, self._read, self._outer, self._in_worker = task, read, scope, in_worker
        self._rest = iter(list(enumerate(indices)))
        self._found: list[list[Any]] = [[] for _ in indices]
        self._skipped: list[str] = []
        self._failed: dict[int, BaseException] = {}
        self._done: SimpleQueue[None] = SimpleQueue()
        self._shown: Cell = [-1]

    def start(self, threads: Threads, count: int) -> "ThreadedBatch":
        self._running = list(range(min(count, len(self._found))))
        for _ in self._running.copy():
            threads.start(functools.partial(contextvars.copy_context().run, self._drain))
        return self

    def _drain(self) -> None:
        cell, key, first = [0], self._outer.key, self.task.first
        sample.current.set(scope := sample.Scope(key, cell, first))
        scope.reseeded = self._outer.reseeded
        for pair in self._rest:
            offset = self._shown[0] = pair[0]
            if self._in_worker:
                native.seed_this_thread(key, first + offset)
            try:
                self._read([pair], cell, self._found[offset], self._skipped)
            except BaseException as error:
                self._failed[offset] = error
                self.cancel()
        if self._running.pop() == 0:  # only the last wakes the caller
            self._done.put(None)

    def cancel(self) -> None:
        list(self._rest)

    def samples(self, cell: Cell, skipped: list[str]) -> list[Any]:
        """Wait for them. Meanwhile `cell` shows the latest that was begun."""
        cell[0], self._shown = self._shown[0], cell
        self._done.get()
        skipped += self._skipped
        if self._failed:
            raise self._failed[min(self._failed)]
        return [item for items in self._found for item in items]
