"""Making this rank's history out of those of all ranks, maybe for another layout of a pipe."""

from dataclasses import replace

from dataloader.engine.config import Config
from dataloader.engine.layout import arrangement_of
from dataloader.errors import CheckpointError
from dataloader.resume.fitting import require_same
from dataloader.resume.position import (
    History,
    IndexPosition,
    Layout,
    PipePosition,
    Progress,
    ReaderPosition,
    Standing,
    StreamPosition,
    Upcoming,
    without_hooks,
)
from dataloader.worker.managed import FormerWorker, Seat, worker_key


def from_all_ranks(histories: list[History], config: Config, layout: Layout) -> History:
    histories = _in_rank_order(histories)
    own = histories[layout.rank if layout.rank < len(histories) else 0]
    # An epoch is also under way if one rank is through with it, and another has yet to begin.
    to_begin = {one.next_epoch for one in histories if _epoch_of(one) != one.next_epoch}
    under_way = list(filter(_is_under_way, histories))
    under_way += [one for one in histories if layout.pipe and _epoch_of(one) in to_begin]
    is_same_world = len(histories) == layout.world_size
    if not under_way:
        return _standing(own, Standing.FINISHED) if _has_ended(own) else own
    lead = under_way[0]
    if not (is_same_world or layout.pipe):
        _require_in_step(under_way)
        return own if _is_under_way(own) else lead
    if not is_same_world:
        own = _deal_again(histories, lead, config, layout)
    if layout.stream and layout.world_size > 1 and _epoch_of(own) == _epoch_of(lead):
        # A rank with nothing left must not go on to the next epoch alone. Even ranks never do.
        upcoming = Upcoming.REST_OR_NEXT if config.even_ranks else Upcoming.ONLY_REST
        own = _standing(own, Standing.OPEN)._replace(upcoming=upcoming)
        own = own._replace(next_epoch=lead.next_epoch, chosen=lead.chosen)
    return from_one_rank(own, config, layout)


def from_one_rank(history: History, config: Config, layout: Layout) -> History:
    """It is enough for a pipe if there was no other rank, or if only its workers change."""
    saved = _layout(history)
    if not (layout.pipe and _is_open(history)):
        return history
    if saved.world_size == 1 < layout.world_size:
        return from_all_ranks([history], config, layout)
    is_same_rank = (saved.rank, saved.world_size) == (layout.rank, layout.world_size)
    if is_same_rank and saved.workers != layout.workers:
        return _deal_again([history], history, config, layout)
    return history


def _layout(history: History) -> Layout:
    assert history.layout is not None
    return history.layout


def _epoch_of(history: History) -> int | None:
    return history.latest.epoch if history.latest else None


def _is_open(history: History) -> bool:
    is_open = history.latest is not None and history.latest.position.standing == Standing.OPEN
    return is_open and history.upcoming != Upcoming.NEXT


def _has_ended(history: History) -> bool:
    """With `even_ranks`, an epoch stays open after a rank's own stream has ended."""
    position = history.latest and history.latest.position
    return isinstance(position, StreamPosition) and all(one.ended for one in position.readers)


def _is_under_way(history: History) -> bool:
    return _is_open(history) and not _has_ended(history)


def _standing(history: History, standing: Standing) -> History:
    assert history.latest is not None
    position = history.latest.position._replace(standing=standing)
    return history._replace(latest=replace(history.latest, position=position))


def _in_rank_order(histories: list[History]) -> list[History]:
    ordered = sorted(histories, key=lambda history: _layout(history).rank)
    found = [(_layout(history).rank, _layout(history).world_size) for history in ordered]
    if not found or found != [(rank, len(found)) for rank in range(len(found))]:
        listed = ", ".join(f"rank {rank} of {world_size}" for rank, world_size in found[:16])
        raise CheckpointError(
            f"a list of states needs one from each rank, but this has {listed or 'none'}"
        )
    return ordered


def _require_in_step(histories: list[History]) -> None:
    """One rank's state serves all, if all had as many batches."""
    positions = [(one.latest.epoch, one.latest.position) for one in histories if one.latest]
    steps = {(epoch, at.batches) for epoch, at in positions if isinstance(at, IndexPosition)}
    if len(steps) > 1:
        raise CheckpointError(
            "the world size can change only if all ranks saved on the same step, but the states "
            f"are from these epochs and batches: {sorted(steps)}"
        )


def _deal_again(histories: list[History], lead: History, config: Config, layout: Layout) -> History:
    """`histories` are those of all ranks, or this rank's alone if there are as many as before."""
    progress = lead.latest
    assert progress is not None and layout.workers is not None
    former, lineages = [], []
    for history in histories:
        require_same(_layout(history), layout, "stream", "pipe")
        former += (workers := _workers_of(history, progress.epoch))
        if history.latest and history.latest.epoch == progress.epoch:
            lineages += history.latest.lineages
            keys = [worker.key for worker in workers]
            if history is lead:  # all ranks go on with its steps before the split
                keys.append(progress.shared_seed or 0)
            lineages += [(history.origins, keys)] if history.origins else []
    seat = Seat(layout.rank, layout.world_size, 0, layout.workers)
    states = config.job.dataset.deal_again(arrangement_of(config, progress), former, seat)
    own = next((one for one in histories if _layout(one).rank == layout.rank), None)
    reader = _reader_like(own if own and _epoch_of(own) == progress.epoch else lead, lead)
    readers = tuple(reader._replace(pipe=PipePosition(steps)) for steps in states)
    begun = [one.latest for one in histories if one.latest and one.latest.epoch == progress.epoch]
    latest = replace(
        progress,
        position=StreamPosition(readers, max(one.position.batches for one in begun)),
        seed=None,
        pipe_seed=None,
        skipped=max(one.skipped for one in begun) + 1,
        refitted=True,
        lineages=_merged(lineages),
        quotas={},
    )
    own = own or History(config.seed)
    return lead._replace(
        seed=own.seed,
        origins=own.origins,
        first_states=own.first_states,
        latest=latest,
        layout=layout,
    )


def _workers_of(history: History, epoch: int) -> list[FormerWorker]:
    saved, progress = _layout(history), history.latest
    seats = Seat(saved.rank, saved.world_size, 0, saved.workers or 1).of_rank()
    if progress is None or progress.epoch != epoch:
        if history.next_epoch != epoch or _is_under_way(history):
            raise CheckpointError(
                f"the states are not of one checkpoint: rank {saved.rank} was not in epoch {epoch}"
            )
        return [FormerWorker(seat, 0, {}) for seat in seats]
    position = progress.position
    assert isinstance(position, StreamPosition)
    is_over = position.standing == Standing.FINISHED or _has_ended(history)
    has_places = (
        all(reader.pipe for reader in position.readers) if is_over else not position.to_discard
    )
    if not has_places:
        raise CheckpointError(f"the state of rank {saved.rank} does not have that rank's own place")
    return [
        FormerWorker(seat, _key(progress, seat), reader.steps())
        for seat, reader in zip(seats, position.readers, strict=True)
    ]


def _key(progress: Progress, seat: Seat) -> int:
    """A worker that has not begun has no seed, and has made nothing with it."""
    return worker_key(progress.pipe_seed, seat) if progress.pipe_seed else 0


def _reader_like(*histories: History) -> ReaderPosition:
    """A new worker's generators start as those of the former ones did."""
    for history in histories:
        position = history.latest and history.latest.position
        assert isinstance(position, StreamPosition)
        reader = position.of_worker(0)
        if reader.at_start is not None:
            break
    at_start, at_end = reader.at_start, reader.before.at_end
    at_start = at_start and without_hooks(at_start)
    before = reader.before._replace(at_end=at_end and without_hooks(at_end))
    return ReaderPosition(at_start=at_start, changed_by=reader.changed_by, before=before)


def _merged(
    lineages: list[tuple[dict[str, str], list[int]]],
) -> list[tuple[dict[str, str], list[int]]]:
    """Each key once, with the origins that it had first."""
    firsts = {key: tuple(origins.items()) for origins, keys in reversed(lineages) for key in keys}
    groups: dict[tuple[tuple[str, str], ...], list[int]] = {}
    for key, origins in firsts.items():
        groups.setdefault(origins, []).append(key)
    return [(dict(origins), keys) for origins, keys in groups.items()]
