"""Grain on threads, and on processes."""

import threading
from collections.abc import Callable
from contextlib import closing
from unittest import mock

import grain
import numpy as np
from absl import flags

from benchmarks.corpus import SHUFFLE_BUFFER, Corpus, tokenise
from benchmarks.datasets import stack
from benchmarks.fetching import Fetcher, index_batches, lifetimes
from benchmarks.timing import Batches
from benchmarks.workloads import Workload

# Below this size a pipe is faster than a new shared-memory segment, which is Grain's default.
SMALL = 256 * 1024
PREFETCH = "grain._src.python.dataset.transformations.process_prefetch"

_ENDLESS = 1 << 20  # epochs
_shuffling = threading.Lock()

flags.FLAGS.mark_as_parsed()  # Grain reads its flags when it starts workers


def threads(work: Workload, epochs: int | None) -> Batches:
    """A thread for each worker. A task is a whole batch, which costs least."""
    fetch, count = Fetcher(work, work.dataset()), work.workers * work.threads

    def build(seed: int, span: int | None) -> grain.IterDataset:
        options = grain.ReadOptions(count, count * work.depth)
        return _batches(fetch, seed, span).to_iter_dataset(options)

    return _run(build, work, epochs)


def processes(work: Workload, epochs: int | None) -> Batches:
    dataset = work.dataset()
    reading = (work.threads, work.threads * work.depth) if work.threads > 1 else (0, 0)

    def build(seed: int, span: int | None) -> grain.IterDataset:
        if work.stream:
            return _in_workers(_rows(dataset, span).batch(work.batch_size, batch_fn=stack), work)
        batches = _batches(Fetcher(work, dataset), seed, span)
        return _in_workers(batches.to_iter_dataset(grain.ReadOptions(*reading)), work)

    return _run(build, work, epochs)


def stacking(work: Workload, epochs: int | None) -> Batches:
    """Grain's own collate stacks straight into shared memory, which pays for large batches."""
    source = grain.MapDataset.source(work.dataset())
    reading = (work.threads, work.threads * work.batch_size) if work.threads > 1 else (0, 0)

    def build(seed: int, span: int | None) -> grain.IterDataset:
        order = (source.shuffle(seed) if work.shuffle else source).repeat(span)
        samples = order.to_iter_dataset(grain.ReadOptions(*reading))
        return _in_workers(samples.batch(work.batch_size, batch_fn=work.collate), work)

    return _run(build, work, epochs)


def _in_workers(batches: grain.IterDataset, work: Workload) -> grain.IterDataset:
    if work.persistent:
        # Closed in mid-epoch, Grain waits 25 s for each worker that is stuck on a full pipe.
        mock.patch(f"{PREFETCH}._PROCESS_KILL_TIMEOUT_S", 0.1).start()
    options = grain.experimental.DatasetOptions(min_shm_size=SMALL)
    batches = grain.experimental.WithOptionsIterDataset(batches, options)
    return batches.mp_prefetch(grain.MultiprocessingOptions(work.workers, work.depth))


def _batches(fetch: Fetcher, seed: int, epochs: int | None) -> grain.MapDataset:
    return grain.MapDataset.source(_Order(fetch.work, seed, epochs or _ENDLESS)).map(fetch)


class _Order:
    """The indices of each batch of each epoch. Grain's shuffle takes microseconds for each."""

    def __init__(self, work: Workload, seed: int, epochs: int) -> None:
        self.work, self.seed, self.epochs = work, seed, epochs
        self.batches = -(-work.length // work.batch_size)
        self.orders: dict[int, list[np.ndarray]] = {}

    def __len__(self) -> int:
        return self.epochs * self.batches

    def __getitem__(self, number: int) -> np.ndarray:
        epoch, batch = divmod(number, self.batches)
        with _shuffling:
            if epoch not in self.orders:
                self.orders.pop(epoch - 2, None)
                self.orders[epoch] = list(index_batches(self.work, 1, self.seed + epoch))
            return self.orders[epoch][batch]


def _run(
    build: Callable[[int, int | None], grain.IterDataset], work: Workload, epochs: int | None
) -> Batches:
    # Grain's workers last as long as an iterator does, so `repeat` is how they persist.
    for seed, span in lifetimes(work, epochs):
        with closing(iter(build(seed, span))) as batches:
            yield from batches


def _rows(corpus: Corpus, epochs: int | None) -> grain.IterDataset:
    steps = grain.experimental
    shards = grain.MapDataset.source(corpus.shards).repeat(epochs)
    documents = steps.FlatMapIterDataset(
        shards.to_iter_dataset(grain.ReadOptions(0, 0)), _Read(corpus)
    )
    shuffled = steps.WindowShuffleIterDataset(documents, window_size=SHUFFLE_BUFFER, seed=0)
    return steps.ConcatThenSplitIterDataset(
        shuffled.map(_features), length_struct={"tokens": corpus.row}
    )


def _features(document: bytes) -> dict[str, np.ndarray]:
    return {"tokens": tokenise(document)}


class _Read(grain.experimental.FlatMapTransform):
    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus

    def flat_map(self, element: int) -> list[bytes]:
        return self.corpus.read(element)
