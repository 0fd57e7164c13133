"""A data loader on recycled shared memory, for NumPy, PyTorch and JAX."""

from dataloader.collate.leaves import default_collate, default_convert, register_collate
from dataloader.collate.padding import Padded, pad_collate
from dataloader.datasets import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
    random_split,
)
from dataloader.distributed import DistributedSampler
from dataloader.errors import (
    CheckpointError,
    CollateError,
    WorkerError,
    WorkerRestartWarning,
    WorkerTimeoutError,
)
from dataloader.loader import DataLoader
from dataloader.samplers import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from dataloader.seeding.generators import keep_state
from dataloader.seeding.sample import sample_rng
from dataloader.stats import Stats
from dataloader.worker_info import WorkerInfo, get_worker_info

__version__ = "0.1.0"

__all__ = [
    "BatchSampler",
    "ChainDataset",
    "CheckpointError",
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
