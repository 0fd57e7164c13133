"""The steps that the loader runs for a pipe. They are the same for any workers and ranks."""

from collections.abc import Iterable
from typing import Any

from dataloader.inspection.digest import digest
from dataloader.pipes import released, splitting
from dataloader.pipes.batching import Bucket
from dataloader.pipes.deals import Terms
from dataloader.pipes.flattening import FlatMap
from dataloader.pipes.handover import Former, Handover, refusal
from dataloader.pipes.limits import Quota
from dataloader.pipes.mapping import Map, Select
from dataloader.pipes.packing import Pack
from dataloader.pipes.sharding import Shard
from dataloader.pipes.shuffling import Shuffle
from dataloader.pipes.source import IterableSource
from dataloader.pipes.step import Step
from dataloader.resume.migration import PipeUnpickler
from dataloader.resume.position import StepState
from dataloader.worker.managed import Arrangement, FormerWorker, Seat


class _Rest(Step):
    """What a pipe that was restored from a pickle has yet to give."""

    splits_itself = False

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def generate(self) -> Iterable[Any]:
        return PipeUnpickler.loads(self._pickled)  # type: ignore[no-any-return]


def arrange(pipe: Step, arrangement: Arrangement) -> Step:
    """A copy. The user's own pipe stays as it is."""
    step = splitting.split(_Rest(arrangement.rest) if arrangement.rest else pipe, arrangement)
    if arrangement.shuffle and not any(isinstance(one, Shuffle) for one in pipe.walk()):
        step = Shuffle(step)
    dealt = 0

    def settle(step: Step, is_uneven: bool) -> Step:
        nonlocal dealt
        makes_uneven = is_uneven or isinstance(step, FlatMap | Select | Pack | Bucket)
        step = step.rebuilt(lambda source: settle(source, makes_uneven))
        if isinstance(step, Shuffle) and arrangement.shuffle is not None:
            step.set_shuffle(arrangement.shuffle)
        if isinstance(step, Shard):
            if splitting.is_split(step.source):
                raise ValueError(
                    "sharding_filter() follows a part that is split already: remove it"
                )
            step.terms = Terms(dealt, is_uneven, arrangement.released)
            dealt += len(vars(step.source)["iterable"]) if step.gives_shards() else 0
        return step

    return settle(step, is_uneven=False)


def outline(pipe: Step, *, may_skip: bool) -> str:
    sizes = [step.sizes for step in pipe.walk() if isinstance(step, IterableSource)]
    text = f", sizes with checksum {digest(sizes):08x}" if any(sizes) else ""
    return text + ", skip_errors" * (may_skip and splitting.depends_on_skipping(pipe))


def count_left(
    pipe: Step, arrangement: Arrangement, seat: Seat, steps: dict[str, StepState]
) -> int:
    step, worker, held = arrange(pipe, arrangement), Former(seat, 0, steps), 0
    while isinstance(step, Map | Shuffle):
        held += len(worker.buffer) + sum(len(lot.addresses) for lot in worker.backlog())
        step, worker = step.source, worker.input()
    if isinstance(step, Quota):
        return held + step.left(worker)
    return held + len(worker.buffer) + (splitting.count_for(pipe, seat) or 0)


def deal_again(
    pipe: Step, arrangement: Arrangement, workers: list[FormerWorker], seat: Seat
) -> list[dict[str, StepState]]:
    step, former = arrange(pipe, arrangement), [Former(*worker) for worker in workers]
    if arrangement.released:
        former = [one._replace(steps=released.upgraded(step, one)) for one in former]
    is_within_rank = former[0].seat.ranks == seat.ranks
    by_rank = {one.by_rank for one in step.walk() if isinstance(one, Shard)}
    if not is_within_rank and False in by_rank:
        if former[0].seat.ranks > 1 or True in by_rank:
            raise refusal("sharding_filter(ranks=False)", "gives each rank a pass of its own")
        is_within_rank = True
    seats = (seat.alone() if is_within_rank else seat).of_rank()
    handover = Handover(former, seats, [{} for _ in seats], [{} for _ in seats], is_within_rank)
    step.hand_over(handover)
    return handover.finish()
