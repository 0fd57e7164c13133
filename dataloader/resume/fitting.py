"""Fitting a loaded history to a loader that may have another layout, or be on another rank."""

from collections.abc import Callable
from dataclasses import replace

from dataloader.errors import CheckpointError
from dataloader.resume.position import (
    History,
    IndexPosition,
    Layout,
    Leftovers,
    Progress,
    ReaderPosition,
    Standing,
    States,
    StreamPosition,
    Upcoming,
    without_hooks,
)

_MID_EPOCH = "pipe", "subset", "sampler", "batch_size", "drop_last", "workers", "distributed"
_ADVICE = {
    "pipe": ". Use the same steps, on a source that is sorted.",
    "subset": ". Give random_split a generator with a seed.",
}


_ALL_STATES = "Give load_state_dict the list of all ranks' states."


def fit(history: History, layout: Layout, is_common: Callable[[str], bool]) -> History:
    """A copy that can be taken up, or `CheckpointError`.

    `is_common` tells by its name whether a generator began alike here and on the rank that saved.
    """
    saved, progress = history.layout, history.latest
    assert saved is not None
    require_same(saved, layout, "stream", "length")
    if progress is not None:
        progress = replace(progress, recording=progress.recording[:], orders=progress.orders.copy())
        progress.quotas = progress.quotas.copy()
        if saved._replace(rank=layout.rank) != layout:
            _change_layout(progress, saved, layout, is_left=history.upcoming == Upcoming.NEXT)
        if saved.rank != layout.rank:
            _take_over(progress, layout, is_common)
    if saved.rank != layout.rank:
        history = history._replace(seed=None, origins=None, first_states=None)
    return history._replace(latest=progress, layout=layout)


def check_carried_state(history: History, layout: Layout) -> None:
    """For a sampler or stream that is not told its epoch. Its own state may count the passes."""
    if (progress := history.latest) and history.layout and history.layout.rank != layout.rank:
        position = progress.position
        owners = [position.sampler] if isinstance(position, IndexPosition) else position.readers
        is_later = progress.epoch > 0 or position.standing == Standing.FINISHED
        if is_later and any(owner.state for owner in owners):
            raise CheckpointError(
                "this is another rank's state, and the sampler or stream carries a state of its "
                "own from epoch to epoch. Let each rank load its own, or give it a set_epoch."
            )


def require_same(saved: Layout, layout: Layout, *names: str) -> None:
    for name in names:
        if (then := getattr(saved, name)) != (now := getattr(layout, name)):
            label = {"length": "dataset length", "workers": "num_workers"}.get(name, name)
            when = "" if name in ("stream", "length") else " in mid-epoch"
            needs_all = saved.pipe and name in ("workers", "world_size", "batch_size", "drop_last")
            raise CheckpointError(
                f"the state was saved{when} with {label} {then!r}, but this loader has {now!r}"
                + (f". {_ALL_STATES}" if needs_all else _ADVICE.get(name, ""))
            )


def _change_layout(progress: Progress, saved: Layout, layout: Layout, *, is_left: bool) -> None:
    position = progress.position
    if is_left or position.standing != Standing.OPEN:  # keep only what holds under any layout
        if isinstance(position, IndexPosition):
            progress.position = IndexPosition(0, Standing.FINISHED, sampler=position.sampler)
        else:
            readers = (ReaderPosition(),) * (layout.workers or 1)
            progress.position, progress.reseeded = (
                StreamPosition(readers, 0, Standing.FINISHED),
                None,
            )
    elif isinstance(position, IndexPosition) and saved.distributed and layout.distributed:
        # Ranks are in step along one order, so one rank's count tells what all have seen.
        same_world = saved.world_size == layout.world_size
        require_same(saved, layout, "subset", "sampler", *(_MID_EPOCH if same_world else ()))
        _require_in_order(position)
        if taken := position.batches * (saved.batch_size or 1):
            progress.skipped += taken * saved.world_size
            progress.legs = [*progress.legs, (saved.world_size, taken)]
        progress.position = IndexPosition()
    elif layout.pipe and saved.rank == layout.rank:  # its position counts items, not batches
        require_same(saved, layout, "pipe", "workers", "world_size")
        progress.refitted = True
    else:
        require_same(saved, layout, *_MID_EPOCH, "world_size")


def _require_in_order(position: IndexPosition) -> None:
    if position.ahead and position.standing != Standing.FINISHED:
        raise CheckpointError("with in_order=False, each rank has to load a state of its own")


def _take_over(progress: Progress, layout: Layout, is_common: Callable[[str], bool]) -> None:
    """Ranks are in step, so the count of batches holds for all. Other things may be one rank's."""

    def shared(states: States) -> States:
        return {n: state for n, state in without_hooks(states).items() if is_common(n)}

    position, progress.borrowed, progress.orders = progress.position, True, {}
    if not (is_common("torch") and is_common("loader")):
        progress.seed = None  # it draws its own, as it did before
    if isinstance(position, IndexPosition):
        _require_in_order(position)
        progress.recording = list(map(shared, progress.recording))
        progress.pending = progress.pending and shared(progress.pending)
        progress.position = position._replace(sampler=position.sampler._replace(state=None))
        return
    is_over = position.standing == Standing.FINISHED
    if progress.refitted and not is_over:
        raise CheckpointError(
            f"this is another rank's state, from an epoch whose layout has changed. {_ALL_STATES}"
        )
    if layout.pipe:
        progress.shared_seed, progress.pipe_seed, progress.quotas = None, None, {}
    readers = tuple(
        ReaderPosition(
            ended=is_over,
            at_start=None if progress.released else reader.at_start and shared(reader.at_start),
            at_end=reader.at_end and shared(reader.at_end) if is_over else None,
            changed_by=reader.changed_by,
            before=Leftovers(
                shared(reader.before.at_end or {}) or None, None, reader.before.set_up_by
            ),
        )
        for reader in position.readers
    )
    to_discard = 0 if is_over else position.batches
    progress.position = StreamPosition(readers, position.batches, position.standing, 0, to_discard)
