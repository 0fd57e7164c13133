"""The consumer that every loader feeds, and the clock around it."""

import itertools
import mmap
import time
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np

Batches = Generator[Any, None, None]

WARM_UP = 0.2


def consume(batch: Any) -> int:
    """Read every page of a batch, and return its number of samples.

    Memory that is mapped but never read costs nothing, which would hide a loader's page faults.
    """
    if isinstance(batch, np.ndarray):
        array = batch
    elif hasattr(batch, "__dlpack__"):
        array = batch.numpy()
    elif isinstance(batch, (list, tuple)):
        return len(batch) if isinstance(batch[0], str) else max(map(consume, batch))
    else:
        return max(map(consume, batch.values()))
    flat = array.ravel("K")
    flat[:: mmap.PAGESIZE // flat.itemsize].tobytes()
    flat[-1]  # the stride can stop short of the last page
    return len(array)


def passes(loader: Iterable[Any], epochs: int | None = None) -> Batches:
    """The batches of that many epochs, or of epochs without end."""
    for _ in each_epoch(epochs):
        yield from loader


def each_epoch(epochs: int | None) -> Iterable[int]:
    return itertools.count() if epochs is None else range(epochs)


def throughput(batches: Iterator[Any], seconds: float, stride: int = 1) -> float:
    """Samples per second in the steady state.

    Batches made before the clock starts must not count. So the warm-up waits for every worker,
    goes on until their backlog is drained, and runs into the timed span without a pause. Workers
    deliver in waves, so both spans are whole waves of `stride` batches.
    """
    _rate(batches, 0, stride)
    _rate(batches, WARM_UP, stride)
    return _rate(batches, seconds, stride)


def _rate(batches: Iterator[Any], seconds: float, stride: int) -> float:
    samples = 0
    start = time.perf_counter()
    while True:
        for _ in range(stride):
            samples += consume(next(batches))
        if (elapsed := time.perf_counter() - start) >= seconds:
            return samples / elapsed
