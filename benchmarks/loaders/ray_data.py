"""Ray Data with a pool of actors, one for each worker."""

import logging
from typing import Any

import numpy as np
import ray.data

from benchmarks.fetching import Fetcher
from benchmarks.timing import Batches, passes
from benchmarks.workloads import Workload

BLOCK = 128  # samples in each task: many, to spread its overhead, but within a 128 MB block


class Load:
    """The actor: turns a block of positions into a block of samples."""

    def __init__(self, work: Workload) -> None:
        self.fetch = Fetcher(work, work.dataset())
        self.order = np.random.default_rng(0).permutation(work.length)

    def __call__(self, block: dict[str, np.ndarray]) -> dict[str, Any]:
        images, labels = self.fetch(self.order[block["id"]])
        return {"image": images, "label": labels}


def batches(work: Workload) -> Batches:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.execution_options.preserve_order = True
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    # Whole batches to a block, so that the consumer's batches are views and not copies.
    blocks = work.length // BLOCK
    positions = ray.data.range(blocks * BLOCK, override_num_blocks=blocks).materialize()
    samples = positions.map_batches(
        Load,
        fn_constructor_args=(work,),
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(size=work.workers),
    )
    return passes(samples.iter_batches(batch_size=work.batch_size, prefetch_batches=2))
