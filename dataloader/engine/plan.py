"""All that one pass needs, as the planner hands it to the engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from dataloader.engine.crew import Crew, MakeExecutor
from dataloader.engine.messages import Epoch, Job, Result
from dataloader.engine.sources import Source
from dataloader.engine.vetting import Findings
from dataloader.progress import Progress
from dataloader.stats import Counters


class Stage(Protocol):
    """Works on the next batches in the background, as pinning does."""

    def prepare(self, results: list[Result]) -> None: ...
    def finish(self, result: Result) -> None: ...
    def close(self) -> None: ...


@dataclass
class Plan:
    job: Job
    epoch: Epoch
    source: Source
    progress: Progress
    on_delivery: Callable[[Progress], None]
    crew: Crew
    findings: Findings
    make_executor: MakeExecutor
    make_stage: Callable[[], Stage] | None
    counters: Counters
    said: set[str]
    """What the loader has told the user already, so that it says each thing once."""
    announce: int | None
    """An epoch that `set_epoch` has given since the last pass."""
    prefetch_factor: int
    adaptive: bool
    """Whether `prefetch_factor` is only the least."""
    in_order: bool
    timeout: float
    max_restarts: int
