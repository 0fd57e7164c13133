"""Hiring workers for a pass, and keeping persistent ones between passes."""

import os
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from dataloader.engine import lifecycle
from dataloader.engine.epoch_sync import CannotSendError, EpochSync
from dataloader.engine.inline import InlineExecutor
from dataloader.engine.messages import Executor, Job, Updates
from dataloader.seeding.search import Survey, survey
from shm.pickling import number_classes

MakeExecutor = Callable[[Job, Survey], Executor]


class User(Protocol):
    def give_up_workers(self) -> bool: ...
    def close(self) -> None: ...


class Team:
    """An executor, and what is known of the job that its workers got."""

    def __init__(self, job: Job, make_executor: MakeExecutor, persistent: bool) -> None:
        self.job, self.persistent, self.pid = job, persistent, os.getpid()
        found = Survey()
        if job.seeded or job.stream:
            found = survey(job.roots(), shallow=not job.seeded)
            job.catalog.update(found, scan=job.num_workers > 0 and job.reseed)
        per_worker = job.worker_init_fn is not None or "get_worker_info" in found.names
        self.by_worker = per_worker or not (job.reseed and job.catalog.all_follow_batches())
        """Whether it matters which worker gets a batch."""
        self.has_set_epoch = bool(found.epoch_parts)
        self.set_by_hook: set[tuple[str, str]] = set()
        self.updates: Updates | None = None
        """What workers that were already running have missed."""
        found.seen = {}
        job.class_numbers.update(number_classes(found.classes))
        self.executor = make_executor(job, found) if job.num_workers else InlineExecutor(job, found)
        self._sync = EpochSync(found, self.executor.shares_memory) if persistent else None
        self.user: weakref.ref[User] | None = None
        lifecycle.registry.add(self.executor)

    def catch_up(self, announce: int | None) -> bool:
        """False if only new workers can get what has changed since the last pass."""
        assert self._sync is not None
        try:
            attributes, has_generators = self._sync.changes(self.set_by_hook)
        except CannotSendError:
            return False
        catalog = self.job.catalog
        self.updates = Updates(announce, attributes, catalog.changes())
        if has_generators:
            catalog.update(survey(self.job.roots()), scan=False)
        return True

    def does(self, job: Job) -> bool:
        same = all(ours is job.roots()[name] for name, ours in self.job.roots().items())
        options = "num_workers", "threads", "skip_errors", "batch_size", "drop_last"
        return same and all(getattr(job, name) == getattr(self.job, name) for name in options)


class Crew:
    def __init__(self) -> None:
        self._kept: Team | None = None
        self.users: weakref.WeakSet[User] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return Crew, ()

    def hire(
        self, job: Job, make_executor: MakeExecutor, user: User | None, announce: int | None
    ) -> Team:
        """Only a team for a `user` is kept."""
        persistent = job.persistent and user is not None
        team = self._claim(job, announce) if persistent else None
        if team is None:
            team = Team(job, make_executor, persistent)
            if persistent:
                self._kept = team
        team.user = weakref.ref(user) if user else None
        return team

    def _claim(self, job: Job, announce: int | None) -> Team | None:
        if (team := self._kept) is None or team.pid != os.getpid():
            return None
        user = team.user() if team.user else None
        # An abandoned iterator is often still referenced. If not abandoned, it hires again.
        free = user is None or user.give_up_workers()
        fits = free and self._kept is team and team.does(job) and not lifecycle.registry.exiting
        if fits and team.catch_up(announce):
            return team
        self._kept = None
        if free:
            team.executor.close()
        return None

    def release(self, team: Team, *, healthy: bool) -> None:
        team.user = None
        if team is self._kept and healthy and not lifecycle.registry.exiting:
            team.executor.rest()
            return
        if team is self._kept:
            self._kept = None
        team.executor.close()

    def close(self) -> None:
        for user in list(self.users):
            user.close()
        team, self._kept = self._kept, None
        if team is not None and team.pid == os.getpid():
            team.executor.close()
