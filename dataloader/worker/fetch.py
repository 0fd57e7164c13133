"""Reading the samples of one task from an indexed dataset."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from dataloader.collate import leaves, staging
from dataloader.collate.walker import Collator
from dataloader.errors import add_note
from dataloader.worker.gather import Gatherer, read_in_bulk, reads_in_bulk
from dataloader.worker.messages import Cell, Job, Task
from dataloader.worker.threaded import ThreadedBatch
from dataloader.worker.threads import Threads

_RETRY_EVERY = 64  # batches, after a fast path has proved not to apply


def stock_collator(collate_fn: object) -> Collator | None:
    """The collator behind a default collate function."""
    if collate_fn is leaves.default_collate:
        return leaves.NUMPY
    torch = leaves.torch_collate.get()
    return torch.COLLATOR if torch and torch.is_default_collate(collate_fn) else None


class Fetcher:
    def __init__(self, job: Job, cell: Cell, skipped: list[str]) -> None:
        self._job, self._cell, self._skipped = job, cell, skipped
        self._dataset = job.probe.watch(job.dataset) if job.probe else job.dataset
        self._bulk = job.batched and reads_in_bulk(job.dataset)
        self._collator = stock_collator(job.collate_fn) if job.batched else None
        self._gatherer = Gatherer(self._collator) if self._collator else None
        self._gather_from = self._stage_from = 0  # task numbers
        self._threads: Threads | None = None
        self._ahead: ThreadedBatch | None = None

    def close(self) -> None:
        if self._ahead:
            self._ahead.cancel()
        if self._threads:
            self._threads.close()

    def is_reading_ahead(self) -> bool:
        return self._ahead is not None

    def gather(self, task: Task) -> tuple[Any, int] | None:
        """The collated batch and its size, if it can be had without visiting each sample."""
        if self._gatherer is None or task.number < self._gather_from:
            return None
        if task.packed and type(task.indices) is bytes:
            indices = np.frombuffer(task.indices, np.int64)
        elif type(task.indices) is list and set(map(type, task.indices)) == {int}:
            indices = np.array(task.indices)
        else:
            return None
        if (batch := self._gatherer.gather(self._job.dataset, indices)) is None:
            self._gather_from = task.number + _RETRY_EVERY
            return None
        return batch, len(indices)

    def read(self, task: Task, indices: Any, upcoming: Task | None = None) -> Any:
        """The samples at `indices`, less those that `skip_errors` covers.

        Threads go on with `upcoming` while they wait for the last of these.
        """
        if self._bulk:
            try:
                self._cell[0] = -1
                return read_in_bulk(self._job.dataset, indices)
            except self._job.skip_errors as error:
                self._job.check_skip(error)  # else find out which sample it was
            except Exception as error:
                add_note(error, f"Raised while reading samples {_abridge(indices)}.")
                raise
        if self._job.threads > 1 and len(indices) > 1:
            return self._read_on_threads(task, indices, None if self._bulk else upcoming)
        if self._collator and task.number >= self._stage_from:
            return self._read_staged(task, indices, self._collator)
        return self._read(enumerate(indices), self._cell, [], self._skipped)

    def _read(
        self, rest: Iterable[tuple[int, Any]], cell: Cell, samples: Any, skipped: list[str]
    ) -> Any:
        dataset, keep = self._dataset, samples.append
        if self._bulk:
            dataset = _OneByOne(self._job.dataset)
        for cell[0], index in rest:
            try:
                keep(dataset[index])
            except self._job.skip_errors as error:
                self._job.check_skip(error)
                skipped.append(f"sample {index!r}: {type(error).__name__}: {error}")
            except Exception as error:
                add_note(error, f"Raised while reading sample {index!r}.")
                raise
        return samples

    def _read_staged(self, task: Task, indices: Any, collator: Collator) -> list[Any]:
        collator.refresh()
        stager = staging.Stager(collator, len(indices))
        self._read(enumerate(indices), self._cell, stager, self._skipped)
        if not stager.useful:
            self._stage_from = task.number + _RETRY_EVERY
        return stager.samples

    def _read_on_threads(self, task: Task, indices: Any, upcoming: Task | None) -> list[Any]:
        batch, self._ahead = self._ahead, None
        if batch and batch.task is not task:
            batch.cancel()
            batch = None
        batch = batch or self._start_threads(task, indices)
        if upcoming and len(later := upcoming.index_list(self._job.batched)) > 1:
            self._ahead = self._start_threads(upcoming, later)
        return batch.samples(self._cell, self._skipped)

    def _start_threads(self, task: Task, indices: Any) -> ThreadedBatch:
        self._threads = self._threads or Threads(self._job.threads, "dataloader-fetch")
        batch = ThreadedBatch(task, indices, self._read, in_worker=self._job.num_workers > 0)
        return batch.start(self._threads, self._job.threads)


class _OneByOne:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        return read_in_bulk(self._dataset, [index])[0]


def _abridge(indices: Any) -> str:
    text = repr(indices)
    return text if len(text) < 200 else f"{text[:200]}..."
