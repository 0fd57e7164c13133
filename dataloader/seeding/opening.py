"""Telling from a stream's first items whether its workers would repeat one another.

All workers start with the generators as the stream had them. Only if they then give the same
items is that certainly wrong, and certainly harmless to start again with other numbers.
"""

import enum
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dataloader.inspection.throwaway import observe
from dataloader.inspection.trail import Mark, Trail, fields_of
from dataloader.seeding import sample
from dataloader.seeding.catalog import Held
from dataloader.seeding.generators import global_rngs
from dataloader.seeding.verdicts import Use, Verdicts

ITEMS = 16
"""So many equal items are no accident."""
_SHORT = 8  # an array of at most so many values is compared value by value


class Opening(NamedTuple):
    """One worker's first items."""

    marks: tuple[Mark, ...]
    """After each item."""
    complete: bool
    moved: frozenset[str]
    """The generators that it has drawn from."""
    moving: frozenset[str]
    """Those that it has drawn from after its first item."""
    prepared: frozenset[str]
    """Those that gave far more numbers for the first item than for any other."""
    asked_worker: bool
    drew_globally: bool


class OpeningRecorder:
    """In a worker: follows a stream's first items."""

    def __init__(self, held: list[Held]) -> None:
        self._held = held
        self._at_start = self._after_first = self._states()
        self._globals = [(rng, rng.get_state()) for rng in global_rngs().values()]
        self._trail = Trail()
        self._marks: list[Mark] = []

    def _states(self) -> dict[str, object]:
        return {held.name: held.rng.get_state() for held in self._held}

    def follow(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in itertools.islice(items, ITEMS):
            self._trail.add(_spread(item))
            self._marks.append(self._trail.mark())
            if len(self._marks) == 1:
                self._after_first = self._states()
            yield item
        if len(self._marks) == ITEMS:
            yield from items

    def report(self, *, ended: bool, asked: bool) -> Opening:
        now = self._states()
        moved, moving = (
            frozenset(name for name in now if now[name] != then[name])
            for then in (self._at_start, self._after_first)
        )
        prepared = frozenset(h.name for h in self._held if h.name in moving and self._prepared(h))
        noisy = any(rng.get_state() != then for rng, then in self._globals)
        complete = ended or len(self._marks) == ITEMS
        return Opening(tuple(self._marks), complete, moved, moving, prepared, asked, noisy)

    def _prepared(self, held: Held) -> bool:
        states = self._at_start[held.name], self._after_first[held.name]
        in_all, later = map(held.rng.distance_from, states)
        if in_all is None or later is None:
            return True
        return in_all - later > 64 + 4 * later / max(len(self._marks) - 1, 1)


def _spread(item: Any) -> tuple[object, ...]:
    fields: list[object] = []
    for field in fields_of(item):
        is_short = type(field) is np.ndarray and field.size <= _SHORT
        fields += field.ravel().tolist() if is_short else [field]  # type: ignore[attr-defined]
    return tuple(fields)


def read_with_equal_noise(stream: Iterable[Any], prepare: Callable[[], object]) -> Mark | None:
    """The first items in a throwaway process, with global generators that all workers share."""

    def read() -> Iterator[Mark]:
        prepare()
        sample.current.set(sample.Scope("trial", [0]))
        for rng in global_rngs().values():
            rng.reseed(0, 0)
        yield Trail(map(_spread, itertools.islice(stream, ITEMS))).mark()

    marks = [mark for _ in range(2) for mark in observe(read, sealed=True).steps]
    if len(marks) < 2 or len(marks[0].fields) != len(marks[1].fields):
        return None
    pairs = zip(marks[0].fields, marks[1].fields, strict=True)
    stable = Mark(marks[0].length, tuple(one for one, again in pairs if one == again))
    return stable if stable.varies() else None  # without fields such as the time


class Finding(enum.Enum):
    TOO_EARLY = enum.auto()
    DIFFERENT = enum.auto()
    EQUAL = enum.auto()
    PARTLY_EQUAL = enum.auto()
    """They may pick the same samples, and only add other noise from a global generator."""


def compare(openings: list[Opening]) -> Finding:
    """In the parent: of the two first workers, as far as they have reported."""
    if any(opening.complete and not opening.moved for opening in openings):
        return Finding.DIFFERENT  # or equal, but re-seeding would not help
    if len(openings) < 2:
        return Finding.TOO_EARLY
    if not (length := min(len(opening.marks) for opening in openings)):
        return Finding.DIFFERENT
    one, other = (opening.marks[length - 1] for opening in openings)
    equal = one.is_identical(other)
    may_be_noise = openings[0].drew_globally or one.agrees(other)
    if not equal and (openings[0].asked_worker or not openings[0].moved or not may_be_noise):
        return Finding.DIFFERENT
    if not all(opening.complete for opening in openings):
        return Finding.TOO_EARLY
    if len(openings[0].marks) != len(openings[1].marks) or (length > 1 and not one.varies()):
        return Finding.DIFFERENT
    return Finding.EQUAL if equal else Finding.PARTLY_EQUAL


def judge(opening: Opening, finding: Finding) -> Verdicts:
    """One that was drawn from only at the start may have made a split, so it is the last choice."""
    names = opening.moving or (opening.moved if finding == Finding.EQUAL else ())
    return Verdicts({name: Use.BOTH if name in opening.prepared else Use.NOISE for name in names})
