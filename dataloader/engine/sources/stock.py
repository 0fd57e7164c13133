"""Knowing the stock samplers, whose orders can be had without iterating over them."""

from typing import Any

from dataloader.data.buckets import BucketBatchSampler
from dataloader.data.datasets import torch_data, with_torchs
from dataloader.data.orders import Share
from dataloader.data.ranks import DistributedSampler
from dataloader.data.samplers import ArraySampler, BatchSampler
from dataloader.engine.config import Config
from dataloader.inspection import objects
from dataloader.resume.own_state import is_stateful


def unbatch(config: Config) -> tuple[Any, int | None, bool]:
    """The sampler inside a stock batch sampler, its batch size and its `drop_last`."""
    outer = config.index_sampler
    is_plain = any(objects.is_stock(outer, kind, "__iter__") for kind in with_torchs(BatchSampler))
    if config.job.batched and is_plain and not is_stateful(outer):
        return outer.sampler, int(outer.batch_size), outer.drop_last
    return outer, None, False


def share_of(sampler: object) -> Share | None:
    """For a stock distributed sampler."""
    if isinstance(sampler, DistributedSampler):
        return sampler.share() if _is_ours(sampler) else None
    return torch.share_of(sampler) if (torch := torch_data.get()) else None


def _is_ours(sampler: object) -> bool:
    return objects.is_stock(sampler, ArraySampler, "__iter__") and not is_stateful(sampler)


def is_stock(config: Config) -> bool:
    """Whether the epoch's order can be had as arrays."""
    (sampler, size, _), torch = unbatch(config), torch_data.get()
    is_known = _is_ours(sampler) or bool(torch and torch.is_stock_sampler(sampler))
    return (is_known and bool(size or not config.job.batched)) or buckets_of(config) is not None


def buckets_of(config: Config) -> BucketBatchSampler | None:
    sampler = config.index_sampler
    is_plain = objects.is_stock(sampler, BucketBatchSampler, "__iter__")
    return sampler if config.job.batched and is_plain and not is_stateful(sampler) else None
