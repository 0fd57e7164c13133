"""The options for Ray, and the connection to it."""

import contextlib
import logging
import math
import os
import signal
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import ray

from dataloader.executors.protocol import Executor
from dataloader.inspection.reach import Reach
from dataloader.ray.executor import RayExecutor
from dataloader.ray.placement import Placement
from dataloader.worker.messages import Job


@dataclass(frozen=True)
class RayOptions:
    """What each worker's actor asks of the cluster. Pass it as the loader's `backend`.

    Args:
        num_cpus: CPUs for each actor.
        num_gpus: GPUs for each actor.
        resources: Custom resources for each actor.
        autoscaling: Wait for nodes to be added, even if the present ones cannot hold the actors.
        placement_timeout: Seconds after which an actor that has no place is an error.
    """

    num_cpus: float = 1
    num_gpus: float = 0
    resources: Mapping[str, float] = field(default_factory=dict)
    autoscaling: bool = False
    placement_timeout: float = 60

    def __post_init__(self) -> None:
        if not all(0 <= amount < math.inf for amount in self._demand().values()):
            raise ValueError(f"an actor's resources must be finite and not negative: {self}")

    def _demand(self) -> dict[str, float]:
        return {"CPU": self.num_cpus, "GPU": self.num_gpus, **self.resources}

    def make_backend(self) -> "_Backend":
        """Called by the loader."""
        return _Backend(Placement(self._demand(), self.autoscaling, self.placement_timeout))


class _Connection:
    """One that the loaders made. It ends when the last of them lets go."""

    def __init__(self) -> None:
        address = os.environ.get("RAY_ADDRESS")
        options = {} if address else {"include_dashboard": False}
        handler = signal.getsignal(signal.SIGTERM)
        ray.init(address or "local", logging_level=logging.WARNING, **options)
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)  # Ray has put its own there
        driver = ray.get_runtime_context().get_worker_id()
        weakref.finalize(self, _disconnect, os.getpid(), driver).atexit = False


def _disconnect(pid: int, driver: str) -> None:
    # The program may have replaced our connection by one of its own.
    if pid == os.getpid() and ray.is_initialized():
        with contextlib.suppress(ray.exceptions.RayError):
            if ray.get_runtime_context().get_worker_id() == driver:
                ray.shutdown()


_ours: weakref.WeakSet[_Connection] = weakref.WeakSet()


class _Backend:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._connections: list[_Connection] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _Backend, (self._placement,)

    def make_executor(self, job: Job, found: Reach) -> Executor:
        self._connections = list(_ours) if ray.is_initialized() else [_Connection()]
        _ours.update(self._connections)
        self._placement.check(job.num_workers)
        return RayExecutor(job, self._placement)

    def close(self) -> None:
        self._connections = []
