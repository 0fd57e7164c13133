"""What `iter(loader)` returns: it delivers results, and counts them as progress.

Python may raise between any two calls. So the position after a batch is built aside, and made
current by the last statement before `__next__` returns. After an interrupt, nothing but that
position is trusted, unless the iterator was only waiting.
"""

import enum
import functools
import logging
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NoReturn, Self

from dataloader.engine import lifecycle
from dataloader.engine.config import Config
from dataloader.engine.dispatcher import Dispatcher
from dataloader.engine.evening import EvenPass
from dataloader.engine.layout import ranks_of
from dataloader.engine.planner import Planner
from dataloader.engine.turn import Doing, Turn
from dataloader.errors import CheckpointError, DisagreementError, WorkerError
from dataloader.interrupts import call_when_dropped
from dataloader.resume.position import Position, Progress, Standing, StreamPosition
from dataloader.worker.messages import Notes, Result, Status

logger = logging.getLogger("dataloader")

_BATCH, _ERROR = int(Status.BATCH), int(Status.ERROR)


class IteratorPhase(enum.Enum):
    READY = enum.auto()
    BUSY = enum.auto()
    """Inside `__next__`, or interrupted there."""
    ENDED = enum.auto()
    CLOSED = "was closed"
    LOST = "was interrupted"


_READY, _BUSY = IteratorPhase.READY, IteratorPhase.BUSY


class BatchIterator(Iterator[Any]):
    _progress: Progress

    def __init__(self, planner: Planner, config: Config) -> None:
        """It gives nothing until `start`."""
        self._planner, self._config, self._counters = planner, config, planner.counters
        self._turn, self._pid, self._phase = Turn(), os.getpid(), IteratorPhase.ENDED
        self._clock = perf_counter()
        self._dispatcher: Dispatcher | None = None
        self._close_dispatcher: Callable[[], object] = tuple
        self._failed: Position | None = None  # after the batch that has just raised
        self._skipped: list[str] | None = []  # until a batch has been delivered
        self._dropped = 0
        self._upcoming: list[Progress | None] = []
        self._even: EvenPass | None = None

    def start(self, config: Config) -> Self:
        """Begin a pass. After `close`, it may begin another."""
        BatchIterator.__init__(self, planner := self._planner, config)
        self._upcoming, self._phase = planner.upcoming(config), _READY
        for other in planner.iterators:
            other.spare_workers()
        planner.iterators.add(self)
        lifecycle.registry.iterators.add(self)
        self._counters.epochs += 1
        # Else it waits, since Lightning sets a sampler's epoch only after its first iter().
        if not planner.history.loaded:
            with self._turn.attempt():
                self._begin(self._upcoming.pop(0))
        self._account(self._clock)
        return self

    def __next__(self) -> Any:
        holder, token = self._turn.holder, [threading.get_ident()]
        try:
            if holder.setdefault(0, token) is not token and not self._turn.take(token, math.inf):
                raise RuntimeError("this iterator is already running: it cannot be called inside")
            batch, position = self._prepare()
            self._progress.position, self._phase = position, _READY
            return batch
        finally:
            if 0 in holder and holder[0] is token:
                del holder[0]

    def _prepare(self) -> tuple[Any, Position]:
        """The next batch, and the position after it."""
        asked = perf_counter()
        if self._pid != lifecycle.registry.pid and self._config.job.num_workers:
            raise RuntimeError("this iterator is the parent process's: call iter(loader) here")
        if self._phase is not _READY:
            self._recover()
        self._phase = _BUSY
        if self._failed:  # only now, so that a state saved on the way out loads that batch again
            self._progress.position, self._failed = self._failed, None
        try:
            found = self._find_next(asked)
        except (CheckpointError, DisagreementError, WorkerError):
            self._end(IteratorPhase.ENDED, healthy=False)
            raise
        if found is None:
            self._account(asked)
            self._stop()
        result, position = found
        if result.status != _BATCH:
            self._fail(result, position)
        self._skipped, self._upcoming = None, []
        self._counters.add_batch(result, asked, self._account(asked))
        return result.value, position

    def _find_next(self, asked: float) -> tuple[Result, Position] | None:
        """The next batch or error, from the first of the upcoming epochs that has any."""
        while self._phase is _BUSY and (self._dispatcher or self._upcoming):
            dispatcher = self._dispatcher or self._begin(self._upcoming.pop(0))
            progress, result = self._progress, dispatcher.take(asked)
            if dispatcher.is_cut_off:
                self._end(IteratorPhase.CLOSED, healthy=False)
                break
            position = progress.position
            if result is None and self._even:
                dispatcher.release(healthy=True)
                self._turn.doing = Doing.WAITING
                if padding := self._even.pad(position.batches + 1):
                    self._counters.padded += 1
                    return padding, position._replace(batches=position.batches + 1)
            if result is None or self._is_past_its_end(result):
                progress.position = position._replace(standing=Standing.FINISHED)
                self._let_go(healthy=result is None)
                continue
            if result.notes:
                self._heed(result.notes)
            is_replayed = type(position) is StreamPosition and position.to_discard > 0
            position = dispatcher.source.after(position, result)
            if dispatcher.scheduler.done and result.status != Status.FATAL:
                position = position._replace(standing=Standing.FINISHED)
                dispatcher.release(healthy=True)  # some callers never ask beyond the last batch
            if self._even:  # the epoch ends only when it does on all ranks
                position = position._replace(standing=Standing.OPEN)
                if result.status == _BATCH and not is_replayed:
                    self._even.count(result, position.batches)
            if self._planner.history.latest is not progress:
                self._planner.make_latest(progress)
            if result.status >= _ERROR or (result.status == _BATCH and not is_replayed):
                return result, position
            progress.position = position
        return None

    def _is_past_its_end(self, result: Result) -> bool:
        """A saved epoch that was probably complete may be left if it cannot be replayed."""
        is_refusal = result.status >= _ERROR and isinstance(result.value, CheckpointError)
        return is_refusal and self._was_at_length and bool(self._upcoming)

    def _begin(self, progress: Progress | None, *, interrupted: bool = False) -> Dispatcher:
        self._was_at_length = bool(progress and progress.position.standing == Standing.AT_LENGTH)
        if progress is not None:
            progress.position = progress.position._replace(standing=Standing.OPEN)
            self._skipped = None if progress.position.batches else self._skipped
        plan = self._planner.begin(self._config, progress)
        self._progress = plan.progress
        config = self._config
        if config.even_ranks and not interrupted and (ranks := ranks_of(config))[1] > 1:
            batches = plan.progress.position.batches
            self._even = EvenPass(config.even_ranks, ranks, batches, config.timeout, config.device)
        dispatcher = Dispatcher(self._planner, self._config, plan, self._turn)
        release = functools.partial(_release, weakref.ref(dispatcher))
        self._dispatcher, self._close_dispatcher = dispatcher, call_when_dropped(self, release)
        try:
            dispatcher.start(interrupted=interrupted)
        except BaseException:
            dispatcher.close(healthy=False)
            raise
        return dispatcher

    def _recover(self) -> None:
        """Go on after an interrupt, or say why this iterator gives nothing."""
        dispatcher = self._dispatcher
        if self._phase is _BUSY and dispatcher and self._turn.doing is Doing.WAITING:
            return
        if self._phase is _BUSY and dispatcher and dispatcher.source.predictable:
            dispatcher.close(healthy=False)
            self._begin(self._progress, interrupted=True)
            return
        self._end(IteratorPhase.LOST, healthy=False)
        self._stop()

    def _stop(self) -> NoReturn:
        skipped, self._skipped = self._skipped, None
        self._end(IteratorPhase.ENDED, healthy=True)
        if self._phase is not IteratorPhase.ENDED:
            if lifecycle.registry.exiting and threading.current_thread().daemon:
                raise SystemExit  # ends the thread in silence
            raise RuntimeError(
                f"this iterator {self._phase.value} in mid-epoch: call iter(loader) again. To go "
                "on with this epoch, first call loader.load_state_dict(loader.state_dict())."
            )
        if skipped:
            raise RuntimeError(
                f"all {len(skipped)} samples of the epoch failed and were skipped. "
                f"The first was {skipped[0]}"
            )
        if skipped is not None and self._dropped:
            raise RuntimeError(
                f"drop_last has left out all {self._dropped} items that this loader had in the "
                "epoch, since no worker had enough for a batch. Use fewer workers or smaller "
                "batches, or even_ranks=True if only some ranks have too few."
            )
        raise StopIteration

    def _fail(self, result: Result, position: Position) -> NoReturn:
        try:
            if result.status == Status.FATAL:
                self._skipped = None
                self._end(IteratorPhase.ENDED, healthy=False)
            else:
                self._failed, self._phase = position, _READY
            raise result.value
        finally:
            result.value = None  # its traceback holds this frame

    def _heed(self, notes: Notes) -> None:
        for sample in notes.skipped:
            logger.warning("skipped %s", sample)
        self._counters.skipped += len(notes.skipped)
        self._dropped += notes.dropped
        if self._skipped is not None:
            self._skipped += notes.skipped
        for advice in set(notes.advice) - self._planner.said:
            self._planner.said.add(advice)
            logger.warning("%s", advice)

    def _account(self, asked: float) -> float:
        now, counters = perf_counter(), self._counters
        counters.waited += now - asked
        counters.elapsed += now - self._clock
        self._clock = now
        return now

    def _let_go(self, *, healthy: bool) -> None:
        if self._dispatcher:
            self._dispatcher.close(healthy=healthy)
            self._close_dispatcher()  # so that no code has to run when this object dies
            self._dispatcher = None

    def _end(self, phase: IteratorPhase, *, healthy: bool) -> None:
        if self._phase in (_READY, _BUSY):
            self._phase = phase
        self._even = None
        self._let_go(healthy=healthy)

    def spare_workers(self) -> None:
        """A traceback keeps an interrupted iterator alive. If it goes on, it gets new workers."""
        if self._phase is _BUSY and self._pid == os.getpid() and not self._config.job.stream:
            with self._turn.attempt() as is_free:
                if is_free and self._dispatcher:
                    self._dispatcher.release(healthy=True)

    def close(self) -> None:
        dispatcher = self._dispatcher
        if self._pid != os.getpid() or not (dispatcher or self._upcoming):
            return
        with self._turn.attempt() as is_free:
            if is_free:
                is_over = dispatcher and self._progress.position.standing == Standing.FINISHED
                phase = IteratorPhase.ENDED if is_over else IteratorPhase.CLOSED
                self._end(phase, healthy=self._phase is _READY)
            elif dispatcher:  # a signal handler, or another thread, is in `next`
                dispatcher.cut_off()
                # That ends the iterator. It may be deep in the user's code, so do not insist.
                with self._turn.attempt(1.6 * bool(self._config.job.num_workers)):
                    pass

    def worker_pids(self) -> list[int]:
        return self._dispatcher.worker_pids() if self._dispatcher else []

    def __len__(self) -> int:
        return self._config.length()

    def __reduce__(self) -> Any:
        raise TypeError("an iterator cannot be pickled: save loader.state_dict() instead")


def _release(reference: weakref.ref[Dispatcher]) -> None:
    if dispatcher := reference():
        dispatcher.close(healthy=True)
