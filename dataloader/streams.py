"""What the loader knows of streams: those that split themselves, and those that it manages."""

import contextlib
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

from dataloader.datasets import IterableDataset, T_co
from dataloader.engine.messages import Epoch, Job, Notes
from dataloader.seeding.catalog import Held
from dataloader.seeding.search import Survey
from dataloader.seeding.verdicts import Verdicts

_SPLITTING_LIBRARIES = ("datasets.iterable_dataset.", "webdataset.", "torch.utils.data.datapipes.")

shipping = ContextVar("shipping", default=False)
"""True while a dataset is being pickled for workers, and not by its user."""


def is_known_to_split(found: Survey) -> bool:
    """Whether a stream is of a library whose streams pick their own part for each worker."""
    return any(name.startswith(_SPLITTING_LIBRARIES) for name in found.instantiated)


def seems_to_split(found: Survey) -> bool:
    """A guess from its code. Whoever acts on it has to check it while the stream runs."""
    return is_known_to_split(found) or "get_worker_info" in found.names


@dataclass(frozen=True)
class Setting:
    """Where and when a managed stream runs, and how it reports to the parent."""

    job: Job
    epoch: Epoch
    worker: int
    notes: Callable[[], Notes]
    """Those of the result that is being made."""
    has_asked: Callable[[], bool]
    """Whether the user's code has asked which worker it is in."""
    reseed_batch: Callable[[], None]
    """Give the generators the numbers of the batch that is being made, from their start."""
    left: frozenset[int] = frozenset()
    """The ids of the cores of the held generators that are left as found."""
    as_found: dict[int, object] = field(default_factory=dict)
    """The state that each held generator had, by the id of its core."""

    @property
    def readers(self) -> int:
        """How many workers there are on all ranks."""
        return max(self.job.num_workers, 1) * self.epoch.world_size

    def advise(self, advice: str) -> None:
        self.notes().advice.append(advice)


class Cursor(Protocol):
    def read(self, count: int) -> list[Any]:
        """The next items. There are fewer at the end."""

    def close(self) -> None: ...

    def changes(self) -> Any:
        """What has changed in its state since the last call."""


class ManagedStream(IterableDataset[T_co]):
    """A stream that the loader can split, shuffle and resume: see `dataloader.pipes`."""

    def open_in_loader(self, setting: Setting, state: Any, rest: bytes | None) -> Cursor:
        raise NotImplementedError

    def announce_pass(self) -> bytes | None:
        """Called in the parent. Returns the `rest` of a stream that a pickle restored."""
        raise NotImplementedError

    def leaves(self) -> list[Any]:
        raise NotImplementedError

    def judge_sources(self, setting: Setting, held: list[Held]) -> Verdicts:
        """Which generators of its sources may be re-seeded."""
        raise NotImplementedError

    def survives_a_crash(self) -> bool:
        raise NotImplementedError

    def outline(self, describe: Callable[[Any], str]) -> str:
        """Differs between streams whose states do not fit each other, as `describe` does."""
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
