"""Results on their way from a worker to the caller, for executors that cross processes."""

import pickle
from collections.abc import Callable
from time import perf_counter
from typing import Any

from dataloader.errors import add_note
from dataloader.inspection.reach import Reach
from dataloader.interrupts import raise_if_interrupt
from dataloader.resume.position import Advance
from dataloader.worker import failures
from dataloader.worker.base import Worker
from dataloader.worker.indexed import IndexedWorker
from dataloader.worker.messages import (
    QUESTION,
    Cell,
    Epoch,
    Job,
    Result,
    Status,
    Task,
    torch_worker,
)
from dataloader.worker.stream import StreamWorker
from shm import arena, system
from shm.arena import Place
from shm.pickling import BlockPickler, Packet, unpack
from shm.segment import Bytes

Answer = tuple[Any, ...]
"""The fields of a `Packet`, then those of a `Result`. A plain tuple pickles fastest."""

_BATCH, _ERROR = int(Status.BATCH), int(Status.ERROR)


class Responder:
    """A worker in a process of its own. It answers every task, if only with an error."""

    def __init__(self, load: Callable[[], tuple[Job, Reach]], number: int, cell: Cell) -> None:
        system.keep_freed_memory()
        self.arena = arena.Arena()
        self._number, self._knows_torch = number, False
        self._worker: Worker | Exception
        class_numbers, self.has_threads = {}, False
        try:
            job, found = load()
            self._worker = (StreamWorker if job.stream else IndexedWorker)(job, found, number, cell)
            class_numbers, self.has_threads = job.class_numbers, job.threads > 1
        except Exception as error:
            add_note(error, "Raised while a worker was unpickling the dataset and its functions.")
            self._worker = error
        self._packer = BlockPickler(self.arena, class_numbers)
        arena.use(self.arena)

    def begin(self, epoch: Epoch) -> None:
        if not isinstance(self._worker, Exception):
            self._worker.begin(epoch)

    def answer(self, task: Task, upcoming: Task | None = None) -> Answer:
        if isinstance(self._worker, Exception):
            r = Result(task.number, Status.FATAL, self._worker)
        else:
            self._worker.upcoming = upcoming
            r = self._run(self._worker, task)
        loaded = perf_counter()
        packet = self._pack(r)
        times = r.began, r.fetch, r.collate, perf_counter() - loaded
        advance = r.advance and tuple(r.advance)
        return *packet, r.number, r.status, None, r.samples, *times, advance, r.notes

    def _run(self, worker: Worker, task: Task) -> Result:
        try:
            return worker.run(task)
        except SystemExit:
            raise
        except BaseException as error:  # such as asyncio's CancelledError
            return Result(task.number, Status.FATAL, error)

    def _pack(self, result: Result) -> Packet:
        if not self._knows_torch and (torch := torch_worker.get()):
            self._knows_torch = True
            self._packer.extend(torch.batch_reducers())
        if result.status < _ERROR:
            try:
                self._packer.pickle(result.value)
            except Exception as error:
                roots = {"batch": result.value}
                result.value = failures.explain_pickling(error, roots, self._packer.pickle)
                result.status = Status.ERROR
        if result.status >= _ERROR:
            self._packer.pickle(failures.capture(result.value, self._number))
        result.value = None  # before sealing, or every block would look as if it were still in use
        return self._packer.seal()


def blocks_of(answer: Answer) -> list[Place]:
    return answer[1]  # type: ignore[no-any-return]


def open_answer(answer: Answer, worker: int, lease: Callable[[Place], Bytes]) -> Result:
    """A small batch stays a pickle until `unpickle`.

    Hundreds may be waiting, and as objects they would set off the garbage collector.
    """
    data, lent, _ = packet = answer[:3]
    result = Result(*answer[3:])
    result.nbytes, result.worker = len(data or b""), worker
    result.advance = result.advance and Advance._make(result.advance)
    if lent or result.status != _BATCH or result.number == QUESTION:
        result.nbytes += sum([size for _, _, size in lent])
        _unpack(result, unpack, Packet(*packet), lease)
    else:
        result.pickled = data
    return result


def unpickle(result: Result) -> None:
    if (data := result.pickled) is not None:
        _unpack(result, pickle.loads, data)
        result.pickled = None


def _unpack(result: Result, load: Callable[..., Any], *arguments: object) -> None:
    began = perf_counter()
    try:
        result.value = load(*arguments)
        if result.status >= _ERROR:
            result.value = result.value.rebuild()
    except Exception as error:
        raise_if_interrupt(error)
        add_note(error, f"Raised while unpickling a batch from worker {result.worker}.")
        result.status, result.value = max(result.status, Status.ERROR), error
    result.transfer += perf_counter() - began
