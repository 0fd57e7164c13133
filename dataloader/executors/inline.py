"""The executor for `num_workers=0`: one worker, which runs in the caller when it is waited for."""

from dataloader.executors.protocol import Activity, Death
from dataloader.inspection.reach import Reach
from dataloader.worker.indexed import IndexedWorker
from dataloader.worker.messages import Epoch, Job, Result, Task
from dataloader.worker.stream import StreamWorker
from shm.leases import Ledger


class InlineExecutor:
    shares_memory = True

    def __init__(self, job: Job, found: Reach) -> None:
        self._worker = (StreamWorker if job.stream else IndexedWorker)(job, found, None, [-1])
        self.ledgers: list[Ledger] = []
        self._tasks: list[Task] = []

    def begin(self, worker: int, epoch: Epoch) -> None:
        self._tasks.clear()
        self._worker.begin(epoch)

    def submit(self, worker: int, tasks: list[Task]) -> None:
        self._tasks += tasks

    def wait(self, timeout: float) -> bool:
        return True

    def collect(self, *, stalled: bool = False) -> list[Result | Death]:
        return [self._worker.run(self._tasks.pop(0))] if self._tasks else []

    def locate(self, worker: int) -> Activity:
        return Activity(started=True)

    def pids(self) -> list[int]:
        return []

    def rest(self) -> None:
        self._tasks.clear()

    def dismiss(self) -> None:
        pass

    def close(self) -> None:
        self._worker.close()
