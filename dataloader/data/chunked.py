"""A dataset of arrays that are slow to read by the row."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from dataloader.data.chunks.arrays import SlicedArray, chunk_edges, copy_row
from dataloader.data.datasets import Dataset, check_transform, one_index
from dataloader.data.samplers import check_count


class RowsInMemory(Protocol):
    def row(self, dataset: "ChunkedDataset", index: int) -> tuple[Any, ...] | None: ...


rows_in_memory: ContextVar[RowsInMemory | None] = ContextVar("rows_in_memory", default=None)
"""The chunks that a loader has read for the batch that is being made."""


class ChunkedDataset(Dataset[Any]):
    """Sample `i` is the tuple of row `i` of each array. The loader reads whole chunks.

    With `shuffle=True`, it shuffles the chunks, and mixes the rows of `window` of them at a time.

    Args:
        *arrays: Anything with a `shape` and slices, such as the arrays of HDF5 or Zarr.
        transform: Takes the tuple of a sample, and returns the sample to use in its place.
        chunk_rows: The rows in a chunk, or a list of them if chunks differ. By default it comes
            from the `chunks` of the array with the largest rows, or else is what fills 1 MiB.
        window: How many chunks are mixed. The loader keeps two to five windows in memory.
    """

    def __init__(
        self,
        *arrays: Any,
        transform: Callable[[tuple[Any, ...]], Any] | None = None,
        chunk_rows: int | Sequence[int] | None = None,
        window: int = 64,
    ) -> None:
        check_transform(transform)
        check_count("window", window)
        self.columns = [SlicedArray(array, number) for number, array in enumerate(arrays)]
        if len(set(lengths := [column.length for column in self.columns])) != 1:
            raise ValueError(f"ChunkedDataset needs arrays of one length, but they have {lengths}")
        self.edges = chunk_edges(self.columns, chunk_rows)
        self.transform, self.window = transform, int(window)

    @property
    def arrays(self) -> tuple[Any, ...]:
        """As they were given."""
        return tuple(column.array for column in self.columns)

    def __len__(self) -> int:
        return self.columns[0].length

    def __getitem__(self, index: int) -> Any:
        index, length = one_index("ChunkedDataset", index), self.columns[0].length
        if not -length <= index < length:
            raise IndexError(f"index {index} is out of range for {length} samples")
        index, held = index % length, rows_in_memory.get()
        row = held and held.row(self, index)
        row = row or tuple([copy_row(one.read(index, index + 1), 0) for one in self.columns])
        return row if self.transform is None else self.transform(row)
