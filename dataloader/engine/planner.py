"""What lasts from one epoch to the next: the history, the seeds and the persistent workers."""

import contextlib
import functools
from dataclasses import replace
from typing import NamedTuple, Protocol

from dataloader.data.datasets import call_set_epoch, torch_data
from dataloader.engine import lifecycle, regrouping, tasks
from dataloader.engine.config import Config
from dataloader.engine.counters import Counters
from dataloader.engine.layout import first_states, layout_of, layout_of_version_1, length_of
from dataloader.engine.pool import WorkerPool
from dataloader.engine.sources.base import StreamSource, TaskSource
from dataloader.engine.sources.stock import is_stock, unbatch
from dataloader.engine.turn import Turn
from dataloader.engine.vetting import Findings
from dataloader.executors.processes.executor import ProcessExecutor
from dataloader.resume import fitting, format
from dataloader.resume.own_state import own_state
from dataloader.resume.position import (
    History,
    IndexPosition,
    Leftovers,
    Progress,
    ReaderPosition,
    Standing,
    StreamPosition,
    Upcoming,
)
from dataloader.seeding.catalog import Catalog
from dataloader.seeding.generators import draw_seed, global_rngs
from dataloader.seeding.seeds import derive, epoch_step
from dataloader.worker.managed import ManagedStream
from dataloader.worker.messages import Epoch
from shm.forks import RLock
from shm.weak import WeakList


class Plan(NamedTuple):
    """One epoch, ready to run."""

    progress: Progress
    source: TaskSource
    epoch: Epoch
    is_live: bool
    """Whether workers that live on are still as the epoch before left them."""


class LiveIterator(lifecycle.Closable, Protocol):
    def spare_workers(self) -> None: ...


class Planner:
    def __init__(self, seed: int | None) -> None:
        self.history = History(seed)
        self.catalog, self.findings, self.counters = Catalog(), Findings(), Counters()
        self.said: set[str] = set()
        """What the loader has told the user already, so that it says each thing once."""
        self._first_states: dict[str, str] = {}  # this rank's, whatever is loaded later
        self._announce: int | None = None  # an epoch that `set_epoch` has given since the last pass
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.iterators: WeakList[LiveIterator] = WeakList()
        self._kept: WorkerPool | None = None
        self._length: tuple[Progress | None, int | None] = None, None  # users' code may be slow
        self._lock = RLock()
        lifecycle.after_fork.add(self)

    def renew_lock(self) -> None:
        self._lock = RLock()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | dict.fromkeys(("iterators", "_kept", "_lock"))

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def set_epoch(self, config: Config, epoch: int) -> None:
        self._announce_epoch(config, epoch)
        self.history = self.history.choose(epoch)

    def _announce_epoch(self, config: Config, epoch: int) -> None:
        seen: set[int] = set()
        for part in (config.index_sampler, config.job.dataset):
            call_set_epoch(part, epoch, seen)
        self._announce = epoch

    def snapshot(self, config: Config) -> History:
        """The history as it is now. It is cheap, and later batches leave it as it is."""
        self.ensure_seed(config)
        history = self.history
        if history.loaded:
            return history
        if (latest := history.latest) is not None:
            if self._length[0] is not latest and not latest.refitted:
                self._length = latest, length_of(config.length)
            latest = Progress(**vars(latest))
            position, latest.pending = latest.position, None if latest.recording else latest.pending
            is_at_length = position.batches == self._length[1] and not latest.refitted
            if position.standing == Standing.OPEN and is_at_length:
                latest.position = position._replace(standing=Standing.AT_LENGTH)
        layout = history.layout or layout_of(config)
        if layout.world_size > 1:  # the user may restore these along with the state
            last_states = {name: rng.fingerprint() for name, rng in global_rngs().items()}
            history = history._replace(last_states=last_states)
        return history._replace(latest=latest, layout=layout, origins=self.catalog.origins or None)

    def save(self, config: Config) -> format.Saved:
        return format.save(self.snapshot(config))

    def load(self, config: Config, state: object) -> None:
        job, layout = config.job, layout_of(config)
        layout_v1 = functools.cache(functools.partial(layout_of_version_1, config))

        def read(saved: object) -> History:
            return _with_released_seeds(config, format.load(saved, layout, layout_v1))

        if isinstance(state, list | tuple):
            history = regrouping.from_all_ranks(list(map(read, state)), config, layout)
        else:
            history = regrouping.from_one_rank(read(state), config, layout)
        source = job.dataset if job.stream else unbatch(config)[0]
        lives_on = not job.stream or job.persistent or not job.num_workers
        if lives_on and not hasattr(source, "set_epoch"):
            fitting.check_carried_state(history, layout)
        fitted = self._fit(config, history)
        latest = fitted.latest
        if latest and not config.job.stream and latest.position.standing == Standing.FINISHED:
            tasks.wind_through(config, self.epoch_generator(config), latest)
        self.close_workers()
        # Fitting waits for `iter()`, unless the states that are saved next would not form a list.
        is_new_world = history.layout and history.layout.world_size != layout.world_size
        self.history = fitted if layout.pipe and is_new_world else history
        self.catalog.load(fitted.origins or {}, config.job.reach(shallow=True))
        if history.chosen is not None:
            self._announce_epoch(config, history.chosen)
        tasks.restore_next_pass(config, fitted)

    def _fit(self, config: Config, history: History) -> History:
        theirs, ours = history.first_states, functools.cache(lambda: first_states(config))

        def is_common(name: str) -> bool:
            if theirs is None or tasks.is_kept_in_step(config):  # only one's own is sure to be safe
                return not (config.job.stream or is_stock(config)) or name.endswith(".epoch")
            then = {theirs.get(name), (history.last_states or {}).get(name)} - {None}
            return not then or bool(then & {ours().get(name), self._first_states.get(name)})

        layout = layout_of(config)
        fitted = fitting.fit(regrouping.from_one_rank(history, config, layout), layout, is_common)
        return fitted if fitted.seed == history.seed else fitted._replace(seed=config.seed)

    def upcoming(self, config: Config) -> list[Progress | None]:
        """The epochs that `iter()` tries in turn, until one has a batch. None is a new one."""
        history = self.history
        if not history.loaded or history.latest is None or history.upcoming == Upcoming.NEXT:
            return [None]
        fitted = self._fit(config, history)
        assert fitted.latest is not None and fitted.layout is not None
        rest = [] if fitted.latest.position.standing == Standing.FINISHED else [fitted.latest]
        # One rank's share may be used up before the epoch is.
        is_all = fitted.upcoming == Upcoming.ONLY_REST or (rest and fitted.layout.distributed)
        return [*rest] if is_all else [*rest, None]

    def begin(self, config: Config, progress: Progress | None) -> Plan:
        """Make `progress`, or a new epoch, the latest."""
        with self._lock:
            history, layout = self.history, layout_of(config)
            is_live = not history.loaded and progress is None
            history = self._fit(config, history) if history.loaded else history
            if layout.world_size > 1:
                self._first_states = self._first_states or first_states(config)
                history = history._replace(first_states=history.first_states or self._first_states)
            if progress is None:
                progress = self._new_epoch(config, history)
                history = history._replace(next_epoch=history.next_epoch + 1)
            elif progress.position.batches:
                self.catalog.keep_origins()
            self.history = history._replace(
                latest=progress, layout=layout, upcoming=Upcoming.REST_OR_NEXT, loaded=False
            )
            self.ensure_seed(config)
            source, epoch = self.open(config, progress)
            source.note_generators()
            return Plan(progress, source, epoch, is_live)

    def make_latest(self, progress: Progress) -> None:
        """Of two live iterators, `state_dict()` describes the one that has delivered last."""
        with self._lock:
            self.history = self.history._replace(latest=progress)

    def _new_epoch(self, config: Config, history: History) -> Progress:
        job, before = config.job, history.latest and history.latest.position
        if not job.stream:
            return Progress(history.next_epoch, IndexPosition())
        left = [Leftovers()] * (job.num_workers or 1)
        if isinstance(before, StreamPosition) and (job.persistent or not job.num_workers):
            left = [*(reader.leftovers() for reader in before.readers), *left][: len(left)]
        # In the caller, an interrupt in the very first batch would leave the stream further on.
        is_first = not (before or job.num_workers or hasattr(job.dataset, "set_epoch"))
        state = own_state(job.dataset, None) if is_first else None
        position = StreamPosition(tuple(ReaderPosition(state=state, before=one) for one in left))
        return Progress(history.next_epoch, position)

    def ensure_seed(self, config: Config) -> None:
        if self.history.seed is None and not self.history.loaded:
            self.history = self.history._replace(seed=draw_seed(config.generator))

    def epoch_generator(self, config: Config) -> object:
        """The generator that each epoch draws from, if any does."""
        return None

    def open(self, config: Config, progress: Progress) -> tuple[TaskSource, Epoch]:
        """An epoch's tasks and its seeds."""
        assert self.history.seed is not None
        source = self.source(config, progress)
        return source, self.epoch(config, progress, self.history.seed, progress.epoch)

    def source(self, config: Config, progress: Progress) -> TaskSource:
        if isinstance(position := progress.position, IndexPosition):
            seed = self.history.seed
            seed = None if seed is None else derive("order", seed, progress.epoch)
            return tasks.open_source(config, seed, self.epoch_generator(config), progress)
        if not isinstance(pipe := config.job.dataset, ManagedStream):
            return StreamSource(position.turn, predictable=False)
        if (rest := pipe.announce_pass()) and not (position.batches or progress.refitted):
            progress.rest = rest
        return StreamSource(position.turn, predictable=pipe.survives_a_crash())

    def epoch(self, config: Config, progress: Progress, seed: int, count: int) -> Epoch:
        """`count` tells this epoch from the others that have the same `seed`."""
        layout, torch = self.history.layout, torch_data.get()
        assert layout is not None
        shared_seed, pipe_seed = _pipe_seeds(config, self.history, progress, seed, count)
        if layout.pipe:  # other layouts could not work them out
            progress.shared_seed, progress.pipe_seed = shared_seed, pipe_seed
        return Epoch(
            number=progress.epoch,
            chosen=self.history.chosen,
            seed=derive(seed, progress.skipped),  # a new world counts its batches from 0 again
            step=epoch_step(count),
            base_seed=derive(seed, count, layout.rank),
            shared_seed=shared_seed,
            pipe_seed=pipe_seed,
            lineages={key: origins for origins, keys in progress.lineages for key in keys},
            rank=layout.rank,
            world_size=layout.world_size,
            shuffle=config.shuffle,
            rest=progress.rest,
            released=progress.released,
            torch_ranks=(torch and torch.ranks()) or (0, 1),
        )

    def pool_for(self, config: Config, user: Turn, *, may_keep: bool) -> WorkerPool:
        """The persistent workers if they are free and fit, and else new ones."""
        keeps = may_keep and config.job.persistent
        local = functools.partial(ProcessExecutor, context=config.context)
        with self._lock:
            announce, self._announce = self._announce, None
            if keeps and self._kept and self._kept.pass_to(user, config.job, announce):
                return self._kept
            make_executor = config.backend.make_executor if config.backend else local
            pool = WorkerPool(config.job, make_executor, user, kept=keeps)
            self._kept = pool if keeps else self._kept
            return pool

    def retire_workers(self) -> None:
        """The persistent workers end now, or else with the iterator that is using them."""
        kept, self._kept = self._kept, None
        if kept:
            kept.close()

    def close_workers(self) -> None:
        with contextlib.ExitStack() as stack:
            kept, self._kept = self._kept, None
            for part in [*filter(None, [kept]), *self.iterators]:  # in reverse order
                stack.callback(part.close)

    def worker_pids(self) -> list[int]:
        """Of the persistent workers."""
        return self._kept.executor.pids() if self._kept and self._kept.kept else []

    def close(self) -> None:
        self.close_workers()


def _pipe_seeds(
    config: Config, history: History, progress: Progress, seed: int, count: int
) -> tuple[int, tuple[int, int]]:
    """Those that the epoch began with, for the steps before and after the split."""
    is_alone = history.layout is not None and history.layout.world_size == 1
    # Only what the user has said is sure to be the same on all ranks.
    shared = derive(seed, count) if is_alone else derive(config.seed or 0, history.chosen or 0)
    is_known = is_alone or config.seed is not None or progress.released
    own = (
        (derive(seed, progress.skipped), count) if is_known else (progress.skipped, progress.epoch)
    )
    return (
        shared if progress.shared_seed is None else progress.shared_seed,
        progress.pipe_seed or own,
    )


def _with_released_seeds(config: Config, history: History) -> History:
    """Version 1 did not record a pipe's seeds."""
    progress, is_pipe = history.latest, history.layout and history.layout.pipe
    if not (is_pipe and progress and progress.released) or progress.refitted:
        return history
    is_drawn = history.seed is None  # for each epoch, as under torch
    seed = (progress.seed if is_drawn else history.seed) or 0
    count = 0 if is_drawn and not config.job.persistent else progress.epoch
    shared_seed, pipe_seed = _pipe_seeds(config, history, progress, seed, count)
    return history._replace(latest=replace(progress, shared_seed=shared_seed, pipe_seed=pipe_seed))
