"""The executor whose workers are Ray actors."""

import contextlib
import functools
import os
import pickle
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import cloudpickle
import numpy as np
import ray

from dataloader.executors.protocol import Activity, Death
from dataloader.interrupts import call_when_dropped
from dataloader.ray.buffers import Recycler, writable
from dataloader.ray.placement import Placement
from dataloader.worker.messages import Epoch, Job, Result, Task
from dataloader.worker.shipping import ship, unpack
from dataloader.worker.wire import Answer, Responder, blocks_of, open_answer
from shm.arena import Place
from shm.leases import Ledger
from shm.segment import Bytes

_RUN_SECONDS = 0.001  # of cheap batches in one call, which itself takes about as long
_LOOK_EVERY = 0.02  # seconds, while no batch is needed: each look is a call to the raylet


class _Actor:
    def load(self, number: int, shipment: tuple[bytes, list[Bytes]]) -> None:
        data, buffers = shipment
        self._lent: list[Place] = []
        # The object store is read-only and shared, but a transform may write to its arrays.
        copies = map(writable, buffers)
        self._responder = Responder(
            lambda: unpack(pickle.loads(data, buffers=copies)),
            number,
            [-1],  # type: ignore[arg-type, unused-ignore]
        )

    def begin(self, epoch: Epoch) -> None:
        self._responder.begin(epoch)

    def run(self, tasks: list[Task]) -> tuple[list[Answer], dict[Place, Bytes]]:
        blocks = self._responder.arena
        for place in self._lent:  # Ray has copied them by now
            blocks.take_back(place)
        answers = list(map(self._responder.answer, tasks))
        self._lent = [place for answer in answers for place in blocks_of(answer)]
        return answers, {place: blocks.view(place) for place in self._lent}


def _ship(job: Job) -> tuple[bytes, list[Bytes]]:
    buffers: list[pickle.PickleBuffer] = []
    data = ship(job, lambda obj: cloudpickle.dumps(obj, 5, buffer_callback=buffers.append))
    return data, [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]


@dataclass
class _Remote:
    actor: Any
    placed: Any
    """Ready once the actor runs. None after that was seen."""
    since: float = field(default_factory=time.monotonic)
    pending: deque[tuple[int, Any]] = field(default_factory=deque)


class RayExecutor:
    shares_memory = False

    def __init__(self, job: Job, placement: Placement) -> None:
        self._job, self._placement = job, placement
        self._shipment: Any = None
        self._class = ray.remote(enable_task_events=False)(_Actor)
        self._remotes: dict[int, _Remote] = {}
        self._lost: set[int] = set()
        self._recycler, self._looked = Recycler(spare=4), 0.0
        self.ledgers: list[Ledger] = []
        self._ready: list[int] = []
        self._seconds = _RUN_SECONDS  # for a batch, in the latest call
        call_when_dropped(self, functools.partial(_stop, self._remotes, os.getpid()))

    def begin(self, worker: int, epoch: Epoch) -> None:
        if epoch.updates:  # a replacement must get the dataset as it is now
            self._shipment = None
        if worker not in self._remotes:
            self._shipment = self._shipment or ray.put(_ship(self._job))
            options = self._placement.actor_options(replacing=worker in self._lost)
            actor = self._class.options(**options).remote()
            self._remotes[worker] = _Remote(actor, actor.__ray_ready__.remote())
            actor.load.remote(worker, self._shipment)
        self._ready = []
        self._remotes[worker].pending.clear()
        self._remotes[worker].actor.begin.remote(epoch)

    def submit(self, worker: int, tasks: list[Task]) -> None:
        remote = self._remotes[worker]
        # After a death, one at a time, so that a batch that kills its worker takes no other along.
        size = 1 if self._lost else max(int(_RUN_SECONDS / self._seconds), 1)
        for run in (tasks[start : start + size] for start in range(0, len(tasks), size)):
            remote.pending.append((run[0].number, remote.actor.run.remote(run)))

    def wait(self, timeout: float) -> bool:
        # Only each worker's oldest, so that its results stay in order.
        oldest = {r.pending[0][1]: worker for worker, r in self._remotes.items() if r.pending}
        ready, _ = ray.wait(list(oldest), timeout=timeout) if oldest else ([], [])
        self._ready, self._looked = [oldest[reference] for reference in ready], time.monotonic()
        return bool(ready)

    def collect(self, *, stalled: bool = False) -> list[Result | Death]:
        if not self._ready and time.monotonic() > self._looked + _LOOK_EVERY:
            self.wait(0)
        if stalled:
            self._check_placed()
        ready, self._ready = self._ready, []
        return [event for worker in ready for event in self._fetch(worker)]

    def _fetch(self, worker: int) -> Sequence[Result | Death]:
        remote = self._remotes[worker]
        try:
            answers, blocks = ray.get(remote.pending[0][1])
        except ray.exceptions.RayError as error:
            seen = self.locate(worker)._replace(started=True)
            ray.kill(self._remotes.pop(worker).actor)
            self._lost.add(worker)
            return [Death(worker, f"was lost ({type(error).__name__})", str(error), seen)]
        remote.pending.popleft()
        results = [
            open_answer(answer, worker, lambda place: self._recycler.copy(blocks[place]))
            for answer in answers
        ]
        self._seconds = max(fmean(r.fetch + r.collate + r.transfer for r in results), 1e-6)
        return results

    def _check_placed(self) -> None:
        timeout = self._placement.timeout
        for worker, remote in self._remotes.items():
            if remote.placed is not None and ray.wait([remote.placed], timeout=0)[0]:
                remote.placed = None
            if remote.placed is not None and time.monotonic() - remote.since > timeout:
                raise self._placement.refusal(
                    f"Worker {worker} found no place in {timeout} seconds"
                )

    def locate(self, worker: int) -> Activity:
        remote = self._remotes[worker]
        return Activity(remote.placed is None, remote.pending[0][0] if remote.pending else None)

    def pids(self) -> list[int]:
        return []

    def rest(self) -> None:
        self._ready = []
        for remote in self._remotes.values():
            remote.pending.clear()

    def dismiss(self) -> None:
        pass  # `collect` never waits long, and `close` does not wait at all

    def close(self) -> None:
        self._shipment = None
        _stop(self._remotes, os.getpid())


def _stop(remotes: dict[int, _Remote], owner: int) -> None:
    while remotes and owner == os.getpid():
        _, remote = remotes.popitem()
        if ray.is_initialized():  # else the call would start Ray anew
            with contextlib.suppress(Exception):  # the cluster may have been replaced
                ray.kill(remote.actor)
