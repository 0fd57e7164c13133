"""Collects, in the parent, what each loader and its workers report."""

import heapq
import inspect
import os
import traceback
from collections import defaultdict
from typing import NamedTuple

from dataloader.bottleneck.probe import SLOWEST, Drained, Function, WorkerProbe, WorkerReport
from dataloader.bottleneck.work import Work
from dataloader.data.cached import CachedDataset
from dataloader.data.chunked import ChunkedDataset
from dataloader.engine.config import Config
from dataloader.engine.counters import Counters
from dataloader.worker.messages import Result

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
TORCH_LOADER = os.path.join("torch", "utils", "data", "dataloader.py")

TIMELINE_LIMIT = 100_000
"""Batches of each loader that a trace shows."""


def _is_a_loaders(file: str) -> bool:
    return file.startswith(_PACKAGE) or file.endswith(TORCH_LOADER)


class BatchTimes(NamedTuple):
    """The story of one batch."""

    number: int
    worker: int
    began: float
    fetch: float
    collate: float
    asked: float
    delivered: float


class Times:
    """Functions' times, summed over many profiles."""

    def __init__(self) -> None:
        self.own: dict[Function, float] = {}
        self.cumulative: dict[Function, float] = {}
        self.by_kind = dict.fromkeys(Work, 0.0)

    def add(self, drained: Drained) -> None:
        functions, kinds = drained
        for kind, seconds in kinds.items():
            self.by_kind[kind] += seconds
        for function, (own, cumulative) in functions.items():
            self.own[function] = self.own.get(function, 0) + own
            self.cumulative[function] = self.cumulative.get(function, 0) + cumulative


class LoaderRecord:
    def __init__(self, config: Config, counters: Counters) -> None:
        self.counters, job = counters, config.job
        self.dataset, self.stream = type(job.dataset).__name__, job.stream
        self.workers, self.threads = job.num_workers, job.threads
        self.batch_size, self.persistent = job.batch_size, job.persistent
        found = job.reach(shallow=True, code=False)
        self.has_cache, self.has_chunks = (
            bool(found.of_type(kind)) for kind in (CachedDataset, ChunkedDataset)
        )
        self.start_method = config.context.get_start_method()
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        caller = next(f for f in frames if not _is_a_loaders(f.f_code.co_filename))
        self.place = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        """Where it is first iterated."""
        self.times = Times()
        self.slowest: list[tuple[float, str]] = []
        self.busy_by_worker: defaultdict[int, float] = defaultdict(float)
        self.busy = self.blocked = 0.0
        self.timeline: list[BatchTimes] = []

    def add(self, r: Result, asked: float, delivered: float) -> None:
        self.busy_by_worker[r.worker] += r.fetch + r.collate + r.transfer
        if len(self.timeline) < TIMELINE_LIMIT:
            span = r.number, r.worker, r.began, r.fetch, r.collate, asked, delivered
            self.timeline.append(BatchTimes(*span))
        if r.notes and isinstance(findings := r.notes.profile, WorkerReport):
            for functions in findings.functions:
                self.times.add(functions)
            by_index = {
                index: seconds for seconds, index in sorted(self.slowest + findings.slowest)
            }
            self.slowest = heapq.nlargest(SLOWEST, ((s, index) for index, s in by_index.items()))
            self.busy += findings.busy
            self.blocked += findings.blocked


class Recorder:
    def __init__(self) -> None:
        self.records: list[LoaderRecord] = []

    def watch(self, config: Config, counters: Counters) -> WorkerProbe:
        if counters.listener is None:
            self.records.append(LoaderRecord(config, counters))
            counters.listener = self.records[-1].add
        return WorkerProbe()
