"""All that the rest of the package needs of torch. `dataloader.bridge` hands this module out."""

import torch
from torch import from_numpy, set_num_threads

from dataloader.inspection.digest import array_readers
from dataloader.torch.collate import COLLATOR, default_collate, stack_without_rounding
from dataloader.torch.delivery import check_device, plan_delivery
from dataloader.torch.generators import (
    GLOBAL_GENERATOR,
    TorchHandle,
    accelerators_run,
    seed_accelerators,
    set_initial_seed,
)
from dataloader.torch.samplers import is_stock_sampler, order, share_of, whole_order
from dataloader.torch.tensors import DATASET_REDUCERS, batch_reducers, split_tensor, values_of
from dataloader.torch.workers import (
    enter_worker,
    is_datapipe,
    ranks,
    seed_datapipe,
    shuffle_datapipe,
)

DATA = torch.utils.data
GENERATOR, STREAM, TENSOR = torch.Generator, DATA.IterableDataset, torch.Tensor
COLLATES = default_collate, DATA.default_collate
array_readers[torch.Tensor] = values_of

__all__ = [
    "COLLATES",
    "COLLATOR",
    "DATA",
    "DATASET_REDUCERS",
    "GENERATOR",
    "GLOBAL_GENERATOR",
    "STREAM",
    "TENSOR",
    "TorchHandle",
    "accelerators_run",
    "batch_reducers",
    "check_device",
    "enter_worker",
    "from_numpy",
    "is_datapipe",
    "is_stock_sampler",
    "order",
    "plan_delivery",
    "ranks",
    "seed_accelerators",
    "seed_datapipe",
    "set_initial_seed",
    "set_num_threads",
    "share_of",
    "shuffle_datapipe",
    "split_tensor",
    "stack_without_rounding",
    "whole_order",
]
