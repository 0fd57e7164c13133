"""A pipe's position in a state of version 1, which kept no place at the point of sharding."""

from dataloader.pipes.deals import DealState
from dataloader.pipes.handover import Former
from dataloader.pipes.limits import Repeat
from dataloader.pipes.sharding import Shard
from dataloader.pipes.step import Step
from dataloader.resume.bundles import Bundle
from dataloader.resume.position import StepState


def upgraded(step: Step, worker: Former) -> dict[str, StepState]:
    """The states of the worker's steps, with what is left at each point of sharding."""
    return worker.steps | _deals(step, worker)


def _deals(step: Step, worker: Former) -> dict[str, StepState]:
    if isinstance(step, Repeat):
        return _deals(step.source, step.inside(worker))
    if not isinstance(step, Shard):
        inputs = enumerate([] if step.is_source() else step.inputs())
        return {p: s for n, one in inputs for p, s in _deals(one, worker.input(n)).items()}
    if len(worker.counters) == len(DealState._fields):
        return {}
    if step.gives_shards():
        place = sum(worker.input().counters[:1])
    else:  # it had just given an item of its own, if any
        place = (step.deal().seat(worker.seat).slot + 1) * any(worker.counters)
    return {worker.path: (tuple(DealState(worker.lap, place, released=True)), Bundle())}
