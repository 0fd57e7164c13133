"""Shuffling through a buffer."""

from typing import Any, Self

from dataloader.data.samplers import check_count
from dataloader.pipes.run import Address, Pairs, Run
from dataloader.pipes.step import Step, refill


class Shuffle(Step):
    splits_with_inputs = True

    def __init__(self, source: Step, *, buffer_size: int = 10_000) -> None:
        check_count("buffer_size", buffer_size)
        self.source, self.buffer_size, self.enabled = source, buffer_size, True

    def set_shuffle(self, shuffle: bool = True) -> Self:
        """Switch shuffling on or off, and return this pipe."""
        self.enabled = shuffle
        return self

    def produce(self, run: Run) -> Pairs:
        return self._shuffle(run) if self.enabled else self.source.open(run.input())

    def _shuffle(self, run: Run) -> Pairs:
        state = refill(run.state(0), self.source, run.recalled_input())
        buffer, counters, changed = state.buffer, state.counters, state.changed.add
        uniform, size = run.uniforms(counters[0]).__next__, self.buffer_size
        for pair in self.source.open(run.recalled_input()):
            if len(buffer) < size:
                changed(len(buffer))
                buffer.append(pair)
                continue
            slot = int(uniform() * size)
            counters[0] += 1
            changed(slot)
            buffer[slot], pair = pair, buffer[slot]
            yield pair
        while buffer:
            slot = int(uniform() * len(buffer))
            counters[0] += 1
            changed(slot)
            buffer[slot], buffer[-1] = buffer[-1], buffer[slot]
            yield buffer.pop()

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        return self.source.recall(run.recalled_input(), addresses)
