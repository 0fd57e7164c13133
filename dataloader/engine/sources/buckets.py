"""The tasks of a `BucketBatchSampler`."""

from collections.abc import Iterable, Iterator

from dataloader.data.buckets import BucketBatchSampler
from dataloader.engine.sources.base import IndexSource
from dataloader.resume.position import Position, Progress, Standing
from dataloader.resume.recording import GeneratorRecorder
from dataloader.worker.messages import Result, Task


class BucketSource(IndexSource):
    predictable = True

    def __init__(
        self, sampler: BucketBatchSampler, progress: Progress, recorder: GeneratorRecorder
    ) -> None:
        super().__init__(progress, recorder)
        if progress.sampler_epoch is None:
            progress.sampler_epoch = int(sampler.epoch)
        self._sampler, self._epoch = sampler, progress.sampler_epoch
        sampler.begin_pass(self._epoch)
        self._indices, self._spans = sampler.plan(self._epoch, progress.legs)
        counts = self._spans[:, 1] - self._spans[:, 0]
        self._firsts, self._total = counts.cumsum() - counts, len(counts)
        numbers = range(self._start.batches, self._total)
        self.tasks = self._tasks(n for n in numbers if n not in self._start.ahead)

    def _tasks(self, numbers: Iterable[int]) -> Iterator[Task]:
        for number in numbers:
            start, stop = self._spans[number].tolist()
            yield Task(number, self._firsts.item(number), self._indices[start:stop].tobytes(), True)

    def earlier(self) -> Iterable[Task]:
        return self._tasks(range(self._start.batches))

    def after(self, position: Position, result: Result) -> Position:
        position = super().after(position, result)
        if position.standing == Standing.FINISHED:
            self._sampler.end_pass(self._epoch)
        return position
