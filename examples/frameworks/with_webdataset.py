"""webdataset: tar shards, shuffled, and resumed in mid-epoch."""

import tempfile
from itertools import islice

import numpy as np
import webdataset as wds

from dataloader import DataLoader


def make_loader(folder):
    # Resuming reads the stream again up to its place, so each shuffle needs a seed.
    shards = wds.WebDataset(folder + "/{0..7}.tar", shardshuffle=8, seed=0)
    samples = shards.shuffle(20, seed=0).decode().to_tuple("npy", "cls")
    return DataLoader(samples, batch_size=8, num_workers=2)


def labels(batches):
    return [label for _, batch in batches for label in batch.tolist()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with wds.ShardWriter(folder + "/%d.tar", maxcount=20, verbose=0) as writer:
            for index in range(160):
                writer.write({"__key__": str(index), "npy": np.zeros((8, 8)), "cls": index})

        with make_loader(folder) as loader:
            before = labels(islice(loader, 5))
            state = loader.state_dict()
        with make_loader(folder) as loader:
            loader.load_state_dict(state)
            after = labels(loader)
    print(f"{len(before)} samples, then {len(after)}: {len({*before, *after})} different ones")
