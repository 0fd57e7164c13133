"""What a loader has done so far, and where the time went."""

import dataclasses
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from dataloader.engine.messages import Probe, Result
from shm.leases import Ledger


@dataclass(frozen=True)
class Stats:
    """A loader's totals since it was made. Times are in seconds."""

    epochs: int
    """Passes begun."""
    batches: int
    samples: int
    samples_per_second: float
    """Over `elapsed`, so with the training step."""
    elapsed: float
    """From each `iter()` to that pass's latest batch."""
    waited: float
    """The part of `elapsed` that the loop spent in the loader."""
    starting: float
    """The part of `waited` that went to starting and stopping workers."""
    fetch: float
    """Reading samples, summed over the workers, as are the next two."""
    collate: float
    transfer: float
    """Packing batches in workers and unpacking them here."""
    shared_bytes: int
    """Shared memory in batches that are alive in this process."""
    restarts: int
    skipped: int

    def as_dict(self) -> dict[str, float]:
        """The fields by name, for a logger."""
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        share = self.waited / self.elapsed if self.elapsed else 0
        return (
            f"{self.batches:,} batches, {self.samples:,} samples in {self.elapsed:.2f} s: "
            f"{self.samples_per_second:,.0f} samples/s\n"
            f"waited {self.waited:.2f} s ({share:.0%}), {self.starting:.2f} s of it for workers "
            "to start and stop\n"
            f"fetch {self.fetch:.2f} s, collate {self.collate:.2f} s, "
            f"transfer {self.transfer:.2f} s\n"
            f"shared memory {self.shared_bytes / 1e6:.1f} MB, restarts {self.restarts}, "
            f"skipped samples {self.skipped}"
        )


class Counters:
    def __init__(self) -> None:
        self.epochs = self.batches = self.samples = self.restarts = self.skipped = 0
        self.elapsed = self.waited = self.starting = 0.0
        self.fetch = self.collate = self.transfer = 0.0
        self.ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()
        self.listener: Callable[[Result, float, float], None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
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
        computed = {
            "samples_per_second": self.samples / self.elapsed if self.elapsed else 0.0,
            "shared_bytes": sum(ledger.leased_bytes() for ledger in list(self.ledgers)),
            "starting": min(self.starting, self.waited),
        }
        values: dict[str, Any] = vars(self) | computed
        return Stats(**{field.name: values[field.name] for field in dataclasses.fields(Stats)})


class Observer(Protocol):
    def watch(self, loader: Any, counters: Counters) -> Probe:
        """Called at each `iter()` of each loader."""


observers: list[Observer] = []
"""Holds the profiler while one runs."""
