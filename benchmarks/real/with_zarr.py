"""Shuffled rows of a table in Zarr, with its default compression."""

from pathlib import Path
from typing import Any

import zarr

from benchmarks.real.tables import CHUNK, ROWS, WIDTH, blocks, loader_of


def write(folder: Path, rows: int = ROWS) -> None:
    group = zarr.open_group(folder / "table.zarr", mode="w")
    features = group.create_array(
        "features", shape=(rows, WIDTH), chunks=(CHUNK, WIDTH), dtype="f4"
    )
    labels = group.create_array("labels", shape=(rows,), dtype="i1")
    for place, *values in blocks(rows):
        features[place], labels[place] = values


def make(form: str, folder: Path, share: float = 1) -> Any:
    group = zarr.open_group(folder / "table.zarr", mode="r")
    return loader_of(form, group["features"], group["labels"], share)
