"""Sampling and fetching, for the columns that bring neither."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from benchmarks.datasets import Clips, Images, Jpegs, Rows, stack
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


class Fetcher:
    """Turns indices into a collated batch, in the cheapest way known for the kind of work."""

    def __init__(self, work: Workload, dataset: Any, *, reuse: bool = False) -> None:
        """With `reuse`, each batch may overwrite the one before, which only the limit can allow."""
        self.work, self.dataset, self._reuse = work, dataset, reuse
        self._block: np.ndarray | None = None

    def __call__(self, indices: np.ndarray) -> Any:
        dataset = self.dataset
        if isinstance(dataset, Rows):
            return tuple(column.take(indices, 0) for column in dataset.columns)
        if isinstance(dataset, Images | Clips | Jpegs):
            return self._fill(indices.tolist())
        return (self.work.collate or stack)([dataset[index] for index in indices.tolist()])

    def _fill(self, indices: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each large sample goes into the batch while it is still in the processor's cache."""
        block, labels = self._block, np.empty(len(indices), np.int64)
        for row, index in enumerate(indices):
            sample, labels[row] = self.dataset[index]
            if block is None:
                block = np.empty(
                    (max(self.work.batch_size, len(indices)), *sample.shape), sample.dtype
                )
            block[row] = sample
        assert block is not None
        self._block = block if self._reuse else None
        return block[: len(indices)], labels

    def batch_bytes(self) -> int:
        """The size of a typical batch, for the peers that must be tuned to it."""
        batch = (self.work.collate or stack)([self.dataset[1]])
        fields = batch.values() if isinstance(batch, dict) else batch
        return self.work.batch_size * sum(field.nbytes for field in fields)
