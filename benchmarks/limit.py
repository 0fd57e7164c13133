"""The physical limit: the same fetch code on every core, with nothing sent anywhere.

Each batch is still assembled once, in the cheapest way known. Work that waits has no use for cores,
so its limit is as many bare threads as the loaders have.
"""

import ctypes
import multiprocessing
import os
import random
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import Any

from benchmarks.corpus import SHUFFLE_BUFFER, Corpus, pack, tokenise
from benchmarks.datasets import stack
from benchmarks.fetching import Fetcher, index_batches
from benchmarks.timing import throughput
from benchmarks.workloads import Workload

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def limit(work: Workload, seconds: float) -> float:
    """Samples per second, summed over lanes that run at the same time."""
    _keep_freed_pages()
    if work.waits:
        lanes = work.workers * work.threads
        pool = ThreadPoolExecutor(lanes)
    else:
        lanes = len(os.sched_getaffinity(0))
        pool = ProcessPoolExecutor(lanes, multiprocessing.get_context("fork"))
    with pool:
        return sum(pool.map(partial(_lane, work, seconds), range(lanes)))


def _keep_freed_pages() -> None:
    # Otherwise glibc returns each large temporary to the kernel, and page faults set the pace.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
    mallopt(M_TRIM_THRESHOLD, 2**30)


def _lane(work: Workload, seconds: float, seed: int) -> float:
    return throughput(_batches(work, seed), seconds)


def _batches(work: Workload, seed: int) -> Iterator[Any]:
    dataset = work.dataset()
    if work.stream:
        rows = pack(map(tokenise, _documents(dataset)), dataset.row)
        return map(stack, zip(*[rows] * work.batch_size, strict=False))
    return map(Fetcher(work, dataset, reuse=True), index_batches(work, None, seed))


def _documents(corpus: Corpus) -> Iterator[bytes]:
    while True:
        buffer: list[bytes] = []
        while len(buffer) < SHUFFLE_BUFFER:
            buffer += corpus.read(0)
        random.shuffle(buffer)
        yield from buffer
