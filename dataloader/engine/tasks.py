"""Opening an indexed dataset's tasks, from where a saved position left off."""

import collections
import sys
from dataclasses import replace

from dataloader.data.samplers import ArraySampler
from dataloader.engine.config import Config
from dataloader.engine.sources.arrays import ArraySource
from dataloader.engine.sources.base import TaskSource
from dataloader.engine.sources.buckets import BucketSource
from dataloader.engine.sources.samplers import SamplerSource
from dataloader.engine.sources.stock import buckets_of, is_stock, unbatch
from dataloader.inspection import objects
from dataloader.inspection.reach import walk_from
from dataloader.resume.position import (
    History,
    IndexPosition,
    Progress,
    Upcoming,
)
from dataloader.resume.recording import GeneratorRecorder, pass_counters
from dataloader.seeding.catalog import FEW, held_in
from dataloader.seeding.generators import Rng, global_rngs, require_rng


def is_kept_in_step(config: Config) -> bool:
    """Accelerate gives its samplers the generator of rank 0 in each epoch."""
    samplers = config.index_sampler, getattr(config.index_sampler, "sampler", None)
    return any(objects.class_name(type(one)).startswith("accelerate.") for one in samplers)


def generators_of(config: Config, generator: object) -> dict[str, Rng]:
    """The sampler's, and `generator`, which is the loader's if it draws from one in each epoch."""
    sampler = unbatch(config)[0]
    if is_stock(config):
        own = {"sampler": getattr(sampler, "generator", None), "loader": generator}
        return {name: require_rng(one) for name, one in own.items() if one is not None}
    reach = walk_from({"sampler": sampler, "loader": generator}, shallow=True)
    return {held.path: held.rng for held in held_in(reach)[:FEW]} | pass_counters(reach)


def open_source(
    config: Config, seed: int | None, generator: object, progress: Progress
) -> TaskSource:
    if (buckets := buckets_of(config)) is not None:
        dataset = config.job.dataset
        buckets.check_length(len(dataset) if hasattr(dataset, "__len__") else None)
        return BucketSource(buckets, progress, GeneratorRecorder({}, {}, []))
    held, watched = generators_of(config, generator), global_rngs()
    if stock := is_stock(config):  # it may seed itself from its library's global generator
        name = "numpy.random" if isinstance(unbatch(config)[0], ArraySampler) else "torch"
        watched = {name: watched[name]} if name == "torch" or seed is None else {}
    recorder = GeneratorRecorder(held, watched, progress.recording)
    if stock:
        return ArraySource(config, progress, recorder, seed)
    return SamplerSource(config, progress, recorder)


def wind_through(config: Config, generator: object, progress: Progress) -> None:
    """Leave a sampler as a finished epoch left it, if the next epoch's order depends on that."""
    position = progress.position
    assert isinstance(position, IndexPosition)
    held = any(path not in global_rngs() for step in progress.recording for path in step)
    if held or position.sampler.state:
        # It has nothing left to lose, so there is no need to check the replay.
        spent = replace(progress, position=position._replace(ahead=frozenset()), borrowed=True)
        source = open_source(config, None, generator, spent)
        collections.deque(source.tasks, maxlen=0)
        source.reach(sys.maxsize)


def restore_next_pass(config: Config, history: History) -> None:
    """A `BucketBatchSampler` counts its own passes, unless the user has chosen the next."""
    buckets, latest = buckets_of(config), history.latest
    if buckets is None or latest is None or history.upcoming == Upcoming.NEXT:
        return
    if latest.sampler_epoch is not None:
        buckets.set_epoch(latest.sampler_epoch + 1)
