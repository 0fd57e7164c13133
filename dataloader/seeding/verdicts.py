"""What each generator that a dataset holds was seen to make."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Use(enum.IntEnum):
    """Of two findings about one generator, the higher holds: it is the safer one."""

    UNSEEN = enum.auto()
    """Nothing has drawn from it yet."""
    NOISE = enum.auto()
    """Its numbers have to differ between workers and epochs."""
    BOTH = enum.auto()
    """It makes set-up once, and noise from then on."""
    SET_UP = enum.auto()
    """It makes a split, an order or a table, on which all workers have to agree."""


class SampleAt(NamedTuple):
    """A sample of one part of a dataset."""

    part: str
    index: Any


@dataclass(frozen=True)
class Verdicts:
    uses: Mapping[str, Use] = field(default_factory=dict)
    """By the generator's name."""
    warm_ups: tuple[SampleAt, ...] = ()
    """The samples that make the set-up of generators that make both."""
    also_noisy: frozenset[str] = frozenset()
    """The generators that are left alone although they make noise too."""

    def __getitem__(self, name: str) -> Use:
        return self.uses.get(name, Use.UNSEEN)

    def __or__(self, other: "Verdicts") -> "Verdicts":
        uses = {name: max(self[name], other[name]) for name in {*self.uses, *other.uses}}
        parts = {probe.part for probe in self.warm_ups}
        return Verdicts(uses, (*self.warm_ups, *(p for p in other.warm_ups if p.part not in parts)))

    def names(self, use: Use) -> list[str]:
        return sorted(name for name in self.uses if self[name] == use)
