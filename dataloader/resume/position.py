"""Where a run stands. It counts what was delivered, never what was read ahead.

Positions never change. The next one is built aside and made current by one assignment, so that
`state_dict()` is exact at any moment, also inside a signal handler.
"""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from dataloader.data.orders import Leg
from dataloader.inspection.trail import SavedMark
from dataloader.resume.bundles import Bundle
from dataloader.seeding.generators import Exported

States = dict[str, Exported]
"""Of generators, by their paths."""
StepState = tuple[tuple[Any, ...], Bundle]
"""The counters of a pipe's step, and the address in each slot of its buffer."""
StepChange = tuple[tuple[object, ...], int, dict[int, object]]
"""Its counters, its buffer's length, and the slots that have changed."""

NOT_BEGUN: StepState = (), Bundle()

_MOST_CHANGES = 64


def without_hooks(states: States) -> States:
    """Those that `worker_init_fn` has seeded belong to one worker."""
    return {name: state for name, state in states.items() if not name.startswith("hook:")}


class Standing(enum.StrEnum):
    """Where an epoch stands."""

    OPEN = "open"
    AT_LENGTH = "at length"
    """It had given `len(loader)` batches when it was saved, and so has probably ended."""
    FINISHED = "finished"


class SamplerPosition(NamedTuple):
    """Where a user's sampler stood after a batch."""

    samples: int = 0
    digest: int = 0
    state: bytes | None = None
    """Its own. Never from after its end: loading that could skip an epoch, or repeat one."""


class IndexPosition(NamedTuple):
    """All of the first `batches` batches were delivered, and with `in_order=False` some `ahead`."""

    batches: int = 0
    standing: Standing = Standing.OPEN
    ahead: frozenset[int] = frozenset()
    sampler: SamplerPosition = SamplerPosition()


class PipePosition:
    """The state of each step of a pipe. Large buffers are copied only once in many batches."""

    def __init__(
        self, steps: dict[str, StepState], changes: tuple[dict[str, StepChange], ...] = ()
    ) -> None:
        self._parts = steps, changes

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Self:
        steps = saved.items()
        return cls({path: (tuple(step[0]), Bundle.load(*step[1:])) for path, step in steps})

    def save(self) -> dict[str, Any]:
        steps = self.steps().items()
        return {path: (counters, *buffer.save()) for path, (counters, buffer) in steps}

    def after(self, change: dict[str, StepChange]) -> "PipePosition":
        steps, changes = self._parts
        if len(changes) == _MOST_CHANGES:
            steps, changes = self.steps(), ()
        return PipePosition(steps, (*changes, change))

    def steps(self) -> dict[str, StepState]:
        earlier, changes = self._parts
        steps, changed = dict(earlier), dict[str, list[object]]()
        for change in changes:
            for path, (counters, length, slots) in change.items():
                before = steps.get(path, NOT_BEGUN)[1]
                steps[path] = counters, before
                if path not in changed and (slots or length != before.length):
                    changed[path] = list(before)
                if (buffer := changed.get(path)) is not None:
                    buffer[length:] = [None] * (length - len(buffer))
                    for slot, address in slots.items():
                        buffer[slot] = address
        return steps | {path: (steps[path][0], Bundle(tuple(b))) for path, b in changed.items()}


class Advance(NamedTuple):
    """What a worker says of its stream with each batch. `ReaderPosition` explains the fields."""

    batches: int
    ended: bool
    state: bytes | None = None
    mark: SavedMark | None = None
    pipe: dict[str, StepChange] | None = None
    at_start: States | None = None
    at_end: States | None = None
    changed_by: int = 0


class Leftovers(NamedTuple):
    """What an epoch has left in a worker that lives on."""

    at_end: States | None = None
    state: bytes | None = None
    set_up_by: int = 0


class ReaderPosition(NamedTuple):
    """Where one worker stands in its stream."""

    batches: int = 0
    ended: bool = False
    state: bytes | None = None
    """The stream's own."""
    mark: SavedMark | None = None
    """Checksums of its samples so far."""
    pipe: PipePosition | None = None
    at_start: States | None = None
    """The generators that are not re-seeded, when the stream began and when it ended."""
    at_end: States | None = None
    changed_by: int = 0
    """After so many items, the stream had made whatever it makes on first use."""
    before: Leftovers = Leftovers()
    marks_v1: tuple[list[list[int]], list[int] | None] | None = None

    def after(self, advance: Advance) -> "ReaderPosition":
        batches, ended, state, mark, change, at_start, at_end, changed_by = advance
        pipe = None if change is None else (self.pipe or PipePosition({})).after(change)
        at_start = self.at_start if at_start is None else at_start
        changed_by, at_end = changed_by or self.changed_by, at_end if ended else None
        return ReaderPosition(
            batches, ended, state, mark, pipe, at_start, at_end, changed_by, self.before
        )

    def steps(self) -> dict[str, StepState]:
        """Those of its pipe. There are none before its first result."""
        return self.pipe.steps() if self.pipe else {}

    def leftovers(self) -> Leftovers:
        state = None if self.at_end is None else self.state
        return Leftovers(self.at_end, state, max(self.changed_by, self.before.set_up_by))


class StreamPosition(NamedTuple):
    readers: tuple[ReaderPosition, ...]
    batches: int = 0
    standing: Standing = Standing.OPEN
    turn: int = 0
    """The number of the next task, which tells whose batch is next."""
    to_discard: int = 0
    """Batches to replay in the parent, for want of this rank's own positions."""

    def after(self, worker: int, number: int, is_batch: bool, advance: Advance | None) -> Self:
        readers, batches, standing, _, to_discard = self
        if advance is not None:
            readers = (*readers[:worker], readers[worker].after(advance), *readers[worker + 1 :])
            if advance.ended and all([reader.ended for reader in readers]):  # noqa: C419
                standing = Standing.FINISHED
        is_replayed = is_batch and to_discard > 0
        batches += is_batch and not is_replayed
        return type(self)(readers, batches, standing, number + 1, to_discard - is_replayed)

    def of_worker(self, worker: int) -> ReaderPosition:
        """One that has delivered nothing must still agree with the others."""
        reader = self.readers[worker]
        if reader.at_start is None:
            for other in self.readers:
                if other.at_start is not None:
                    return reader._replace(at_start=without_hooks(other.at_start))
        return reader


Position = IndexPosition | StreamPosition


@dataclass
class Progress:
    """One epoch: its `position`, and what has to be known to go on from there."""

    epoch: int
    position: Position
    seed: int | None = None
    """What torch's loader would have drawn for this epoch. Only the drop-in has it."""
    shared_seed: int | None = None
    pipe_seed: tuple[int, int] | None = None
    """These two seed a pipe before and after its split."""
    recording: list[States] = field(default_factory=list)
    """The sampler's generators, at each step in which it made the order."""
    pending: States | None = None
    """Those generators at `iter()`, for as long as nothing is recorded."""
    sampler_epoch: int | None = None
    skipped: int = 0
    """The samples that all ranks together had seen when the world size last changed.

    For a pipe, how often it has been dealt out again. Either way, it makes new seeds.
    """
    legs: list[Leg] = field(default_factory=list)
    """Each earlier world size, and the samples, or a batch sampler's batches, that a rank had."""
    orders: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Checksums of the orders that the dataset has made on first use."""
    keeps_state: bool = False
    """Whether reading was seen to change an indexed dataset."""
    fresh_workers: int | None = None
    """How many workers there were, if they had read nothing when the epoch began."""
    reseeded: dict[str, str] | None = None
    """What each re-seeded generator of a stream makes, once that is decided."""
    rest: bytes | None = None
    """What a pipe that was restored from a pickle had yet to give."""
    released: bool = False
    """Whether a state of version 1 began it."""
    borrowed: bool = False
    """Whether another rank began it."""
    refitted: bool = False
    """Whether a pipe began it on another layout, so that `batches` does not tell its place."""
    lineages: list[tuple[dict[str, str], list[int]]] = field(default_factory=list)
    """The origins of the generators of a pipe's former workers, and those workers' keys."""
    quotas: dict[str, bool] = field(default_factory=dict)
    """For each `take` of a pipe, whether the workers that are through with it had enough."""


class Layout(NamedTuple):
    """What a position depends on."""

    stream: bool
    batch_size: int | None
    drop_last: bool
    rank: int
    world_size: int
    workers: int | None = None
    pipe: str | None = None
    """These two are only for a stream. The rest are only for an indexed dataset."""
    length: int | None = None
    subset: str | None = None
    sampler: str | None = None
    distributed: bool = False
    """Whether the sampler is a stock distributed one, whose order any world size can take up."""


class Upcoming(enum.StrEnum):
    """What `iter()` gives once the history has been loaded."""

    REST_OR_NEXT = "rest"
    """The rest of the latest epoch, or else the next one."""
    ONLY_REST = "only rest"
    """The user has asked for the latest epoch again."""
    NEXT = "next"
    """The user has chosen another epoch."""


class History(NamedTuple):
    """All that `state_dict()` holds."""

    seed: int | None = None
    next_epoch: int = 0
    chosen: int | None = None
    """What `set_epoch` last said."""
    upcoming: Upcoming = Upcoming.REST_OR_NEXT
    latest: Progress | None = None
    layout: Layout | None = None
    """As it was when `latest` began."""
    origins: dict[str, str] | None = None
    """Of the held generators."""
    first_states: dict[str, str] | None = None
    """On several ranks: a hash of each generator that decides the order, when the run began."""
    last_states: dict[str, str] | None = None
    """The same of the global generators, when the history was saved."""
    loaded: bool = False
    """True from `load_state_dict` until an epoch begins."""

    def choose(self, epoch: int) -> Self:
        is_saved = self.loaded and self.latest is not None and self.latest.epoch == epoch
        upcoming = Upcoming.ONLY_REST if is_saved else Upcoming.NEXT
        return self._replace(chosen=epoch, next_epoch=epoch + is_saved, upcoming=upcoming)
