"""What all sources of tasks have in common, and that of a stream."""

import itertools
import sys
from collections.abc import Iterable, Iterator

from dataloader.resume.position import (
    IndexPosition,
    Position,
    Progress,
    SamplerPosition,
    Standing,
    StreamPosition,
)
from dataloader.resume.recording import GeneratorRecorder
from dataloader.worker.messages import Result, Task

new_tuple = tuple.__new__  # a named tuple's constructor takes twice as long


class TaskSource:
    """Yields tasks. It calls a user's sampler at the same moments as torch does."""

    predictable = False
    """Whether it may be read far ahead, or made again. A user's code may react to training."""
    most_ahead = sys.maxsize
    """How many batches are worth reading ahead."""
    tasks: Iterator[Task]

    def after(self, position: Position, result: Result) -> Position:
        """The position once `result` has been delivered."""
        raise NotImplementedError

    def earlier(self) -> Iterable[Task]:
        """The tasks that were delivered before resuming, if the dataset may need them again."""
        return ()

    def again(self) -> Iterator[Task] | None:
        """The tasks from their start, if they can be made again."""
        return None

    def note_generators(self) -> None:
        """For a state that is saved before the sampler has made its order."""

    def reach(self, requests: int) -> None:
        """Told how many batches torch would have asked the sampler for by now."""


class StreamSource(TaskSource):
    def __init__(self, first: int, *, predictable: bool) -> None:
        self.predictable, self._first = predictable, first
        self.tasks = self.again()

    def again(self) -> Iterator[Task]:
        return (Task(number, 0, None) for number in itertools.count(self._first))

    def after(self, position: Position, result: Result) -> Position:
        assert isinstance(position, StreamPosition)
        return position.after(result.worker, result.number, result.samples > 0, result.advance)


class IndexSource(TaskSource):
    """For an indexed dataset."""

    _total: int | None = None

    def __init__(self, progress: Progress, recorder: GeneratorRecorder) -> None:
        assert isinstance(progress.position, IndexPosition)
        self._progress, self._start, self._recorder = progress, progress.position, recorder
        # Where a user's sampler stood after so many batches.
        self._positions: dict[int, SamplerPosition] = {}
        if progress.pending and not progress.recording:
            recorder.restore(progress.pending)

    def note_generators(self) -> None:
        self._progress.pending = self._recorder.snapshot() or None

    def after(self, position: Position, result: Result) -> Position:
        assert type(position) is IndexPosition
        batches, standing, ahead, sampler = position
        if result.number == batches and not ahead:
            batches += 1
        else:
            ahead |= {result.number}
            while batches in ahead and self._has_read(batches):
                batches += 1
            ahead = frozenset([number for number in ahead if number >= batches])
        standing = Standing.FINISHED if batches == self._total else standing
        if self._positions:
            passed = [number for number in self._positions if number <= batches]
            sampler = [sampler, *map(self._positions.pop, passed)][-1]
        return new_tuple(IndexPosition, (batches, standing, ahead, sampler))

    def _has_read(self, number: int) -> bool:
        return True
