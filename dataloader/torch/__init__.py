"""`torch.utils.data` on this engine. Change the import, and nothing else."""

from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    IterDataPipe,
    MapDataPipe,
    RandomSampler,
    Sampler,
    SequentialSampler,
    StackDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    get_worker_info,
)

from dataloader.data.buckets import BucketBatchSampler
from dataloader.data.cached import CachedDataset
from dataloader.data.chunked import ChunkedDataset
from dataloader.torch import patching, support  # noqa: F401
from dataloader.torch.accelerate import use_in_accelerate
from dataloader.torch.collate import default_collate, default_convert
from dataloader.torch.loader import DataLoader
from dataloader.torch.patching import install
from dataloader.torch.samplers import DistributedSampler, WeightedRandomSampler, random_split

__all__ = [
    "BatchSampler",
    "BucketBatchSampler",
    "CachedDataset",
    "ChainDataset",
    "ChunkedDataset",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "DistributedSampler",
    "IterDataPipe",
    "IterableDataset",
    "MapDataPipe",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "StackDataset",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "WeightedRandomSampler",
    "default_collate",
    "default_convert",
    "get_worker_info",
    "install",
    "random_split",
    "use_in_accelerate",
]

patching.install_for_command()
