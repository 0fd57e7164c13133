import numpy as np
from monai import transforms
from monai.data import CacheDataset, DataLoader, Dataset, ThreadDataLoader
from monai.utils import set_determinism
from recording import in_worker, show, show_global_generator

set_determinism(0)
scans = [{"image": np.full((24, 24, 24), n, np.float32), "label": n} for n in range(10)]
steps = [
    transforms.EnsureChannelFirstd("image", channel_dim="no_channel"),
    transforms.Spacingd("image", pixdim=(1.5, 1, 1)),
    transforms.RandFlipd("image", prob=0),
    in_worker,
]
for dataset in (
    Dataset(scans, transforms.Compose(steps)),
    CacheDataset(scans, transforms.Compose(steps), progress=False),
):
    loader = DataLoader(dataset, batch_size=3, shuffle=True, num_workers=2)
    for _ in range(2):
        for batch in loader:
            assert len(batch["image"].applied_operations) == len(batch["label"])
            show(batch["image"].as_tensor(), batch["image"].affine, batch["label"])
    show_global_generator()

threaded = ThreadDataLoader(range(8), batch_size=4, num_workers=1, use_thread_workers=True)
for batch in threaded:
    show(batch)
