"""A data loader on recycled shared memory, for NumPy, PyTorch and JAX."""

import importlib

import shm  # noqa: F401  # first, since it refuses Windows
from dataloader import bridge, core
from dataloader.collate.leaves import default_collate, default_convert, register_collate
from dataloader.collate.padding import Padded, pad_collate
from dataloader.data.buckets import BucketBatchSampler
from dataloader.data.cached import CachedDataset
from dataloader.data.chunked import ChunkedDataset
from dataloader.data.datasets import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
)
from dataloader.data.ranks import DistributedSampler
from dataloader.data.samplers import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from dataloader.data.splitting import random_split
from dataloader.data.worker_info import WorkerInfo, get_worker_info
from dataloader.errors import (
    CheckpointError,
    CollateError,
    WorkerError,
    WorkerRestartWarning,
    WorkerTimeoutError,
)
from dataloader.loader import DataLoader
from dataloader.seeding.generators import keep_state
from dataloader.seeding.sample import sample_rng
from dataloader.stats import Stats

# The extras are imported only by a program that uses them.
bridge.on_first_use.append(lambda: importlib.import_module("dataloader.torch.support"))
core.ray_options.append(lambda: importlib.import_module("dataloader.ray").RayOptions())

__version__ = "0.1.0"

__all__ = [
    "BatchSampler",
    "BucketBatchSampler",
    "CachedDataset",
    "ChainDataset",
    "CheckpointError",
    "ChunkedDataset",
    "CollateError",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "DistributedSampler",
    "IterableDataset",
    "Padded",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "StackDataset",
    "Stats",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "WeightedRandomSampler",
    "WorkerError",
    "WorkerInfo",
    "WorkerRestartWarning",
    "WorkerTimeoutError",
    "default_collate",
    "default_convert",
    "get_worker_info",
    "keep_state",
    "pad_collate",
    "random_split",
    "register_collate",
    "sample_rng",
]
