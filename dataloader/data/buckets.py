"""Batches of like length, within a budget of padded tokens."""

import heapq
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from dataloader.data.orders import Indices, Leg, fits_int64
from dataloader.data.ranks import check_rank, find_ranks
from dataloader.data.samplers import Sampler, check_count
from dataloader.inspection.digest import digest
from dataloader.inspection.objects import class_name
from dataloader.seeding.seeds import derive

_BUCKET_WIDTH = 33  # the lengths in a bucket differ by at most one part in this many
_TOKENS_PER_PAD = 10


class BucketPlan(NamedTuple):
    """One rank's batches."""

    indices: Indices
    spans: Indices
    """Where each batch starts and stops in `indices`."""


class BucketBatchSampler(Sampler[list[int]]):
    """Batches of like length, for `batch_sampler=`. Less than a tenth is padding.

    Each pass has a new order, and the same number of batches on all ranks. On several ranks, a pass
    that is left early is given again, unless you call `set_epoch`.

    Args:
        lengths: The length of each sample.
        max_tokens: The most that a batch's longest length times its samples may come to.
        shuffle: False gives the same batches in each pass, the longest first.
        seed: Decides the orders. It has to be the same on all ranks.
        num_replicas: The number of ranks. By default it comes from `torch.distributed` or from
            `WORLD_SIZE`, and is 1 without those.
        rank: This process's rank, found in the same way.
    """

    def __init__(
        self,
        lengths: Sequence[int] | Any,
        max_tokens: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        check_count("max_tokens", max_tokens)
        table = _check_lengths(lengths, max_tokens).clip(min=1)
        self.max_tokens, self.shuffle, self.seed = int(max_tokens), shuffle, int(seed)
        self._given = rank, num_replicas
        if num_replicas is not None:
            self.ranks()
        self.epoch = 0
        """That of the next pass."""
        self._buckets = _sort_into_buckets(table)
        self._edges = _cut_batches(table, self._buckets, self.max_tokens)
        self._checksum = digest([digest(self._buckets), digest(self._edges)])

    def ranks(self) -> tuple[int, int]:
        """The rank and the world size. Lightning starts the ranks after the script has run."""
        rank, world_size = self._given
        if rank is None or world_size is None:
            if (found := find_ranks()) is None and (rank or (world_size or 1) > 1):
                raise RuntimeError(
                    "BucketBatchSampler found no ranks. Pass both num_replicas and rank, "
                    "initialise torch.distributed, or set RANK and WORLD_SIZE as torchrun does."
                )
            found = (0, 1) if found is None or world_size == 1 else found
            rank = found[0] if rank is None else rank
            world_size = found[1] if world_size is None else world_size
        return check_rank(rank, world_size)

    @property
    def sampler(self) -> Self:
        """Lightning and Accelerate look here for a `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass."""
        self.epoch = epoch

    def check_length(self, length: int | None) -> None:
        if length not in (None, len(self._buckets)):
            raise ValueError(
                f"the BucketBatchSampler has {len(self._buckets)} lengths, but the dataset has "
                f"{length} samples"
            )

    def describe(self) -> str:
        """What its orders depend on."""
        order = f"seed {self.seed}" if self.shuffle else "no shuffle"
        return f"{len(self._edges) - 1} batches ({self._checksum:08x}) with {order}"

    def begin_pass(self, epoch: int) -> None:
        """Only a lone rank counts it yet. Of several, one may merely look at a batch."""
        self.epoch = epoch + (self.ranks()[1] == 1)

    def end_pass(self, epoch: int) -> None:
        if self.epoch == epoch and self.ranks()[1] > 1:
            self.epoch += 1

    def plan(self, epoch: int, legs: Sequence[Leg] = ()) -> BucketPlan:
        """Ranks take turns along one list of batches, which does not depend on their number."""
        spans = np.stack([self._edges[:-1], self._edges[1:]], axis=1)
        if self.shuffle:
            rng = np.random.default_rng(derive("buckets", self.seed, int(epoch)))
            indices = rng.permutation(len(self._buckets))
            indices = indices[self._buckets[indices].argsort(kind="stable")]
            spans = spans[rng.permutation(len(spans))]
        else:
            indices = self._buckets.argsort(kind="stable")
        for world_size, steps in legs:
            spans = _even_out(spans, world_size)[steps * world_size :]
        rank, world_size = self.ranks()
        return BucketPlan(indices, _even_out(spans, world_size)[rank::world_size])

    def __iter__(self) -> Iterator[list[int]]:
        caller = sys._getframe(1).f_locals.get("self")
        if class_name(type(caller)).endswith(".BatchSamplerShard") and self.ranks()[1] > 1:
            raise ValueError(
                "a BucketBatchSampler gives each rank its own batches, and Accelerate would split "
                "those again. Leave its loader out of accelerator.prepare()."
            )
        indices, spans = self.plan(epoch := self.epoch)
        self.begin_pass(epoch)
        for number, (start, stop) in enumerate(spans.tolist(), 1):
            if number == len(spans):  # some trainers never ask beyond the last batch
                self.end_pass(epoch)
            yield indices[start:stop].tolist()

    def __len__(self) -> int:
        return -(-(len(self._edges) - 1) // self.ranks()[1])


def _check_lengths(lengths: Any, max_tokens: int) -> Indices:
    table = np.asarray(lengths if hasattr(lengths, "__array__") else list(lengths))
    if table.size and not fits_int64(table):
        raise TypeError(
            f"lengths must be a flat sequence of integers, not {table.dtype} of shape {table.shape}"
        )
    table = table.astype(np.int64).reshape(-1)
    if (wrong := np.flatnonzero(table < 0)).size:
        raise ValueError(f"sample {wrong[0]} has a negative length, {table[wrong[0]]}")
    if (wrong := np.flatnonzero(table > max_tokens)).size:
        raise ValueError(
            f"sample {wrong[0]} has length {table[wrong[0]]}, which is over max_tokens="
            f"{max_tokens} ({wrong.size} samples are). Cut or leave out those, or raise max_tokens."
        )
    return table


def _sort_into_buckets(lengths: Indices) -> np.ndarray:
    """Each sample's, from 0 for the longest. Integers alone decide, so all machines agree."""
    lows = [1]
    longest = int(lengths.max(initial=0))
    while lows[-1] <= longest:
        lows.append(lows[-1] + max(lows[-1] // _BUCKET_WIDTH, 1))
    return (len(lows) - 1 - np.searchsorted(lows, lengths, "right")).astype(np.uint16)


def _cut_batches(lengths: Indices, buckets: np.ndarray, max_tokens: int) -> Indices:
    """Where batches start among the samples sorted by bucket, and where the last one ends.

    Any sample of a bucket may stand at any of its places, so the cuts hold for every epoch.
    """
    counts = np.bincount(buckets)
    shortest, longest = np.full(len(counts), max_tokens), np.zeros(len(counts), np.int64)
    np.minimum.at(shortest, buckets, lengths)
    np.maximum.at(longest, buckets, lengths)
    starts, position = [], 0
    width = room = allowance = 0  # of the open batch: the last is how much padding it may yet have
    for count, low, high in zip(counts.tolist(), shortest.tolist(), longest.tolist(), strict=True):
        end = position + count
        cost = _TOKENS_PER_PAD * (width - low) - low  # to the allowance, of one such sample
        joining = min(count, room, allowance // cost if cost > 0 else count)
        position, room, allowance = position + joining, room - joining, allowance - joining * cost
        if position < end:
            starts.append(np.arange(position, end, size := max_tokens // high))
            filled = end - int(starts[-1][-1])
            width, room, position = high, size - filled, end
            allowance = filled * (low - _TOKENS_PER_PAD * (high - low))
    return np.concatenate([*starts, [position]]).astype(np.int64)


def _even_out(spans: Indices, ranks: int) -> Indices:
    """Halve the largest batches until all ranks get as many. If none is left to halve, repeat."""
    if not (missing := -len(spans) % ranks):
        return spans
    largest = np.argsort(spans[:, 0] - spans[:, 1], kind="stable")[:missing]
    heap = [(a - b, n, a, b) for n, (a, b) in zip(largest, spans[largest].tolist(), strict=True)]
    cuts: list[tuple[int, int]] = []  # a batch's number, and where it is cut
    while len(cuts) < missing and heap[0][0] < -1:
        _, number, start, stop = heapq.heappop(heap)
        cuts.append((number, middle := (start + stop) // 2))
        heapq.heappush(heap, (start - middle, number, start, middle))
        heapq.heappush(heap, (middle - stop, number, middle, stop))
    # A cut is the end of one batch and the start of the next.
    numbers, middles = np.array(sorted(cuts * 2), np.int64).reshape(-1, 2).T
    edges = np.insert(spans.ravel(), 2 * numbers + 1, middles)
    return np.resize(edges, (len(spans) + missing, 2))
