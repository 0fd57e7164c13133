"""What the programs on compressed tables share."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.real import CLASS, make_loader

ROWS, WIDTH, CHUNK = 204_800, 128, 256


def blocks(rows: int) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Measurements with two decimals, and labels, a stretch of rows at a time."""
    rng, size = np.random.default_rng(0), 100 * CHUNK
    for start in range(0, rows, size):
        features = rng.standard_normal((size, WIDTH), np.float32).round(2)
        yield slice(start, start + size), features, rng.integers(0, 10, size)


class ByRow:
    def __init__(self, features: Any, labels: Any) -> None:
        self.features, self.labels = features, labels[:]  # the labels are small enough to load

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.integer]:
        return self.features[index], self.labels[index]


def loader_of(form: str, features: Any, labels: Any, share: float = 1) -> Any:
    from dataloader.torch import ChunkedDataset, random_split

    dataset = ChunkedDataset(features, labels[:]) if form == CLASS else ByRow(features, labels)
    if share < 1:
        dataset, _ = random_split(dataset, [share, 1 - share])
    return make_loader(form, dataset, batch_size=256, shuffle=True)
