"""Several trainers that share one dataset."""

import functools
import os
import warnings
from collections.abc import Sequence, Sized
from dataclasses import replace
from typing import Any

from dataloader.data import orders
from dataloader.data.chunks import orders as chunk_orders
from dataloader.data.chunks.chunking import Chunking
from dataloader.data.datasets import torch_data
from dataloader.data.orders import Leg, Order, Share
from dataloader.data.samplers import ArraySampler
from dataloader.seeding.seeds import derive
from shm import system


def find_ranks() -> tuple[int, int] | None:
    """This process's rank and the world size, from `torch.distributed` or else the environment."""
    if (torch := torch_data.get()) and (ranks := torch.ranks()):
        return check_rank(*ranks)
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return check_rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return None


def check_rank(rank: int, world_size: int) -> tuple[int, int]:
    if not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} is outside a world of size {world_size}: ranks count from 0")
    return rank, world_size


def check_padding(drop_last: bool, pad: bool) -> None:
    if drop_last and not pad:
        raise ValueError("drop_last=True contradicts pad=False, which gives every sample once")


def count_local_ranks() -> int:
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"])
    if "LOCAL_RANK" not in os.environ:
        return 1
    # Lightning's launcher gives only the size of the world. A machine has a rank for each GPU.
    _, world_size = find_ranks() or (0, int(os.environ.get("WORLD_SIZE", "1")))
    devices = torch.count_devices() if (torch := torch_data.get()) else 0
    return min(world_size, devices or world_size)


def cpus_per_rank() -> int:
    return system.usable_cpus() // count_local_ranks()


class DistributedSampler(ArraySampler):
    """One rank's share of a dataset. Call `set_epoch` before each epoch, here or on the loader.

    The rank and the world size come from the arguments, from an initialised `torch.distributed`,
    or from `RANK` and `WORLD_SIZE`. All ranks get the same number of samples: a few are repeated,
    or with `drop_last` left out. With `pad=False`, for evaluation, each comes exactly once.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        pad: bool = True,
    ) -> None:
        if num_replicas is None or rank is None:
            if (found := find_ranks()) is None:
                raise RuntimeError(
                    "DistributedSampler found no ranks. Pass num_replicas and rank, initialise "
                    "torch.distributed, or set RANK and WORLD_SIZE as torchrun does."
                )
            rank = found[0] if rank is None else rank
            num_replicas = found[1] if num_replicas is None else num_replicas
        check_padding(drop_last, pad)
        self.rank, self.num_replicas = check_rank(rank, num_replicas)
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.drop_last, self.pad = drop_last, pad
        self.epoch = 0
        self._completed: int | None = None
        self._warned = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the order that all ranks share. Nothing else changes it."""
        self.epoch = epoch

    def share(self) -> Share:
        return Share(self.rank, self.num_replicas, self.drop_last, self.pad)

    def whole_order(self) -> Order:
        if not self.shuffle:
            return Order.sequential(len(self.dataset))
        return self.watched(orders.permutation(len(self.dataset), _seed_of(self)))

    def watched(self, order: Order) -> Order:
        """A shuffled order, which warns if it is the second of its epoch."""
        return replace(order, on_exhausted=functools.partial(self._complete, self.epoch))

    def order(self, seed: int | None) -> Order:
        share = self.share()
        return chunks_for_rank(self, share, self.dataset) or share.deal(self.whole_order())

    def _complete(self, epoch: int) -> None:
        if self._completed == epoch and not self._warned:
            self._warned = True
            warnings.warn(
                "DistributedSampler gave the same shuffled order twice. "
                "Call loader.set_epoch(epoch) before each epoch.",
                stacklevel=2,
            )
        self._completed = epoch

    @property
    def num_samples(self) -> int:
        """How many samples this rank gets in an epoch."""
        return self.share().count(len(self.dataset))

    def __len__(self) -> int:
        return self.num_samples


def _seed_of(sampler: Any) -> int:
    return derive("ranks", int(sampler.seed), int(sampler.epoch))


def chunks_for_rank(
    sampler: Any, share: Share, dataset: Any, skipped: int = 0, legs: Sequence[Leg] = ()
) -> Order | None:
    """The order of our distributed sampler or of torch's, if `dataset` has chunks."""
    if not (chunking := Chunking.of(dataset)) or len(dataset) != len(sampler.dataset):
        return None
    runs, window = chunking.runs(dataset), chunking.window
    if not sampler.shuffle:
        return share.deal(chunk_orders.in_sequence(runs, window), skipped)
    order = chunk_orders.shuffled(runs, window, _seed_of(sampler), share, legs)
    return sampler.watched(order) if isinstance(sampler, DistributedSampler) else order
