"""What torch, and datasets written for it, expect to find in a worker."""

from typing import Any

import torch
from torch.utils import data
from torch.utils.data import graph_settings

from dataloader.data.worker_info import WorkerInfo, get_worker_info
from dataloader.torch import private
from dataloader.torch.collate import install_short_cuts
from dataloader.torch.tensors import batch_reducers as batch_reducers
from dataloader.torch.tensors import dataset_reducers as dataset_reducers
from dataloader.worker.messages import Epoch


class _WorkerInfo(private.WorkerInfo):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name in ("id", "seed") and (ours := get_worker_info()):
            return getattr(ours, name)  # which notes that it was asked for
        return super().__getattribute__(name)


def use_one_thread() -> None:
    torch.set_num_threads(1)


def enter_worker(info: WorkerInfo, number: int, seed: int, first: Epoch | None) -> None:
    install_short_cuts()
    fields = {"id": number, "num_workers": info.num_workers, "seed": seed, "dataset": info.dataset}
    private.set_worker_info(_WorkerInfo(**fields))
    if first:  # before worker_init_fn, which may shard in its own way
        _shard_datapipe(info.dataset, first, number, info.num_workers)


def is_datapipe(dataset: object) -> bool:
    return isinstance(dataset, data.IterDataPipe)


def seed_datapipe(dataset: object, epoch: Epoch, in_caller: bool) -> None:
    if is_datapipe(dataset):
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(epoch.shared_seed))
        if in_caller:
            _shard_datapipe(dataset, epoch, 0, 1)


def _shard_datapipe(dataset: object, epoch: Epoch, number: int, workers: int) -> None:
    if is_datapipe(dataset):
        rank, world_size = epoch.torch_ranks
        graph_settings.apply_sharding(dataset, workers * world_size, number * world_size + rank)
