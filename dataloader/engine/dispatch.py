"""Keeping a pass's workers fed and alive: the I/O around the scheduler."""

import logging
import os
import threading
import time
import warnings
from dataclasses import replace
from time import perf_counter

from dataloader.engine import lifecycle
from dataloader.engine.crew import Team, User
from dataloader.engine.messages import Death, Epoch, Result
from dataloader.engine.plan import Plan
from dataloader.engine.scheduler import Scheduler
from dataloader.engine.supervision import Coroner, describe_stall
from dataloader.errors import WorkerRestartWarning, WorkerTimeoutError
from dataloader.progress import StreamProgress
from dataloader.replay import Marks, check_workers_agree
from dataloader.seeding.first_use import check_orders

logger = logging.getLogger("dataloader")

STALL_SECONDS = 120.0
"""With no `timeout`, a wait this long is logged."""

_TICK = 0.5  # the longest single wait
_NAP = 0.0003  # lets several brisk batches gather
_POLL_EVERY = 0.001  # while results are in hand, look for more only this often


class Dispatcher:
    def __init__(self, plan: Plan, user: User) -> None:
        self._plan, self._workers = plan, plan.job.num_workers
        self._coroner = Coroner(plan.job, plan.max_restarts)
        self._trails: dict[str, Marks] = {}
        self._polled = 0.0
        self._hired: float | None = None
        self.healthy = True
        """Whether persistent workers are fit for another pass."""
        self.dismissed = False
        self._team: Team | None = None
        team = self._hire(user, plan.persistent)
        self.scheduler = Scheduler(
            plan.source.tasks,
            self._workers or 1,
            plan.prefetch_factor if self._workers else 1,
            adaptive=plan.adaptive and plan.source.predictable and self._workers > 0,
            in_order=plan.in_order,
            rotate=plan.in_order and (plan.job.stream or team.by_worker),
        )

    def _hire(self, user: User | None, persistent: bool) -> Team:
        plan, began = self._plan, perf_counter()
        team = self._team = plan.crew.hire(plan.job, plan.make_executor, persistent, user)
        try:
            epoch = team.brief(plan.epoch, plan.announce)
            for worker in range(self._workers or 1):
                self._begin(team, worker, epoch)
        except BaseException:
            self.healthy = False
            self.release()
            raise
        if self._workers:
            self._hired = perf_counter()
            plan.counters.starting += self._hired - began
        return team

    def _begin(self, team: Team, worker: int, epoch: Epoch) -> None:
        if isinstance(progress := self._plan.progress, StreamProgress):
            epoch = replace(epoch, position=progress.position_for(worker))
        team.executor.begin(worker, epoch)

    def deal(self) -> None:
        if self._team:
            for worker, tasks in self.scheduler.assign().items():
                self._team.executor.submit(worker, tasks)

    def take(self, asked: float) -> Result | None:
        """The next result, after waiting for it. None if there is no more, or on dismissal."""
        scheduler = self.scheduler
        if not self._workers:  # nothing is read ahead
            self.deal()
            self._collect(0)
            return scheduler.pop()
        if asked - self._polled > _POLL_EVERY:
            self._collect(0)
        while (result := scheduler.pop()) is None:
            if scheduler.done or self._is_cut_off():
                return None
            self._wait(asked)
        self.deal()
        return result

    def _is_cut_off(self) -> bool:
        """The exit hook dismisses all workers before it gets to each pass."""
        self.dismissed |= lifecycle.registry.exiting and threading.current_thread().daemon
        return self.dismissed

    def _wait(self, asked: float) -> None:
        if self._team is None:  # a newer iterator has taken the workers
            team = self._hire(None, persistent=False)
            for worker in range(self._workers):
                self._resubmit(team, worker)
        self.deal()
        if self.scheduler.is_brisk:
            if self._collect(0):
                return
            time.sleep(_NAP)
        limit = self._plan.timeout
        left = min(max(asked + limit - perf_counter(), 0), _TICK) if limit else _TICK
        if self.scheduler.all_answered or self._collect(left) or self._is_cut_off():
            return
        waited = perf_counter() - asked
        if limit and waited >= limit:
            self.healthy = False
            raise WorkerTimeoutError(f"DataLoader timed out after {limit} seconds: {self._stall()}")
        if not limit and waited >= STALL_SECONDS and "stall" not in self._plan.said:
            self._plan.said.add("stall")
            logger.warning("no batch for %.0f seconds: %s", waited, self._stall())

    def _stall(self) -> str:
        assert self._team is not None
        worker = self.scheduler.awaited()
        seen = self._team.executor.locate(worker)
        return describe_stall(self._plan.job, worker, seen, self.scheduler.queues[worker])

    def _collect(self, timeout: float) -> bool:
        """True if anything has happened."""
        team, scheduler = self._team, self.scheduler
        if team is None or scheduler.all_answered:
            return False
        events = team.executor.collect(timeout)
        self._polled = perf_counter()
        for event in events:
            if isinstance(event, Death):
                self._replace(team, event)
                continue
            scheduler.finish(event)
            if event.notes:
                check_orders(self._plan.progress.orders, event.notes.orders)
                check_workers_agree(self._trails, event.notes.trails)
            if self._hired:
                self._plan.counters.starting += max(min(event.began, self._polled) - self._hired, 0)
                self._hired = None
        if not team.persistent and scheduler.all_answered and not self._plan.job.stream:
            team.executor.dismiss()  # they can end while the last batches are used
        return bool(events)

    def _replace(self, team: Team, death: Death) -> None:
        message = self._coroner.examine(death, self.scheduler.queues[death.worker])
        self._plan.counters.restarts += 1
        if self._plan.job.stream:  # it goes on from the last batch that was delivered
            self.scheduler.take_back(death.worker)
        self._begin(team, death.worker, self._plan.epoch)
        self._resubmit(team, death.worker)
        warnings.warn(message, WorkerRestartWarning, stacklevel=2)

    def _resubmit(self, team: Team, worker: int) -> None:
        team.executor.submit(worker, list(self.scheduler.queues[worker].values()))

    def dismiss(self) -> None:
        """From another thread: wake the one that is waiting in `take`."""
        self.dismissed, self.healthy = True, False
        if team := self._team:
            team.executor.dismiss()

    def release(self) -> None:
        """Stop the workers, or hand persistent ones back."""
        team, self._team = self._team, None
        if team is not None and team.pid == os.getpid():
            began = perf_counter()
            self._plan.crew.release(team, healthy=self.healthy)
            self._plan.counters.starting += (perf_counter() - began) * bool(self._workers)
