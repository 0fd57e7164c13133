"""Serving the rows of a `ChunkedDataset` from the windows that a task has brought."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dataloader.data.chunked import ChunkedDataset, rows_in_memory
from dataloader.data.chunks.arrays import SlicedArray
from dataloader.data.chunks.chunking import Chunking
from dataloader.data.orders import Indices
from dataloader.worker.messages import Window
from dataloader.worker.regions import WindowRegion
from shm.shared_file import SharedFile

_KEPT_BYTES = 32 << 20  # of long chunks, in each worker


def _has_long_chunks(part: ChunkedDataset, column: SlicedArray) -> bool:
    rows = column.chunk_rows
    if type(rows) is not int or not isinstance(column.example, np.ndarray):
        return False
    is_long = len(part.edges) > 2 * -(-column.length // rows)
    return is_long and rows * column.row_bytes <= _KEPT_BYTES // 4


class WindowReader:
    """It lasts for one pass, since the arrays may change between passes."""

    def __init__(self, chunking: Chunking, file: SharedFile) -> None:
        self._chunking, self._file = chunking, file
        self._regions: dict[int, WindowRegion] = {}
        self._open: list[WindowRegion] = []
        # Labels often have far longer chunks than the data, which are not to be read for each.
        long = [c for part in chunking.parts for c in part.columns if _has_long_chunks(part, c)]
        self._long = {id(column): column.chunk_rows for column in long}
        largest = max((column.chunk_rows * column.row_bytes for column in long), default=1)
        self._read_long = functools.lru_cache(_KEPT_BYTES // max(largest, 1))(SlicedArray.read)

    def run(self, windows: tuple[Window, ...], work: Callable[[], object]) -> None:
        token = rows_in_memory.set(self)
        try:
            for key, number, chunks in windows:
                with contextlib.suppress(OSError):  # without room, rows are read one by one
                    if number not in self._regions:
                        self._regions[number] = WindowRegion(self._file, number, self._chunking)
                    if self._regions[number].enter(key, chunks, self._read_chunk):
                        self._open.append(self._regions[number])
            work()
        finally:
            self._open = []
            self._file.unlock()
            rows_in_memory.reset(token)

    def _read_chunk(self, chunk: int) -> list[Any]:
        part, start, stop = self._chunking.rows_of(chunk)
        return [self._read(column, start, stop) for column in part.columns]

    def _read(self, column: SlicedArray, start: int, stop: int) -> Any:
        if not (size := self._long.get(id(column))) or start // size != (stop - 1) // size:
            return column.read(start, stop)
        first = start - start % size
        rows = self._read_long(column, first, min(first + size, column.length))
        return rows[start - first : stop - first]

    def row(self, dataset: ChunkedDataset, index: int) -> tuple[Any, ...] | None:
        if (first := self._chunking.first_of.get(id(dataset))) is not None:
            edges = dataset.edges.data
            chunk = bisect.bisect_right(edges, index) - 1
            for region in self._open:
                if row := region.row(first + chunk, index - edges[chunk]):
                    return row
        return None

    def locate(
        self, dataset: ChunkedDataset, rows: Indices
    ) -> Iterator[tuple[list[Any], Indices, np.ndarray]]:
        """For each region that has some of `rows`: its arrays, their rows there, and a mask."""
        if (first := self._chunking.first_of.get(id(dataset))) is None:
            return
        own = dataset.edges.searchsorted(rows, "right") - 1
        chunks, within = own + first, rows - dataset.edges[own]
        wanted = (rows >= 0) & (rows < len(dataset))
        for region in self._open:
            slots = region.chunks[:-1].searchsorted(chunks)
            found = wanted & (region.chunks[slots] == chunks)
            if region.is_plain and found.any():
                yield region.columns, (slots * region.slot_rows + within)[found], found
                wanted &= ~found
