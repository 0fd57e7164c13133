"""From figures to a verdict and one suggestion, as plain data."""

import heapq
import os
import threading
from typing import Any

import dataloader
import shm
from dataloader.bottleneck.probe import Function
from dataloader.bottleneck.recorder import TORCH_LOADER, LoaderRecord, Times
from dataloader.bottleneck.work import Work
from dataloader.data.ranks import cpus_per_rank
from dataloader.stats import Stats

_OUR_CODE = (
    *(os.path.dirname(p.__file__ or "") + os.sep for p in (dataloader, shm)),
    "<frozen ",
    threading.__file__,
)
_WORTH_WORKERS = 0.05  # seconds of work in an epoch
_WORTH_SAVING = 0.25  # of the work
_HARDLY = 0.2  # a loop that waits for less of its time is not held up by the loader


def analyse(records: list[LoaderRecord], script: Times) -> dict[str, Any]:
    stock = [
        seconds
        for (file, _, name), seconds in script.cumulative.items()
        if file.endswith(TORCH_LOADER)
        and name in ("_BaseDataLoaderIter.__next__", "_MultiProcessingDataLoaderIter.__init__")
    ]
    # Importing and the standard library's plumbing are no part of the training step.
    own = {
        (file, line, name): seconds
        for (file, line, name), seconds in script.own.items()
        if (name != "<module>" or seconds > 0.5) and not _is_standard(file)
    }
    return {
        "loaders": [_analyse_loader(record) for record in records if record.counters.batches],
        "script": _hottest(own),
        "stock_torch_loader_seconds": sum(stock) if stock else None,
    }


def _is_standard(file: str) -> bool:
    return file.startswith(os.path.dirname(os.__file__)) and "-packages" not in file


def _hottest(times: dict[Function, float], count: int = 10) -> list[dict[str, Any]]:
    theirs = (
        (s, f) for f, s in times.items() if not f[0].startswith(_OUR_CODE) and f[2] != "Random.seed"
    )
    return [
        {"function": name, "file": file, "line": line, "seconds": seconds}
        for seconds, (file, line, name) in heapq.nlargest(count, theirs)
    ]


def _analyse_loader(record: LoaderRecord) -> dict[str, Any]:
    stats = record.counters.snapshot()
    elapsed = stats.elapsed or 1e-9
    verdict, hottest = _verdict(stats, stats.waited / elapsed), _hottest(record.times.own)
    workers = range(record.workers)
    return {
        "dataset": record.dataset,
        "place": record.place,
        "num_workers": record.workers,
        "batch_size": record.batch_size,
        "verdict": verdict,
        "waited_share": stats.waited / elapsed,
        "suggestion": _suggest(verdict, record, stats, hottest),
        "stats": stats.as_dict(),
        "busy_shares": [min(record.busy_by_worker[worker] / elapsed, 1) for worker in workers],
        "slowest_samples": [{"index": index, "seconds": s} for s, index in record.slowest],
        "own": hottest,
        "cumulative": _hottest(record.times.cumulative),
    }


def _verdict(stats: Stats, waited_share: float) -> str:
    if waited_share < _HARDLY:
        return "the training step"
    if stats.starting > stats.waited / 2:
        return "starting workers"
    stages = {"the dataset": stats.fetch, "collation": stats.collate, "transfer": stats.transfer}
    return max(stages, key=stages.__getitem__)


def _suggest(verdict: str, record: LoaderRecord, stats: Stats, hottest: list[Any]) -> str:
    workers, cpus = record.workers, max(cpus_per_rank(), 1)
    if verdict == "the training step":
        needed = int(2 * (stats.fetch + stats.collate + stats.transfer) / (stats.elapsed or 1)) + 1
        if needed < workers:
            return f"num_workers={needed} would keep up, and leave more CPU to the training step."
        return "nothing in the loader: it keeps up. Look at the script's hottest functions."
    if verdict == "starting workers":
        if stats.epochs > 1 and not record.persistent:
            return f"persistent_workers=True, which starts them once and not {stats.epochs} times."
        return "num_workers=0: this run is too short to pay for starting them."
    if verdict == "transfer":
        return "send fewer, larger arrays: raise batch_size, and return arrays instead of objects."
    work = stats.fetch + stats.collate
    if work / stats.epochs < _WORTH_WORKERS:
        reason = (
            f"an epoch is only {work / stats.epochs * 1e3:.0f} ms of work, too little to share."
        )
        return f"{'num_workers=0' if workers else 'nothing'}: {reason}"
    if verdict == "the dataset" and (saving := _less_work(record, stats)):
        return saving
    waiting = record.blocked / record.busy if record.busy else 0
    if waiting > 0.5:
        reason = f"the work is {waiting:.0%} waiting, not computing."
        threads = min(record.batch_size or 1, max(16, 2 * record.threads))
        if verdict == "the dataset" and not record.stream and threads > record.threads:
            return f"threads_per_worker={threads}: {reason}"
        return f"num_workers={max(2 * workers, 2)}: {reason}"
    if workers and work < 0.7 * stats.elapsed * min(workers, cpus):
        if stats.epochs > 1 and not record.persistent:
            return "persistent_workers=True: the workers spend much of each epoch starting."
        return "more batches in an epoch, or more shards in a stream: some workers stand idle."
    if workers < cpus:
        return f"num_workers={cpus}: the work is computing, and this process may use {cpus} CPUs."
    if workers > 2 * cpus:
        return f"num_workers={cpus}: {workers} workers only compete for {cpus} CPUs."
    name = hottest[0]["function"] if hottest else verdict
    return f"make {name} faster: the workers already use every CPU."


def _less_work(record: LoaderRecord, stats: Stats) -> str | None:
    """The class that would save most of the dataset's time, if there is one."""
    if record.stream or not record.busy:
        return None
    chunks, decoding = (record.times.by_kind[k] / record.busy for k in (Work.CHUNKS, Work.DECODING))
    by_row = not any(name == "WindowReader.run" for _, _, name in record.times.cumulative)
    if chunks > _WORTH_SAVING and by_row and record.has_chunks:
        return (
            "the ChunkedDataset without a wrapper or a sampler of your own, and with sorted "
            "indices in a Subset that is not shuffled: it is being read by the row."
        )
    if chunks > _WORTH_SAVING and by_row:
        return (
            f"ChunkedDataset(*arrays): {min(chunks, 1):.0%} of the work is reading chunked arrays "
            "by the row, and it reads each chunk once."
        )
    if (
        decoding > _WORTH_SAVING
        and stats.epochs > 1
        and not (record.has_cache or record.has_chunks)
    ):
        return (
            f"CachedDataset(dataset, transform): {min(decoding, 1):.0%} of the work is decoding, "
            "which it does only in the first epoch."
        )
    return None
