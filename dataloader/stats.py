"""What a loader has done so far, and where the time went."""

import dataclasses
from dataclasses import dataclass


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
    padded: int
    """Batches that `even_ranks` has repeated. They count among `batches` too."""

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
            + (f", padded batches {self.padded}" if self.padded else "")
        )
