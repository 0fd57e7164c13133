"""Samplers say which indices an epoch visits, and in what order."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from dataloader.data import orders
from dataloader.data.orders import Order
from dataloader.seeding.generators import draw_seed

T_co = TypeVar("T_co", covariant=True)


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


class Sampler(Generic[T_co]):
    """The indices of an epoch. Any iterable will do as well; `__len__` is optional."""

    def __iter__(self) -> Iterator[T_co]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class ArraySampler(Sampler[int]):
    """A sampler that the loader reads in arrays, unless a subclass overrides `__iter__`."""

    generator: Any = None

    def order(self, seed: int | None) -> Order:
        """One epoch's indices. `seed` is the loader's for that epoch, if there is a loader."""
        raise NotImplementedError

    def _seed(self, seed: int | None) -> int:
        return draw_seed(self.generator) if seed is None or self.generator is not None else seed

    def __iter__(self) -> Iterator[int]:
        yield from self.order(None)


class SequentialSampler(ArraySampler):
    """Every index, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def order(self, seed: int | None) -> Order:
        return Order.sequential(len(self))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(ArraySampler):
    """`num_samples` random indices: by default, each index once."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Any = None,
    ) -> None:
        if not isinstance(replacement, bool):
            raise TypeError(f"replacement must be True or False, not {replacement!r}")
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        if not len(data_source):
            raise ValueError("cannot shuffle an empty dataset")
        check_count("num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        """The length of an epoch. It follows the dataset's unless it was given."""
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def order(self, seed: int | None) -> Order:
        size, seed = len(self.data_source), self._seed(seed)
        if self.replacement:
            return orders.draws(len(self), seed, lambda uniform: (uniform * size).astype(np.int64))
        return orders.permutations(size, len(self), seed)

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(ArraySampler):
    """The given indices, in random order."""

    def __init__(self, indices: Sequence[int], generator: Any = None) -> None:
        self.indices, self.generator = orders.key_table(indices), generator
        for key in self.indices if self.indices.dtype.hasobject else ():
            if type(key) is not int:
                raise TypeError(f"indices must be a sequence of integers, but one is {key!r}")

    def order(self, seed: int | None) -> Order:
        return orders.permutation(len(self), self._seed(seed)).then(self.indices.__getitem__)

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(ArraySampler):
    """`num_samples` indices, drawn in proportion to any number of `weights`."""

    def __init__(
        self, weights: Any, num_samples: int, replacement: bool = True, generator: Any = None
    ) -> None:
        check_count("num_samples", num_samples)
        self.weights = np.asarray(weights, np.float64)
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator
        check_weights(self.weights, num_samples, replacement)

    def order(self, seed: int | None) -> Order:
        weights = np.asarray(self.weights, np.float64)
        return orders.weighted(weights, self.num_samples, self.replacement, self._seed(seed))

    def __len__(self) -> int:
        return self.num_samples


def check_weights(weights: Any, num_samples: int, replacement: bool) -> None:
    if weights.ndim != 1 or not (np.all(weights >= 0) and 0 < weights.sum() < np.inf):
        raise ValueError("weights must be a flat sequence of finite numbers >= 0, not all 0")
    if not replacement and num_samples > (positive := np.count_nonzero(weights)):
        raise ValueError(
            f"num_samples={num_samples} contradicts replacement=False: "
            f"only {positive} weights are above 0"
        )


class BatchSampler(Sampler[list[Any]]):
    """The indices of `sampler`, in lists of `batch_size`."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        check_count("batch_size", batch_size)
        if not isinstance(drop_last, bool):
            raise ValueError(f"drop_last must be True or False, not {drop_last!r}")
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        yield from batched(self.sampler, self.batch_size, self.drop_last)

    def __len__(self) -> int:
        return count_batches(len(self.sampler), self.batch_size, self.drop_last)  # type: ignore[arg-type]


def pull_from(iterator: Iterator[T_co]) -> Iterator[T_co]:
    """A user's iterator may start again if `iter()` is called on it, or `next()` after its end."""
    return itertools.chain(map(next, itertools.repeat(iterator)))


def batched(items: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    rest = pull_from(iter(items))
    while len(batch := list(itertools.islice(rest, size))) == size:
        yield batch
    if batch and not drop_last:
        yield batch


def count_batches(samples: int, batch_size: int, drop_last: bool) -> int:
    return samples // batch_size if drop_last else -(-samples // batch_size)
