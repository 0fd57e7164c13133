"""Splitting a dataset at random."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataloader.data.chunks.chunking import Chunking
from dataloader.data.datasets import Subset
from dataloader.seeding.generators import draw_seed


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Any = None
) -> list[Subset[Any]]:
    """Split `dataset` at random, by counts that sum to its length or fractions that sum to 1.

    Samples that fractions leave over are dealt out one by one, from the first part on. For the same
    split in each run, pass a `generator` with a seed, such as `np.random.default_rng(0)`.
    The parts of a `ChunkedDataset` keep its order, so that they are fast without shuffling too.
    """
    total, counts = len(dataset), [int(length) for length in lengths]
    if math.isclose(sum(lengths), 1) and all(0 <= length <= 1 for length in lengths):
        counts = [math.floor(total * fraction) for fraction in lengths]
        for extra in range(total - sum(counts)):
            counts[extra % len(counts)] += 1
        if 0 in counts:
            warnings.warn(f"part {counts.index(0)} of the split is empty", stacklevel=2)
    elif counts != list(lengths) or sum(counts) != total or min(counts, default=0) < 0:
        raise ValueError(
            f"lengths must be counts that sum to {total} or fractions that sum to 1, not {lengths}"
        )
    order = np.random.default_rng(draw_seed(generator)).permutation(total)
    parts = np.split(order, np.cumsum(counts)[:-1])
    has_chunks = Chunking.of(dataset) is not None
    return [Subset(dataset, np.sort(part) if has_chunks else part) for part in parts]
