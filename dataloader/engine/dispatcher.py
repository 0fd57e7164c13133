"""Keeping one epoch's workers fed and alive: the I/O around the scheduler."""

import contextlib
import logging
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter

from dataloader.engine import lifecycle
from dataloader.engine.config import Config
from dataloader.engine.delivery import Delivery, torch_delivery
from dataloader.engine.planner import Plan, Planner
from dataloader.engine.pool import WorkerPool
from dataloader.engine.scheduler import Scheduler
from dataloader.engine.supervision import RestartPolicy, describe_stall
from dataloader.engine.turn import Doing, Turn
from dataloader.engine.vetting import Ask, DealAgain, ReadMore, Vetting
from dataloader.errors import WorkerRestartWarning, WorkerTimeoutError
from dataloader.executors.protocol import Death
from dataloader.resume.position import ReaderPosition, StreamPosition
from dataloader.worker.messages import QUESTION, Question, Result, Status, Task, Topic
from dataloader.worker.wire import unpickle

logger = logging.getLogger("dataloader")

STALL_SECONDS = 120.0
"""With no `timeout`, a wait this long is logged."""

_BATCH, _FATAL = int(Status.BATCH), int(Status.FATAL)
_NOTHING, _WORKING, _WAITING = Doing
_RUN, _SMALL_BATCH = 32, 512
_TICK = 0.5  # the longest single wait
_NAP = 0.0003  # lets several brisk batches gather
_POLL_EVERY = 0.001  # while results are in hand, look for more only this often


class Dispatcher:
    _vetting: Vetting
    scheduler: Scheduler

    def __init__(self, planner: Planner, config: Config, plan: Plan, turn: Turn) -> None:
        self._planner, self._config, self._plan, self._turn = planner, config, plan, turn
        self.source, self._job, self._workers = plan.source, config.job, config.job.num_workers
        self._restarts = RestartPolicy(config.job, config.max_restarts)
        self._pool: WorkerPool | None = None
        self._delivery: Delivery | None = None
        self._asked: dict[int, Topic] = {}  # by worker, until it has answered
        batches = plan.progress.position.batches
        self._replayed = 0 if config.job.stream else batches  # results below it are dropped
        self._requests = batches + config.prefetch_factor * self._workers  # as torch counts them
        self._polled = self._waited = 0.0  # the second is what `timeout` limits
        self._hired: float | None = None
        self.is_cut_off = False

    def start(self, *, interrupted: bool) -> None:
        config, planner, progress = self._config, self._planner, self._plan.progress
        make_delivery = None
        if config.pin_memory or config.device is not None:
            make_delivery = torch_delivery.require().plan_delivery(config, planner.said)
        self._turn.doing = _NOTHING
        pool = self._hire(may_keep=True)
        self._vetting = Vetting(
            self._job, progress, planner.findings, pool, interrupted=interrupted
        )
        # In the caller a task runs only when it is asked for, but dealing in runs is cheaper.
        is_small = not self._job.stream and (self._job.batch_size or 1) <= _SMALL_BATCH
        in_caller = _RUN if self.source.predictable and is_small else 1
        adaptive = config.adaptive and self.source.predictable and self._workers > 0
        # Threads go on into the next task, so that has to be there early.
        depth = config.prefetch_factor * (2 if adaptive and self._job.threads > 1 else 1)
        self.scheduler = Scheduler(
            self.source.tasks,
            self._workers or 1,
            depth if self._workers else in_caller,
            adaptive=adaptive,
            in_order=config.in_order,
            rotate=config.in_order and (self._job.stream or pool.by_worker),
            homes=planner.findings.homes if pool.kept and config.in_order else None,
            most_ahead=self.source.most_ahead,
        )
        self._begin_all(pool)
        if self._workers:
            self._deal(pool)
            self.source.reach(self._requests)
        if make_delivery:  # after the workers, which should not be forked from among threads
            self._delivery = make_delivery()
            lifecycle.registry.deliveries.add(self._delivery)

    def take(self, asked: float) -> Result | None:
        """The next result, after waiting for it. None if there is no more, or once cut off."""
        scheduler, vetting = self.scheduler, self._vetting
        self._turn.doing, self._waited = _WORKING, 0.0
        if self._workers and asked - self._polled > _POLL_EVERY:
            self._collect(self._own_pool())
        result = None
        while result is None and not self.is_cut_off:
            if vetting.holds_results:
                self._vet()
            elif (result := scheduler.pop()) is not None:
                if 0 <= result.number < self._replayed:
                    result, self._waited = None, 0.0
            elif scheduler.done:
                break
            else:
                self._wait()
        if self._workers and not self.is_cut_off:  # else nothing is read ahead
            self._deal(self._own_pool())
        self._requests += 1
        self.source.reach(self._requests)
        if result:
            unpickle(result)
        if self._delivery and result and result.status == _BATCH:
            for later in (upcoming := scheduler.upcoming(2)):
                unpickle(later)
            self._delivery.prepare([result, *upcoming])
            self._delivery.finish(result)
        self._turn.doing = _NOTHING
        return result

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        began = perf_counter()
        yield
        self._planner.counters.starting += (perf_counter() - began) * bool(self._workers)

    def _hire(self, *, may_keep: bool) -> WorkerPool:
        with self._starting():
            self._pool = self._planner.pool_for(self._config, self._turn, may_keep=may_keep)
        return self._pool

    def _begin_all(self, pool: WorkerPool, *, again: bool = False) -> None:
        self._asked.clear()
        self._rotate_if_needed()
        with self._starting():
            for worker in range(self._workers or 1):
                self._begin(pool, worker, again=again)
        self._hired = perf_counter() if self._workers else None

    def _rotate_if_needed(self) -> None:
        self.scheduler.rotate |= self._config.in_order and self._planner.findings.by_worker()

    def _begin(self, pool: WorkerPool, worker: int, *, again: bool) -> None:
        plan, vetting = self._plan, self._vetting
        epoch = replace(
            plan.epoch, verdicts=vetting.verdicts(), report_opening=vetting.needs_opening
        )
        if isinstance(position := plan.progress.position, StreamPosition):
            reader = position.of_worker(worker)
            is_as_left = plan.is_live and reader.at_start is None
            epoch = replace(epoch, position=ReaderPosition() if is_as_left else reader)
        pool.executor.begin(worker, epoch if again else replace(epoch, updates=pool.updates))
        while pool.executor.ledgers:
            self._planner.counters.ledgers.add(pool.executor.ledgers.pop())

    def _own_pool(self) -> WorkerPool | None:
        """None once it is released, or a newer iterator has taken it."""
        return self._pool if self._pool and self._pool.serves(self._turn) else None

    def worker_pids(self) -> list[int]:
        return pool.executor.pids() if (pool := self._own_pool()) else []

    def _deal(self, pool: WorkerPool | None) -> None:
        if pool and (dealt := self.scheduler.assign()):
            if self._vetting.holds_tasks:
                self._ask(pool, Ask(0, self._vetting.first_topic()))
                return
            for worker, tasks in dealt.items():
                pool.executor.submit(worker, tasks)

    def _resubmit(self, pool: WorkerPool, worker: int) -> None:
        if not self._vetting.holds_tasks:
            pool.executor.submit(worker, list(self.scheduler.queues[worker].values()))

    def _vet(self) -> None:
        match step := self._vetting.next_step():
            case Ask():
                self._deal(pool := self._own_pool())
                if pool is None or self._ask(pool, step):
                    self._wait()
            case ReadMore():
                if not all(self.scheduler.queues[:2]):
                    self.scheduler.widen()
                self._wait()
            case DealAgain(new_workers, replay):
                self.scheduler.rotate |= replay
                self.scheduler.restart(self.source.earlier() if replay else (), self.source.again())
                if (pool := self._own_pool()) and not new_workers:
                    self._begin_all(pool, again=True)
                else:
                    self.release(healthy=False)
                    self._begin_all(self._hire(may_keep=pool is not None))
                self._waited = 0.0

    def _ask(self, pool: WorkerPool, ask: Ask) -> bool:
        """False if there is no task, and so nothing to ask about."""
        task = self.scheduler.oldest()
        if task is None and not self._job.stream:
            self._vetting.take_answer(ask, None)
            return False
        if ask.worker not in self._asked and not self._vetting.has_answer(ask):
            keys = task.some_keys(self._job.batched) if task and not self._job.stream else ()
            pool.executor.submit(ask.worker, [Task(QUESTION, 0, Question(ask.topic, keys))])
            self._asked[ask.worker] = ask.topic
        return True

    def _wait(self) -> None:
        if (pool := self._own_pool()) is None:
            self._begin_all(pool := self._hire(may_keep=False))
            for worker in range(self._workers):
                self._resubmit(pool, worker)
        if self._workers or not self.scheduler.queues[0]:
            self._deal(pool)
        if self._collect(pool) or self._is_idle():
            return
        tick = min(self._config.timeout / 10 or _TICK, _TICK)
        self._turn.doing = _WAITING
        if self.scheduler.is_brisk:
            time.sleep(_NAP)
        is_ready = pool.executor.wait(tick)
        self._waited += min(perf_counter() - self._polled, tick)  # else the job was suspended
        self._turn.doing = _WORKING
        # The exit hook dismisses all workers before it gets to each iterator.
        self.is_cut_off |= lifecycle.registry.exiting and threading.current_thread().daemon
        if not (self.is_cut_off or self._collect(pool, stalled=not is_ready) or is_ready):
            self._turn.doing = _WAITING
            self._check_time(pool)
            self._turn.doing = _WORKING

    def _is_idle(self) -> bool:
        return self.scheduler.all_answered and not self._asked

    def _check_time(self, pool: WorkerPool) -> None:
        waited, limit, said = self._waited, self._config.timeout, self._planner.said
        if waited < (limit or STALL_SECONDS) or (not limit and "stall" in said):
            return
        worker = next(iter(self._asked)) if self._asked else self.scheduler.awaited()
        if (seen := pool.executor.locate(worker)).task == QUESTION:
            self._waited = 0.0  # a trial has a time limit of its own
            return
        stall = describe_stall(self._job, worker, seen, self.scheduler.queues[worker])
        if limit:
            pool.kept = False
            raise WorkerTimeoutError(f"DataLoader timed out after {limit} seconds: {stall}")
        said.add("stall")
        logger.warning("no batch for %.0f seconds: %s", waited, stall)

    def _collect(self, pool: WorkerPool | None, *, stalled: bool = False) -> bool:
        """True if anything has happened."""
        scheduler, vetting = self.scheduler, self._vetting
        if pool is None or self._is_idle():
            return False
        events = pool.executor.collect(stalled=stalled)
        self._polled = perf_counter()
        for event in events:
            if isinstance(event, Death):
                self._replace(pool, event)
            elif event.number == QUESTION:
                ask, self._waited = Ask(event.worker, self._asked.pop(event.worker)), 0.0
                vetting.take_answer(ask, event.value if event.status == _BATCH else None)
            else:
                scheduler.finish(event)
                if event.notes or event.status == _FATAL:
                    vetting.heed(event)
                    pool.set_by_hook.update(event.notes.set_by_hook if event.notes else ())
                    self._rotate_if_needed()
                if self._hired:
                    began = min(event.began, self._polled)
                    self._planner.counters.starting += max(began - self._hired, 0)
                    self._hired = None
        if scheduler.all_answered and not (pool.kept or self._job.stream or vetting.holds_results):
            for result in scheduler.upcoming(sys.maxsize):  # it may need its worker for that
                unpickle(result)
            pool.executor.dismiss()  # they can end while the last batches are used
        return bool(events)

    def _replace(self, pool: WorkerPool, death: Death) -> None:
        worker = death.worker
        message = self._restarts.examine(death, self.scheduler.queues[worker])
        self._planner.counters.restarts += 1
        if self._job.stream:  # it goes on from the last batch that was delivered
            self.scheduler.take_back(worker)
        self._asked.pop(worker, None)
        self._begin(pool, worker, again=True)
        if ask := self._vetting.lose(worker, message):
            self._ask(pool, ask)
        self._resubmit(pool, worker)
        warnings.warn(f"{message}, and its batches are loaded again.", WorkerRestartWarning, 2)

    def cut_off(self) -> None:
        """From another thread or a signal handler: make `take` return."""
        self.is_cut_off = True
        if pool := self._own_pool():
            pool.kept = False
            pool.executor.dismiss()

    def release(self, *, healthy: bool) -> None:
        """Stop the workers, or hand persistent ones back."""
        if pool := self._pool:
            with self._starting():
                pool.release(self._turn, healthy=healthy and self._turn.doing is not _WORKING)
            self._pool = None

    def close(self, *, healthy: bool) -> None:
        if self._delivery:
            self._delivery.close()
        self.release(healthy=healthy)
