"""What the loader knows of streams: those that split themselves, and those that it manages."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from dataloader.data.datasets import IterableDataset, T_co
from dataloader.inspection.objects import class_name
from dataloader.inspection.reach import Reach
from dataloader.resume.position import StepChange, StepState
from dataloader.seeding.catalog import Held
from dataloader.seeding.verdicts import Verdicts
from dataloader.worker.messages import Epoch, Job, Notes

_SPLITTING_LIBRARIES = ("datasets.iterable_dataset.", "webdataset.", "torch.utils.data.datapipes.")


def is_known_to_split(found: Reach) -> bool:
    """Whether a stream is of a library whose streams pick their own part for each worker."""
    return any(
        class_name(type(one.value)).startswith(_SPLITTING_LIBRARIES) for one in found.objects
    )


def seems_to_split(found: Reach) -> bool:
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

    def changes(self) -> dict[str, StepChange]:
        """What has changed in its state since the last call."""


class ManagedStream(IterableDataset[T_co]):
    """A stream that the loader can split, shuffle and resume: see `dataloader.pipes`."""

    def open_in_loader(
        self, setting: Setting, state: dict[str, StepState], rest: bytes | None
    ) -> Cursor:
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
