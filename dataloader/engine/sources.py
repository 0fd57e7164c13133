"""An epoch's tasks, from where a saved position left off."""

import collections
import copy
import itertools
import pickle
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dataloader import released
from dataloader.bridge import torch_support
from dataloader.datasets import plain
from dataloader.distributed import DistributedSampler
from dataloader.engine.messages import Task
from dataloader.errors import CheckpointError
from dataloader.inspection.digest import digest
from dataloader.options import Options, index_sampler, is_batched
from dataloader.orders import BLOCK, Order, Share
from dataloader.progress import IndexProgress, Mark
from dataloader.replay import replay
from dataloader.samplers import ArraySampler, BatchSampler, batched, count_batches, pull_from
from dataloader.seeding.catalog import FEW, held_in
from dataloader.seeding.generators import Handle, global_handles, require_handle
from dataloader.seeding.search import survey
from dataloader.seeding.tape import Tape, pass_counters
from dataloader.streams import is_stateful, own_state


class Source:
    """Yields tasks. It calls a user's sampler at the same moments as torch does."""

    predictable = False
    """Whether it may be read far ahead. A user's code may react to training."""
    tasks: Iterator[Task]

    def earlier(self) -> Iterable[Task]:
        """The tasks that were delivered before resuming, if the dataset may need them again."""
        return ()

    def again(self) -> Iterator[Task] | None:
        """The tasks from their start, if they can be made again."""
        return None

    def reach(self, requests: int) -> None:
        """Told how many batches torch would have asked the sampler for by now."""


class StreamSource(Source):
    def __init__(self, first: int, predictable: bool) -> None:
        self.predictable, self._first = predictable, first
        self.tasks = self.again()

    def again(self) -> Iterator[Task]:
        return (Task(number, 0, None) for number in itertools.count(self._first))


def unbatch(loader: Options) -> tuple[Any, int | None, bool]:
    """The sampler inside a stock batch sampler, its batch size and its `drop_last`."""
    torch, outer = torch_support(), index_sampler(loader)
    stock = (BatchSampler, torch.DATA.BatchSampler) if torch else (BatchSampler,)
    method = getattr(type(outer), "__iter__", None)
    if (
        is_batched(loader)
        and any(method is kind.__iter__ for kind in stock)
        and not is_stateful(outer)
    ):
        return outer.sampler, int(outer.batch_size), outer.drop_last
    return outer, None, False


def share_of(sampler: Any) -> Share | None:
    """For a stock distributed sampler."""
    if isinstance(sampler, DistributedSampler):
        return sampler.share() if _is_stock(sampler) else None
    torch = torch_support()
    return torch and torch.share_of(sampler)  # type: ignore[no-any-return]


def _is_stock(sampler: Any) -> bool:
    if isinstance(sampler, ArraySampler):
        return type(sampler).__iter__ is ArraySampler.__iter__ and not is_stateful(sampler)
    torch = torch_support()
    return bool(torch and torch.is_stock_sampler(sampler))


def open_source(
    loader: Options, seed: int | None, generator: Any, progress: IndexProgress
) -> Source:
    """`generator` is the loader's, if it draws from one in each epoch."""
    sampler, batch_size, drop_last = unbatch(loader)
    if _is_stock(sampler) and (batch_size or not is_batched(loader)):
        own = {"sampler": getattr(sampler, "generator", None), "loader": generator}
        held = {name: require_handle(one) for name, one in own.items() if one is not None}
        # torch's samplers seed themselves from its global generator.
        watched = {} if isinstance(sampler, ArraySampler) else {"torch": global_handles()["torch"]}
        progress.tape = Tape(held, watched, progress.recording)
        return _ArraySource(sampler, batch_size or 1, drop_last, seed, progress)
    progress.tape = Tape(_held_by(sampler, generator), global_handles(), progress.recording)
    return _SamplerSource(loader, progress)


def wind_through(loader: Options, generator: Any, progress: IndexProgress) -> None:
    """Leave a sampler as a finished epoch left it, if the next epoch's order depends on that."""
    held = any(path not in global_handles() for step in progress.recording for path in step)
    if held or progress.mark.state:
        spent = copy.copy(progress)
        spent.own, spent.ahead = False, set()  # it has nothing left to lose, so no digest
        source = open_source(loader, None, generator, spent)
        collections.deque(source.tasks, maxlen=0)
        source.reach(sys.maxsize)


def _held_by(sampler: Any, generator: Any) -> dict[str, Handle]:
    found = survey({"sampler": sampler, "loader": generator}, shallow=True)
    held = held_in(found.generators, origin=False)
    return {one.path: one.handle for one in held[:FEW]} | pass_counters(found)


class _ArraySource(Source):
    predictable = True

    def __init__(
        self, sampler: Any, size: int, drop_last: bool, seed: int | None, progress: IndexProgress
    ) -> None:
        self._sampler, self._size, self._seed, self._progress = sampler, size, seed, progress
        self._exhausted_at: int | None = None
        self.tasks = self._read(drop_last)

    def _make_order(self) -> Order:
        sampler, progress = self._sampler, self._progress
        ours = isinstance(sampler, ArraySampler)
        if share := share_of(sampler):
            if progress.sampler_epoch is not None:
                sampler.epoch = progress.sampler_epoch
            progress.sampler_epoch = int(sampler.epoch)
            whole = sampler.whole_order() if ours else torch_support().whole_order(sampler)
            return share.deal(whole, progress.skipped)
        order: Order = (
            sampler.order(self._seed) if ours else torch_support().order(sampler, self._seed)
        )
        return order

    def _read(self, drop_last: bool) -> Iterator[Task]:
        progress, size = self._progress, self._size
        with progress.tape.step():
            self._order = order = self._make_order()
        self._exhausted_at = order.length // size + 1
        progress.total = total = count_batches(order.length, size, drop_last)
        yield from self._between(progress.batches, total, set(progress.ahead))

    def earlier(self) -> Iterable[Task]:
        yield from self._between(0, self._progress.batches, set())

    def _between(self, first: int, end: int, ahead: set[int]) -> Iterator[Task]:
        order, size = self._order, self._size
        per_block = max(BLOCK // size, 1)
        for start in range(first, end, per_block):
            stop = min(start + per_block, end)
            for number, indices in enumerate(order.batches(start, stop, size), start):
                if number not in ahead:
                    yield Task(number, number * size, indices, True)

    def reach(self, requests: int) -> None:
        if self._exhausted_at is not None and requests >= self._exhausted_at:
            self._exhausted_at = None
            self._order.on_exhausted()


class _SamplerSource(Source):
    def __init__(self, loader: Options, progress: IndexProgress) -> None:
        self._progress, self._batched = progress, is_batched(loader)
        self._owner, self._size, self._drop_last = unbatch(loader)
        self._states = progress.mark.state and pickle.loads(progress.mark.state)
        # A stock batch sampler is a generator: it calls `iter(sampler)` at its first batch.
        self._iterator = None if self._size else self._open()
        self._replayed: list[Task] = []
        self.tasks = self._read()

    def earlier(self) -> Iterable[Task]:
        if len(self._replayed) < self._progress.batches:
            raise CheckpointError(
                "cannot resume in mid-epoch: the dataset has to read the epoch's earlier samples "
                "again, and a sampler that resumes by its own state does not give them."
            )
        yield from self._replayed

    def _skip(self) -> None:
        if (task := self._next()) and self._progress.keeps_state:
            self._replayed.append(task)

    def _open(self) -> Iterator[Any]:
        sampler_state, iterator_state = self._states or (None, None)
        with self._progress.tape.step():
            if sampler_state is not None:
                self._owner.load_state_dict(sampler_state)
            elif not self._progress.batches:
                self._progress.mark = Mark(state=own_state(self._owner, None))
            iterator: Any = iter(self._owner)
            if iterator_state is not None:
                iterator.load_state_dict(iterator_state)
        return iterator  # type: ignore[no-any-return]

    def _read(self) -> Iterator[Task]:
        progress, saved = self._progress, self._progress.mark
        iterator = self._open() if self._iterator is None else self._iterator
        owners = self._owner, None if iterator is self._owner else iterator
        self._owners = owners if any(map(is_stateful, owners)) else ()
        items = pull_from(iterator)
        self._lists = batched(items, self._size, self._drop_last) if self._size else items
        self._number, self._mark = (
            (progress.batches, saved) if self._states else (0, Mark(state=progress.mark.state))
        )
        with progress.tape.step():
            if self._number < progress.batches:
                replay(self._skip, progress.batches, "the sampler")
                self._check_replay(saved)
            task = self._next()
        while task is not None:
            if progress.foresee(task.number, self._mark):
                yield task
            task = self._next()

    def _next(self) -> Task | None:
        indices: Any
        for indices in self._lists:
            if self._batched and not hasattr(indices, "__len__"):
                indices = list(indices)
            elif type(indices) not in (int, str, tuple):  # the sampler may reuse it
                indices = indices.clone() if hasattr(indices, "clone") else copy.copy(indices)
            first, running, state, _ = self._mark
            count = len(indices) if self._batched else 1
            last = count < (self._size or 0)
            state = state if last else own_state(*self._owners)
            add = released.add_indices if self._progress.released else _add_indices
            self._mark = Mark(first + count, add(indices, running), state, last)
            self._number += 1
            return Task(self._number - 1, first, indices)
        return None

    def _check_replay(self, saved: Mark) -> None:
        # Another rank's sampler gave other indices.
        if self._progress.own and self._mark[:2] != saved[:2]:
            raise CheckpointError(
                "cannot resume: the sampler gives other indices than it gave before the state was "
                "saved. Set its epoch and seed as they were, or give it state_dict and "
                "load_state_dict."
            )


def _add_indices(indices: Any, running: int) -> int:
    if type(indices) is list and indices and isinstance(indices[0], np.integer):
        indices = list(map(plain, indices))  # which is read ten times as fast
    return digest((running, digest(indices))) or 0
