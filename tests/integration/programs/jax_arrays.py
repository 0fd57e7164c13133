"""What JAX makes of the plain loader's batches."""

import gc
import sys

import numpy as np

import dataloader
from tests.integration.programs.common import report

BATCHES, BATCH_SIZE = 60, 4


class Filled:
    """Batches of its fields take 32 KiB, an odd size, 1 MiB and 16 bytes."""

    def __len__(self):
        return BATCHES * BATCH_SIZE

    def __getitem__(self, index):
        sizes = {"least": 2048, "odd": 2051, "large": 65536, "small": 1}
        return {name: np.full(size, index, np.float32) for name, size in sizes.items()}


def load(dataset, **options):
    import jax  # here, so that spawned workers need not import it

    total = jax.jit(lambda batch: batch["large"].max())
    copied, kept, totals = set(), {}, []
    with dataloader.DataLoader(dataset, BATCH_SIZE, **options) as loader:
        for number, batch in enumerate(loader):
            arrays = jax.device_put(batch)
            copied |= {
                n for n in batch if arrays[n].unsafe_buffer_pointer() != batch[n].ctypes.data
            }
            totals.append(total(batch))  # runs while later batches arrive
            if number % 7 == 0:  # the other blocks are recycled around these
                kept[number] = arrays
        del batch, arrays
        gc.collect()
        for batch in loader:
            batch["large"][:] = -1
    first = np.arange(BATCH_SIZE)[:, None]
    return {
        "copied": sorted(copied),
        "changed": [
            [number, name]
            for number, arrays in kept.items()
            for name, array in arrays.items()
            if (np.asarray(array) != first + number * BATCH_SIZE).any()
        ],
        "totals": list(map(float, totals)),
    }


def main(folder):
    samples = Filled()
    columns = {name: np.stack([samples[i][name] for i in range(240)]) for name in samples[0]}
    stacked = dataloader.StackDataset(**columns)
    spawn = {"num_workers": 2, "multiprocessing_context": "spawn"}
    results = {
        "inline": load(samples),
        "inline arrays": load(stacked),
        "spawn": load(samples, **spawn),
        "spawn arrays": load(stacked, **spawn),
        "persistent": load(samples, **spawn, persistent_workers=True),
        "forkserver": load(samples, num_workers=2, multiprocessing_context="forkserver"),
    }
    report(folder, "jax", results | {"torch": "torch" in sys.modules})


if __name__ == "__main__":
    main(sys.argv[1])
