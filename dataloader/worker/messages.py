"""What the loader tells its workers, and what they answer."""

import enum
import itertools
from collections.abc import Callable, MutableSequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from dataloader.bridge import TorchSlot
from dataloader.collate.leaves import user_rules
from dataloader.collate.walker import Rule
from dataloader.data.worker_info import WorkerInfo
from dataloader.errors import CacheError
from dataloader.inspection.reach import Reach, walk_from
from dataloader.inspection.trail import Mark
from dataloader.interrupts import raise_if_interrupt
from dataloader.resume.position import Advance, ReaderPosition
from dataloader.seeding.catalog import Catalog
from dataloader.seeding.opening import Opening
from dataloader.seeding.verdicts import Verdicts
from shm.pickling import Reducers
from shm.shared_file import SharedFile

Cell = MutableSequence[int] | memoryview
"""Its first item is the offset of the sample being read, for crash reports and `sample_rng`."""


class Probe(Protocol):
    """A profiler's agent in a worker."""

    def watch(self, dataset: Any) -> Any:
        """A stand-in for an indexed dataset, which times each sample."""

    def enter(self) -> None:
        """The worker starts on an epoch or a task."""

    def leave(self) -> None: ...

    def report(self) -> Any:
        """What it has found since its last report, if one is due."""


@dataclass(frozen=True, eq=False)
class Job:
    """What stays the same for the life of a worker."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], object] | None
    stream: bool
    batched: bool
    batch_size: int | None
    drop_last: bool
    num_workers: int
    persistent: bool
    threads: int
    skip_errors: tuple[type[BaseException], ...]
    seeded: bool
    """Whether the global generators are re-seeded. Only a loader without workers may not be."""
    reseed: bool
    catalog: Catalog
    probe: Probe | None = None
    chunk_memory: SharedFile | None = None
    """Where the workers share the chunks of a `ChunkedDataset`."""
    class_numbers: dict[str, int] = field(default_factory=dict)
    collate_rules: dict[type, Rule] = field(default_factory=user_rules.copy)

    def roots(self) -> dict[str, Any]:
        """The user's objects, by name."""
        names = "dataset", "collate_fn", "worker_init_fn"
        return {name: getattr(self, name) for name in names}

    def check_skip(self, error: BaseException) -> None:
        """What the caller's signal handler raises is skipped only if its very class is listed."""
        if isinstance(error, CacheError):  # the sample is not to blame
            raise error
        if not self.num_workers and type(error) not in self.skip_errors:
            raise_if_interrupt(error)

    def reach(self, *, shallow: bool = False, code: bool = True) -> Reach:
        torch_worker.get()  # so that the walk knows of torch's generators
        return walk_from(self.roots(), shallow=shallow, code=code)


class Updates(NamedTuple):
    announce: int | None
    """An epoch that the user has given to the loader."""
    attributes: bytes
    generators: dict[str, Any]
    """The states that the user has changed, by path."""


@dataclass(frozen=True)
class Epoch:
    """Starts a pass over the dataset in one worker."""

    number: int
    chosen: int | None
    """What `set_epoch` last said. Unlike `number`, ranks agree on it."""
    seed: int
    step: int
    """Numbers this epoch among those of one `seed`: see `seeds.epoch_step`."""
    base_seed: int
    shared_seed: int
    """The same in all workers and ranks, for the shuffles of a pipe."""
    rank: int
    world_size: int
    pipe_seed: tuple[int, int]
    """For the shuffles after a pipe's split. Any rank can work out any other's."""
    shuffle: bool | None
    torch_ranks: tuple[int, int]
    """The rank and world size in `torch.distributed`, by which alone torch's DataPipes split."""
    updates: Updates | None = None
    """For a persistent worker: what has changed in the parent."""
    position: ReaderPosition = field(default_factory=ReaderPosition)
    """Where the worker's stream goes on."""
    rest: bytes | None = None
    """What a pipe that was restored from a pickle has yet to give."""
    verdicts: Verdicts = field(default_factory=Verdicts)
    report_opening: bool = False
    """Set while it is not known whether the workers of a stream repeat one another."""
    released: bool = False
    """Whether a state of version 1 began this epoch."""
    lineages: dict[int, dict[str, str]] = field(default_factory=dict)
    """The origins of the generators of a pipe's former workers, by those workers' keys."""

    def agreed_number(self) -> int:
        return self.number if self.world_size == 1 else self.chosen or 0


class TorchWorker(Protocol):
    def enter_worker(
        self, info: WorkerInfo, number: int, seed: int, first: Epoch | None
    ) -> None: ...
    def use_one_thread(self) -> None: ...
    def seed_datapipe(self, dataset: object, epoch: Epoch, in_caller: bool) -> None: ...
    def batch_reducers(self) -> Reducers: ...
    def dataset_reducers(self) -> Reducers: ...


torch_worker: TorchSlot[TorchWorker] = TorchSlot()


Window = tuple[int, int, bytes]
"""Chunks that are needed together: a key that only rises, a region, and their numbers."""


class Task(NamedTuple):
    number: int
    first: int
    """The position of its first sample in the epoch."""
    indices: Any
    """Whatever the sampler gave, or None for a stream."""
    packed: bool = False
    """Set if `indices` is from `Order.batches`: mostly bytes, which pickle fast."""
    windows: tuple[Window, ...] = ()

    def index_list(self, batched: bool) -> Any:
        if self.packed and type(self.indices) is bytes:
            return memoryview(self.indices).cast("q").tolist()
        return self.indices if batched or self.packed else [self.indices]

    def some_keys(self, batched: bool) -> tuple[Any, ...]:
        return tuple(itertools.islice(self.index_list(batched), 8))


QUESTION = 1 << 62
"""The number of a task that holds a `Question` in place of indices."""


class Topic(enum.Enum):
    GENERATORS = enum.auto()
    """What do the held generators make?"""
    HISTORY = enum.auto()
    """Do samples depend on which were read before?"""
    OPENING = enum.auto()
    """How does the stream begin if the global generators are the same in all workers?"""


class Question(NamedTuple):
    """A worker answers it from a throwaway process."""

    topic: Topic
    keys: tuple[Any, ...] = ()
    """Some that the sampler gives."""


class Status(enum.IntEnum):
    BATCH = enum.auto()
    NOTHING = enum.auto()
    """All its samples were skipped."""
    END = enum.auto()
    """The worker's stream has no more."""
    ERROR = enum.auto()
    FATAL = enum.auto()
    """An error after which the epoch cannot go on."""


@dataclass
class Notes:
    """What a worker seldom has to add to a result."""

    skipped: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    profile: Any = None
    shared: dict[str, Mark] = field(default_factory=dict)
    """Checksums of what all workers of a pipe must read alike, by the place in the pipe."""
    parts: dict[str, Mark] = field(default_factory=dict)
    """The same for sources that are taken to split themselves, and so must differ."""
    quotas: dict[str, bool] = field(default_factory=dict)
    """For each `take` that it is through with, whether it had enough items."""
    dropped: int = 0
    """Items of a pipe that `drop_last` has left out."""
    opening: Opening | None = None
    verdicts: Verdicts | None = None
    """What it has learned of the generators."""
    misjudged: bool = False
    """Set if a generator that it re-seeded has made set-up, so that the batch is wrong."""
    keeps_state: bool = False
    """Set when reading has changed the dataset."""
    set_by_hook: set[tuple[str, str]] = field(default_factory=set)
    """The attributes within reach of `set_epoch` that `worker_init_fn` has changed."""
    asked_worker: bool = False
    """Set when the dataset has asked which worker it is in."""
    orders: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each order that the dataset made on first use, a hash of its items and of their order."""


@dataclass(slots=True)
class Result:
    number: int
    status: int
    value: Any
    """The batch, or the exception."""
    samples: int = 0
    began: float = 0.0
    fetch: float = 0.0
    collate: float = 0.0
    transfer: float = 0.0
    advance: Advance | None = None
    """What has changed in the position of the worker's stream."""
    notes: Notes | None = None
    nbytes: int = 0
    worker: int = 0
    pickled: bytes | None = None
    """The batch, for as long as `value` has not been made of it."""
