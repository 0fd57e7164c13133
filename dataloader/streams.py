"""Reading a stream in one worker, and finding its place again."""

import base64
import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from dataloader.bridge import torch_support
from dataloader.datasets import IterableDataset, T_co
from dataloader.engine.messages import Epoch, Job
from dataloader.errors import CheckpointError
from dataloader.replay import Trail
from dataloader.seeding.search import Survey

_SPLITTING_LIBRARIES = ("datasets.iterable_dataset.", "webdataset.", "torch.utils.data.datapipes.")
_HF_SHUFFLE = "datasets.iterable_dataset.BufferShuffledExamplesIterable"

shipping = ContextVar("shipping", default=False)
"""True while a dataset is being pickled for workers, and not by its user."""


def splits_itself(found: Survey) -> bool:
    """Whether a stream's code shows that it picks its own part for each worker."""
    from_library = any(name.startswith(_SPLITTING_LIBRARIES) for name in found.instantiated)
    return from_library or "get_worker_info" in found.names


@dataclass(frozen=True)
class Setting:
    """Where and when a managed stream runs."""

    job: Job
    epoch: Epoch
    worker: int
    skip: Callable[[str], None]
    advise: Callable[[str], None]


class Cursor(Protocol):
    items: Iterator[Any]

    def changes(self) -> Any:
        """What has changed in its state since the last call, for `ManagedStream.merge`."""


class ManagedStream(IterableDataset[T_co]):
    """A stream that the loader can split, shuffle and resume: see `dataloader.pipes`."""

    def open_in_loader(self, setting: Setting, state: Any, rest: bytes | None) -> Cursor:
        raise NotImplementedError

    def announce_pass(self) -> bytes | None:
        """Called in the parent. Returns the `rest` of a stream that a pickle restored."""
        raise NotImplementedError

    def self_splitting_parts(self) -> list[Any]:
        raise NotImplementedError

    def survives_a_crash(self) -> bool:
        raise NotImplementedError


def own_state(*owners: Any) -> bytes | None:
    """A snapshot of `state_dict()` of each owner that has one, or None if there is none to have."""
    with contextlib.suppress(Exception):  # a state that cannot be taken is replayed instead
        states = [owner.state_dict() if is_stateful(owner) else None for owner in owners]
        if any(state is not None for state in states):
            return pickle.dumps(states, pickle.HIGHEST_PROTOCOL)
    return None


def is_stateful(owner: object) -> bool:
    return hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")


class StreamReader:
    """One epoch of one worker's stream, in lists of samples."""

    def __init__(self, setting: Setting, found: Survey, saved: dict[str, Any]) -> None:
        job = setting.job
        self._dataset, self._size = job.dataset, job.batch_size or 1
        self._drop_last = job.drop_last
        self.batches: int = saved.get("batches", 0)
        self.to_replay = 0
        self.ended = False
        self._cursor: Cursor | None = None
        self._owners: tuple[Any, ...] = ()
        self._trail, self._marks_sent = Trail(), 0
        if isinstance(self._dataset, ManagedStream):
            rest = saved.get("rest") and base64.b64decode(saved["rest"])
            self._cursor = self._dataset.open_in_loader(setting, saved.get("pipe"), rest)
            self._items = self._cursor.items
            return
        if torch := torch_support():
            torch.seed_datapipe(self._dataset, setting.epoch, in_caller=not job.num_workers)
        states = saved.get("state") and pickle.loads(saved["state"])
        if states and states[0] is not None:
            self._load(states[0])
        first_state = own_state(self._dataset, None)
        self._items = iter(self._dataset)
        if states and states[1] is not None:
            self._items.load_state_dict(states[1])
        if not states:
            self.to_replay, self.batches = self.batches, 0
        # Hugging Face leaves the shuffle buffer out of its state.
        if _HF_SHUFFLE not in found.instantiated:
            owners = self._dataset, None if self._items is self._dataset else self._items
            self._owners = owners if any(map(is_stateful, owners)) else ()
            self._state = saved.get("state") or first_state
        if not states:
            self._trail = Trail(saved.get("trail", ()))
            self._items = self._trail.follow(self._items)

    def _load(self, state: Any) -> None:
        if hasattr(self._dataset, "_starting_state_dict") and state["epoch"] != self._dataset.epoch:
            raise CheckpointError(  # Hugging Face would ignore the state and start over
                f"the stream was saved in epoch {state['epoch']}, but is in epoch "
                f"{self._dataset.epoch}. Call set_epoch({state['epoch']}) before resuming."
            )
        self._dataset.load_state_dict(state)

    def close(self) -> None:
        if getattr(self._dataset, "_starting_state_dict", None):
            self._dataset.load_state_dict(None)  # Hugging Face would apply it in every epoch

    def read(self) -> list[Any]:
        """The next batch's samples: none at the end."""
        samples = [] if self.ended else list(itertools.islice(self._items, self._size))
        if len(samples) < self._size:
            self.ended = True
            if self._drop_last:
                return []
        self.batches += bool(samples)
        return samples

    def position(self) -> dict[str, Any]:
        position: dict[str, Any] = {"batches": self.batches, "ended": self.ended}
        if self._cursor:
            position["pipe"] = self._cursor.changes()
        elif self._owners:
            # Never from after the end: loading that could skip an epoch, or repeat one.
            self._state = self._state if self.ended else own_state(*self._owners)
            position["state"] = self._state
        if self._marks_sent < len(self._trail.marks):
            position["trail"], self._marks_sent = self._trail.marks, len(self._trail.marks)
        return position
