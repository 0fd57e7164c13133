"""What the loader knows of streams: those that split themselves, and those that it manages."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from dataloader.data.datasets import IterableDataset, T_co
from dataloader.inspection.objects import class_name
from dataloader.inspection.reach import Reach
from dataloader.resume.position import StepChange, StepState
from dataloader.seeding.catalog import Held
from dataloader.seeding.seeds import derive, epoch_step
from dataloader.seeding.verdicts import Verdicts
from dataloader.worker.messages import Epoch, Job, Notes

_SPLITTING_LIBRARIES = "datasets.iterable_dataset.", "webdataset."
_DATAPIPES = ("torch.utils.data.datapipes.",)  # they split only if a loader tells them to


def _has_class_from(found: Reach, modules: tuple[str, ...]) -> bool:
    return any(class_name(type(one.value)).startswith(modules) for one in found.objects)


def is_known_to_split(found: Reach) -> bool:
    """Whether a stream is of a library whose streams pick their own part for each worker."""
    return _has_class_from(found, _SPLITTING_LIBRARIES)


def seems_to_split(found: Reach) -> bool:
    """A guess from its code. Whoever acts on it has to check it while the stream runs."""
    is_named = "get_worker_info" in found.names
    return is_named or _has_class_from(found, _SPLITTING_LIBRARIES + _DATAPIPES)


class Seat(NamedTuple):
    """A worker's place among all. Other ranks may have other numbers of workers."""

    rank: int
    ranks: int
    worker: int
    workers: int

    @property
    def readers(self) -> int:
        return self.ranks * self.workers

    @property
    def slot(self) -> int:
        """Its turn when things are dealt in turn. A rank's turns are the same with any workers."""
        return self.worker * self.ranks + self.rank

    def share_of(self, count: int) -> int:
        return len(range(self.slot, count, self.readers))

    def alone(self) -> "Seat":
        """As if there were no other ranks."""
        return Seat(0, 1, self.worker, self.workers)

    def of_rank(self) -> list["Seat"]:
        """Those of all the rank's workers."""
        return [self._replace(worker=worker) for worker in range(self.workers)]


class Arrangement(NamedTuple):
    """What decides, besides a pipe itself, which steps the workers run."""

    shuffle: bool | None
    may_skip: bool
    released: bool
    rest: bytes | None
    """What a pipe that was restored from a pickle has yet to give."""


class FormerWorker(NamedTuple):
    """Where a worker of another layout stood."""

    seat: Seat
    key: int
    """What seeded its steps."""
    steps: dict[str, StepState]


def worker_key(pipe_seed: tuple[int, int], seat: Seat) -> int:
    seed, count = pipe_seed
    return derive(seed, epoch_step(count), seat.rank, seat.worker)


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
    def seat(self) -> Seat:
        return Seat(self.epoch.rank, self.epoch.world_size, self.worker, self.job.num_workers or 1)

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

    def open_in_loader(self, setting: Setting, state: dict[str, StepState]) -> Cursor:
        raise NotImplementedError

    def deal_again(
        self, arrangement: Arrangement, former: list[FormerWorker], seat: Seat
    ) -> list[dict[str, StepState]]:
        """What is left of an epoch, as states for the workers of the rank of `seat`.

        `former` are all workers if the number of ranks has changed, and else those of this rank.
        """
        raise NotImplementedError

    def count_for(self, seat: Seat) -> int | None:
        """How many items a worker gets in an epoch, if that is known."""
        raise NotImplementedError

    def count_left(self, arrangement: Arrangement, seat: Seat, steps: dict[str, StepState]) -> int:
        """How many items a worker has yet to give, at most. It needs a `count_for`."""
        raise NotImplementedError

    def deal_outline(self, *, may_skip: bool) -> str:
        """What `outline` leaves out: it differs between streams that are dealt out differently."""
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
