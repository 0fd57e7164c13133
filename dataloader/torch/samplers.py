"""torch's stock samplers as arrays, with the very draws that they would make."""

import abc
import functools
from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.utils.data.graph_settings
from torch.utils import data

from dataloader.data import orders, samplers
from dataloader.data.chunks.chunking import Chunking
from dataloader.data.orders import Order, Share
from dataloader.data.ranks import check_padding
from dataloader.inspection.objects import is_stock
from dataloader.torch.generators import draw

DATA: ModuleType = data
_MULTINOMIAL_LIMIT = 1 << 24
_EAGER_LIMIT = 1 << 26  # beyond it, `num_samples` means "for ever"


class WeightedRandomSampler(data.WeightedRandomSampler):
    """torch's sampler and its draws, but it also takes more than 2**24 weights."""

    def __iter__(self) -> Iterator[int]:
        yield from order(self, None)


class DistributedSampler(data.DistributedSampler, abc.ABC):
    """torch's sampler and its order. With `pad=False`, for evaluation, no sample comes twice."""

    pad = True

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        pad: bool = True,
    ) -> None:
        check_padding(drop_last, pad)
        super().__init__(dataset, num_replicas, rank, shuffle, seed, drop_last)
        if not pad:
            self.pad, self.total_size = False, len(dataset)
            self.num_samples = Share(self.rank, self.num_replicas, False, pad).count(len(dataset))

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """A script that has changed its import still has to know the samplers of libraries."""
        is_torchs = cls is DistributedSampler and issubclass(other, data.DistributedSampler)
        return is_torchs or NotImplemented


@functools.wraps(data.random_split)
def random_split(dataset: Any, *args: Any, **kwargs: Any) -> Any:
    parts = data.random_split(dataset, *args, **kwargs)
    for part in parts if Chunking.of(dataset) else ():
        part.indices.sort()  # so that it is fast without shuffling too
    return parts


def ranks() -> tuple[int, int] | None:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def count_devices() -> int:
    return int(torch.cuda.device_count())  # unlike others, this call does not start CUDA


def shuffle_datapipe(dataset: object, shuffle: bool | None) -> None:
    data.graph_settings.apply_shuffle_settings(dataset, shuffle)


def _is(sampler: Any, *kinds: type) -> bool:
    return any(is_stock(sampler, kind, "__iter__") for kind in kinds)


def is_stock_sampler(sampler: Any) -> bool:
    if hasattr(sampler, "state_dict"):
        return False
    if _is(sampler, data.RandomSampler):
        if not sampler.replacement and sampler.num_samples <= len(sampler.data_source):
            return True
        # It draws as it goes, which shows in a generator of the user's after an early break.
        return sampler.generator is None and sampler.num_samples <= _EAGER_LIMIT
    if _is(sampler, data.SubsetRandomSampler):
        return len(sampler.indices) > 0 and isinstance(sampler.indices[0], int | np.integer)
    weighted = data.WeightedRandomSampler, WeightedRandomSampler
    return _is(sampler, data.SequentialSampler, *weighted) or share_of(sampler) is not None


def share_of(sampler: Any) -> Share | None:
    if not _is(sampler, data.DistributedSampler) or hasattr(sampler, "state_dict"):
        return None
    pad = DistributedSampler not in type(sampler).__mro__ or sampler.pad
    share = Share(sampler.rank, sampler.num_replicas, sampler.drop_last, pad)
    return share if share.count(len(sampler.dataset)) == sampler.num_samples else None


def whole_order(sampler: Any) -> Order:
    if not sampler.shuffle:
        return Order.sequential(len(sampler.dataset))
    generator = torch.Generator().manual_seed(sampler.seed + sampler.epoch)
    return _permutation(len(sampler.dataset), generator)


def order(sampler: Any, seed: int | None) -> Order:
    """With the loader's `seed`, a sampler that has no generator leaves the global one alone."""
    if _is(sampler, data.SequentialSampler):
        return Order.sequential(len(sampler.data_source))
    generator = sampler.generator
    seed = seed if generator is None else None
    if _is(sampler, data.SubsetRandomSampler):
        size = len(sampler.indices)
        shuffled = _permutation(size, generator) if seed is None else orders.permutation(size, seed)
        return shuffled.then(orders.key_table(sampler.indices).__getitem__)
    if _is(sampler, data.RandomSampler):
        if seed is None:
            return _random_order(sampler)
        ours = samplers.RandomSampler(sampler.data_source, sampler.replacement, sampler.num_samples)
        return ours.order(seed)
    weights, count, replacement = sampler.weights, sampler.num_samples, sampler.replacement
    if seed is None and len(weights) <= _MULTINOMIAL_LIMIT:
        return _of(torch.multinomial(weights, count, replacement, generator=generator))
    weighted = samplers.WeightedRandomSampler(weights.cpu(), count, replacement)
    return weighted.order(draw(generator) if seed is None else seed)


def _random_order(sampler: Any) -> Order:
    size, count, generator = len(sampler.data_source), sampler.num_samples, sampler.generator
    if generator is None:
        generator = torch.Generator().manual_seed(draw())
    if sampler.replacement:
        return _of(torch.randint(size, (count,), generator=generator, device=generator.device))
    if count > size:
        laps = [torch.randperm(size, generator=generator) for _ in range(-(-count // size))]
        return _of(torch.cat(laps)[:count])
    shuffled = replace(_permutation(size, generator), length=count)
    if count < size or sampler.generator is None:
        return shuffled
    # torch draws one more permutation, of which it uses nothing.
    return replace(shuffled, on_exhausted=lambda: _permutation(size, generator))


def _permutation(size: int, generator: torch.Generator | None) -> Order:
    device = "cpu" if generator is None else generator.device
    return _of(torch.randperm(size, generator=generator, device=device))


def _of(indices: torch.Tensor) -> Order:
    return Order.of(indices.cpu().numpy())
