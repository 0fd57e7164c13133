"""What to do, and to say, when a worker dies or takes too long."""

from collections import Counter

from dataloader.errors import WorkerError
from dataloader.executors.protocol import Activity, Death
from dataloader.worker.managed import ManagedStream
from dataloader.worker.messages import Job, Task


def describe_activity(job: Job, seen: Activity, tasks: dict[int, Task]) -> str:
    if not seen.started:
        return "starting"
    if seen.task is None:
        return "starting or between batches" if tasks else "idle"
    task = tasks.get(seen.task)
    if job.stream or task is None:
        return "reading the stream" if job.stream else "loading a batch"
    indices = list(task.index_list(job.batched))
    if seen.offset is None or seen.offset >= len(indices):
        return f"loading or collating samples {indices[:20]}"
    among = " or one just before it" if job.threads > 1 else ""
    return f"reading sample {indices[seen.offset]!r}{among}"


def describe_stall(job: Job, worker: int, seen: Activity, tasks: dict[int, Task]) -> str:
    stack = f" Its stack:\n{seen.stack}" if seen.stack else ""
    return f"worker {worker} is {describe_activity(job, seen, tasks)}.{stack}"


class RestartPolicy:
    """Decides whether a dead worker is replaced."""

    def __init__(self, job: Job, max_restarts: int) -> None:
        self._job, self._max_restarts = job, max_restarts
        self._deaths: Counter[object] = Counter()

    def examine(self, death: Death, tasks: dict[int, Task]) -> str:
        """Returns what has happened, or raises if the worker is not to be replaced."""
        job = self._job
        activity = describe_activity(job, death.last_seen, tasks)
        what = f"worker {death.worker} {death.cause} while {activity}"
        blamed = next(iter(tasks), ("idle", death.worker))
        self._deaths[blamed] += 1
        survives = isinstance(job.dataset, ManagedStream) and job.dataset.survives_a_crash()
        if death.hopeless:
            reason = ""
        elif job.stream and death.last_seen.started and not survives:
            reason = "A hand-written stream cannot go on from where it was."
        elif self._deaths[blamed] > self._max_restarts:
            count = self._deaths[blamed]
            reason = f"That is death {count} on one batch, and max_restarts={self._max_restarts}."
        else:
            return f"{what}. It was replaced"
        raise WorkerError(" ".join(filter(None, [f"{what}.", reason, death.advice])))
