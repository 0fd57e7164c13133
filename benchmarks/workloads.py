"""The kinds of work in the main table, each in a small and a large size."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from benchmarks.corpus import Corpus
from benchmarks.datasets import Clips, Images, Jpegs, Records, Rows, Tokens, Waiting, pad


@dataclass(frozen=True)
class Workload:
    make: Callable[[int], Any]  # builds the dataset from `length`
    length: int  # samples, or shards for a stream
    batch_size: int
    collate: Callable[[Any], Any] | None = None
    shuffle: bool | None = True
    workers: int = 2
    threads: int = 1  # in each worker, for the loaders that have threads
    persistent: bool = True
    depth: int = 2  # batches ahead per worker, for the loaders that must be told
    waits: bool = False  # bound by sleeping, not by the cores
    stream: bool = False
    patience: float = 1  # stretches the timed span where batches come in bursts

    def dataset(self) -> Any:
        return self.make(self.length)

    def shortened(self) -> "Workload":
        """The same work in an epoch of a few batches, the last of them short."""
        return replace(self, length=4 if self.stream else self.batch_size * 9 + 3)


# Not shuffled, so that every loader meets the same slow samples at the same places.
_stragglers = partial(
    Workload, length=100_000, shuffle=False, workers=8, depth=16, waits=True, patience=3
)
_latency = partial(Workload, length=100_000, threads=16, waits=True)
_stream = partial(Workload, length=64, shuffle=None, stream=True, patience=2)

SIZES = ("small", "large")
KINDS: dict[str, tuple[Workload, Workload]] = {
    "rows": (
        Workload(partial(Rows, width=32), 500_000, 1024),
        Workload(partial(Rows, width=128), 250_000, 4096),
    ),
    "records": (
        Workload(partial(Records, arrays=2, width=32), 200_000, 32),
        Workload(partial(Records, arrays=8, width=256), 200_000, 64),
    ),
    "tokens": (
        Workload(partial(Tokens, shortest=16, longest=256), 200_000, 16, pad),
        Workload(partial(Tokens, shortest=128, longest=2048), 200_000, 64, pad),
    ),
    "images": (Workload(Images, 50_000, 16), Workload(Images, 50_000, 64)),
    "clips": (
        Workload(partial(Clips, frames=16), 20_000, 4),
        Workload(partial(Clips, frames=32), 20_000, 8),
    ),
    "jpeg": (
        Workload(partial(Jpegs, size=(500, 375)), 50_000, 32),
        Workload(partial(Jpegs, size=(1024, 768)), 50_000, 16),
    ),
    "stragglers": (
        _stragglers(partial(Waiting, seconds=0.001, nbytes=1024, slow_every=50), batch_size=8),
        _stragglers(partial(Waiting, seconds=0.001, nbytes=65536, slow_every=100), batch_size=16),
    ),
    "latency": (
        _latency(partial(Waiting, seconds=0.005, nbytes=4096), batch_size=16),
        _latency(partial(Waiting, seconds=0.005, nbytes=131072), batch_size=32),
    ),
    "epochs": (
        Workload(Records, 512, 32, persistent=False),
        Workload(Records, 4096, 64, persistent=False),
    ),
    "stream": (
        _stream(partial(Corpus, documents=5000, longest=400, row=512), batch_size=16),
        _stream(partial(Corpus, documents=2500, longest=4000, row=2048), batch_size=32),
    ),
}


def workload(kind: str, size: str) -> Workload:
    return KINDS[kind][SIZES.index(size)]
