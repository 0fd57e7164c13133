"""Reading one epoch of a stream in one worker, from its start or from a saved position."""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from dataloader.data import huggingface
from dataloader.data.samplers import pull_from
from dataloader.errors import CheckpointError
from dataloader.inspection.reach import Reach
from dataloader.inspection.trail import Mark, Trail
from dataloader.resume import checksums_v1
from dataloader.resume.own_state import is_stateful, own_state
from dataloader.resume.position import Advance, ReaderPosition
from dataloader.resume.replay import replay, require_same
from dataloader.worker.fetch import stock_collator
from dataloader.worker.managed import ManagedStream, Setting
from dataloader.worker.messages import torch_worker

Follow = Callable[[Iterator[Any]], Iterator[Any]]


def open_reader(
    setting: Setting, found: Reach, saved: ReaderPosition, follow: Follow = iter
) -> "Reader":
    if isinstance(setting.job.dataset, ManagedStream):
        return _ManagedReader(setting, saved)
    return _HandWrittenReader(setting, found, saved, follow)


class Reader:
    def __init__(self, setting: Setting, saved: ReaderPosition) -> None:
        self._job = setting.job
        self.batches = saved.batches
        self.ended = False

    def read(self) -> list[Any]:
        """The next batch's samples: none at the end."""
        size = self._job.batch_size or 1
        samples = [] if self.ended else self._take(size)
        if len(samples) < size:
            self.ended = True
            if self._job.drop_last:
                return []
        self.batches += bool(samples)
        return samples

    def has_given(self, count: int) -> bool:
        return self.batches * (self._job.batch_size or 1) >= count

    def _take(self, count: int) -> list[Any]:
        raise NotImplementedError

    def advance(self) -> Advance:
        raise NotImplementedError

    def close(self) -> None:
        pass


class _ManagedReader(Reader):
    def __init__(self, setting: Setting, saved: ReaderPosition) -> None:
        super().__init__(setting, saved)
        pipe: ManagedStream[object] = setting.job.dataset
        self._notes = setting.notes
        self._cursor = pipe.open_in_loader(setting, saved.steps())

    def _take(self, count: int) -> list[Any]:
        samples = self._cursor.read(count)
        if self._job.drop_last and 0 < len(samples) < count:
            self._notes().dropped += len(samples)
        return samples

    def close(self) -> None:
        self._cursor.close()

    def advance(self) -> Advance:
        return Advance(self.batches, self.ended, pipe=self._cursor.changes())


class _HandWrittenReader(Reader):
    def __init__(
        self, setting: Setting, found: Reach, saved: ReaderPosition, follow: Follow
    ) -> None:
        super().__init__(setting, saved)
        dataset = self._job.dataset
        if torch := torch_worker.get():
            torch.seed_datapipe(dataset, setting.epoch, in_caller=not self._job.num_workers)
        own, iterators = pickle.loads(saved.state) if saved.state else (None, None)
        if own is not None:
            huggingface.check_epoch(dataset, own)
            dataset.load_state_dict(own)
        self._state = saved.state or own_state(dataset, None)
        items: Any = iter(dataset)
        if iterators is not None:
            items.load_state_dict(iterators)
        owners = dataset, None if items is dataset else items
        asked = any(map(is_stateful, owners)) and not huggingface.has_inexact_state(found)
        self._owners = owners if asked else ()
        self._trail = None if self._owners and self._state else Trail()
        self._released: checksums_v1.TrailV1 | None = None
        self._items = follow(pull_from(items))
        if self.batches and not saved.state:
            self._replay(saved)

    def _replay(self, saved: ReaderPosition) -> None:
        count, self.batches, self._trail = self.batches, 0, Trail()
        if saved.marks_v1 and not saved.mark:
            self._released = checksums_v1.TrailV1(*saved.marks_v1)
        replay(self._skip, count, "the stream")
        if self._released:
            require_same(self._released.agrees())
        elif saved.mark:
            require_same(self._trail.mark().agrees(Mark.load(saved.mark)))
        self._released = None

    def _skip(self) -> None:
        if not (samples := self.read()):
            raise CheckpointError(
                f"cannot resume: the stream now ends after {self.batches} batches"
            )
        if not stock_collator(collate := self._job.collate_fn):
            with contextlib.suppress(Exception):  # it may draw from the stream's generators
                collate(samples if self._job.batched else samples[0])

    def _take(self, count: int) -> list[Any]:
        samples = list(itertools.islice(self._items, count))
        if self._trail and (len(samples) == count or not self._job.drop_last):
            self._trail.add_batch(samples)
            if self._released:
                for item in samples:
                    self._released.add(item)
        return samples

    def advance(self) -> Advance:
        if self._owners and not self.ended:  # loading one from after the end could skip an epoch
            self._state = own_state(*self._owners)
        mark = self._trail.mark().save() if self._trail else None
        return Advance(self.batches, self.ended, self._state if self._owners else None, mark)

    def close(self) -> None:
        huggingface.forget_state(self._job.dataset)
