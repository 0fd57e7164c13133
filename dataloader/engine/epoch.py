"""One pass over the dataset: it delivers results, counts them as progress, and ends."""

import logging
import os
import sys
import threading
from collections.abc import Callable

from dataloader.engine import lifecycle
from dataloader.engine.dispatch import Dispatcher
from dataloader.engine.messages import Notes, Result, Status
from dataloader.engine.plan import Plan, Stage
from dataloader.errors import WorkerTimeoutError

logger = logging.getLogger("dataloader")

_BATCH, _ERROR = int(Status.BATCH), int(Status.ERROR)


class Pass:
    _ended: str | None = ""
    """None while it runs. Then how it was cut short, or "" if nobody need be told."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._pid = plan, os.getpid()
        self._lock = threading.RLock()
        self._stage: Stage | None = None
        self._failed: Result | None = None
        self._skipped: list[str] = []  # until a batch has been delivered
        self._has_delivered = plan.progress.batches > 0
        self._requests = plan.progress.batches + plan.prefetch_factor * plan.job.num_workers
        self._dispatcher = Dispatcher(plan, self)
        self._ended = None
        plan.crew.users.add(self)
        lifecycle.registry.passes.add(self)
        try:
            if plan.job.num_workers:
                self._dispatcher.deal()
                plan.source.reach(self._requests)
            if plan.make_stage:  # after the workers, which should not be forked from among threads
                self._stage = plan.make_stage()
                lifecycle.registry.stages.add(self._stage)
        except BaseException:
            self.close()
            raise

    def next(self, asked: float) -> Result | None:
        """The next batch, or None at the end."""
        if self._plan.job.num_workers and self._pid != lifecycle.registry.pid:
            raise RuntimeError("this iterator is the parent process's: call iter(loader) here")
        with self._lock:
            if self._failed:  # only now, so that a state saved on the way out loads it again
                self._commit(self._failed)
                self._failed = None
            try:
                result = self._advance(asked)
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
                result.value = None  # its traceback holds this frame

    def _advance(self, asked: float) -> Result | None:
        """The next batch or error."""
        dispatcher, plan = self._dispatcher, self._plan
        while self._ended is None:
            result = dispatcher.take(asked)
            if dispatcher.dismissed:
                self._end("was closed")
                break
            self._requests += 1
            plan.source.reach(self._requests)
            if result is None:
                self._complete()
                break
            if result.notes:
                self._heed(result.notes)
            if self._stage and result.status == _BATCH:
                self._stage.prepare([result, *dispatcher.scheduler.upcoming(2)])
                self._stage.finish(result)
            if result.status >= _ERROR:
                return result
            self._commit(result)
            if result.status == _BATCH:
                self._has_delivered = True
                if not plan.progress.to_discard:
                    return result
                plan.progress.to_discard -= 1
        if self._ended and lifecycle.registry.exiting and threading.current_thread().daemon:
            raise SystemExit  # ends the thread in silence
        if self._ended:
            raise RuntimeError(f"this iterator {self._ended} in mid-epoch: call iter(loader) again")
        return None

    def _commit(self, result: Result) -> None:
        progress = self._plan.progress
        progress.commit(result)
        self._plan.on_delivery(progress)
        if self._dispatcher.scheduler.done:  # some callers never ask beyond the last batch
            progress.finished = True
            self._dispatcher.release()

    def _heed(self, notes: Notes) -> None:
        for sample in notes.skipped:
            logger.warning("skipped %s", sample)
        self._plan.counters.skipped += len(notes.skipped)
        if not self._has_delivered:
            self._skipped += notes.skipped
        for advice in set(notes.advice) - self._plan.said:
            self._plan.said.add(advice)
            logger.warning("%s", advice)

    def _complete(self) -> None:
        self._plan.progress.finished = True
        self._end("")
        if self._skipped and not self._has_delivered:
            raise RuntimeError(
                f"all {len(self._skipped)} samples of the epoch failed and were skipped. "
                f"The first was {self._skipped[0]}"
            )

    def give_up_workers(self) -> bool:
        """Let a newer pass have them. A stream cannot, since its place is in the workers."""
        if self._plan.job.stream or not self._lock.acquire(blocking=False):
            return False
        try:
            self._dispatcher.release()
        finally:
            self._lock.release()
        return True

    def _end(self, reason: str, *, healthy: bool = True) -> None:
        self._ended = reason if self._ended is None else self._ended
        if self._stage:
            self._stage.close()
        self._dispatcher.healthy &= healthy
        self._dispatcher.release()
        self._dispatcher.scheduler.clear()

    def close(self) -> None:
        if self._pid != os.getpid() or self._ended is not None:
            return
        if not self._lock.acquire(blocking=False):  # another thread is waiting for a batch
            self._dispatcher.dismiss()
            # That thread ends the pass. It may be deep in the user's code, so do not insist.
            if self._plan.job.num_workers and self._lock.acquire(timeout=1.6):
                self._lock.release()
            return
        try:
            self._dispatcher.dismissed = True  # in case this is a signal handler inside `next`
            self._end("" if self._plan.progress.finished else "was closed")
        finally:
            self._lock.release()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._ended is None and not finalizing():
            self.close()
