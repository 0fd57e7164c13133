"""Who gets which task, and which result is next. It does no I/O."""

import heapq
import itertools
import sys
from array import array
from collections.abc import Iterable, Iterator
from zlib import crc32

from dataloader.inspection.digest import digest
from dataloader.interrupts import raise_if_interrupt
from dataloader.worker.messages import Result, Status, Task

BUDGET = 128 << 20
"""How many bytes of batches the loader reads ahead when it is free to choose."""

_QUEUED_SECONDS = 0.008  # the work that waits at each worker: enough to bridge the parent's naps
_QUEUED_BYTES = 8 << 20  # but no more than stays in cache
_MOST_QUEUED = 64
_BRISK_SECONDS = 0.0006  # for a batch
_STOCK_SECONDS = 0.0012  # of queued work, which has to outlast a nap
_MANY_QUEUED, _ADAPT_EVERY = 16, 7  # adapting to each of such cheap batches would cost too much
_END = int(Status.END)


class Scheduler:
    """Keeps `depth` batches per worker under way, or with `adaptive` as many as pay off.

    Tasks go to the least loaded worker, or with `rotate` to worker `number % workers`. With
    `homes`, a task that comes again goes to the worker that had it, which may have it cached.
    """

    def __init__(
        self,
        tasks: Iterator[Task],
        workers: int,
        depth: int,
        *,
        adaptive: bool,
        in_order: bool,
        rotate: bool,
        homes: "array[int] | None" = None,
        most_ahead: int = sys.maxsize,
    ) -> None:
        self._tasks: Iterator[Task] | None = tasks
        self._adaptive, self._in_order, self.rotate = adaptive, in_order, rotate
        self._homes, self._most_ahead = homes, most_ahead
        self._least = self._window = min(depth * workers, most_ahead)
        self._per_worker = self._depth = depth
        self._seconds = self._bytes = 0.0
        self.queues: list[dict[int, Task]] = [{} for _ in range(workers)]
        """The tasks that each worker has yet to answer, oldest first."""
        self._active = set(range(workers))
        self._look_at_queues()
        self._undelivered: dict[int, Task] = {}
        self._ready: dict[int, Result] = {}

    @property
    def all_answered(self) -> bool:
        return self._tasks is None and len(self._ready) == len(self._undelivered)

    @property
    def done(self) -> bool:
        return self._tasks is None and not self._undelivered

    @property
    def is_brisk(self) -> bool:
        """Whether batches are so cheap that waking the parent for each would slow the workers."""
        has_stock = self._per_worker >= _MOST_QUEUED // 2 or (
            self._per_worker >= 4 and self._per_worker * self._seconds > _STOCK_SECONDS
        )
        return self._adaptive and has_stock and self._seconds < _BRISK_SECONDS

    def assign(self) -> dict[int, list[Task]]:
        """New tasks for each worker. Cheap ones come several at a time, to save messages."""
        dealt: dict[int, list[Task]] = {}
        if self._tasks is None or not (self._hungry or self.rotate):
            return dealt
        room, queues = self._window - len(self._undelivered), self.queues
        if room < (min(self._per_worker, self._window) // 2 if self._adaptive else 1):
            return dealt
        loads = [] if self.rotate else sorted([(len(queues[w]), w) for w in self._hungry])
        while room > 0 and (self.rotate or loads) and (task := self._next_task()):
            if self.rotate:
                if (worker := task.number % len(queues)) not in self._active:
                    continue
            else:
                load, worker = heapq.heappop(loads)
                if load + 1 < self._per_worker:
                    heapq.heappush(loads, (load + 1, worker))
                if self._homes is not None:
                    worker = self._home_of(task, worker, self._homes)
            self._undelivered[task.number] = queues[worker][task.number] = task
            dealt.setdefault(worker, []).append(task)
            room -= 1
        self._hungry.difference_update([w for w in dealt if len(queues[w]) >= self._per_worker])
        return dealt

    def _look_at_queues(self) -> None:
        self._hungry = {w for w in self._active if len(self.queues[w]) < self._per_worker}
        """The workers that have run low, until they have been topped up."""

    def _home_of(self, task: Task, otherwise: int, homes: "array[int]") -> int:
        """Each entry packs a worker and a checksum of the first indices. 0 is none."""
        number, indices, workers = task.number, task.indices, len(self.queues)
        head = indices[:32] if type(indices) in (bytes, list) else indices
        mark = (crc32(head) if type(head) is bytes else digest(head) or 0) + 1
        if number >= len(homes):
            homes.frombytes(bytes(homes.itemsize * (2 * number + 1 - len(homes))))
        if homes[number] // workers != mark:
            homes[number] = mark * workers + otherwise
        return homes[number] % workers

    def widen(self) -> None:
        """Read one more batch ahead for each worker."""
        if self._window < self._least + _MOST_QUEUED // 2 * len(self.queues):
            self._window += len(self.queues)
            self._per_worker += 1
            self._look_at_queues()

    def restart(self, first: Iterable[Task], rest: Iterator[Task] | None = None) -> None:
        """Forget all results. `first` come next, and then `rest` or else the tasks as they were."""
        failed = self._ready.get(-1)
        if rest is None:
            undelivered = [task for task in self._undelivered.values() if task.number >= 0]
            rest = itertools.chain(undelivered, _raising(failed) if failed else self._tasks or ())
        self._tasks = itertools.chain(first, rest)
        self._undelivered, self._ready = {}, {}
        self.queues = [{} for _ in self.queues]
        self._active = set(range(len(self.queues)))
        self._look_at_queues()

    def _next_task(self) -> Task | None:
        assert self._tasks is not None
        try:
            return next(self._tasks)
        except StopIteration:
            pass
        except Exception as error:  # the sampler's: it comes after the batches before it
            raise_if_interrupt(error)
            self._undelivered[-1] = Task(-1, 0, None)
            self._ready[-1] = Result(-1, Status.FATAL, error)
        self._tasks = None
        return None

    def finish(self, result: Result) -> None:
        worker, queue = result.worker, self.queues[result.worker]
        del queue[result.number]
        self._ready[result.number] = result
        if result.status == _END:
            self._active.discard(worker)
            self._hungry.discard(worker)
            if not self._active:
                self._tasks = None
            return
        if self._adaptive:
            is_steady = self._per_worker >= _MANY_QUEUED and result.nbytes <= self._bytes
            if not is_steady or not result.number % _ADAPT_EVERY:
                self._adapt(result)
        low = self._per_worker // 2 if self._adaptive else self._per_worker - 1
        if len(queue) <= low and worker in self._active:
            self._hungry.add(worker)

    def _adapt(self, result: Result) -> None:
        seconds = result.fetch + result.collate + result.transfer
        self._seconds = (self._seconds + seconds) / 2 if self._seconds else seconds
        self._bytes = max(self._bytes * 0.9, result.nbytes, 1)
        workers = len(self.queues)
        queued = min(_QUEUED_SECONDS / (self._seconds + 1e-9), _QUEUED_BYTES / self._bytes)
        self._per_worker = max(min(int(queued), _MOST_QUEUED), self._depth)
        # Far enough ahead to ride out a straggler.
        wanted = workers * max(2 * self._per_worker, 32)
        self._window = max(min(wanted, int(BUDGET / self._bytes), self._most_ahead), self._least)

    def pop(self) -> Result | None:
        """The next result to deliver, if it is there."""
        for number in self._undelivered if self._in_order else self._ready:
            if number < 0 and not self._in_order and len(self._undelivered) > 1:
                continue
            if (result := self._ready.pop(number, None)) is not None:
                del self._undelivered[number]
            return result
        return None

    def upcoming(self, count: int) -> list[Result]:
        """Those of the next `count` results that are there."""
        numbers = itertools.islice(self._undelivered if self._in_order else self._ready, count)
        return [self._ready[number] for number in numbers if number in self._ready]

    def oldest(self) -> Task | None:
        """The first task that has not been delivered."""
        return next((task for task in self._undelivered.values() if task.number >= 0), None)

    def awaited(self) -> int:
        """The worker that has the oldest unanswered task."""
        return min((next(iter(queue)), w) for w, queue in enumerate(self.queues) if queue)[1]

    def take_back(self, worker: int) -> None:
        """Count a worker's undelivered results as unanswered again."""
        numbers = [n for n, result in self._ready.items() if result.worker == worker and n >= 0]
        for number in numbers:
            del self._ready[number]
        self.queues[worker] = {n: self._undelivered[n] for n in numbers} | self.queues[worker]


def _raising(failed: Result) -> Iterator[Task]:
    raise failed.value
    yield
