"""Shuffle the rows of a compressed HDF5 file, and read each of its chunks only once."""

import tempfile
from pathlib import Path

import h5py
import numpy as np

from dataloader import ChunkedDataset, DataLoader, random_split


def main(path: Path) -> None:
    with h5py.File(path, "w") as file:
        features = np.random.default_rng(0).random((50_000, 32), np.float32)
        file.create_dataset("features", data=features, chunks=(256, 32), compression="gzip")
        file["labels"] = np.arange(50_000) // 5000  # sorted, which is the hardest to mix

    with h5py.File(path) as file:
        dataset = ChunkedDataset(file["features"], file["labels"])
        train, _ = random_split(dataset, [0.9, 0.1], np.random.default_rng(0))
        loader = DataLoader(train, 250, shuffle=True, seed=0, num_workers=2)
        labels = [set(labels.tolist()) for _, labels in loader]
    print(f"{len(labels)} batches, each with at least {min(map(len, labels))} of 10 labels")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "table.h5"))
