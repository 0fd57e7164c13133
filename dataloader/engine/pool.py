"""The pool of workers: an executor, and what is known of the job that its workers got."""

import os
import weakref
from collections.abc import Callable
from dataclasses import replace

from dataloader.data.chunks.chunking import Chunking
from dataloader.engine import lifecycle
from dataloader.engine.turn import Doing, Turn
from dataloader.executors.inline import InlineExecutor
from dataloader.executors.protocol import Executor
from dataloader.inspection.reach import Reach
from dataloader.worker.epoch_sync import CannotSendError, EpochSync, Slot
from dataloader.worker.messages import Job, Updates
from shm.pickling import number_classes
from shm.shared_file import SharedFile

_SAME = "num_workers", "threads", "skip_errors", "reseed", "batch_size", "drop_last"


class WorkerPool:
    """One iterator at a time uses it. A persistent pool is then kept for the next."""

    def __init__(
        self, job: Job, make_executor: Callable[[Job, Reach], Executor], user: Turn, *, kept: bool
    ) -> None:
        if Chunking.of(job.dataset):
            job = replace(job, chunk_memory=SharedFile())
        self.job, self.kept, self._pid = job, kept, os.getpid()
        reach = Reach()
        if job.seeded or job.stream:
            reach = job.reach(shallow=not job.seeded)
            job.catalog.update(reach, scan=job.num_workers > 0 and job.reseed)
        per_worker = job.worker_init_fn is not None or "get_worker_info" in reach.names
        self.by_worker = per_worker or not (job.reseed and job.catalog.all_follow_batches())
        """Whether it matters which worker gets a batch."""
        self.has_set_epoch = bool(parts := reach.having("set_epoch"))
        self.set_by_hook: set[Slot] = set()
        self.updates: Updates | None = None
        """What the workers have missed since their last epoch. None for new ones."""
        job.class_numbers.update(number_classes(reach.classes))
        self.executor = (make_executor if job.num_workers else InlineExecutor)(job, reach)
        self._sync = EpochSync(parts, self.executor.shares_memory) if kept else None
        self._user: Callable[[], Turn | None] = weakref.ref(user)
        lifecycle.registry.add(self.executor)

    def serves(self, user: Turn) -> bool:
        return self._user() is user

    def pass_to(self, user: Turn, job: Job, announce: int | None) -> bool:
        """Hand kept workers to a new iterator. If they cannot serve it, they are no longer kept."""
        if not (self.kept and self._pid == os.getpid() and self._take_from_user(user)):
            self.kept = False
        elif not self._catch_up(job, announce):
            self.release(user, healthy=False)
        return self.kept

    def _take_from_user(self, new_user: Turn) -> bool:
        """An abandoned iterator is often still referenced. If it goes on, it gets other workers."""
        if (user := self._user()) is None:
            self._user = weakref.ref(new_user)
            return True
        if self.job.stream:  # its place is in its workers
            return False
        with user.attempt() as is_free:
            if not is_free or user.doing is Doing.WORKING:
                return False
            self._user = weakref.ref(new_user)
            return True

    def _catch_up(self, job: Job, announce: int | None) -> bool:
        assert self._sync is not None
        same = all(ours is job.roots()[name] for name, ours in self.job.roots().items())
        if not same or any(getattr(job, name) != getattr(self.job, name) for name in _SAME):
            return False
        try:
            attributes, has_generators = self._sync.changes(self.set_by_hook)
        except CannotSendError:
            return False
        self.updates = Updates(announce, attributes, job.catalog.changes())
        if has_generators:
            job.catalog.update(job.reach(), scan=False)
        return not lifecycle.registry.exiting

    def release(self, user: Turn, *, healthy: bool) -> None:
        if self.serves(user) and self._pid == os.getpid():
            is_kept, self.kept = self.kept and healthy and not lifecycle.registry.exiting, False
            if is_kept:
                self.executor.rest()
                self.kept, self._user = True, lambda: None
            else:
                self.executor.close()

    def close(self) -> None:
        self.kept = False
        if self._pid == os.getpid() and self._user() is None:
            self.executor.close()
