"""The tasks of any sampler, which is called at the same moments as under torch."""

import copy
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dataloader.data.datasets import plain
from dataloader.data.samplers import batched, pull_from
from dataloader.engine.config import Config
from dataloader.engine.sources.base import IndexSource
from dataloader.engine.sources.stock import unbatch
from dataloader.errors import CheckpointError
from dataloader.inspection.digest import digest
from dataloader.resume import checksums_v1
from dataloader.resume.own_state import is_stateful, own_state
from dataloader.resume.position import (
    Progress,
    SamplerPosition,
)
from dataloader.resume.recording import GeneratorRecorder
from dataloader.resume.replay import replay
from dataloader.worker.messages import Task


class SamplerSource(IndexSource):
    def __init__(self, config: Config, progress: Progress, recorder: GeneratorRecorder) -> None:
        super().__init__(progress, recorder)
        self._sampler, self._size, self._drop_last = unbatch(config)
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
