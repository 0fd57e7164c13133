"""Keeping a pass's workers fed and alive: the I/O around the scheduler."""

import contextlib
import logging
import os
import threading
import time
import warnings
import weakref
from collections.abc import Iterable
from dataclasses import replace
from time import perf_counter
from typing import Any

from dataloader.engine import lifecycle
from dataloader.engine.crew import Team, User
from dataloader.engine.messages import QUESTION, Death, Epoch, Question, Result, Status, Task, Topic
from dataloader.engine.plan import Plan
from dataloader.engine.scheduler import Scheduler
from dataloader.engine.supervision import Coroner, describe_stall
from dataloader.engine.vetting import Vetting
from dataloader.errors import WorkerRestartWarning, WorkerTimeoutError
from dataloader.progress import IndexProgress, StreamProgress

logger = logging.getLogger("dataloader")

STALL_SECONDS = 120.0
"""With no `timeout`, a wait this long is logged."""

_FATAL = int(Status.FATAL)
_TICK = 0.5  # the longest single wait
_NAP = 0.0003  # lets several brisk batches gather
_POLL_EVERY = 0.001  # while results are in hand, look for more only this often


class _CutOffError(Exception):
    pass


class Dispatcher:
    def __init__(self, plan: Plan, user: User) -> None:
        self._plan, self._workers = plan, plan.job.num_workers
        self._coroner = Coroner(plan.job, plan.max_restarts)
        self._user = weakref.ref(user)
        self._asked: dict[int, Topic] = {}  # by worker, until it has answered
        self._answers: dict[tuple[int, Topic], Any] = {}
        self._since = 0.0  # when the wait began that `timeout` limits
        self._replayed = plan.progress.batches if isinstance(plan.progress, IndexProgress) else 0
        self._polled = 0.0
        self._hired: float | None = None
        self.healthy = True
        """Whether persistent workers are fit for another pass."""
        self.dismissed = False
        self._team: Team | None = None
        self._vetting: Vetting | None = None
        team = self._hire(user)
        findings, progress = plan.findings, plan.progress
        self._are_fresh = team.updates is None and (self._workers > 0 or not findings.passes)
        findings.passes += 1
        if isinstance(progress, IndexProgress) and not progress.batches:
            progress.fresh_workers = self._workers if self._are_fresh else None
            progress.keeps_state = findings.keeps_state
        self.scheduler = Scheduler(
            plan.source.tasks,
            self._workers or 1,
            plan.prefetch_factor if self._workers else 1,
            adaptive=plan.adaptive and plan.source.predictable and self._workers > 0,
            in_order=plan.in_order,
            rotate=plan.in_order and (plan.job.stream or team.by_worker),
            homes=findings.homes if team.persistent and plan.in_order else None,
        )
        self._heed_findings()

    @property
    def vetting(self) -> Vetting:
        assert self._vetting is not None
        return self._vetting

    def _hire(self, user: User | None) -> Team:
        plan, began = self._plan, perf_counter()
        team = self._team = plan.crew.hire(plan.job, plan.make_executor, user, plan.announce)
        self._asked.clear()
        try:
            if self._vetting is None:
                may_change = team.has_set_epoch
                self._vetting = Vetting(
                    plan.job, plan.progress, plan.findings, may_change=may_change
                )
            for worker in range(self._workers or 1):
                self._begin(team, worker, replace(plan.epoch, updates=team.updates))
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
        verdicts, report = self.vetting.verdicts(), self.vetting.needs_opening
        team.executor.begin(worker, replace(epoch, verdicts=verdicts, report_opening=report))

    def _heed_findings(self) -> None:
        self.scheduler.rotate |= self._plan.in_order and self._plan.findings.by_worker()

    def deal(self) -> None:
        if self._team:
            dealt = self.scheduler.assign()
            if dealt and self.vetting.holds_tasks:
                self._post(0, self.vetting.first_topic())
            elif dealt:
                for worker, tasks in dealt.items():
                    self._team.executor.submit(worker, tasks)

    def take(self, asked: float) -> Result | None:
        """The next result, after waiting for it. None if there is no more, or on dismissal."""
        scheduler, vetting, self._since = self.scheduler, self.vetting, asked
        if self._workers and asked - self._polled > _POLL_EVERY:
            self._collect(0)
        while True:
            if vetting.holds_results:
                with contextlib.suppress(_CutOffError):
                    vetting.settle(self, self._plan.source.earlier(), are_fresh=self._are_fresh)
            elif (result := scheduler.pop()) is not None:
                if not 0 <= result.number < self._replayed:
                    break
                self._since = perf_counter()
            elif scheduler.done:
                return None
            else:
                self._wait()
            if self._workers and self._is_cut_off():
                return None
        if self._workers:  # else nothing is read ahead
            self.deal()
        return result

    def ask(self, worker: int, topic: Topic) -> Any:
        self.deal()
        while (worker, topic) not in self._answers:
            if not self._post(worker, topic):
                return None
            self._wait_unless_cut_off()
        self._since = perf_counter()
        return self._answers[worker, topic]

    def _post(self, worker: int, topic: Topic) -> bool:
        """False if there is no task, and so nothing to ask about."""
        if self._team and worker not in self._asked and (worker, topic) not in self._answers:
            keys: tuple[Any, ...] = ()
            if not self._plan.job.stream:
                if (task := self.scheduler.oldest()) is None:
                    return False
                keys = task.some_keys(self._plan.job.batched)
            self._team.executor.submit(worker, [Task(QUESTION, 0, Question(topic, keys))])
            self._asked[worker] = topic
        return True

    def wait_for_more(self) -> None:
        if not (self.scheduler.queues[0] and self.scheduler.queues[1]):
            self.scheduler.widen()
            self._since = perf_counter()
        self._wait_unless_cut_off()

    def _wait_unless_cut_off(self) -> None:
        if self._is_cut_off():
            raise _CutOffError
        self._wait()

    def deal_again(self, *, new_workers: bool, first: Iterable[Task] = ()) -> None:
        self._heed_findings()
        self.scheduler.rotate |= first != ()
        self.scheduler.restart(first, self._plan.source.again())
        if new_workers or self._team is None:
            user = self._user() if self._team and self._team.persistent else None
            self.healthy = False
            self.release()
            self.healthy = True
            self._hire(user)
        else:
            for worker in range(self._workers or 1):
                self._begin(self._team, worker, self._plan.epoch)
        self._since = perf_counter()

    def _is_cut_off(self) -> bool:
        """The exit hook dismisses all workers before it gets to each pass."""
        self.dismissed |= lifecycle.registry.exiting and threading.current_thread().daemon
        return self.dismissed

    def _wait(self) -> None:
        if self._team is None:  # a newer iterator has taken the workers
            team = self._hire(None)
            for worker in range(self._workers):
                self._resubmit(team, worker)
        self.deal()
        if not self._workers:
            self._collect(0)
            return
        if self.scheduler.is_brisk:
            if self._collect(0):
                return
            time.sleep(_NAP)
        limit, asked = self._plan.timeout, self._since
        left = min(max(asked + limit - perf_counter(), 0), _TICK) if limit else _TICK
        if self._is_idle() or self._collect(left) or self._is_cut_off():
            return
        waited = perf_counter() - asked
        if limit and waited >= limit and self._is_in_trial():
            self._since = perf_counter()  # it has a time limit of its own
        elif limit and waited >= limit:
            self.healthy = False
            raise WorkerTimeoutError(f"DataLoader timed out after {limit} seconds: {self._stall()}")
        if not limit and waited >= STALL_SECONDS and "stall" not in self._plan.said:
            self._plan.said.add("stall")
            logger.warning("no batch for %.0f seconds: %s", waited, self._stall())

    def _is_idle(self) -> bool:
        return self.scheduler.all_answered and not self._asked

    def _is_in_trial(self) -> bool:
        assert self._team is not None
        return any(self._team.executor.locate(worker).task == QUESTION for worker in self._asked)

    def _stall(self) -> str:
        assert self._team is not None
        worker = next(iter(self._asked)) if self._asked else self.scheduler.awaited()
        seen = self._team.executor.locate(worker)
        return describe_stall(self._plan.job, worker, seen, self.scheduler.queues[worker])

    def _collect(self, timeout: float) -> bool:
        """True if anything has happened."""
        team, scheduler = self._team, self.scheduler
        if team is None or (scheduler.all_answered and not self._asked):
            return False
        events = team.executor.collect(timeout)
        self._polled = perf_counter()
        for event in events:
            if isinstance(event, Death):
                self._replace(team, event)
                continue
            if event.number == QUESTION:
                answer = event.value if event.status == Status.BATCH else None
                self._answers[event.worker, self._asked.pop(event.worker)] = answer
                continue
            scheduler.finish(event)
            if event.notes or event.status == _FATAL:
                self.vetting.heed(event)
                team.set_by_hook |= event.notes.set_by_hook if event.notes else set()
                self._heed_findings()
            if self._hired:
                self._plan.counters.starting += max(min(event.began, self._polled) - self._hired, 0)
                self._hired = None
        is_over = scheduler.all_answered and not self.vetting.holds_results
        if is_over and not team.persistent and not self._plan.job.stream:
            team.executor.dismiss()  # they can end while the last batches are used
        return bool(events)

    def _replace(self, team: Team, death: Death) -> None:
        message = self._coroner.examine(death, self.scheduler.queues[death.worker])
        self._plan.counters.restarts += 1
        if self._plan.job.stream:  # it goes on from the last batch that was delivered
            self.scheduler.take_back(death.worker)
        self._asked.pop(death.worker, None)
        self._begin(team, death.worker, self._plan.epoch)
        if self.vetting.lose(death.worker, message):
            self._post(death.worker, Topic.HISTORY)
        self._resubmit(team, death.worker)
        message += ", and its batches are loaded again."
        warnings.warn(message, WorkerRestartWarning, stacklevel=2)

    def _resubmit(self, team: Team, worker: int) -> None:
        if not self.vetting.holds_tasks:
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
