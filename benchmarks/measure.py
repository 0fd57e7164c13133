"""One cell of the main table. These functions run in the measuring process."""

import math
import sys
import time
from contextlib import closing
from dataclasses import dataclass

from benchmarks.isolation import tree_pss
from benchmarks.loaders import Loader
from benchmarks.timing import Batches, consume, throughput
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Measurement:
    rate: float  # samples per second
    pss: int | None = None  # bytes


def measure(loader: Loader, work: Workload, seconds: float) -> Measurement:
    work = loader.fit(work)
    with closing(loader.batches(work)) as batches:
        measurement = Measurement(throughput(batches, seconds, _stride(work)), _peak_pss(batches))
    if "torch" in sys.modules and not loader.torch:
        raise RuntimeError(f"{loader.library} imported torch, which slows its forks and its start")
    return measurement


def check(loader: Loader, work: Workload) -> None:
    """Raise unless two short epochs deliver the right number of samples."""
    work = loader.fit(work).shortened()
    expected = 2 * len(work.dataset())
    found = sum(map(consume, loader.batches(work, epochs=2)))
    # In each epoch, each worker of a stream may pad or drop its last row.
    slack = 2 * max(work.workers, 1) if work.stream else 0
    if abs(found - expected) > slack:
        raise RuntimeError(f"delivered {found} samples instead of {expected}")


def _stride(work: Workload) -> int:
    if not work.persistent:  # whole epochs, so that each start and stop is paid for
        return math.ceil(work.length / work.batch_size)
    return max(work.workers, 1) * work.threads


def _peak_pss(batches: Batches) -> int:
    """The larger of PSS at full speed and during a training step, when the look-ahead fills.

    Reading it stalls a process for milliseconds, so it is read only after the clock has stopped.
    """
    running = tree_pss()
    consume(next(batches))  # restarts the workers if the clock stopped at the end of an epoch
    started = tree_pss()
    time.sleep(0.1)
    return max(running, started, tree_pss())
