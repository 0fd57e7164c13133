"""The columns of the main table.

An adapter is a generator function `(workload, epochs)` that yields the batches of that
many epochs, or of endless ones for None, in the sampler's order.
"""

import pkgutil
from dataclasses import dataclass, replace

from benchmarks.timing import Batches
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Loader:
    library: str  # columns that share it are forms of one library
    adapter: str
    peer: bool = True  # competes for "the fastest peer with the same workers"
    torch: bool = False
    threads: bool = True
    workers: bool = True
    streams: bool = True

    def fit(self, work: Workload) -> Workload:
        """The workload without the kinds of parallelism that this loader lacks."""
        return replace(
            work,
            workers=work.workers if self.workers else 0,
            threads=work.threads if self.threads else 1,
        )

    def batches(self, work: Workload, epochs: int | None = None) -> Batches:
        return pkgutil.resolve_name(f"{__name__}.{self.adapter}")(work, epochs)


LOADERS = {
    "ours": Loader("ours", "plain:batches", peer=False),
    "drop-in": Loader("drop-in", "pytorch:drop_in", peer=False, torch=True),
    "torch": Loader("torch", "pytorch:stock", torch=True, threads=False),
    "torch-0": Loader(
        "torch-0", "pytorch:stock", peer=False, torch=True, threads=False, workers=False
    ),
    "torch-batches": Loader(
        "torch-batches", "pytorch:whole_batches", torch=True, threads=False, streams=False
    ),
    "torchdata": Loader("torchdata", "pytorch:stateful", torch=True, threads=False),
    "spdl-threads": Loader("spdl", "spdl:threads", streams=False),
    "spdl-procs": Loader("spdl", "spdl:processes", streams=False),
    "grain-threads": Loader("grain", "grain:threads", streams=False),
    "grain-procs": Loader("grain", "grain:processes"),
    "grain-stacks": Loader("grain", "grain:stacking", streams=False),
}
