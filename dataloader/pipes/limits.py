"""Steps that shorten or lengthen a pipe."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

from dataloader.data.samplers import check_count
from dataloader.errors import shortfall_error
from dataloader.pipes.handover import Former, Handover, refusal
from dataloader.pipes.run import Address, Pairs, Run, group
from dataloader.pipes.step import Step
from dataloader.resume.bundles import Bundle
from dataloader.worker.managed import Seat

_PATIENCE = 4  # laps for each worker: by then, one has been dealt the whole source so many times


class Take(Step):
    def __init__(self, source: Step, count: int) -> None:
        check_count("count", count, 0)
        self.source, self.count = source, count

    def produce(self, run: Run) -> Pairs:
        return self._take(run, run.state(0).counters, self.count)

    def _take(self, run: Run, counters: list[int], count: int) -> Pairs:
        for pair in itertools.islice(self.source.open(run.input()), count - counters[0]):
            counters[0] += 1
            yield pair

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        return self.source.recall(run.input(), addresses)

    def begin_next_lap(self, run: Run) -> None:
        run.restart()  # its source was cut short, so no deal can run on from there


class Quota(Take):
    """A `take` after the split: each worker takes its part of the count.

    The counters are the items given and, after a change of layout, how many are due.
    """

    def __init__(self, source: Step, count: int, by_rank: bool) -> None:
        self.source, self.count, self.by_rank = source, count, by_rank

    def due(self, seat: Seat, counters: Any = ()) -> int:
        if len(counters) > 1:
            return int(counters[1])
        return (seat if self.by_rank else seat.alone()).share_of(self.count)

    def left(self, worker: Former) -> int:
        given = worker.counters[0] if worker.counters else 0
        return self.due(worker.seat, worker.counters) - int(given)

    def produce(self, run: Run) -> Pairs:
        assert run.setting is not None
        counters, seat = run.state(0).counters, run.setting.seat
        yield from self._take(run, counters, due := self.due(seat, counters))
        if counters[0] < due and self.source.is_endless():
            raise RuntimeError(
                f"take({self.count}) cannot give its count: a worker has no items to repeat. "
                "Use more source items or fewer workers, or a later sharding_filter()."
            )
        if counters[0] < due and seat.ranks > 1:  # it cannot know whether the others are short too
            raise shortfall_error()
        run.notes().quotas[run.path] = counters[0] == due

    def hand_over(self, handover: Handover) -> None:
        if handover.is_repeated:
            raise refusal(f"take({self.count})", "is followed by repeat()")
        left = sum(map(self.left, handover.former))
        for steps, seat in zip(handover.states, handover.seats, strict=True):
            steps[handover.path] = (0, seat.share_of(left)), Bundle()
        self.source.hand_over(handover.input())


class RepeatState(NamedTuple):
    lap: int = 0
    has_item: bool = False
    handed_over: int = 0
    """The laps before this one were begun on another layout, so they may well be empty."""
    is_undealt: bool = False


class Repeat(Step):
    splits_with_inputs = True
    readers = 1
    """Set on the loader's copy. With many workers and few shards, most laps have none for one."""

    def __init__(self, source: Step, times: int | None) -> None:
        if times is not None:
            check_count("times", times, 0)
        self.source, self.times = source, times

    def is_endless(self) -> bool:
        return self.times is None or super().is_endless()

    def _number(self, outer: int, lap: int) -> int:
        return outer * (self.times or 0) + lap

    def _lap(self, run: Run, lap: int) -> Run:
        return replace(
            run.input(),
            laps=(*run.laps, lap),
            lap=self._number(run.lap, lap),
            lap_count=self.times and run.lap_count and self.times * run.lap_count,
        )

    def produce(self, run: Run) -> Pairs:
        """A worker that is dealt nothing for too long reads a whole lap by itself.

        That shows each item once more, and if there is none, the pipe ends and does not spin.
        """
        counters, idle = run.state(*RepeatState()).counters, 0
        while (state := RepeatState(*counters)).lap != self.times:
            lap, inner = state.lap, self._lap(run, state.lap)
            for address, item in self.source.open(
                replace(inner, is_undealt=True) if state.is_undealt else inner
            ):
                counters[1] = True
                yield (lap, address), item
            is_idle = self.times is None and not counters[1] and lap >= state.handed_over
            if is_idle and (state.is_undealt or self.readers == 1):
                return
            idle = idle + 1 if is_idle else 0
            counters[:] = lap + 1, False, state.handed_over, idle == _PATIENCE * self.readers
            self.source.begin_next_lap(inner)

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        return {
            (lap, at): item
            for lap, wanted in group(addresses).items()
            for at, item in self.source.recall(self._lap(run, lap), wanted).items()
        }

    def gives_shards(self) -> bool:
        return self.source.gives_shards()

    def size_of(self, address: Address, path: str) -> float:
        return self.source.size_of(address[1], f"{path}.0")

    def inside(self, former: Former) -> Former:
        return former.input()._replace(
            lap=self._number(former.lap, RepeatState(*former.counters).lap)
        )

    def hand_over(self, handover: Handover) -> None:
        """All go back to the earliest lap, and find nothing in those that have been read."""
        states = [RepeatState(*former.counters) for former in handover.former]
        _, first = min((f.lap, state.lap) for f, state in zip(handover.former, states, strict=True))
        end = max(max(state.lap + 1, state.handed_over) for state in states)
        handover.set_counters(*RepeatState(first, handed_over=end))
        inside = list(map(self.inside, handover.former))
        self.source.hand_over(replace(handover, former=inside, is_repeated=True))
