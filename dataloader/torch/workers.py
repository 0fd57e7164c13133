"""What torch, and datasets written for it, expect to find in a worker."""

from typing import Any

import torch
from torch.utils import data
from torch.utils.data import graph_settings
from torch.utils.data._utils import worker

from dataloader.engine.messages import Epoch
from dataloader.torch.collate import install_short_cuts
from dataloader.worker_info import WorkerInfo, get_worker_info


class _WorkerInfo(worker.WorkerInfo):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name in ("id", "seed") and (ours := get_worker_info()):
            return getattr(ours, name)  # which notes that it was asked for
        return super().__getattribute__(name)


def enter_worker(info: WorkerInfo, number: int, seed: int, first_epoch: Epoch | None) -> None:
    torch.set_num_threads(1)
    install_short_cuts()
    worker._worker_info = _WorkerInfo(
        id=number, num_workers=info.num_workers, seed=seed, dataset=info.dataset
    )
    if first_epoch:  # before worker_init_fn, which may shard in its own way
        _shard_datapipe(info.dataset, first_epoch, number, info.num_workers)


def ranks() -> tuple[int, int] | None:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def is_datapipe(dataset: Any) -> bool:
    return isinstance(dataset, data.IterDataPipe)


def shuffle_datapipe(dataset: Any, shuffle: bool | None) -> Any:
    return graph_settings.apply_shuffle_settings(dataset, shuffle)


def seed_datapipe(dataset: Any, epoch: Epoch, in_caller: bool) -> None:
    if is_datapipe(dataset):
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(epoch.shared_seed))
        if in_caller:
            _shard_datapipe(dataset, epoch, 0, 1)


def _shard_datapipe(dataset: Any, epoch: Epoch, number: int, workers: int) -> None:
    if is_datapipe(dataset):
        rank, world_size = epoch.torch_ranks
        graph_settings.apply_sharding(dataset, workers * world_size, number * world_size + rank)
