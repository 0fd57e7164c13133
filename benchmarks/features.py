"""What single features cost or save.

To add a case, write a function that takes a variant's name and returns a figure, and decorate it
with `suite.case(unit, *variants)`. The last variant is the baseline.
"""

import random
import time
import timeit
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from benchmarks.datasets import Records
from benchmarks.isolation import tree_pss
from benchmarks.suite import Suite
from benchmarks.timing import consume
from benchmarks.wide import make_loader

suite = Suite("benchmarks.features", "What single features cost or save.", ("ours", "torch"))


@suite.case("ms")
def share_memory(variant: str) -> float:
    """`share_memory_()` of 256 MB."""
    if variant == "ours":
        from shm import tensor
    else:
        from torch import tensor

    tensor(np.ones(2**20, np.uint8)).share_memory_()  # pays for whatever is set up on first use
    large = tensor(np.ones(256 * 10**6, np.uint8))
    start = time.perf_counter()
    large.share_memory_()
    return (time.perf_counter() - start) * 1e3


@dataclass
class Table:
    """Each sample reads every page, so that every worker maps all of the array."""

    array: np.ndarray

    def __len__(self) -> int:
        return 16

    def __getitem__(self, index: int) -> int:
        return consume(self.array)


@suite.case("MB", cold=True, once=True)
def spawned_dataset(variant: str) -> float:
    """PSS of a 1 GB dataset in 4 spawned workers, beyond interpreters and the parent's array."""
    array = np.ones(10**9, np.uint8)
    interpreters_and_array = _pss_after_epoch(variant, Table(array[:1].copy()))
    return (_pss_after_epoch(variant, Table(array)) - interpreters_and_array) / 1e6


def _pss_after_epoch(variant: str, dataset: Table) -> int:
    options = {"batch_size": 1, "num_workers": 4, "multiprocessing_context": "spawn"}
    loader = make_loader(variant, dataset, **options)
    list(loader)
    pss = tree_pss()
    if variant == "ours":  # torch's has no close(), and stops its workers when it is dropped
        loader.close()
    return pss


@dataclass
class Pass:
    """One sample: how many private bytes a pass over the paths adds to the worker."""

    paths: Any

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> int:
        worker = psutil.Process()
        before = worker.memory_full_info().uss
        for position in range(len(self.paths)):
            self.paths[position]
        return worker.memory_full_info().uss - before


@suite.case("MB", "SharedList", "list", once=True)
def shared_list(variant: str) -> float:
    """Growth of a forked worker's private memory in a pass over 5 million paths."""
    import shm

    paths: Any = [f"/data/train/n{index % 1000:08}/{index:09}.jpg" for index in range(5_000_000)]
    if variant == "SharedList":
        paths = shm.SharedList(paths)
    # The kernel counts a shared page as private while only one process maps it, so map them here.
    Pass(paths)[0]
    with make_loader("ours", Pass(paths), num_workers=1, multiprocessing_context="fork") as loader:
        return next(iter(loader)).item() / 1e6


class HoldsGenerators(list[int]):
    def __init__(self) -> None:
        super().__init__(range(20_000))
        self.held = np.random.default_rng(0), np.random.RandomState(1), random.Random(2)


@suite.case("µs/batch", "ours", "drop-in", "unseeded")
def reseeding(variant: str) -> float:
    """A worker's time for a batch of one trivial sample, with three held generators to re-seed.

    The global ones are re-seeded too. The baseline has no workers, and so re-seeds nothing.
    """
    library, workers = ("ours", 0) if variant == "unseeded" else (variant, 1)
    loader = make_loader(
        library, HoldsGenerators(), batch_size=1, num_workers=workers, collate_fn=len
    )
    with loader:
        list(loader)
    return loader.stats().fetch / loader.stats().batches * 1e6


@suite.case("ns/batch", "with", "without")
def statistics(variant: str) -> float:
    """Records, with and without the clocks and counters.

    With no workers, nothing else hides their cost. It is small beside the machine's noise, so
    this takes the best of many short passes.
    """
    if variant == "without":
        from dataloader.engine import counters, dispatcher, iterator
        from dataloader.worker import base, indexed

        for module in (iterator, dispatcher, base, indexed):
            module.perf_counter = float
        iterator.BatchIterator._account = counters.Counters.add_batch = staticmethod(slice)
    loader = make_loader("ours", Records(32 * 200), batch_size=32, num_workers=0)
    return min(timeit.repeat(lambda: deque(loader, 0), number=1, repeat=300)) / 200 * 1e9


if __name__ == "__main__":
    suite.run(suite.parse())
