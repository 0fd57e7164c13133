"""A pipe in a loader that Accelerate has prepared. Both would split it among the ranks."""

import inspect
import sys
from dataclasses import replace
from typing import Any

import torch

from dataloader.engine.config import Config
from dataloader.engine.layout import layout_of
from dataloader.engine.planner import Planner
from dataloader.seeding.seeds import derive
from dataloader.torch.callers import find_caller
from dataloader.worker.managed import ManagedStream

_MODULE = "accelerate.data_loader"


def is_wrapped_pipe(dataset: Any) -> bool:
    module = sys.modules.get(_MODULE)
    is_shard = module is not None and type(dataset) is module.IterableDatasetShard
    return is_shard and isinstance(dataset.dataset, ManagedStream)


def unwrap(config: Config) -> Config:
    """Accelerate's own split would read all of the pipe in every worker, so the pipe does it."""
    if not is_wrapped_pipe(shard := config.job.dataset):
        return config
    ranks = shard.process_index, shard.num_processes
    return config._replace(job=replace(config.job, dataset=shard.dataset), ranks=ranks)


def read_for_all(config: Config) -> Config:
    """Under Accelerate's dispatcher, the first rank reads a stream for all."""
    if not config.job.stream or find_caller("DataLoaderDispatcher", _MODULE) is None:
        return config
    is_pipe = isinstance(config.job.dataset, ManagedStream)
    return config._replace(ranks=(0, 1) if is_pipe else config.ranks, even_ranks=None)


def follow(planner: Planner, config: Config) -> Config:
    """Make a pass depend on Accelerate's epoch and torch's seed alone.

    To resume, Accelerate makes a new loader and skips its first batches, so those have to repeat.
    """
    is_pipe = isinstance(config.job.dataset, ManagedStream)
    if not is_pipe or (prepared := find_caller("DataLoaderAdapter", _MODULE)) is None:
        return config
    _check_skipping(prepared)
    history, epoch = planner.history, vars(prepared).get("iteration", planner.history.next_epoch)
    if history.loaded:
        rest = next(iter(planner.upcoming(config)), None)
        epoch = history.next_epoch if rest is None else rest.epoch
    elif history.seed is None:
        planner.history = history._replace(
            seed=derive(torch.initial_seed(), layout_of(config).pipe)
        )
    elif type(epoch) is _Begun and history.latest and not prepared.skip_batches:
        epoch += 1
    planner.set_epoch(config, int(epoch))
    prepared.iteration = _Begun(epoch)
    return config


class _Begun(int):
    """An epoch that has had a pass. Accelerate counts only those that ran to their end."""

    def __ne__(self, other: object) -> bool:
        return True  # so that the user's `set_epoch` replaces it, also by the same number


def _check_skipping(prepared: Any) -> None:
    passes_on_epoch = (
        "iteration" in inspect.signature(sys.modules[_MODULE].DataLoaderShard).parameters
    )
    if prepared.skip_batches and not (passes_on_epoch or vars(prepared).get("iteration")):
        raise RuntimeError(
            "this release of Accelerate forgets the epoch in skip_first_batches(), so a pipe could "
            "skip other items than it has given. Upgrade Accelerate, or resume through "
            "accelerator.register_for_checkpointing(loader)."
        )
