"""Where a pipe is split among workers and ranks."""

from dataloader.data import huggingface
from dataloader.inspection.reach import Reach, walk_from
from dataloader.pipes.limits import Take
from dataloader.pipes.mapping import Map
from dataloader.pipes.sharding import Shard, place
from dataloader.pipes.step import Step
from dataloader.worker.managed import Setting, is_known_to_split, seems_to_split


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


def split(step: Step, setting: Setting) -> Step:
    """A step that gives this worker's part of `step`, sharded as early as is correct."""
    if isinstance(step, Shard) or (step.is_source() and is_split(step)):
        return step
    if isinstance(step, Take):
        return _split_take(step, setting)
    inputs_split = [bool(self_splitting_parts(source)) for source in step.inputs()]
    if step.splits_with_inputs or (inputs_split and all(inputs_split)):
        return step.rebuilt(lambda source: split(source, setting))
    if any(inputs_split):
        raise ValueError("zip would pair the wrong items: only some of its pipes split themselves")
    return _split_after(step)


def _split_after(step: Step) -> Shard:
    """For a step that needs its inputs whole, whatever `sharding_filter` says."""

    def whole(part: Step) -> Step:
        return whole(part.source) if isinstance(part, Shard) else part.rebuilt(whole)

    return Shard(whole(step), _by_rank(step))


def _by_rank(step: Step) -> bool:
    return all(part.by_rank for part in step.walk() if isinstance(part, Shard))


def _split_take(take: Take, setting: Setting) -> Step:
    source = take.source
    if source.is_endless() or self_splitting_parts(source):
        source = split(source, setting)
        shard, shards = place(setting, _by_rank(source))
        quota = Take(source, len(range(shard, take.count, shards)))
        quota.is_quota = source.is_endless()
        return quota
    if isinstance(source, Map) and not setting.job.skip_errors:  # no worker maps another's items
        return source.rebuilt(lambda inner: _split_take(Take(inner, take.count), setting))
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
        if source.splits_itself is None and not is_known_to_split(found):
            raise ValueError(
                f"{source!r} seems to split itself among workers, so it would not be split among "
                "ranks. Set its splits_itself to True if it picks its own part on each rank too, "
                "or to False to have the loader split it."
            )
