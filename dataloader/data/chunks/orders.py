"""Orders that stay within a window of chunks for a while."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dataloader.data.chunks.chunking import Runs, group_by_chunk
from dataloader.data.orders import Indices, Leg, Order, Share, Windows, permutation

Spans = list[tuple[int, int]]
"""Ranges of positions, end to end."""

_ALL = Share(0, 1, drop_last=False, pad=False)


def in_sequence(runs: Runs, window: int) -> Order:
    """Every index in order. Whole chunks pay only if those indices stay in one for a while."""
    chunks, lengths = runs
    ends = np.cumsum(lengths)
    order = Order.sequential(int(lengths.sum()))
    if len(distinct := np.unique(chunks)) <= window:
        return replace(order, windows=Windows(ends[-1:], lambda _: distinct))
    if 2 * len(chunks) > order.length:
        return order
    ends = np.append(ends[window - 1 : -1 : window], order.length)
    return replace(order, windows=Windows(ends, lambda n: np.unique(chunks[n * window :][:window])))


def shuffled(
    runs: Runs, window: int, seed: int, share: Share = _ALL, legs: Sequence[Leg] = ()
) -> Order:
    """A rank's part of the epoch: a stretch of the shuffled chunks, so that it reads no others.

    When the number of ranks changes, what the former ones have left is joined and cut up again.
    """
    whole = _Mixed(runs, window, seed, legs[0][0] if legs else share.world_size)
    left = [(0, whole.length)]
    for world_size, taken in legs:
        stretches = _stretches(_length(left), world_size)
        left = [span for start, stop in stretches for span in _cut(left, start + taken, stop)]
    if not share.count(total := _length(left)):
        return Order.sequential(0)
    start, stop = _stretches(total, share.world_size)[share.rank]
    own = _cut(left, start, min(stop, start + share.count(total)))
    padding = _cut(left, start % total, start % total + share.count(total) - _length(own))
    starts = np.cumsum([0, *(stop - start for start, stop in own + padding)])
    shifts = np.array([start for start, _ in own + padding]) - starts[:-1]

    def at(positions: Indices) -> Indices:
        return whole.at(positions + shifts[starts.searchsorted(positions, "right") - 1])

    return Order(share.count(total), at, windows=whole.windows_of(own))


def _stretches(total: int, ranks: int) -> Spans:
    size, longer = divmod(total, ranks)
    return list(itertools.pairwise(rank * size + min(rank, longer) for rank in range(ranks + 1)))


def _length(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def _cut(spans: Spans, first: int, end: int) -> Spans:
    """The part of `spans` from their `first` position to their `end`th."""
    parts = []
    for start, stop in spans:
        if (low := start + max(first, 0)) < (high := min(start + end, stop)):
            parts.append((low, high))
        first, end = first - (stop - start), end - (stop - start)
    return parts


class _Mixed:
    """All samples: the chunks are shuffled, and then the rows within each window."""

    def __init__(self, runs: Runs, window: int, seed: int, ranks: int) -> None:
        chunks, counts, self._sample_at = group_by_chunk(*runs)
        turn = np.random.default_rng([seed, 0]).permutation(len(chunks))
        self._chunks, self._ends = chunks[turn], np.cumsum(counts[turn])
        self._shifts = np.cumsum(counts)[turn] - self._ends
        self.length = int(counts.sum())
        cuts = [self._cuts_in(*span, window) for span in _stretches(self.length, ranks)]
        self._cuts = np.unique(np.concatenate([[0], *cuts]))
        self._mixing = functools.lru_cache(1)(functools.partial(_mixing, self._cuts, seed))

    def _chunk_range(self, start: int, stop: int) -> tuple[int, int]:
        first, last = self._ends.searchsorted([start, stop - 1], "right").tolist()
        return first, last + 1

    def _cuts_in(self, start: int, stop: int, window: int) -> Indices:
        """Where a stretch's windows end. They are of about one size, so the last mixes as well."""
        first, end = self._chunk_range(start, stop)
        count = -(-(end - first) // window)
        lasts = first + (end - first) * np.arange(1, count) // max(count, 1) - 1
        return np.append(self._ends[lasts], stop)

    def at(self, positions: Indices) -> Indices:
        numbers = self._cuts.searchsorted(positions, "right") - 1
        starts = np.flatnonzero(np.diff(numbers, prepend=-1))
        parts = zip(numbers[starts].tolist(), np.split(positions, starts[1:]), strict=True)
        mixed = np.concatenate(
            [self._mixing(number).at(part - self._cuts[number]) for number, part in parts]
        )
        mixed += self._cuts[numbers]
        return self._sample_at(mixed + self._shifts[self._ends.searchsorted(mixed, "right")])

    def windows_of(self, spans: Spans) -> Windows:
        numbers, ends, before = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], 0
        for start, stop in spans:
            first, last = self._cuts.searchsorted([start, stop - 1], "right").tolist()
            numbers.append(np.arange(first - 1, last))
            ends.append(np.minimum(self._cuts[first : last + 1], stop) - start + before)
            before += stop - start
        table = np.concatenate(numbers)

        def chunks(number: int) -> Indices:
            start, stop = self._cuts[table[number] :][:2]
            return np.sort(self._chunks[slice(*self._chunk_range(start, stop))])

        return Windows(np.concatenate(ends), chunks)


def _mixing(cuts: Indices, seed: int, number: int) -> Order:
    return permutation(int(cuts[number + 1] - cuts[number]), [seed, 1, number])
