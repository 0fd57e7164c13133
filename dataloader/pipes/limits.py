"""Steps that shorten or lengthen a pipe."""

import itertools
from dataclasses import replace
from typing import Any

from dataloader.data.samplers import check_count
from dataloader.pipes.run import Address, Pairs, Run, group
from dataloader.pipes.step import Step


class Take(Step):
    def __init__(self, source: Step, count: int) -> None:
        check_count("count", count, 0)
        self.source, self.count = source, count
        self.is_quota = False
        """Set when `count` is one worker's part of the total, which it has to reach."""

    def produce(self, run: Run) -> Pairs:
        counters = run.state(0).counters
        for pair in itertools.islice(self.source.open(run.input()), self.count - counters[0]):
            counters[0] += 1
            yield pair
        if self.is_quota and counters[0] < self.count:
            raise RuntimeError(
                "take cannot give its count: a worker has no items to repeat. "
                "Use more source items or fewer workers, or a later sharding_filter()."
            )

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        return self.source.recall(run.input(), addresses)


class Repeat(Step):
    splits_with_inputs = True

    def __init__(self, source: Step, times: int | None) -> None:
        if times is not None:
            check_count("times", times, 0)
        self.source, self.times = source, times

    def is_endless(self) -> bool:
        return self.times is None or super().is_endless()

    def _lap(self, run: Run, lap: int) -> Run:
        return replace(run.input(), laps=(*run.laps, lap))

    def produce(self, run: Run) -> Pairs:
        counters = run.state(0, False).counters  # the lap, and whether it has had an item
        while self.times is None or counters[0] < self.times:
            lap = counters[0]
            for address, item in self.source.open(self._lap(run, lap)):
                counters[1] = True
                yield (lap, address), item
            if self.times is None and not counters[1]:
                return  # else it would spin for ever
            counters[:] = lap + 1, False
            run.input().restart()

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        return {
            (lap, at): item
            for lap, wanted in group(addresses).items()
            for at, item in self.source.recall(self._lap(run, lap), wanted).items()
        }
