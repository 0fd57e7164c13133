"""Sampling and fetching, for the columns that bring neither."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.datasets import stack
from benchmarks.timing import each_epoch
from benchmarks.workloads import Workload


def lifetimes(work: Workload, epochs: int | None) -> Iterable[tuple[int, int | None]]:
    """A seed and a number of epochs for each start of the workers."""
    return [(0, epochs)] if work.persistent else ((n, 1) for n in each_epoch(epochs))


def index_batches(work: Workload, epochs: int | None, seed: int = 0) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(seed)
    for _ in each_epoch(epochs):
        order = rng.permutation(work.length) if work.shuffle else np.arange(work.length)
        for start in range(0, work.length, work.batch_size):
            yield order[start : start + work.batch_size]


@dataclass
class Fetcher:
    """Turns indices into a collated batch."""

    work: Workload
    dataset: Any

    def __call__(self, indices: np.ndarray) -> Any:
        return (self.work.collate or stack)([self.dataset[index] for index in indices.tolist()])

    def batch_bytes(self) -> int:
        """The size of a typical batch, for the peers that must be tuned to it."""
        batch = (self.work.collate or stack)([self.dataset[1]])
        fields = batch.values() if isinstance(batch, dict) else batch
        return self.work.batch_size * sum(field.nbytes for field in fields)
