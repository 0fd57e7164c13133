"""Which chunk each sample of a dataset lies in, through any nesting of subsets and joins."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from dataloader.data.chunked import ChunkedDataset
from dataloader.data.datasets import ConcatDataset, Subset, with_torchs
from dataloader.data.orders import Indices, key_table
from dataloader.inspection.digest import digest

Runs = tuple[Indices, Indices]
"""Samples in their order, as runs within one chunk: the chunks, and the lengths of the runs."""


def _chunked_parts(dataset: Any) -> list[ChunkedDataset] | None:
    """None if anything else is at the bottom of `dataset`."""
    if isinstance(dataset, ChunkedDataset):
        return [dataset]
    if isinstance(dataset, with_torchs(Subset)):
        return _chunked_parts(getattr(dataset, "dataset", None))
    if not isinstance(dataset, with_torchs(ConcatDataset)):
        return None
    found: list[ChunkedDataset] = []
    for part in getattr(dataset, "datasets", ()):
        if (inner := _chunked_parts(part)) is None:
            return None
        found += inner
    return found


class Chunking:
    """Numbers the chunks of all the parts of a dataset, from one part on to the next."""

    def __init__(self, parts: list[ChunkedDataset]) -> None:
        self.parts = list({id(part): part for part in parts}.values())
        self.sizes = np.concatenate([np.diff(part.edges) for part in self.parts])
        """The rows of each chunk."""
        self.window = min(len(self.sizes), *(part.window for part in parts))
        self.firsts = np.cumsum([0, *(len(part.edges) - 1 for part in self.parts)])
        """The number of each part's first chunk."""
        self.first_of = dict(zip(map(id, self.parts), self.firsts.tolist(), strict=False))

    @classmethod
    def of(cls, dataset: Any) -> Self | None:
        parts = _chunked_parts(dataset)
        return cls(parts) if parts and any(map(len, parts)) else None

    def describe(self) -> str:
        return f"{len(self.sizes)} chunks ({digest(self.sizes):08x}) with window {self.window}"

    def window_rows(self) -> int:
        return self.window * int(np.median(self.sizes))

    def check_room(self, free: int) -> None:
        row = max(sum(column.row_bytes for column in part.columns) for part in self.parts)
        needed = row * min(3 * self.window_rows(), int(self.sizes.sum()))
        if needed > free:
            raise MemoryError(
                f"windows of {self.window} chunks need {needed / 1e9:.1f} GB, but only "
                f"{free / 1e9:.1f} GB are free. Give the ChunkedDataset a lower window or "
                "chunk_rows, or write the file with fewer rows in a chunk."
            )

    def rows_of(self, chunk: int) -> tuple[ChunkedDataset, int, int]:
        """Its part, and where it starts and stops there."""
        part = self.parts[int(self.firsts.searchsorted(chunk, "right")) - 1]
        number = chunk - self.first_of[id(part)]
        return part, int(part.edges[number]), int(part.edges[number + 1])

    def runs(self, dataset: Any) -> Runs:
        """Of all of `dataset`. Where a subclass reads other rows, that only costs speed."""
        if isinstance(dataset, ChunkedDataset):
            lengths = np.diff(dataset.edges)
            runs = self.first_of[id(dataset)] + np.arange(len(lengths)), lengths
        elif isinstance(dataset, with_torchs(Subset)):
            runs = _pick(self.runs(dataset.dataset), key_table(dataset.indices))
        else:
            chunks, parts = zip(*map(self.runs, dataset.datasets), strict=True)
            runs = np.concatenate(chunks), np.concatenate(parts)
        return runs if runs[1].sum() == len(dataset) else _pick(runs, np.arange(len(dataset)))


def _pick(runs: Runs, indices: np.ndarray) -> Runs:
    """The runs of a subset. An index that is out of range raises only when it is read."""
    chunks, lengths = runs if len(runs[0]) else (np.zeros(1, np.int64), np.ones(1, np.int64))
    rows = indices.astype(np.int64, copy=False) % lengths.sum()
    if len(rows) * 16 < lengths.sum():
        picked = chunks[np.cumsum(lengths).searchsorted(rows, "right")]
    else:  # a table of all rows is several times faster
        picked = np.repeat(chunks.astype(np.int32), lengths)[rows]
    starts = np.flatnonzero(np.diff(picked, prepend=-1))
    return picked[starts], np.diff(starts, append=len(picked))


def group_by_chunk(
    chunks: Indices, lengths: Indices
) -> tuple[Indices, Indices, Callable[[Indices], Indices]]:
    """Sort runs by chunk: the chunks, their samples' counts, and the sample at each position."""
    if (chunks[1:] > chunks[:-1]).all():
        return chunks, lengths, lambda positions: positions
    narrow = np.repeat(chunks.astype(np.min_scalar_type(chunks.max())), lengths)  # sorts faster
    counts = np.bincount(narrow)
    return np.flatnonzero(counts), counts[counts > 0], narrow.argsort(kind="stable").__getitem__
