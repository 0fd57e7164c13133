"""The private names of torch that the drop-in depends on. Importing fails if one has gone."""

from torch.utils.data import IterableDataset, dataloader
from torch.utils.data._utils import collate, worker

from dataloader.errors import private_name

EndlessSampler = private_name(dataloader, "_InfiniteConstantSampler")
BaseIterator = private_name(dataloader, "_BaseDataLoaderIter")
private_name(dataloader.DataLoader, "_get_iterator")
forget_stream_classes = private_name(IterableDataset, "_abc_caches_clear")
WorkerInfo = private_name(worker, "WorkerInfo")
private_name(worker, "_worker_info")

__all__ = [
    "BaseIterator",
    "EndlessSampler",
    "WorkerInfo",
    "collate",
    "forget_stream_classes",
    "set_worker_info",
]


def set_worker_info(info: object) -> None:
    worker._worker_info = info
