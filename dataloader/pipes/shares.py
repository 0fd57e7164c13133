"""Which shards of a list each worker reads in each lap. Every worker can work that out alone.

Shards go to the ranks first, and then to each rank's workers, so that a rank's share does not
depend on any number of workers.
"""

import bisect
import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence

from dataloader.worker.managed import Seat

Share = list[Sequence[int]]
"""Indices, in ascending runs."""
Hands = list[list[int]]
"""The shards of each rank, or of each worker."""

_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread more evenly than any others


def in_turn(length: int, seat: Seat, lap: int, first_slot: int, *, rotates: bool) -> Share:
    """Shards of one size. The deal runs on from one lap into the next.

    With `rotates`, each lap starts at another shard, so that no worker keeps getting the same
    ones, in case their sizes do differ.
    """
    own = range((seat.slot - first_slot - lap * length) % seat.readers, length, seat.readers)
    turn = int(lap * _GOLDEN % 1 * length) if rotates else 0
    cut = bisect.bisect_left(own, length - turn)
    return [_shifted(own[cut:], turn - length), _shifted(own[:cut], turn)]


def _shifted(indices: range, by: int) -> range:
    return range(indices.start + by, indices.stop + by, indices.step)


def between(share: Share, start: int, stop: int) -> Iterator[int]:
    runs = (run[bisect.bisect_left(run, start) : bisect.bisect_left(run, stop)] for run in share)
    return itertools.chain.from_iterable(runs)


def to_ranks(sizes: Sequence[float], ranks: int, first: int = 0) -> Iterator[Hands]:
    """For each lap, the shards of each rank, the largest first."""
    largest_first = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    return _to_least_loaded(sizes, itertools.repeat(largest_first), ranks, first)


def to_workers(sizes: Sequence[float], by_rank: Iterable[Hands], seat: Seat) -> Iterator[Hands]:
    """For each lap of `to_ranks`, the shards of each worker of one rank."""
    return _to_least_loaded(sizes, (hands[seat.rank] for hands in by_rank), seat.workers, 0)


def _to_least_loaded(
    sizes: Sequence[float], laps: Iterable[list[int]], count: int, first: int
) -> Iterator[Hands]:
    loads = [0.0] * count
    for lap, shards in enumerate(laps):
        hands: Hands = [[] for _ in loads]
        # Ties go to another hand in each lap, in case equal sizes are only roughly equal.
        heap = [(load, (hand - first - lap) % count, hand) for hand, load in enumerate(loads)]
        heapq.heapify(heap)
        for shard in shards:
            _, precedence, hand = heap[0]
            hands[hand].append(shard)
            loads[hand] += sizes[shard]
            heapq.heapreplace(heap, (loads[hand], precedence, hand))
        yield hands
