"""What `CachedDataset`, `ChunkedDataset` and `BucketBatchSampler` cost, and how well they work."""

import functools
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import real
from benchmarks.real import tables
from benchmarks.suite import Suite
from benchmarks.timing import consume, passes, throughput

suite = Suite("benchmarks.classes", __doc__, (real.CLASS, "drop-in"))


def with_files(name: str, run: Callable[[Any, str, Path], float], variant: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        rows = [10 * tables.ROWS] if variant == "10x" else []
        real.program(name).write(Path(folder), *rows)
        return run(real.program(name), variant, Path(folder))


def first_epoch(program: Any, variant: str, folder: Path) -> float:
    loader, start = program.make(variant, folder), time.perf_counter()
    return sum(map(consume, loader)) / (time.perf_counter() - start)


def hits(program: Any, variant: str, folder: Path) -> float:
    """In the second epoch, with room for half of the pixels or by default."""
    room = 1024 * 500 * 375 * 3 // 2 if variant == "half" else None
    loader = program.make(real.CLASS, folder, max_bytes=room)
    samples = sum(map(consume, passes(loader, 2))) // 2
    return 100 * loader.dataset.stats().hits / samples


def split(program: Any, variant: str, folder: Path) -> float:
    return throughput(passes(program.make(variant, folder, 0.9)), 2)


def memory(program: Any, variant: str, folder: Path) -> float:
    """The most that an epoch adds to all processes."""
    loader, me = program.make(real.CLASS, folder), psutil.Process()
    before = me.memory_full_info().rss
    sizes = (
        me.memory_full_info().rss
        + sum(link.stat().st_blocks * 512 for link in memory_files())
        + sum(child.memory_full_info().uss for child in me.children())
        for _ in itertools.islice(loader, 0, None, 100)
    )
    return (max(sizes) - before) / 1e6


def memory_files() -> list[Path]:
    return [link for link in Path("/proc/self/fd").iterdir() if "memfd" in str(link.resolve())]


def add(name: str, program: str, run: Callable[..., float], unit: str, *variants: str) -> None:
    suite.add(name, functools.partial(with_files, program, run), unit, *variants)


add("first-epoch", "imagefolder", first_epoch, "samples/s")
add("hits", "imagefolder", hits, "% hits", "half", "default")
for table in ("hdf5", "zarr"):
    add(f"{table}-split", table, split, "samples/s", real.CLASS, "torch")
    add(f"{table}-memory", table, memory, "MB", "10x", "1x")


def labels_in_a_batch(classes: int, variant: str) -> float:
    """A million rows sorted by label, in chunks and batches of 256."""
    from dataloader import ChunkedDataset, DataLoader, TensorDataset

    labels = np.arange(1_000_000) * classes // 1_000_000
    dataset: Any = TensorDataset(labels)
    if variant != "all-rows":
        dataset = ChunkedDataset(labels, chunk_rows=256, window=int(variant.partition("-")[2]))
    batches = DataLoader(dataset, 256, shuffle=True, drop_last=True, seed=0)
    return float(np.mean([len(np.unique(batch)) for (batch,) in batches]))


for count in (10, 100, 1000):
    windows = "window-8", "window-64", "window-512", "all-rows"
    suite.add(
        f"mixing-{count}",
        functools.partial(labels_in_a_batch, count),
        "labels",
        *windows,
        once=True,
    )


def long_tailed(count: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(5, 1, count).clip(1, 8192).astype(int)


@suite.case("% padding", "buckets", "shuffled", once=True)
def padding(variant: str) -> float:
    from dataloader import BucketBatchSampler

    lengths = long_tailed(100_000)
    shuffled = np.random.default_rng(0).permutation(100_000).reshape(-1, 32)
    batches = BucketBatchSampler(lengths, 8192) if variant == "buckets" else shuffled
    return 100 * (1 - lengths.sum() / sum(lengths[one].max() * len(one) for one in batches))


@suite.case("s", "first-epoch", "later-epoch")
def planning_10m(variant: str) -> float:
    """From the lengths, or from `iter()`, to the first batch."""
    from dataloader import BucketBatchSampler, DataLoader

    lengths, start = long_tailed(10_000_000), time.perf_counter()
    loader = DataLoader(lengths, batch_sampler=BucketBatchSampler(lengths, 8192))
    start = start if variant == "first-epoch" else time.perf_counter()
    next(iter(loader))
    return time.perf_counter() - start


if __name__ == "__main__":
    suite.run(suite.parse())
