"""One pass over the dataset: the loop that connects a source, a scheduler and an executor."""

import logging
import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Protocol

from dataloader.engine import lifecycle
from dataloader.engine.crew import Crew, MakeExecutor, Team
from dataloader.engine.messages import Death, Epoch, Job, Notes, Result, Status
from dataloader.engine.scheduler import Scheduler
from dataloader.engine.sources import Source
from dataloader.engine.supervision import Coroner, describe_stall
from dataloader.errors import WorkerRestartWarning, WorkerTimeoutError
from dataloader.progress import Progress, StreamProgress
from dataloader.seeding.first_use import check_orders
from dataloader.stats import Counters

logger = logging.getLogger("dataloader")

STALL_SECONDS = 120.0
"""With no `timeout`, a wait this long is logged."""

_TICK = 0.5  # the longest single wait
_POLL_EVERY = 0.001  # while results are in hand, look for more only this often
_BATCH = int(Status.BATCH)


class Stage(Protocol):
    """Works on the next batches in the background, as pinning does."""

    def prepare(self, results: list[Result]) -> None: ...
    def finish(self, result: Result) -> None: ...
    def close(self) -> None: ...


@dataclass
class Plan:
    """All that a pass needs."""

    job: Job
    epoch: Epoch
    source: Source
    progress: Progress
    crew: Crew
    make_executor: MakeExecutor
    make_stage: Callable[[], Stage] | None
    counters: Counters
    advised: set[str]
    on_delivery: Callable[[Progress], None]
    announce: int | None
    persistent: bool
    prefetch_factor: int
    adaptive: bool
    in_order: bool
    timeout: float
    max_restarts: int


class Pass:
    def __init__(self, plan: Plan) -> None:
        self._team: Team | None = None
        self._stage: Stage | None = None
        self._plan, self._pid = plan, os.getpid()
        self._lock = threading.RLock()
        self._ended: str | None = None  # why, or "" if it was its proper end
        self._healthy = True
        self._failed: Result | None = None
        self._coroner = Coroner(plan.job, plan.max_restarts)
        self._orders: dict[str, tuple[str, str]] = {}
        self._delivered = self._skipped = 0
        self._fresh = plan.progress.batches == 0
        self._workers = plan.job.num_workers
        self._requests = plan.progress.batches + plan.prefetch_factor * self._workers
        self._polled = 0.0
        plan.crew.users.add(self)
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        plan = self._plan
        team = self._hire(plan.persistent)
        self._scheduler = Scheduler(
            plan.source.tasks,
            self._workers or 1,
            plan.prefetch_factor if self._workers else 1,
            adaptive=plan.adaptive and plan.source.predictable and self._workers > 0,
            in_order=plan.in_order,
            rotate=(plan.in_order and (plan.job.stream or team.by_worker)) or not self._workers,
        )
        if self._workers:
            self._deal()
            plan.source.reach(self._requests)
        if plan.make_stage:  # after the workers, which should not be forked from among threads
            self._stage = plan.make_stage()
            lifecycle.registry.stages.add(self._stage)

    def _hire(self, persistent: bool) -> Team:
        plan, began = self._plan, perf_counter()
        team = self._team = plan.crew.hire(plan.job, plan.make_executor, persistent, self)
        epoch = team.brief(plan.epoch, plan.announce)
        for worker in range(self._workers or 1):
            self._begin(worker, epoch)
        self._hired = perf_counter() if self._workers else None
        plan.counters.starting += self._hired - began if self._hired else 0
        return team

    def _begin(self, worker: int, epoch: Epoch) -> None:
        assert self._team is not None
        if isinstance(progress := self._plan.progress, StreamProgress):
            epoch = replace(epoch, position=progress.position_for(worker))
        self._team.executor.begin(worker, epoch)

    def _deal(self) -> None:
        if self._team:
            for worker, tasks in self._scheduler.assign().items():
                self._team.executor.submit(worker, tasks)

    def next(self, asked: float) -> Result | None:
        """The next batch, or None at the end."""
        if self._pid != os.getpid() and self._workers:
            raise RuntimeError(
                "this iterator belongs to the parent process: call iter(loader) here"
            )
        with self._lock:
            if self._failed:  # only now, so that a state saved on the way out loads it again
                self._commit(self._failed)
                self._failed = None
            try:
                result = self._next(asked)
            except WorkerTimeoutError:
                raise
            except BaseException as error:
                self._end("" if isinstance(error, Exception) else "was interrupted", healthy=False)
                raise
            if result is None or result.status == _BATCH:
                return result
            if result.status == Status.FATAL:
                self._end("", healthy=False)
            else:
                self._failed = result
            try:
                raise result.value
            finally:
                result = result.value = None  # the traceback holds this frame

    def _next(self, asked: float) -> Result | None:
        scheduler, source = self._scheduler, self._plan.source
        while self._ended is None:
            if not self._workers:
                self._deal()
                self._collect(0)
            elif asked - self._polled > _POLL_EVERY:
                self._collect(0)
            while (result := scheduler.pop()) is None and not scheduler.done:
                self._wait(asked)
            self._requests += 1
            source.reach(self._requests)
            if result is None:
                return self._complete()
            if self._workers:
                self._deal()
            if result.notes:
                self._heed(result.notes)
            if self._stage and result.status == _BATCH:
                self._stage.prepare([result, *scheduler.upcoming(2)])
                self._stage.finish(result)
            if result.status >= Status.ERROR:
                return result
            self._commit(result)
            if result.status == _BATCH and not self._replaying():
                self._delivered += 1
                return result
        if self._ended:
            if lifecycle.registry.exiting and threading.current_thread().daemon:
                raise SystemExit  # ends the thread in silence
            raise RuntimeError(f"this iterator {self._ended} in mid-epoch: call iter(loader) again")
        return None

    def _replaying(self) -> bool:
        progress = self._plan.progress
        if isinstance(progress, StreamProgress) and progress.to_discard:
            progress.to_discard -= 1
            return True
        return False

    def _commit(self, result: Result) -> None:
        progress = self._plan.progress
        progress.commit(result)
        self._plan.on_delivery(progress)
        if self._workers and self._scheduler.done:  # some callers never ask beyond the last batch
            progress.finished = True
            self._release()

    def _complete(self) -> None:
        self._plan.progress.finished = True
        self._end("")
        if self._skipped and self._fresh and not self._delivered:
            raise RuntimeError(
                f"all {self._skipped} samples of the epoch failed and were skipped. "
                f"The last was {self._last_skipped}"
            )

    def _wait(self, asked: float) -> None:
        if (
            self._ended is not None
            or (lifecycle.registry.exiting
            and threading.current_thread().daemon)
        ):
            self._ended = self._ended or "was closed"
            self._next(asked)  # raises
        if self._team is None:  # a newer iterator has taken the workers
            self._hire(persistent=False)
            for worker in range(self._workers):
                self._resubmit(worker)
        self._deal()
        if self._scheduler.all_answered:
            return
        limit = self._plan.timeout
        left = asked + limit - perf_counter() if limit else _TICK
        if self._collect(min(max(left, 0), _TICK)) or self._ended is not None:
            return
        waited = perf_counter() - asked
        if limit and waited >= limit:
            self._healthy = False
            raise WorkerTimeoutError(f"DataLoader timed out after {limit} seconds: {self._stall()}")
        if not limit and waited >= STALL_SECONDS and "stall" not in self._plan.advised:
            self._plan.advised.add("stall")
            logger.warning("no batch for %.0f seconds: %s", waited, self._stall())

    def _stall(self) -> str:
        assert self._team is not None
        worker = self._scheduler.awaited()
        seen = self._team.executor.locate(worker)
        return describe_stall(self._plan.job, worker, seen, self._scheduler.queues[worker])

    def _collect(self, timeout: float) -> bool:
        team, scheduler = self._team, self._scheduler
        if team is None or scheduler.all_answered:
            return False
        events = team.executor.collect(timeout)
        deaths = []
        for event in events:
            if type(event) is Result:
                scheduler.finish(event)
                if event.notes and event.notes.orders:
                    check_orders(self._orders, event.notes.orders)
            else:
                deaths.append(event)
        if not self._workers:
            return True
        self._polled = perf_counter()
        if self._hired and events and not deaths:
            began = min(event.began for event in events if type(event) is Result)
            self._plan.counters.starting += max(min(began, self._polled) - self._hired, 0)
            self._hired = None
        for death in deaths:
            assert isinstance(death, Death)
            self._replace(death)
        if scheduler.all_answered and not team.persistent:
            team.executor.dismiss()  # they can end while the last batches are used
        return bool(events)

    def _replace(self, death: Death) -> None:
        message = self._coroner.examine(death, self._scheduler.queues[death.worker])
        self._plan.counters.restarts += 1
        if self._plan.job.stream:  # it goes on from the last batch that was delivered
            self._scheduler.take_back(death.worker)
        self._begin(death.worker, self._plan.epoch)
        self._resubmit(death.worker)
        warnings.warn(message, WorkerRestartWarning, stacklevel=2)

    def _resubmit(self, worker: int) -> None:
        assert self._team is not None
        self._team.executor.submit(worker, list(self._scheduler.queues[worker].values()))

    def _heed(self, notes: Notes) -> None:
        for self._last_skipped in notes.skipped:
            logger.warning("skipped %s", self._last_skipped)
        self._skipped += len(notes.skipped)
        self._plan.counters.skipped += len(notes.skipped)
        for advice in set(notes.advice) - self._plan.advised:
            self._plan.advised.add(advice)
            logger.warning("%s", advice)

    def give_up_workers(self) -> bool:
        """Let a newer pass have them. A stream cannot, since its place is in the workers."""
        if self._plan.job.stream or not self._lock.acquire(blocking=False):
            return False
        try:
            self._release()
        finally:
            self._lock.release()
        return True

    def _release(self) -> None:
        team, self._team = self._team, None
        if team is not None and team.pid == os.getpid():
            began = perf_counter()
            self._plan.crew.release(team, healthy=self._healthy and not lifecycle.registry.exiting)
            self._plan.counters.starting += perf_counter() - began

    def _end(self, reason: str, *, healthy: bool = True) -> None:
        self._healthy &= healthy
        self._ended = reason if self._ended is None else self._ended
        if self._stage and self._pid == os.getpid():
            self._stage.close()
        self._release()
        if hasattr(self, "_scheduler"):
            self._scheduler.clear()

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        reason = "" if self._plan.progress.finished else "was closed"
        if not self._lock.acquire(blocking=False):  # another thread is waiting for a batch
            self._ended, self._healthy = reason, False
            if team := self._team:
                team.executor.dismiss()
            self._lock.acquire()
        try:
            self._end(reason)
        finally:
            self._lock.release()

    def __del__(self) -> None:
        if self._team or self._stage:
            self.close()
