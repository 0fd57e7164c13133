"""Shuffle the rows of a Parquet file, with its row groups as the chunks."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataloader import ChunkedDataset, DataLoader


class Column:
    """One column of a Parquet file, as an array with a shape, chunks and slices."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name, self.footer = path, name, pq.read_metadata(path)
        sizes = [self.footer.row_group(n).num_rows for n in range(self.footer.num_row_groups)]
        self.shape, self.chunks, self.edges = (sum(sizes),), (sizes,), np.cumsum([0, *sizes])

    def __getitem__(self, rows: slice) -> np.ndarray:
        first, last = np.searchsorted(self.edges, [rows.start, rows.stop - 1], "right") - 1
        with pq.ParquetFile(self.path, metadata=self.footer) as file:
            table = file.read_row_groups(range(first, last + 1), [self.name], use_threads=False)
        return table[0].slice(rows.start - self.edges[first], rows.stop - rows.start).to_numpy()


def main(path: Path) -> None:
    table = pa.table({"text": [f"review {n}" for n in range(10_500)], "stars": range(10_500)})
    pq.write_table(table, path, row_group_size=1000)

    dataset = ChunkedDataset(Column(path, "text"), Column(path, "stars"), window=8)
    loader = DataLoader(dataset, 64, shuffle=True, num_workers=2)
    texts = [text for batch, _ in loader for text in batch]
    print(f"{len(texts)} rows, {len(set(texts))} different ones")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "reviews.parquet"))
