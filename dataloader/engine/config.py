"""A loader's options, as they were when `iter()` was called."""

from collections.abc import Callable
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple

from dataloader.engine.evening import Meeting
from dataloader.executors.protocol import Backend
from dataloader.worker.messages import Job


class Config(NamedTuple):
    job: Job
    """What the workers get."""
    index_sampler: Any
    """What gives each task's indices."""
    length: Callable[[], int]
    shuffle: bool | None
    generator: object
    seed: int | None
    context: BaseContext
    backend: Backend | None
    prefetch_factor: int
    adaptive: bool
    """Whether `prefetch_factor` is only the least."""
    in_order: bool
    timeout: float
    max_restarts: int
    pin_memory: bool
    pin_memory_device: str
    device: object
    even_ranks: Meeting | None
    ranks: tuple[int, int] | None = None
    """The rank and the world size, where a framework overrules those of the process."""
