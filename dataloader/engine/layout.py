"""Describing a loader, so that a saved state can be checked against it."""

from collections.abc import Callable
from typing import Any

from dataloader.data.chunks.chunking import Chunking
from dataloader.data.ranks import find_ranks
from dataloader.engine import tasks
from dataloader.engine.config import Config
from dataloader.engine.sources.stock import buckets_of, share_of, unbatch
from dataloader.inspection.trail import describe_sequence
from dataloader.interrupts import raise_if_interrupt
from dataloader.resume import checksums_v1
from dataloader.resume.position import Layout, Progress
from dataloader.seeding.catalog import FEW, held_by
from dataloader.seeding.generators import global_rngs, require_rng
from dataloader.worker.gather import is_subset
from dataloader.worker.managed import Arrangement, ManagedStream


def layout_of(config: Config) -> Layout:
    layout, job = _layout_of(config, describe_sequence), config.job
    if layout.pipe is None:
        return layout
    return layout._replace(
        pipe=layout.pipe + job.dataset.deal_outline(may_skip=bool(job.skip_errors))
    )


def layout_of_version_1(config: Config) -> Layout:
    return _layout_of(config, checksums_v1.describe_sequence)


def ranks_of(config: Config) -> tuple[int, int]:
    return config.ranks or find_ranks() or (0, 1)


def arrangement_of(config: Config, progress: Progress) -> Arrangement:
    may_skip = bool(config.job.skip_errors)
    return Arrangement(config.shuffle, may_skip, progress.released, progress.rest)


def _layout_of(config: Config, describe: Callable[[Any], str]) -> Layout:
    rank, world_size = ranks_of(config)
    job, dataset = config.job, config.job.dataset
    if job.stream:
        is_pipe = isinstance(dataset, ManagedStream)
        pipe = f"{dataset.outline(describe)}, shuffle={config.shuffle}" if is_pipe else None
        return Layout(
            True, job.batch_size, job.drop_last, rank, world_size, job.num_workers or 1, pipe
        )
    sampler, size, drop_last = unbatch(config)
    name, share, buckets = type(sampler).__name__, share_of(sampler), buckets_of(config)
    if share:
        rank, world_size = share.rank, share.world_size
    if buckets is not None:
        (rank, world_size), name = buckets.ranks(), f"{name} of {buckets.describe()}"
    elif chunking := Chunking.of(dataset):
        name = f"{name} over {chunking.describe()}"
    return Layout(False, size, drop_last, rank, world_size)._replace(
        length=length_of(lambda: len(dataset)),
        subset=describe(dataset.indices) if is_subset(dataset) else None,
        sampler=name,
        distributed=bool(share) or buckets is not None,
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
