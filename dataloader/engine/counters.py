"""The running totals behind `loader.stats()`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

from dataloader.engine.config import Config
from dataloader.stats import Stats
from dataloader.worker.messages import Probe, Result
from shm.leases import Ledger
from shm.weak import WeakList


class Counters:
    def __init__(self) -> None:
        self.epochs = self.batches = self.samples = self.restarts = self.skipped = self.padded = 0
        self.elapsed = self.waited = self.starting = 0.0
        self.fetch = self.collate = self.transfer = 0.0
        self.ledgers: WeakList[Ledger] = WeakList()
        self.listener: Callable[[Result, float, float], None] | None = None

    def __reduce__(self) -> tuple[type["Counters"], tuple[()]]:
        return Counters, ()

    def add_batch(self, result: Result, asked: float, delivered: float) -> None:
        self.batches += 1
        self.samples += result.samples
        self.fetch += result.fetch
        self.collate += result.collate
        self.transfer += result.transfer
        if self.listener:
            self.listener(result, asked, delivered)

    def snapshot(self) -> Stats:
        values: dict[str, Any] = vars(self) | {
            "samples_per_second": self.samples / self.elapsed if self.elapsed else 0.0,
            "shared_bytes": sum(ledger.leased_bytes() for ledger in self.ledgers),
            "starting": min(self.starting, self.waited),
        }
        return Stats(**{field.name: values[field.name] for field in dataclasses.fields(Stats)})


class Profiler(Protocol):
    def watch(self, config: Config, counters: Counters) -> Probe:
        """Called at each `iter()` of each loader."""


profilers: list[Profiler] = []
"""Holds the profiler while one runs."""
