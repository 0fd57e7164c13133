"""Shuffled rows of a table in HDF5, compressed with gzip."""

from pathlib import Path
from typing import Any

import h5py

from benchmarks.real.tables import CHUNK, ROWS, WIDTH, blocks, loader_of


def write(folder: Path, rows: int = ROWS) -> None:
    with h5py.File(folder / "table.h5", "w") as file:
        options = {"chunks": (CHUNK, WIDTH), "compression": "gzip"}
        features = file.create_dataset("features", (rows, WIDTH), "f4", **options)
        labels = file.create_dataset("labels", (rows,), "i1")
        for place, *values in blocks(rows):
            features[place], labels[place] = values


def make(form: str, folder: Path, share: float = 1) -> Any:
    file = h5py.File(folder / "table.h5")
    return loader_of(form, file["features"], file["labels"], share)
