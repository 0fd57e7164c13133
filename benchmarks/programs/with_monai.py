"""Random crops of 96 voxels a side from scans of 128 and their masks, in a `CacheDataset`."""

import numpy as np
from monai import transforms
from monai.data import CacheDataset, DataLoader

from benchmarks.programs import print_rate

KEYS = "image", "label"
scans = [{key: np.full((1, 128, 128, 128), n, np.float32) for key in KEYS} for n in range(64)]
steps = [
    transforms.EnsureTyped(KEYS),
    transforms.RandSpatialCropd(KEYS, 96),
    transforms.RandFlipd(KEYS, prob=0.5),
]
dataset = CacheDataset(scans, transforms.Compose(steps), progress=False)
print_rate(DataLoader(dataset, 2, batch_size=2, shuffle=True), lambda batch: batch["image"])
