"""Reading one epoch of a stream in one worker, from its start or from a saved position."""

import base64
import contextlib
import itertools
import pickle
from collections.abc import Iterator
from typing import Any

from dataloader import huggingface
from dataloader.bridge import torch_support
from dataloader.errors import CheckpointError
from dataloader.fetch import stock_collator
from dataloader.replay import Trail, checksums, replay
from dataloader.seeding.generators import global_handles
from dataloader.seeding.search import Survey
from dataloader.seeding.tape import Swap
from dataloader.streams import ManagedStream, Setting, is_stateful, own_state


def open_reader(setting: Setting, found: Survey, saved: dict[str, Any]) -> "Reader":
    if isinstance(setting.job.dataset, ManagedStream):
        return _ManagedReader(setting, saved)
    return _HandWrittenReader(setting, found, saved)


class Reader:
    _items: Iterator[Any]

    def __init__(self, setting: Setting, saved: dict[str, Any]) -> None:
        self._job = setting.job
        self.batches: int = saved.get("batches", 0)
        self.ended = False

    def read(self) -> list[Any]:
        """The next batch's samples: none at the end."""
        size = self._job.batch_size or 1
        samples = [] if self.ended else list(itertools.islice(self._items, size))
        if len(samples) < size:
            self.ended = True
            if self._job.drop_last:
                return []
        self.batches += bool(samples)
        return samples

    def position(self) -> dict[str, Any]:
        """What has changed since the last call."""
        return {"batches": self.batches, "ended": self.ended}

    def close(self) -> None:
        pass


class _ManagedReader(Reader):
    def __init__(self, setting: Setting, saved: dict[str, Any]) -> None:
        super().__init__(setting, saved)
        job, rest = setting.job, saved.get("rest") and base64.b64decode(saved["rest"])
        self._cursor = job.dataset.open_in_loader(setting, saved.get("pipe"), rest)
        self._items = self._cursor.items
        self._borrow: Swap | None = None
        if self._cursor.draws and not job.seeded:  # else the worker has seen to it
            held = [one.handle for one in job.catalog.to_reseed()]
            self._borrow = Swap([*global_handles().values(), *held], remember=False)

    def read(self) -> list[Any]:
        with self._borrow or contextlib.nullcontext():
            return super().read()

    def position(self) -> dict[str, Any]:
        return super().position() | {"pipe": self._cursor.changes()}


class _HandWrittenReader(Reader):
    def __init__(self, setting: Setting, found: Survey, saved: dict[str, Any]) -> None:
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
        self._trail, self._marks_sent = Trail(saved.get("trail", ())), 0
        self._latest: Any = None
        self._items = items if saved.get("state") else self._trail.follow(items)
        if self.batches and not saved.get("state"):
            self._replay(saved["latest"])

    def _replay(self, latest: Any) -> None:
        count, self.batches = self.batches, 0
        replay(self._skip, count, "the stream")
        self._trail.check_latest(latest, self._latest)

    def _skip(self) -> None:
        if not (samples := self.read()):
            raise CheckpointError(
                f"cannot resume: the stream now ends after {self.batches} batches"
            )
        if not stock_collator(collate := self._job.collate_fn):
            with contextlib.suppress(Exception):  # it may draw from the stream's generators
                collate(samples if self._job.batched else samples[0])

    def read(self) -> list[Any]:
        if (samples := super().read()) and not (self._owners and self._state):
            self._latest = checksums(samples[-1])
        return samples

    def position(self) -> dict[str, Any]:
        position = super().position()
        if self._owners:
            # Never from after the end: loading that could skip an epoch, or repeat one.
            self._state = self._state if self.ended else own_state(*self._owners)
            position["state"] = self._state
        if self._marks_sent < len(self._trail.marks):
            position["trail"], self._marks_sent = self._trail.marks, len(self._trail.marks)
        position["latest"] = self._latest
        return position

    def close(self) -> None:
        huggingface.forget_state(self._job.dataset)
