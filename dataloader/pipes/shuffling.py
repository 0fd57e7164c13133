"""Shuffling through a buffer."""

from typing import Any, Self

from dataloader.data.samplers import check_count
from dataloader.pipes.holding import Holding
from dataloader.pipes.run import Address, Pairs, Run
from dataloader.pipes.step import Step


class Shuffle(Holding):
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
        state = self.refilled(run, 0)
        buffer, counters, changed = state.buffer, state.counters, state.changed.add
        uniform, size = run.uniforms(counters[0]).__next__, self.buffer_size
        for pair in self.open_input(run, state):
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
        return self.recall_inputs(run, addresses)

    def gives_shards(self) -> bool:
        return self.source.gives_shards()

    def size_of(self, address: Address, path: str) -> float:
        return self.size_of_input(address, path)
