"""An epoch's indices as arrays that can be read from any position."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

Leg = tuple[int, int]
"""A part of an epoch that ran on another world size: that size, and how far each rank got."""

BLOCK = 1 << 14
"""How many indices to compute at a time."""

_IN_MEMORY = 1 << 21


def fits_int64(array: np.ndarray) -> bool:
    """Whether `array` is a flat array of integers that a cast to `Indices` leaves as they are."""
    if array.ndim != 1 or array.dtype.kind not in "iu":
        return False
    return array.dtype.kind == "i" or int(array.max(initial=0)) < 1 << 63


def key_table(keys: Any) -> np.ndarray:
    """`keys` as an array: of integers if they fit `Indices`, and otherwise of objects."""
    with contextlib.suppress(ValueError):  # keys of several shapes
        if fits_int64(table := np.asarray(keys)):
            return table
    listed = keys.tolist() if hasattr(keys, "tolist") else keys
    plain = (int(key) if isinstance(key, np.integer) else key for key in listed)
    return np.fromiter(plain, object, len(listed))


class Windows(NamedTuple):
    """The stretches of an order that each stay within a few chunks."""

    ends: Indices
    """The position after each."""
    chunks: Callable[[int], Indices]
    """Those of a window, in rising order."""


@dataclass(frozen=True)
class Order:
    length: int
    at: Callable[[Indices], Indices]
    """The indices at rising positions."""
    on_exhausted: Callable[[], object] = lambda: None
    windows: Windows | None = None

    @classmethod
    def of(cls, indices: np.ndarray) -> "Order":
        return cls(len(indices), indices.__getitem__)

    @classmethod
    def sequential(cls, length: int) -> "Order":
        return cls(length, lambda positions: positions)

    def read(self, start: int, stop: int) -> np.ndarray:
        """`Indices`, unless they come from a `key_table` of objects."""
        indices = self.at(np.arange(start, min(stop, self.length)))
        return indices if indices.dtype.hasobject else indices.astype(np.int64, copy=False)

    def batches(self, start: int, stop: int, size: int) -> list[bytes] | list[list[Any]]:
        """Batches `start` to `stop`, each as the bytes of its `Indices`, or else as a list."""
        indices = self.read(start * size, stop * size)
        if indices.dtype.hasobject:
            return [indices[at : at + size].tolist() for at in range(0, len(indices), size)]
        data, step = indices.tobytes(), size * indices.itemsize
        return [data[at : at + step] for at in range(0, len(data), step)]

    def then(self, lookup: Callable[[Indices], Indices]) -> "Order":
        return replace(self, at=lambda positions: lookup(self.at(positions)))

    def __iter__(self) -> Iterator[int]:
        for start in range(0, self.length, BLOCK):
            yield from self.read(start, start + BLOCK).tolist()
        self.on_exhausted()


@dataclass(frozen=True)
class Share:
    """One rank's part of an order that all ranks know."""

    rank: int
    world_size: int
    drop_last: bool
    pad: bool

    def count(self, total: int) -> int:
        if self.drop_last:
            return total // self.world_size
        return len(range(0 if self.pad else self.rank, total, self.world_size))

    def deal(self, whole: Order, skip: int = 0) -> Order:
        """Every `world_size`th index after the first `skip`. Padding wraps around."""

        def at(positions: Indices) -> Indices:
            return whole.at((skip + self.rank + positions * self.world_size) % whole.length)

        if windows := whole.windows:
            ends = -((skip + self.rank - windows.ends) // self.world_size)
            windows = windows._replace(ends=ends.clip(min=0))
        return Order(self.count(max(whole.length - skip, 0)), at, whole.on_exhausted, windows)


def permutation(length: int, seed: Any) -> Order:
    """A random order of `range(length)`. A long one is computed as it is read, and never stored."""
    rng = np.random.default_rng(seed)
    if length <= _IN_MEMORY:
        return Order.of(rng.permutation(length))
    keys = rng.integers(1 << 64, size=6, dtype=np.uint64)

    def at(positions: Indices) -> Indices:
        values = _scramble(positions.astype(np.uint64), (length - 1).bit_length(), keys)
        # Values past the end walk on along their cycle, which has to come back into range.
        outside = np.flatnonzero(values >= length)
        while outside.size:
            values[outside] = _scramble(values[outside], (length - 1).bit_length(), keys)
            outside = outside[values[outside] >= length]
        return values.astype(np.int64)

    return Order(length, at)


def _scramble(
    values: NDArray[np.uint64], bits: int, keys: NDArray[np.uint64]
) -> NDArray[np.uint64]:
    """A Feistel network: one to one on numbers of `bits` bits, whatever its round function."""
    high, low = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    left, right = values >> low, values & np.uint64((1 << int(low)) - 1)
    for key in keys:
        mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        left, right = right, left ^ (mixed >> (np.uint64(64) - high))
        high, low = low, high
    scrambled: NDArray[np.uint64] = (left << low) | right
    return scrambled


def permutations(size: int, length: int, seed: int) -> Order:
    """The first `length` of one random order of `range(size)` after another."""
    if length <= size:
        return replace(permutation(size, [seed, 0]), length=length)
    latest: dict[int, Order] = {}

    def lap_order(lap: int) -> Order:
        if lap not in latest:
            latest.clear()
            latest[lap] = permutation(size, [seed, lap])
        return latest[lap]

    def at(positions: Indices) -> Indices:
        laps, offsets = np.divmod(positions, size)
        starts = np.flatnonzero(np.diff(laps, prepend=-1))
        parts = zip(laps[starts].tolist(), np.split(offsets, starts[1:]), strict=True)
        return np.concatenate([lap_order(lap).at(part) for lap, part in parts])

    return Order(length, at)


def draws(length: int, seed: int, pick: Callable[[NDArray[np.float64]], Indices]) -> Order:
    """Independent draws: `pick` turns uniform numbers in [0, 1) into indices."""

    def at(positions: Indices) -> Indices:
        first, bits = int(positions[0]), np.random.PCG64(seed)
        uniform = np.random.Generator(bits.advance(first)).random(positions[-1] - first + 1)
        return pick(uniform[positions - first])

    return Order(length, at)


def weighted(weights: NDArray[np.float64], length: int, replacement: bool, seed: int) -> Order:
    if replacement:
        edges = np.cumsum(weights)
        edges /= edges[-1]
        return draws(length, seed, lambda uniform: edges.searchsorted(uniform, side="right"))
    # A race of exponential clocks, each as fast as its weight, finishes in the order of drawing.
    with np.errstate(divide="ignore"):
        times = np.random.default_rng(seed).exponential(size=len(weights)) / weights
    winners = np.argpartition(times, length - 1)[:length]
    return Order.of(winners[times[winners].argsort()])
