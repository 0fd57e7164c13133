"""Reading one epoch of a stream in one worker, from its start or from a saved position."""

import base64
import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from dataloader import huggingface, released
from dataloader.bridge import torch_support
from dataloader.errors import CheckpointError
from dataloader.fetch import stock_collator
from dataloader.inspection.trail import Mark, Trail
from dataloader.replay import replay, require_same
from dataloader.samplers import pull_from
from dataloader.seeding.search import Survey
from dataloader.streams import Cursor, ManagedStream, Setting, is_stateful, own_state

Follow = Callable[[Iterator[Any]], Iterator[Any]]


def open_reader(
    setting: Setting, found: Survey, saved: dict[str, Any], follow: Follow = iter
) -> "Reader":
    if isinstance(setting.job.dataset, ManagedStream):
        return _ManagedReader(setting, saved)
    return _HandWrittenReader(setting, found, saved, follow)


class Reader:
    def __init__(self, setting: Setting, saved: dict[str, Any]) -> None:
        self._job = setting.job
        self.batches: int = saved.get("batches", 0)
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

    def position(self) -> dict[str, Any]:
        """What has changed since the last call."""
        return {"batches": self.batches, "ended": self.ended}

    def close(self) -> None:
        pass


class _ManagedReader(Reader):
    def __init__(self, setting: Setting, saved: dict[str, Any]) -> None:
        super().__init__(setting, saved)
        job, rest = setting.job, saved.get("rest") and base64.b64decode(saved["rest"])
        self._cursor: Cursor = job.dataset.open_in_loader(setting, saved.get("pipe"), rest)

    def _take(self, count: int) -> list[Any]:
        return self._cursor.read(count)

    def close(self) -> None:
        self._cursor.close()

    def position(self) -> dict[str, Any]:
        return super().position() | {"pipe": self._cursor.changes()}


class _HandWrittenReader(Reader):
    def __init__(
        self, setting: Setting, found: Survey, saved: dict[str, Any], follow: Follow
    ) -> None:
        super().__init__(setting, saved)
        dataset = self._job.dataset
        if torch := torch_support():
            torch.seed_datapipe(dataset, setting.epoch, in_caller=not self._job.num_workers)
        own, iterators = pickle.loads(saved["state"]) if saved.get("state") else (None, None)
        if own is not None:
            huggingface.check_epoch(dataset, own)
            dataset.load_state_dict(own)
        self._state = saved.get("state") or own_state(dataset, None)
        items: Any = iter(dataset)
        if iterators is not None:
            items.load_state_dict(iterators)
        owners = dataset, None if items is dataset else items
        asked = any(map(is_stateful, owners)) and not huggingface.omits_a_buffer(found)
        self._owners = owners if asked else ()
        self._trail = None if self._owners and self._state else Trail()
        self._released: released.Trail | None = None
        self._items = follow(pull_from(items))
        if self.batches and not saved.get("state"):
            self._replay(saved)

    def _replay(self, saved: dict[str, Any]) -> None:
        count, self.batches, self._trail = self.batches, 0, Trail()
        if "mark" not in saved:
            self._released = released.Trail(saved.get("trail", ()), saved.get("latest"))
        replay(self._skip, count, "the stream")
        if self._released:
            require_same(self._released.agrees())
        else:
            require_same(self._trail.mark().agrees(Mark.load(saved["mark"])))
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
            for item in samples:
                self._trail.add(item)
                if self._released:
                    self._released.add(item)
        return samples

    def position(self) -> dict[str, Any]:
        position = super().position()
        if self._owners:
            # Never from after the end: loading that could skip an epoch, or repeat one.
            self._state = self._state if self.ended else own_state(*self._owners)
            position["state"] = self._state
        if self._trail:
            position["mark"] = self._trail.mark().save()
        return position

    def close(self) -> None:
        huggingface.forget_state(self._job.dataset)
