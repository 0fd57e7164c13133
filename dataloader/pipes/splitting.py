"""Where a pipe is split among workers and ranks."""

from dataloader.data import huggingface, webdataset
from dataloader.inspection.reach import Reach, walk_from
from dataloader.pipes.joining import Zip
from dataloader.pipes.limits import Quota, Take
from dataloader.pipes.mapping import Map
from dataloader.pipes.sharding import Shard
from dataloader.pipes.shuffling import Shuffle
from dataloader.pipes.source import IterableSource
from dataloader.pipes.step import Step
from dataloader.worker.managed import Arrangement, Seat, is_known_to_split, seems_to_split


def self_splitting_parts(step: Step) -> list[Step]:
    """The sources that pick their own part for each worker."""
    return [one for one in step.walk() if one.is_source() and splits_itself(one)]


def splits_itself(source: Step) -> bool:
    if source.splits_itself is not None:
        return source.splits_itself
    return seems_to_split(reach_of(source))


def reach_of(source: Step) -> Reach:
    return walk_from({"source": source.rebuilt(lambda _: Step())}, shallow=True)


def is_split(step: Step) -> bool:
    return any(isinstance(one, Shard) for one in step.walk()) or bool(self_splitting_parts(step))


def split(step: Step, arrangement: Arrangement) -> Step:
    """A step that gives each worker its part of `step`, sharded as early as is correct."""
    if isinstance(step, Shard) and _shuffles_sized_shards(step.source) and not arrangement.released:
        # Only the source knows the sizes, and each worker's shards are shuffled all the same.
        return step.source.rebuilt(lambda inner: split(Shard(inner, step.by_rank), arrangement))
    if isinstance(step, Shard) or (step.is_source() and is_split(step)):
        return step
    if isinstance(step, Take):
        return _split_take(step, arrangement)
    inputs_split = [bool(self_splitting_parts(source)) for source in step.inputs()]
    if step.splits_with_inputs or (inputs_split and all(inputs_split)):
        return step.rebuilt(lambda source: split(source, arrangement))
    if any(inputs_split):
        raise ValueError("zip would pair the wrong items: only some of its pipes split themselves")
    return _split_after(step)


def _shuffles_sized_shards(step: Step) -> bool:
    source = step.source if isinstance(step, Shuffle) else None
    return isinstance(source, IterableSource) and bool(source.sizes)


def _split_after(step: Step) -> Shard:
    """For a step that needs its inputs whole, whatever `sharding_filter` says."""

    def whole(part: Step) -> Step:
        return whole(part.source) if isinstance(part, Shard) else part.rebuilt(whole)

    return Shard(whole(step), _by_rank(step))


def _by_rank(step: Step) -> bool:
    return all(part.by_rank for part in step.walk() if isinstance(part, Shard))


def _gives_quotas(take: Take) -> bool:
    return take.source.is_endless() or bool(self_splitting_parts(take.source))


def depends_on_skipping(pipe: Step) -> bool:
    """Whether `skip_errors` moves the point of sharding."""
    takes = (step for step in pipe.walk() if isinstance(step, Take))
    return any(isinstance(take.source, Map) and not _gives_quotas(take) for take in takes)


def counted_take(step: Step) -> Take | None:
    """The `take` that gives a pipe its length."""
    while isinstance(step, Map | Shuffle):
        step = step.source
    return step if isinstance(step, Take) and _never_ends(step.source) else None


def _never_ends(step: Step) -> bool:
    """Unlike `is_endless`, it sees through `zip`. There, that would move the point of sharding."""
    if isinstance(step, Zip):
        return all(map(_never_ends, step.sources))
    return step.is_endless() or (step.splits_with_inputs and any(map(_never_ends, step.inputs())))


def count_for(pipe: Step, seat: Seat) -> int | None:
    take = counted_take(pipe)
    return None if take is None else Quota(take.source, take.count, _by_rank(take)).due(seat)


def _split_take(take: Take, arrangement: Arrangement) -> Step:
    source = take.source
    if _gives_quotas(take):
        return Quota(split(source, arrangement), take.count, _by_rank(source))
    if isinstance(source, Map) and not arrangement.may_skip:  # no worker maps another's items
        return source.rebuilt(lambda inner: _split_take(Take(inner, take.count), arrangement))
    return _split_after(take)  # parts may be uneven, so only one count for all is exact


def check_split_by_rank(pipe: Step) -> None:
    """No rank sees another's items, so only the user can tell that a source splits by rank."""
    for source in self_splitting_parts(pipe):
        found = reach_of(source)
        if source.splits_itself is None and huggingface.is_whole_on_each_rank(found):
            raise ValueError(
                f"every rank would get the same items from {source!r}. Start the pipe from "
                "datasets.distributed.split_dataset_by_node(stream, rank, world_size)."
            )
        if source.splits_itself is None and webdataset.lacks_split_by_node(found):
            raise ValueError(
                f"every rank would get the same items from {source!r}. Add wds.split_by_node to "
                "its pipeline, or set splits_itself to True if it picks its part in another way."
            )
        if source.splits_itself is None and not is_known_to_split(found):
            raise ValueError(
                f"{source!r} seems to split itself among workers, so it would not be split among "
                "ranks. Set its splits_itself to True if it picks its own part on each rank too, "
                "or to False to have the loader split it."
            )
