"""Sizes, shapes and options that nothing was tuned for: our three ways in, beside torch."""

import importlib
import itertools
import math
import statistics
import subprocess
import sys
import time
import timeit
import warnings
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks import shapes
from benchmarks.corpus import Corpus, UnequalCorpus
from benchmarks.datasets import Images, Records, Tokens, Waiting, pad
from benchmarks.isolation import tree_pss
from benchmarks.suite import Suite
from benchmarks.timing import Batches, consume, passes, throughput

SECONDS = 0.4
HUGE = 100_000_000
MODULES = {
    "ours": "dataloader",
    "drop-in": "dataloader.torch",
    "install": "torch.utils.data",
    "torch": "torch.utils.data",
}
RESUMABLE = ("ours", "drop-in", "torchdata")  # torch's own loader has no state

suite = Suite("benchmarks.wide", __doc__, tuple(MODULES))

records = partial(Records, 200_000)
images = partial(Images, 50_000)


def library(variant: str) -> ModuleType:
    if variant == "install":
        _install()
    return importlib.import_module(MODULES[variant])


@cache
def _install() -> object:
    return importlib.import_module("dataloader.torch").install(quiet=True)


def make_loader(variant: str, dataset: Any, **options: Any) -> Any:
    options = {"batch_size": 32, "shuffle": True, "num_workers": 2} | options
    options.setdefault("persistent_workers", options["num_workers"] > 0)
    warnings.filterwarnings("ignore", "This DataLoader will create|'set_vital' is deprecated")
    if variant == "torchdata":
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(dataset, **options)
    return library(variant).DataLoader(dataset, **options)


def rate(loader: Any, seconds: float = SECONDS) -> float:
    return throughput(passes(loader), seconds, stride=max(loader.num_workers, 1))


def steady_rate(dataset: Callable[[], Any], options: dict[str, Any], variant: str) -> float:
    return rate(make_loader(variant, dataset(), **options))


def first_batch(dataset: Callable[[], Any], options: dict[str, Any], variant: str) -> float:
    library(variant)  # the import is a case of its own
    data = dataset()
    start = time.perf_counter()
    batches = iter(make_loader(variant, data, **options))
    consume(next(batches))
    return (time.perf_counter() - start) * 1e3


def add_rate(name: str, dataset: Callable[[], Any], **options: Any) -> None:
    suite.add(name, partial(steady_rate, dataset, options), "samples/s")


add_rate("no-workers", records, num_workers=0)
add_rate("no-workers-images", images, num_workers=0)
add_rate("one-worker", records, num_workers=1)
add_rate("one-worker-images", images, num_workers=1)
add_rate("16-workers", records, num_workers=16)
add_rate("batch-1", records, batch_size=1)
add_rate("batch-4096", records, batch_size=4096)
add_rate("200-fields", partial(records, arrays=198, width=8))
add_rate("strings", partial(shapes.Strings, 200_000))
add_rate("100-mb-samples", partial(shapes.Volumes, 1000), batch_size=1)
add_rate("changing-sizes", partial(shapes.Buckets, 200_000, run=8), batch_size=8, shuffle=False)
add_rate("torch-samples", partial(shapes.TorchSamples, 200_000, (64,)))
add_rate("torch-images", partial(shapes.TorchSamples, 50_000, (3, 224, 224)))
add_rate("torch-collate", partial(Tokens, 200_000, 16, 256), collate_fn=shapes.pad_to_tensors)

for method in ("fork", "spawn", "forkserver"):
    suite.add(
        f"first-batch-{method}",
        partial(first_batch, records, {"multiprocessing_context": method}),
        "ms",
        cold=method == "forkserver",  # the template is a fork server, and must not be reused
    )


@suite.case("ms", cold=True)
def later_epoch_forkserver(variant: str) -> float:
    """A whole epoch of 8 batches with new workers, after a first one."""
    options = {"multiprocessing_context": "forkserver", "persistent_workers": False}
    loader = make_loader(variant, Records(256), **options)
    times = timeit.repeat(lambda: deque(loader, maxlen=0), "gc.enable()", repeat=4, number=1)
    return statistics.median(times[1:]) * 1e3


def new_loader(objects: int, variant: str, *, dataset: Any = Records) -> float:
    """The first batch of a program's second and later loaders."""
    _heap = [{"id": [n]} for n in range(objects // 2)]
    times = [first_batch(partial(dataset, 256), {}, variant) for _ in range(6)]
    return statistics.median(times[1:])


suite.add("new-loader", partial(new_loader, 0), "ms")
suite.add("new-loader-1m-objects", partial(new_loader, 1_000_000), "ms")
suite.add("new-loader-1m-noisy", partial(new_loader, 1_000_000, dataset=shapes.Noisy), "ms")


@suite.case("ms")
def first_loader_1m_objects(variant: str) -> float:
    _heap = [{"id": [n]} for n in range(500_000)]
    return first_batch(partial(Records, 256), {}, variant)


@suite.case("MB", once=True)
def hundred_loaders(variant: str) -> float:
    """Each with a persistent worker, in a program that holds a million objects."""
    _heap = [{"id": [n]} for n in range(500_000)]
    loaders = []
    for _ in range(100):
        loaders.append(make_loader(variant, range(64), num_workers=1))
        deque(loaders[-1], maxlen=0)
    return tree_pss() / 1e6


add_rate("spawn", records, multiprocessing_context="spawn")


@suite.case("samples/s")
def unbatched(variant: str) -> float:
    loader = make_loader(variant, records(), batch_size=None)
    # `consume` takes the first axis for the samples, so give it one sample with that axis.
    samples = ([sample["field0"][None], sample["field1"][None]] for sample in passes(loader))
    return throughput(samples, SECONDS)


@suite.case("samples/s")
def stragglers_untuned(variant: str) -> float:
    """The main table tunes the peers' look-ahead to this work. Here it is the default."""
    dataset = Waiting(100_000, seconds=0.001, nbytes=1024, slow_every=50)
    return rate(make_loader(variant, dataset, batch_size=8, shuffle=False, num_workers=8), 1.5)


@suite.case("samples/s")
def stream(variant: str) -> float:
    data = library(variant)
    stream_class = type("Stream", (shapes.Stream, data.IterableDataset), {})
    return rate(make_loader(variant, stream_class(records(), data.get_worker_info), shuffle=None))


def pipe_of(corpus: Corpus, variant: str) -> Any:
    adapter = "plain" if variant == "ours" else "pytorch"
    return importlib.import_module(f"benchmarks.loaders.{adapter}").native(corpus)


@suite.case("samples/s")
def pipe_no_workers(variant: str) -> float:
    pipe = pipe_of(Corpus(64, documents=5000, longest=400, row=512), variant)
    return rate(make_loader(variant, pipe, shuffle=None, num_workers=0))


@suite.case("samples/s")
def pipe_unequal_shards(variant: str) -> float:
    """A whole epoch, since it is at the end that one worker may be left with all the work."""
    pipe = pipe_of(UnequalCorpus(8, documents=80_000, longest=400, row=512), variant)
    start = time.perf_counter()
    rows = sum(len(batch["tokens"]) for batch in make_loader(variant, pipe, shuffle=None))
    return rows / (time.perf_counter() - start)


suite.add(
    "huge-first-batch", partial(first_batch, partial(shapes.Numbers, HUGE), {}), "ms", once=True
)


@suite.case("MB", once=True)
def huge_memory(variant: str) -> float:
    """What an epoch of 100 million indices adds to the processes."""
    loader = make_loader(variant, shapes.Numbers(HUGE))
    before = tree_pss()
    batches = iter(loader)
    next(batches)
    return (tree_pss() - before) / 1e6


def resume(length: int, variant: str) -> float:
    """From loading a state taken at 95% of the epoch to the next batch."""
    # The only public way to such a state is to load all that precedes it, so that must be cheap.
    options = {"batch_size": length // 1000, "num_workers": 0, "collate_fn": len}
    dataset = shapes.Unread(length)
    variant, steps = ("ours", 0) if variant == "ours-at-start" else (variant, 950)
    loader = make_loader(variant, dataset, **options)
    deque(itertools.islice(loader, steps), maxlen=0)
    state = loader.state_dict()
    loader = make_loader(variant, dataset, **options)
    start = time.perf_counter()
    loader.load_state_dict(state)
    next(iter(loader))
    return (time.perf_counter() - start) * 1e3


suite.add("resume-10m", partial(resume, HUGE // 10), "ms", *RESUMABLE, once=True)
# torchdata needs a minute and a half here, so the baseline is a state with nothing to skip.
suite.add("huge-resume", partial(resume, HUGE), "ms", "ours", "drop-in", "ours-at-start", once=True)


@suite.case("samples/s", *RESUMABLE)
def state_every_step(variant: str) -> float:
    loader = make_loader(variant, records())

    def steps() -> Batches:
        for batch in passes(loader):
            loader.state_dict()
            yield batch

    return throughput(steps(), SECONDS, stride=2)


def parent_cpu(dataset: Callable[[], Any], variant: str) -> float:
    """CPU time that loading takes, on any thread, from a process whose step is 5 ms of Python."""
    batches = passes(make_loader(variant, dataset(), batch_size=8))
    throughput(batches, 0, stride=2)
    steps, stepping = 80, 0.0
    start = time.process_time()
    for _ in range(steps):
        consume(next(batches))
        step_start = time.thread_time()
        while (step := time.thread_time() - step_start) < 0.005:
            sum(range(5000))
        stepping += step
    return (time.process_time() - start - stepping) / steps * 1e6


suite.add("busy-parent", partial(parent_cpu, records), "µs/batch")
suite.add("busy-parent-images", partial(parent_cpu, images), "µs/batch")


def parent_time(workers: int, variant: str) -> float:
    """The parent's CPU time for a batch of records, while it takes them as fast as they come."""
    batches = passes(make_loader(variant, Records(20_000_000), num_workers=workers, shuffle=False))
    throughput(batches, 1, stride=workers)
    count, start = 50_000 if variant != "torch" else 1000, time.process_time()
    deque(itertools.islice(batches, count), maxlen=0)
    return (time.process_time() - start) / count * 1e6


for count in (2, 16, 64):
    suite.add(f"parent-{count}-workers", partial(parent_time, count), "µs/batch")


def thumbnails(batch: Any) -> Any:
    return batch[0][:, :, ::4, ::4]


def waiting(dataset: Callable[[], Any], inputs: Callable[[Any], Any], variant: str) -> float:
    """The share of its time in which a loop that trains a small model waits for a batch."""
    import torch

    torch.set_num_threads(1)
    batches = passes(make_loader(variant, dataset(), num_workers=1))
    width = math.prod(inputs(next(batches)).shape[1:])
    layers = torch.nn.Linear(width, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    model = torch.nn.Sequential(*layers)
    optimizer, waited = torch.optim.SGD(model.parameters(), 1e-6), 0.0
    model(torch.ones(1, width)).sum().backward()
    optimizer.step()  # which imports much of torch
    start = time.perf_counter()
    while (asked := time.perf_counter()) - start < 2:
        batch = next(batches)
        waited += time.perf_counter() - asked
        optimizer.zero_grad()
        model(torch.as_tensor(inputs(batch)).flatten(1)).square().mean().backward()
        optimizer.step()
    return 100 * waited / (asked - start)


suite.add("training", partial(waiting, records, itemgetter("field0")), "% waited")
suite.add("training-images", partial(waiting, images, thumbnails), "% waited")


def cached(dataset: Callable[[], Any], variant: str) -> float:
    """Cheap samples, all in the cache, so that its own cost shows."""
    from dataloader import CachedDataset

    loader = make_loader(variant, CachedDataset(dataset()))
    deque(loader, maxlen=0)
    return rate(loader)


def chunked(width: int, transform: Any, variant: str) -> float:
    """Arrays in memory, so that only the cost of the windows shows."""
    from dataloader import ChunkedDataset

    rows = np.ones(((64 << 20) // width, width), np.float32), np.arange((64 << 20) // width)
    return rate(make_loader(variant, ChunkedDataset(*rows, transform=transform)))


def buckets(longest: int, variant: str) -> float:
    from dataloader import BucketBatchSampler

    texts = Tokens(200_000, 16, longest)
    sampler = BucketBatchSampler(texts.stops - texts.starts, 16 * longest)
    options = {"batch_sampler": sampler, "batch_size": 1, "shuffle": None, "collate_fn": pad}
    return rate(make_loader(variant, texts, **options))


suite.add("cached-records", partial(cached, partial(Records, 20_000)), "samples/s")
suite.add("cached-images", partial(cached, partial(Images, 512)), "samples/s")
suite.add("chunked-narrow", partial(chunked, 32, None), "samples/s")
suite.add("chunked-wide", partial(chunked, 16_384, None), "samples/s")
suite.add("chunked-transform", partial(chunked, 32, list), "samples/s")
suite.add("buckets-short", partial(buckets, 128), "samples/s")
suite.add("buckets-long", partial(buckets, 4096), "samples/s")


@suite.case("ns", "ours", "numpy")
def tensor_indexing(variant: str) -> float:
    """One row of an `shm.Tensor`."""
    table: Any = np.zeros((1000, 64), np.float32)
    if variant == "ours":
        import shm

        table = shm.tensor(table)
    return min(timeit.repeat("table[17]", globals={"table": table}, number=20_000)) / 20_000 * 1e9


@suite.case("ms", "ours", "drop-in", "torch")
def import_time(variant: str) -> float:
    """A new interpreter that does nothing but the import."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"import {MODULES[variant]}"], check=True)
    return (time.perf_counter() - start) * 1e3


if __name__ == "__main__":
    suite.run(suite.parse())
