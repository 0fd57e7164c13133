"""The private names of torch that the drop-in depends on. Importing fails if one has gone."""

from torch.utils.data import dataloader
from torch.utils.data._utils import collate, worker

from dataloader.errors import private_name

EndlessSampler = private_name(dataloader, "_InfiniteConstantSampler")
WorkerInfo = private_name(worker, "WorkerInfo")
private_name(worker, "_worker_info")

__all__ = ["EndlessSampler", "WorkerInfo", "collate", "set_worker_info"]


def set_worker_info(info: object) -> None:
    worker._worker_info = info
