"""An epoch's tasks, from where a saved position left off."""

import collections
import copy
import itertools
import pickle
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dataloader.data.datasets import plain, torch_data, with_torchs
from dataloader.data.orders import BLOCK, Order, Share
from dataloader.data.ranks import DistributedSampler
from dataloader.data.samplers import ArraySampler, BatchSampler, batched, count_batches, pull_from
from dataloader.engine.config import Config
from dataloader.errors import CheckpointError
from dataloader.inspection import objects
from dataloader.inspection.digest import digest
from dataloader.inspection.reach import walk_from
from dataloader.resume import checksums_v1
from dataloader.resume.own_state import is_stateful, own_state
from dataloader.resume.position import (
    IndexPosition,
    Position,
    Progress,
    SamplerPosition,
    Standing,
    StreamPosition,
)
from dataloader.resume.recording import GeneratorRecorder, pass_counters
from dataloader.resume.replay import replay
from dataloader.seeding.catalog import FEW, held_in
from dataloader.seeding.generators import Rng, global_rngs, require_rng
from dataloader.worker.messages import Result, Task

_new_tuple = tuple.__new__  # a named tuple's constructor takes twice as long


class TaskSource:
    """Yields tasks. It calls a user's sampler at the same moments as torch does."""

    predictable = False
    """Whether it may be read far ahead, or made again. A user's code may react to training."""
    tasks: Iterator[Task]

    def after(self, position: Position, result: Result) -> Position:
        """The position once `result` has been delivered."""
        raise NotImplementedError

    def earlier(self) -> Iterable[Task]:
        """The tasks that were delivered before resuming, if the dataset may need them again."""
        return ()

    def again(self) -> Iterator[Task] | None:
        """The tasks from their start, if they can be made again."""
        return None

    def note_generators(self) -> None:
        """For a state that is saved before the sampler has made its order."""

    def reach(self, requests: int) -> None:
        """Told how many batches torch would have asked the sampler for by now."""


class StreamSource(TaskSource):
    def __init__(self, first: int, *, predictable: bool) -> None:
        self.predictable, self._first = predictable, first
        self.tasks = self.again()

    def again(self) -> Iterator[Task]:
        return (Task(number, 0, None) for number in itertools.count(self._first))

    def after(self, position: Position, result: Result) -> Position:
        assert isinstance(position, StreamPosition)
        return position.after(result.worker, result.number, result.samples > 0, result.advance)


def unbatch(config: Config) -> tuple[Any, int | None, bool]:
    """The sampler inside a stock batch sampler, its batch size and its `drop_last`."""
    outer = config.index_sampler
    is_plain = any(objects.is_stock(outer, kind, "__iter__") for kind in with_torchs(BatchSampler))
    if config.job.batched and is_plain and not is_stateful(outer):
        return outer.sampler, int(outer.batch_size), outer.drop_last
    return outer, None, False


def share_of(sampler: object) -> Share | None:
    """For a stock distributed sampler."""
    if isinstance(sampler, DistributedSampler):
        return sampler.share() if _is_ours(sampler) else None
    return torch.share_of(sampler) if (torch := torch_data.get()) else None


def _is_ours(sampler: object) -> bool:
    return objects.is_stock(sampler, ArraySampler, "__iter__") and not is_stateful(sampler)


def is_stock(config: Config) -> bool:
    """Whether the epoch's order can be had as arrays."""
    (sampler, size, _), torch = unbatch(config), torch_data.get()
    is_known = _is_ours(sampler) or bool(torch and torch.is_stock_sampler(sampler))
    return is_known and bool(size or not config.job.batched)


def is_kept_in_step(config: Config) -> bool:
    """Accelerate gives its samplers the generator of rank 0 in each epoch."""
    samplers = config.index_sampler, getattr(config.index_sampler, "sampler", None)
    return any(objects.class_name(type(one)).startswith("accelerate.") for one in samplers)


def generators_of(config: Config, generator: object) -> dict[str, Rng]:
    """The sampler's, and `generator`, which is the loader's if it draws from one in each epoch."""
    sampler = unbatch(config)[0]
    if is_stock(config):
        own = {"sampler": getattr(sampler, "generator", None), "loader": generator}
        return {name: require_rng(one) for name, one in own.items() if one is not None}
    reach = walk_from({"sampler": sampler, "loader": generator}, shallow=True)
    return {held.path: held.rng for held in held_in(reach)[:FEW]} | pass_counters(reach)


def open_source(
    config: Config, seed: int | None, generator: object, progress: Progress
) -> TaskSource:
    held, watched = generators_of(config, generator), global_rngs()
    if stock := is_stock(config):  # torch's samplers seed themselves from its global generator
        is_ours = isinstance(unbatch(config)[0], ArraySampler)
        watched = {} if is_ours else {"torch": watched["torch"]}
    recorder = GeneratorRecorder(held, watched, progress.recording)
    if stock:
        return _ArraySource(config, progress, recorder, seed)
    return _SamplerSource(config, progress, recorder)


def wind_through(config: Config, generator: object, progress: Progress) -> None:
    """Leave a sampler as a finished epoch left it, if the next epoch's order depends on that."""
    position = progress.position
    assert isinstance(position, IndexPosition)
    held = any(path not in global_rngs() for step in progress.recording for path in step)
    if held or position.sampler.state:
        # It has nothing left to lose, so there is no need to check the replay.
        spent = replace(progress, position=position._replace(ahead=frozenset()), borrowed=True)
        source = open_source(config, None, generator, spent)
        collections.deque(source.tasks, maxlen=0)
        source.reach(sys.maxsize)


class _IndexSource(TaskSource):
    _total: int | None = None

    def __init__(self, config: Config, progress: Progress, recorder: GeneratorRecorder) -> None:
        assert isinstance(progress.position, IndexPosition)
        self._progress, self._start, self._recorder = progress, progress.position, recorder
        self._sampler, self._size, self._drop_last = unbatch(config)
        # Where a user's sampler stood after so many batches.
        self._positions: dict[int, SamplerPosition] = {}
        if progress.pending and not progress.recording:
            recorder.restore(progress.pending)

    def note_generators(self) -> None:
        self._progress.pending = self._recorder.snapshot() or None

    def after(self, position: Position, result: Result) -> Position:
        assert type(position) is IndexPosition
        batches, standing, ahead, sampler = position
        if result.number == batches and not ahead:
            batches += 1
        else:
            ahead |= {result.number}
            while batches in ahead and self._has_read(batches):
                batches += 1
            ahead = frozenset([number for number in ahead if number >= batches])
        standing = Standing.FINISHED if batches == self._total else standing
        if self._positions:
            passed = [number for number in self._positions if number <= batches]
            sampler = [sampler, *map(self._positions.pop, passed)][-1]
        return _new_tuple(IndexPosition, (batches, standing, ahead, sampler))

    def _has_read(self, number: int) -> bool:
        return True


class _ArraySource(_IndexSource):
    predictable = True

    def __init__(
        self, config: Config, progress: Progress, recorder: GeneratorRecorder, seed: int | None
    ) -> None:
        super().__init__(config, progress, recorder)
        self._seed, self._batch_size = seed, self._size or 1
        self._exhausted_at: int | None = None
        self.tasks = self._read()

    def _make_order(self) -> Order:
        sampler, progress = self._sampler, self._progress
        ours = isinstance(sampler, ArraySampler)
        if share := share_of(sampler):
            if progress.sampler_epoch is not None:
                sampler.epoch = progress.sampler_epoch
            progress.sampler_epoch = int(sampler.epoch)
            whole = sampler.whole_order() if ours else torch_data.require().whole_order(sampler)
            return share.deal(whole, progress.skipped)
        if isinstance(sampler, ArraySampler):
            return sampler.order(self._seed)
        return torch_data.require().order(sampler, self._seed)

    def _read(self) -> Iterator[Task]:
        progress, size = self._progress, self._batch_size
        has_own = progress.borrowed and getattr(self._sampler, "generator", None) is not None
        if has_own and progress.recording and "sampler" not in progress.recording[0]:
            for _ in range(progress.epoch):  # this rank's generator, as the earlier epochs left it
                self._make_order().on_exhausted()
            progress.recording.clear()
        with self._recorder.step():
            self._order = self._make_order()
        self._exhausted_at = self._order.length // size + 1
        self._total = count_batches(self._order.length, size, self._drop_last)
        yield from self._between(self._start.batches, self._total, self._start.ahead)

    def earlier(self) -> Iterable[Task]:
        yield from self._between(0, self._start.batches, frozenset())

    def _between(self, first: int, end: int, ahead: frozenset[int]) -> Iterator[Task]:
        size = self._batch_size
        per_block = max(BLOCK // size, 1)
        for start in range(first, end, per_block):
            block = self._order.batches(start, min(start + per_block, end), size)
            for number, indices in enumerate(block, start):
                if number not in ahead:
                    yield _new_tuple(Task, (number, number * size, indices, True))

    def reach(self, requests: int) -> None:
        if self._exhausted_at is not None and requests >= self._exhausted_at:
            self._exhausted_at = None
            self._order.on_exhausted()


class _SamplerSource(_IndexSource):
    def __init__(self, config: Config, progress: Progress, recorder: GeneratorRecorder) -> None:
        super().__init__(config, progress, recorder)
        self._batched, saved = config.job.batched, self._start.sampler
        self._states = saved.state and pickle.loads(saved.state)
        self._number, self._at = (
            (self._start.batches, saved) if self._states else (0, SamplerPosition())
        )
        self._replayed: list[Task] = []
        # A stock batch sampler is a generator: it calls `iter(sampler)` at its first batch.
        self._iterator = None if self._size else self._open()
        self.tasks = self._read()

    def _open(self) -> Iterator[Any]:
        sampler_state, iterator_state = self._states or (None, None)
        with self._recorder.step():
            if sampler_state is not None:
                with self._recorder.loading():
                    self._sampler.load_state_dict(sampler_state)
            elif not self._start.batches:
                self._at = SamplerPosition(state=own_state(self._sampler, None))
                self._progress.position = self._start._replace(sampler=self._at)
            iterator: Any = iter(self._sampler)
            if iterator_state is not None:
                with self._recorder.loading():
                    iterator.load_state_dict(iterator_state)
        return iterator  # type: ignore[no-any-return]

    def _read(self) -> Iterator[Task]:
        iterator = self._open() if self._iterator is None else self._iterator
        owners = self._sampler, None if iterator is self._sampler else iterator
        self._owners = owners if any(map(is_stateful, owners)) else ()
        items = pull_from(iterator)
        self._lists = batched(items, self._size, self._drop_last) if self._size else items
        is_replay = self._recorder.will_replay
        with self._recorder.step():
            if self._number < self._start.batches:
                replay(self._skip, self._start.batches, "the sampler")
                self._check_replay()
            task = None if is_replay else self._next()
        task = self._go_on() if is_replay else task
        while task is not None:
            self._positions[self._number] = self._at
            if task.number not in self._start.ahead:
                yield task
            task = self._go_on() if self._recorder.left_off else self._next()

    def _go_on(self) -> Task | None:
        with self._recorder.going_on():
            return self._next()

    def _next(self) -> Task | None:
        indices: Any
        for indices in self._lists:
            if self._batched and not hasattr(indices, "__len__"):
                indices = list(indices)
            elif type(indices) not in (int, str, tuple):  # the sampler may reuse it
                indices = indices.clone() if hasattr(indices, "clone") else copy.copy(indices)
            first, running, state = self._at
            count = len(indices) if self._batched else 1
            self._number += 1
            if count < (self._size or 0):
                self._total = self._number
            elif self._owners:
                state = own_state(*self._owners)
            add = checksums_v1.add_indices if self._progress.released else _add_indices
            self._at = SamplerPosition(first + count, add(indices, running), state)
            return Task(self._number - 1, first, indices)
        return None

    def _skip(self) -> None:
        if (task := self._next()) and self._progress.keeps_state:
            self._replayed.append(task)

    def _check_replay(self) -> None:
        if self._progress.borrowed:  # another rank's sampler gave other indices
            self._progress.position = self._start._replace(sampler=self._at)
            self._progress.borrowed = False
        elif self._at[:2] != self._start.sampler[:2]:
            raise CheckpointError(
                "cannot resume: the sampler gives other indices than it gave before the state was "
                "saved. Set its epoch and seed as they were, or give it state_dict and "
                "load_state_dict."
            )

    def earlier(self) -> Iterable[Task]:
        if len(self._replayed) < self._start.batches:
            raise CheckpointError(
                "cannot resume in mid-epoch: the dataset has to read the epoch's earlier samples "
                "again, and a sampler that resumes by its own state does not give them."
            )
        yield from self._replayed

    def _has_read(self, number: int) -> bool:
        return number + 1 in self._positions


def _add_indices(indices: Any, running: int) -> int:
    if type(indices) is list and indices and isinstance(indices[0], np.integer):
        indices = list(map(plain, indices))  # which is read ten times as fast
    return digest((running, digest(indices))) or 0
