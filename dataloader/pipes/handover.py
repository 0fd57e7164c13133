"""Dealing out what is left of an epoch to the workers of a new layout.

Each step collects what it held in the former workers, and each new worker gets a part of that as
the step's backlog. The step takes up its backlog before it reads its input.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dataloader.errors import CheckpointError
from dataloader.pipes import shares
from dataloader.pipes.run import Address, Run
from dataloader.resume.bundles import Bundle
from dataloader.resume.position import NOT_BEGUN, StepState
from dataloader.worker.managed import Seat

_BACKLOG = "+"
"""After a step's path. That state holds lots, the next one last, and counts its taken items."""


class Lot(NamedTuple):
    """Items that a former worker held."""

    lap: int
    key: int
    """What seeded the steps that made them."""
    offset: int
    """How much of each is used up: records of a shard, or tokens of a sequence."""
    addresses: Bundle


class Weighed(NamedTuple):
    """A lot of one shard, and the path of the step that is to take it up."""

    size: float
    path: str
    lot: Lot


class Former(NamedTuple):
    """A former worker, as seen from one step."""

    seat: Seat
    key: int
    steps: dict[str, StepState]
    path: str = "0"
    lap: int = 0

    @property
    def counters(self) -> tuple[Any, ...]:
        return self.steps.get(self.path, NOT_BEGUN)[0]

    @property
    def buffer(self) -> Bundle:
        return self.steps.get(self.path, NOT_BEGUN)[1]

    def input(self, number: int = 0) -> "Former":
        return self._replace(path=f"{self.path}.{number}")

    def backlog(self) -> list[Lot]:
        counters, entries = self.steps.get(self.path + _BACKLOG, NOT_BEGUN)
        lots = [Lot(*entry) for entry in reversed(entries.members)]
        if lots and counters[0]:
            lots[0] = lots[0]._replace(addresses=Bundle(lots[0].addresses.members[counters[0] :]))
        return lots


@dataclass(frozen=True)
class Handover:
    """A change of layout, as seen from one step."""

    former: list[Former]
    seats: list[Seat]
    """Of this rank's new workers, among those that share what `former` have left."""
    states: list[dict[str, StepState]]
    """Those of the new workers, as they are being made."""
    backlogs: list[dict[str, list[Lot]]]
    is_within_rank: bool
    """Whether each rank keeps its share."""
    is_repeated: bool = False
    shards: list[Weighed] | None = None
    """Before a step that opens shards: where they are collected, to be dealt out together."""

    @property
    def path(self) -> str:
        return self.former[0].path

    def input(self, number: int = 0) -> "Handover":
        return replace(self, former=[former.input(number) for former in self.former])

    def set_counters(self, *counters: object) -> None:
        for steps in self.states:
            steps[self.path] = counters, Bundle()

    def deal_by_count(self, lots: list[Lot]) -> None:
        """Each worker gets one stretch of the items, so that it has few shards to read again."""
        total, end = sum(len(lot.addresses) for lot in lots), 0
        stretches = [_stretch(total, seat) for seat in self.seats]
        for lot in lots:
            start, end = end, end + len(lot.addresses)
            for backlog, own in zip(self.backlogs, stretches, strict=True):
                if (low := max(own.start, start)) < (high := min(own.stop, end)):
                    part = Bundle(lot.addresses.members[low - start : high - start])
                    backlog.setdefault(self.path, []).append(lot._replace(addresses=part))

    def weigh(self, lots: list[Lot], size_of: Callable[[Address], float]) -> list[Weighed]:
        """Each shard as a lot of its own."""
        return [
            Weighed(size_of(at), self.path, lot._replace(addresses=Bundle((at,))))
            for lot in lots
            for at in lot.addresses
        ]

    def deal_by_size(self, shards: list[Weighed]) -> None:
        sizes, seat = [shard.size for shard in shards], self.seats[0]
        hands = next(shares.to_workers(sizes, shares.to_ranks(sizes, seat.ranks), seat))
        for backlog, hand in zip(self.backlogs, hands, strict=True):
            for _, path, lot in map(shards.__getitem__, sorted(hand)):
                backlog.setdefault(path, []).append(lot)

    def finish(self) -> list[dict[str, StepState]]:
        for steps, backlog in zip(self.states, self.backlogs, strict=True):
            for path, lots in backlog.items():
                in_order = sorted(lots, key=lambda lot: lot.lap)
                steps[path + _BACKLOG] = (0,), Bundle(tuple(map(tuple, reversed(in_order))))
        return self.states


def _stretch(total: int, seat: Seat) -> range:
    start, stop = (total * rank // seat.ranks for rank in (seat.rank, seat.rank + 1))
    cuts = (start + (stop - start) * n // seat.workers for n in (seat.worker, seat.worker + 1))
    return range(*cuts)


def refusal(step: object, reason: str) -> CheckpointError:
    return CheckpointError(
        f"cannot deal out the rest of the epoch to other workers or ranks: {step} {reason}. Resume "
        'on the saved layout, or set state["position"] to None to go on at the next epoch.'
    )


def has_backlog(run: Run) -> bool:
    state = run.states.get(run.path + _BACKLOG)
    return bool(state and state.missing and state.missing[-1][0] == run.lap)


def backlog_of(run: Run) -> Iterator[tuple[Lot, Iterable[Address]]]:
    """The lots of this lap. The second value has the same addresses, and counts them as taken."""
    while has_backlog(run):
        state = run.states[run.path + _BACKLOG]
        lot = Lot(*state.missing[-1])
        lot = lot._replace(addresses=Bundle(lot.addresses.members[state.counters[0] :]))
        yield lot, _taking(lot.addresses.members, state.counters, state.missing)


def _taking(addresses: tuple[Address, ...], taken: list[int], lots: list[Any]) -> Iterator[Address]:
    for address in addresses[:-1]:
        taken[0] += 1
        yield address
    taken[0] = 0
    lots.pop()
    yield addresses[-1]
