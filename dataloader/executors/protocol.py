"""What the engine needs of a place where workers run."""

from typing import NamedTuple, Protocol

from dataloader.inspection.reach import Reach
from dataloader.worker.messages import Epoch, Job, Result, Task
from shm.leases import Ledger


class Activity(NamedTuple):
    """What a worker is doing, as far as that can be told from outside."""

    started: bool
    task: int | None = None
    offset: int | None = None
    """Which of the task's samples it is reading."""
    stack: str = ""


class Death(NamedTuple):
    worker: int
    cause: str
    advice: str
    last_seen: Activity
    hopeless: bool = False
    """Set if a replacement would die in the same way."""


class Executor(Protocol):
    """Runs `Worker`s somewhere. Each takes its tasks in order, and answers each exactly once."""

    shares_memory: bool
    """Whether workers see the parent's writes to shared tensors."""
    ledgers: list[Ledger]
    """Of the shared memory that batches lie in."""

    def begin(self, worker: int, epoch: Epoch) -> None:
        """Start the worker unless it runs. Tasks from before this call get no answer."""

    def submit(self, worker: int, tasks: list[Task]) -> None: ...

    def wait(self, timeout: float) -> bool:
        """Until there is something to collect. It changes nothing, so it may be interrupted."""

    def collect(self, *, stalled: bool = False) -> list[Result | Death]:
        """What has happened. If a wait has `stalled`, it also looks for silent failures."""

    def locate(self, worker: int) -> Activity: ...

    def pids(self) -> list[int]:
        """Of the workers that are processes on this machine."""

    def rest(self) -> None:
        """Drop all tasks, and keep the workers for another epoch."""

    def dismiss(self) -> None:
        """Ask the workers to end, without waiting. Safe from any thread."""

    def close(self) -> None:
        """End the workers and free everything. It may be called again."""


class Backend(Protocol):
    """Makes a loader's executors, and holds what they have in common until `close`."""

    def make_executor(self, job: Job, found: Reach) -> Executor: ...
    def close(self) -> None: ...
