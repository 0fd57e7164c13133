"""Batch texts of like length, and see how much padding that saves."""

import numpy as np

from dataloader import BucketBatchSampler, DataLoader, pad_collate

lengths = np.random.default_rng(0).lognormal(4, 1, 5000).clip(1, 1024).astype(int)
texts = [np.ones(length, np.int64) for length in lengths]

loaders = {
    "shuffled": DataLoader(texts, 32, shuffle=True, seed=0, collate_fn=pad_collate()),
    "buckets": DataLoader(
        texts, batch_sampler=BucketBatchSampler(lengths, max_tokens=4096), collate_fn=pad_collate()
    ),
}
for name, loader in loaders.items():
    padded = sum(batch.values.size for batch in loader)
    print(f"{name}: {len(loader)} batches, {1 - lengths.sum() / padded:.0%} padding")
