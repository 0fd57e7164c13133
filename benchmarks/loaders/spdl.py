"""SPDL on threads, and on processes with recycled shared memory."""

import itertools
import multiprocessing
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from spdl.pipeline import PipelineBuilder, SharedMemorySegmentPool, iterate_in_subprocess

from benchmarks.fetching import Fetcher, index_batches, lifetimes
from benchmarks.timing import Batches
from benchmarks.workloads import Workload

Tasks = Iterator[np.ndarray]

# SPDL 0.8 unregisters each segment twice, and the resource tracker prints a traceback every time.
mock.patch("spdl.pipeline._arena._shm.resource_tracker").start()


def threads(work: Workload, epochs: int | None) -> Batches:
    """A pipeline with a thread for each worker. A task is a whole batch, which costs least."""
    fetch = Fetcher(work, work.dataset())
    return _run(partial(_pipeline, fetch, work.workers * work.threads), work, epochs)


def processes(work: Workload, epochs: int | None) -> Batches:
    """A subprocess for each worker, read in turn, each with a pool of segments."""
    fetch = Fetcher(work, work.dataset())
    segment_size = 64 * fetch.batch_bytes() + 2**20  # ragged batches vary; unused pages are free
    return _run(partial(_subprocesses, fetch, segment_size), work, epochs)


def _run(start: Callable[[Tasks], Batches], work: Workload, epochs: int | None) -> Batches:
    stopping = multiprocessing.RawValue("b")
    for seed, span in lifetimes(work, epochs):
        tasks = itertools.takewhile(lambda _: not stopping.value, index_batches(work, span, seed))
        batches = start(tasks)
        try:
            yield from itertools.chain(batches)  # the chain keeps close() away from `batches`
        except GeneratorExit:
            # SPDL waits 3 s for each stage that is cut off, so let them run dry instead.
            stopping.value = True
            deque(batches, maxlen=0)
            raise


def _pipeline(fetch: Fetcher, thread_count: int, tasks: Tasks) -> Batches:
    pipeline = (
        PipelineBuilder()
        .add_source(tasks)
        # More tasks than threads, so that one slow batch does not leave the other threads idle.
        .pipe(fetch, concurrency=thread_count * fetch.work.depth, output_order="input")
        .add_sink(fetch.work.depth)
        .build(num_threads=thread_count, use_thread_output_queue=True)
    )
    with pipeline.auto_stop():
        yield from pipeline.get_iterator()


def _subprocesses(fetch: Fetcher, segment_size: int, tasks: Tasks) -> Batches:
    work = fetch.work
    workers = [
        iterate_in_subprocess(
            partial(_worker, fetch, itertools.islice(tasks, number, None, work.workers)),
            buffer_size=work.depth,
            mp_context="fork",
            arena=SharedMemorySegmentPool(segment_size, count=work.depth + 3),
        )
        for number in range(work.workers)
    ]
    sources = [iter(worker) for worker in workers]
    yield from map(next, itertools.cycle(sources))
    yield from itertools.chain(*sources)  # one has ended, but the others may not have


def _worker(fetch: Fetcher, tasks: Tasks) -> Iterator[Any]:
    count = fetch.work.threads
    return map(fetch, tasks) if count == 1 else _pipeline(fetch, count, tasks)
