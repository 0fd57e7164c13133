"""How a list, or any other run of items, is dealt out: in an epoch, and again on a new layout.

A deal's counters are its lap and its place, the same two for its frontier, and whether it is that
of version 1. What lies before the frontier was dealt out on an earlier layout. The part of it that
was left has come to the worker as a backlog.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from dataloader.pipes import agreement, shares
from dataloader.pipes import handover as handovers
from dataloader.pipes.flattening import FlatMap
from dataloader.pipes.handover import Former, Handover, Lot
from dataloader.pipes.limits import Take
from dataloader.pipes.run import Pairs, Run
from dataloader.pipes.shuffling import Shuffle
from dataloader.pipes.source import has_sizes, name_shard
from dataloader.resume.bundles import Bundle
from dataloader.worker.managed import Seat, Setting

_UNFAIR = 1.05  # times a worker's fair share
_FEW = 512  # shards for each rank. With more, one shard does not upset the balance.


class Terms(NamedTuple):
    """What a deal has to know of the pipe around it."""

    first_slot: int = 0
    """So that the odd shards of several sources do not all go to the first workers."""
    rotates: bool = False
    """Whether later steps may make more of one item than of another."""
    released: bool = False


class DealState(NamedTuple):
    lap: int = 0
    place: int = 0
    frontier_lap: int = 0
    frontier: int = 0
    released: bool = False

    def start(self) -> tuple[int, int]:
        """The lap and the index of a list from which the worker's own share goes on."""
        return max((self.lap, self.place), (self.frontier_lap, self.frontier))


def shared(run: Run, setting: Setting) -> Run:
    """The input of the point of sharding."""
    key = setting.epoch.shared_seed
    return replace(run.input(), key=key, setting=setting, shared=True, must_repeat=True)


class Deal:
    def __init__(self, source: Any, by_rank: bool, terms: Terms) -> None:
        self._source, self._by_rank, self._terms = source, by_rank, terms
        self._at_start = DealState(released=terms.released)

    def seat(self, seat: Seat) -> Seat:
        return seat if self._by_rank else seat.alone()

    def _state_of(self, former: Former) -> DealState:
        return DealState(*former.counters or self._at_start)

    def produce(self, run: Run, setting: Setting) -> Pairs:
        raise NotImplementedError

    def hand_over(self, handover: Handover) -> None:
        raise NotImplementedError

    def _advise_on_count(self, run: Run, setting: Setting, count: int) -> None:
        readers = self.seat(setting.seat).readers
        if run.lap_count and readers > max(count * run.lap_count, 1):
            setting.advise(
                f"The pipe has fewer items at its point of sharding than the {readers} workers "
                "that share them, so some have nothing to do. Use more source items, fewer "
                "workers, or a later sharding_filter()."
            )


class ListDeal(Deal):
    """A worker goes straight to its own items. The place is an index."""

    _coming: tuple[int, Iterator[shares.Share]] | None = None  # a lap, and the shares from it on

    def produce(self, run: Run, setting: Setting) -> Pairs:
        items, counters = self._source.iterable, run.state(*self._at_start).counters
        agreement.check_list(shared(run, setting), items)
        if run.lap == 0:
            self._advise(run, setting)
        for _, indices in handovers.backlog_of(run):
            for index in indices:
                yield index, items[index]
        if run.lap > counters[0]:
            counters[:2] = run.lap, 0
        state = DealState(*counters)
        lap, start = state.start()
        if lap != run.lap:
            return
        if self._coming and self._coming[0] == lap:
            coming = self._coming[1]
        else:
            seat = self.seat(setting.seat)
            coming = self._shares(seat, state, lap, self._to_ranks(seat))
        self._coming = lap + 1, coming
        share, whole = next(coming), range(len(items))
        for index in shares.between([whole] if run.is_undealt else share, start, len(items)):
            counters[1] = index + 1
            yield index, items[index]

    def _to_ranks(self, seat: Seat) -> Iterator[shares.Hands]:
        return shares.to_ranks(self._source.sizes or (), seat.ranks, self._terms.first_slot)

    def _shares(
        self, seat: Seat, state: DealState, first: int, by_rank: Iterator[shares.Hands]
    ) -> Iterator[shares.Share]:
        """A worker's, in each lap from `first` on."""
        length, sizes = len(self._source.iterable), self._source.sizes
        slot, rotates = self._terms.first_slot, self._terms.rotates
        if state.released:
            return itertools.repeat(shares.in_turn(length, seat, 0, 0, rotates=False))
        if not sizes:
            laps = itertools.count(first)
            return (shares.in_turn(length, seat, lap, slot, rotates=rotates) for lap in laps)
        if len(sizes) != length:
            raise ValueError("the list of shards has changed since their sizes were taken")
        by_worker = itertools.islice(shares.to_workers(sizes, by_rank, seat), first, None)
        return ([sorted(hands[seat.worker])] for hands in by_worker)

    def _advise(self, run: Run, setting: Setting) -> None:
        items, sizes = self._source.iterable, self._source.sizes
        if not sizes:
            self._advise_on_count(run, setting, len(items))
            return
        readers, largest = self.seat(setting.seat).readers, max(sizes)
        if run.lap_count and largest * readers > _UNFAIR * sum(sizes) * run.lap_count:
            setting.advise(
                f"The shard {name_shard(items[sizes.index(largest)])} is too large for a fair "
                f"deal: it has {largest / sum(sizes):.0%} of its source, and there are {readers} "
                "workers. Cut it up, or put sharding_filter() after the step that reads it."
            )

    def hand_over(self, handover: Handover) -> None:
        states, sizes = list(map(self._state_of, handover.former)), self._source.sizes
        frontier = max(state.start() for state in states)
        # All ranks must find the same frontier, so it may not depend on their own workers.
        left, ranks = len(self._source.iterable) - frontier[1], handover.seats[0].ranks
        are_few = handover.shards is not None and left <= _FEW * ranks
        if frontier[1] and (sizes or are_few):  # the rest of the lap joins the open shards
            frontier = frontier[0] + 1, 0
        handover.set_counters(0, 0, *frontier, handover.is_within_rank and states[0].released)
        lots = [lot for former in handover.former for lot in former.backlog()]
        lots += self._unread(handover.former, states, frontier)
        if handover.shards is None and not sizes:
            handover.deal_by_count(lots)
            return
        weighed = handover.weigh(lots, lambda index: sizes[index] if sizes else 1)
        if handover.shards is None:
            handover.deal_by_size(weighed)
        else:
            handover.shards.extend(weighed)

    def _unread(
        self, workers: list[Former], states: list[DealState], frontier: tuple[int, ...]
    ) -> Iterator[Lot]:
        """What lies between each worker's place and the frontier."""
        length, end = len(self._source.iterable), frontier[0] + bool(frontier[1])
        by_rank = itertools.tee(self._to_ranks(self.seat(workers[0].seat)), len(workers))
        for former, state, hands in zip(workers, states, by_rank, strict=True):
            first, start = state.start()
            coming = self._shares(self.seat(former.seat), state, first, hands)
            for lap, share in zip(range(first, end), coming, strict=False):
                stop = frontier[1] if lap == frontier[0] else length
                if indices := tuple(shares.between(share, start * (lap == first), stop)):
                    yield Lot(lap, 0, 0, Bundle(indices))


class StreamDeal(Deal):
    """Each worker reads all items, and keeps its own. The place counts them, through all laps.

    The backlog is the places before the frontier that are its own, the next one last.
    """

    def produce(self, run: Run, setting: Setting) -> Pairs:
        state = run.state(*self._at_start)
        seat = Seat(0, 1, 0, 1) if run.is_undealt else self.seat(setting.seat)
        counters, backlog = state.counters, state.missing
        if run.lap < counters[0]:
            return
        if run.lap > counters[0]:
            counters[:2] = run.lap, 0 if DealState(*counters).released else counters[1]
            run.input().restart()
        self._advise_on_sizes(run, setting)
        pairs = self._source.open(before := shared(run, setting))
        if self._source.inputs():  # a source is checked by its items
            pairs = agreement.follow(before, pairs, "addresses", lambda pair: hash(pair[0]))
        numbered = zip(pairs, places := itertools.count(counters[1]), strict=False)
        while backlog and (found := _nth(numbered, backlog[-1] - counters[1])):
            counters[1] = backlog.pop() + 1
            yield found[0]
        if not backlog:
            skip = _own_places(DealState(*counters), seat, 1 << 62).start - counters[1]
            for pair, place in itertools.islice(numbered, skip, None, seat.readers):
                counters[1] = place + 1
                yield pair
        counters[1] = next(places)
        if run.lap == 0:
            self._advise_on_count(run, setting, counters[1])

    def _advise_on_sizes(self, run: Run, setting: Setting) -> None:
        is_opened = run.lap or any(isinstance(step, FlatMap) for step in self._source.walk())
        if not is_opened and has_sizes(self._source) and setting.seat.readers > 1:
            setting.advise(
                "The shards are dealt out in turn and not by their sizes, since a step comes "
                "between the source and the point of sharding. Apply that step to the list."
            )

    def hand_over(self, handover: Handover) -> None:
        """All go on from where the one that was furthest behind stood in the shared steps."""
        states = [self._counted(former, handover) for former in handover.former]
        frontier = max(max(state.place, state.frontier) for state in states)
        backlog: list[int] = []
        for former, state in zip(handover.former, states, strict=True):
            backlog += (*former.buffer, *_own_places(state, self.seat(former.seat), frontier))
        backlog.sort(reverse=True)
        last = min(range(len(states)), key=lambda n: (states[n].place, states[n].lap))
        counters = DealState(states[last].lap, states[last].place, frontier=frontier)
        inside = f"{handover.path}."
        common = {p: s for p, s in handover.former[last].steps.items() if p.startswith(inside)}
        for steps, seat in zip(handover.states, handover.seats, strict=True):
            own = Bundle(tuple(backlog[seat.slot :: seat.readers]))
            steps |= common | {handover.path: (tuple(counters), own)}

    def _counted(self, former: Former, handover: Handover) -> DealState:
        """Version 1 did not count the items here, but some steps count those that they give."""
        state, source = self._state_of(former), self._source
        if not state.released:
            return state
        counts = source.is_source() or isinstance(source, Take)
        if handover.is_repeated or not (counts or (isinstance(source, Shuffle) and source.enabled)):
            raise handovers.refusal(
                f"the split after {source.name_in_errors()}",
                "was saved by release 0.1, without its place",
            )
        return state._replace(place=sum(former.input().counters[:1]))


def _own_places(state: DealState, seat: Seat, stop: int) -> range:
    start = max(state.place, state.frontier)
    return range(start + (seat.slot - start) % seat.readers, stop, seat.readers)


def _nth(items: Iterator[Any], number: int) -> Any:
    return next(itertools.islice(items, number, None), None)
