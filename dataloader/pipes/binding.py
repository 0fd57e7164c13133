"""Fitting a copy of a pipe to one worker and epoch. The user's own pipe stays as it is."""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from dataloader.pipes.limits import Take
from dataloader.pipes.mapping import Map
from dataloader.pipes.run import Run
from dataloader.pipes.sharding import Shard, place
from dataloader.pipes.shuffling import Shuffle
from dataloader.pipes.step import Step
from dataloader.seeding.search import survey
from dataloader.seeding.seeds import derive
from dataloader.streams import Setting, splits_itself


def self_splitting_parts(step: Step) -> list[Step]:
    """The sources that pick their own part for each worker."""
    return [one for one in step.walk() if one.is_source() and _splits_itself(one)]


def _splits_itself(source: Step) -> bool:
    if source.splits_itself is not None:
        return source.splits_itself
    alone = source.rebuilt(lambda _: Step())
    return splits_itself(survey({"source": alone}, shallow=True))


def _is_split(step: Step) -> bool:
    return any(isinstance(one, Shard) for one in step.walk()) or bool(self_splitting_parts(step))


def _split(step: Step, setting: Setting) -> Step:
    """A step that gives this worker's part of `step`, sharded as early as is correct."""
    if isinstance(step, Shard) or (step.is_source() and _is_split(step)):
        return step
    if isinstance(step, Take):
        return _split_take(step, setting)
    inputs_split = [bool(self_splitting_parts(source)) for source in step.inputs()]
    if step.splits_with_inputs or (inputs_split and all(inputs_split)):
        return step.rebuilt(lambda source: _split(source, setting))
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
        source = _split(source, setting)
        shard, shards = place(setting, _by_rank(source))
        quota = Take(source, len(range(shard, take.count, shards)))
        quota.is_quota = source.is_endless()
        return quota
    if isinstance(source, Map) and not setting.job.skip_errors:  # no worker maps another's items
        return source.rebuilt(lambda inner: _split_take(Take(inner, take.count), setting))
    return _split_after(take)  # parts may be uneven, so only one count for all is exact


def _bind(step: Step, setting: Setting) -> Step:
    bound = step.rebuilt(lambda source: _bind(source, setting))
    if isinstance(bound, Shuffle) and setting.epoch.shuffle is not None:
        bound.set_shuffle(setting.epoch.shuffle)
    if isinstance(bound, Shard):
        if _is_split(bound.source):
            raise ValueError("sharding_filter() follows a part that is split already: remove it")
        bound.setting = setting
    return bound


class _Rest(Step):
    """What a pipe that was restored from a pickle has yet to give."""

    splits_itself = False

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def generate(self) -> Iterable[Any]:
        return pickle.loads(self._pickled)  # type: ignore[no-any-return]


class _Cursor:
    def __init__(self, step: Step, run: Run) -> None:
        dice = [run.dice(fn) for part in step.walk() if (fn := vars(part).get("fn"))]
        drawing = sum(one is not None and one.needed for one in dice)
        # One function's seeding would reach the next, so that needs seeding of its own.
        run = replace(run, must_repeat=drawing > 1)
        self._states, self.draws = run.states, drawing > 0
        self.items: Iterator[Any] = run.items(step.open(run))

    def changes(self) -> dict[str, Any]:
        return {path: state.report() for path, state in self._states.items()}


def open_in_loader(pipe: Step, setting: Setting, saved: Any, rest: bytes | None) -> _Cursor:
    epoch = setting.epoch
    step = _split(_Rest(rest) if rest else pipe, setting)
    if epoch.shuffle and not any(isinstance(one, Shuffle) for one in pipe.walk()):
        step = Shuffle(step)
    if epoch.world_size > 1 and (parts := self_splitting_parts(pipe)):
        setting.advise(
            f"In this pipe, {parts[0]!r} splits itself among workers, so it is not split among "
            "ranks either. Unless it does that itself, every rank gets the same items."
        )
    key = derive(epoch.seed, epoch.step, epoch.rank, setting.worker)
    states = Run.load_states(saved or {})
    run = Run(key, states, setting=setting)
    return _Cursor(_bind(step, setting), run)
