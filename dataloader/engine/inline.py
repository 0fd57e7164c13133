"""The executor for `num_workers=0`: one worker, which runs in the caller when it is waited for."""

from dataloader.engine.indexed_worker import IndexedWorker
from dataloader.engine.messages import Death, Epoch, Job, Result, Task, Whereabouts
from dataloader.engine.stream_worker import StreamWorker
from dataloader.seeding.search import Survey


class InlineExecutor:
    shares_memory = True

    def __init__(self, job: Job, found: Survey) -> None:
        self._worker = (StreamWorker if job.stream else IndexedWorker)(job, found, None, [-1])
        self._tasks: list[Task] = []

    def begin(self, worker: int, epoch: Epoch) -> None:
        self._worker.begin(epoch)

    def submit(self, worker: int, tasks: list[Task]) -> None:
        self._tasks += tasks

    def collect(self, timeout: float) -> list[Result | Death]:
        return [self._worker.run(self._tasks.pop(0))] if self._tasks else []

    def locate(self, worker: int) -> Whereabouts:
        return Whereabouts(started=True)

    def rest(self) -> None:
        self._tasks.clear()

    def dismiss(self) -> None:
        pass

    def close(self) -> None:
        self._worker.close()
