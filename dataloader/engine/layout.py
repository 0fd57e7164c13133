"""Describing a loader, so that a saved state can be checked against it."""

from collections.abc import Callable
from typing import Any

from dataloader.data.ranks import find_ranks
from dataloader.engine import tasks
from dataloader.engine.config import Config
from dataloader.inspection.trail import describe_sequence
from dataloader.interrupts import raise_if_interrupt
from dataloader.resume.position import Layout
from dataloader.seeding.catalog import FEW, held_by
from dataloader.seeding.generators import global_rngs, require_rng
from dataloader.worker.gather import is_subset
from dataloader.worker.managed import ManagedStream


def layout_of(config: Config, describe: Callable[[Any], str] = describe_sequence) -> Layout:
    rank, world_size = config.ranks or find_ranks() or (0, 1)
    job, dataset = config.job, config.job.dataset
    if job.stream:
        is_pipe = isinstance(dataset, ManagedStream)
        pipe = f"{dataset.outline(describe)}, shuffle={config.shuffle}" if is_pipe else None
        return Layout(
            True, job.batch_size, job.drop_last, rank, world_size, job.num_workers or 1, pipe
        )
    sampler, size, drop_last = tasks.unbatch(config)
    if share := tasks.share_of(sampler):
        rank, world_size = share.rank, share.world_size
    return Layout(False, size, drop_last, rank, world_size)._replace(
        length=length_of(lambda: len(dataset)),
        subset=describe(dataset.indices) if is_subset(dataset) else None,
        sampler=type(sampler).__name__,
        distributed=bool(share),
    )


def length_of(length: Callable[[], int]) -> int | None:
    try:
        return length()
    except Exception as error:
        raise_if_interrupt(error)
        return None


def first_states(config: Config) -> dict[str, str]:
    """A hash of each generator that may decide the order, under the names that are recorded."""
    if config.job.stream:
        rngs = {held.path: held.rng for held in held_by(dataset=config.job.dataset)[:FEW]}
    else:
        rngs = tasks.generators_of(config, None)
    if config.generator is not None:
        rngs["loader"] = require_rng(config.generator)
    rngs = {name: rng for name, rng in rngs.items() if not name.endswith(".epoch")}
    return {name: rng.fingerprint() for name, rng in (rngs | global_rngs()).items()}
