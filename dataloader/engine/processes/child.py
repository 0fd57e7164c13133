"""The life of a worker process."""

import contextlib
import gc
import os
import select
import signal
import socket
from collections import deque
from dataclasses import dataclass
from multiprocessing.connection import Connection
from time import perf_counter
from typing import Any

from dataloader.bridge import torch_support
from dataloader.engine import failures, native_threads
from dataloader.engine.messages import Job, Result, Status, Task
from dataloader.engine.processes.board import OFFSET, PASS, TASK, Board
from dataloader.engine.processes.channel import Channel
from dataloader.engine.worker import Worker, make_worker
from dataloader.seeding.search import Survey, survey
from shm import arena, system
from shm.parcel import Packed
from shm.pickling import Packer

BEGIN, TASKS, SEGMENT, RESULT = range(4)
"""The first field of each message. The rest are plain tuples, which pickle fastest."""

TRIM_SECONDS = 2.0


@dataclass
class Inheritance:
    """What a forked worker needs, all of which its parent has worked out already."""

    job: Job
    found: Survey
    libraries: list[Any]
    file_offsets: dict[int, int]


def main(
    payload: Inheritance | Packed,
    number: int,
    end: socket.socket,
    lifeline: Connection,
    board: Board,
) -> None:
    channel = Channel(end)
    _leave_the_terminal()
    board.attend()
    system.keep_freed_memory()
    with contextlib.suppress(EOFError, ConnectionError):
        first: list[Any] = []
        while not first:
            first = channel.receive(wait=True)
        # The parent has armed it by now, for this process alone. Widen it to the descendants.
        system.kill_on_hangup(lifeline.fileno(), -os.getpid())
        _Server(payload, number, channel, board).serve(first)


def _leave_the_terminal() -> None:
    """Form a process group, which Ctrl-C does not reach and which one signal can end."""
    os.setpgid(0, 0)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTTIN, signal.SIGTTOU):  # they would stop a background group for good
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass on to subprocesses
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def _settle(payload: Inheritance | Packed) -> tuple[Job, Survey]:
    if isinstance(payload, Packed):
        job = payload.load()
        found = survey(job.roots())
        job.catalog.update(found, scan=job.reseed)
        native_threads.limit(native_threads.find_libraries())
        return job, found
    gc.freeze()  # a collection would write to every inherited object, and so copy its page
    native_threads.limit(payload.libraries)
    for fd, offset in payload.file_offsets.items():
        with contextlib.suppress(OSError):
            system.reopen_file(fd, offset)
    return payload.job, payload.found


class _Server:
    def __init__(
        self, payload: Inheritance | Packed, number: int, channel: Channel, board: Board
    ) -> None:
        self._number, self._channel, self._cells = number, channel, board.cells
        self._tasks: deque[Task] = deque()
        self._pass = 0
        self._arena = arena.Arena()
        self._job: Job | None = None
        self._worker: Worker | Exception
        try:
            self._job, found = _settle(payload)
            self._worker = make_worker(self._job, found, number, board.cells[OFFSET:])
        except Exception as error:
            error.add_note("Raised while a worker was unpickling the dataset and its functions.")
            self._worker = error
        self._packer = Packer(self._arena, self._job.class_numbers if self._job else {})
        self._knows_torch = False
        self._trimmed = perf_counter()
        arena.use(self._arena)

    def serve(self, messages: list[Any]) -> None:
        probe = self._job and self._job.probe
        if probe:
            probe.start(self._number)
        try:
            while True:
                for message in messages:
                    self._take(message)
                lent = self._tasks and self._answer(self._tasks.popleft())
                if self._tasks:
                    # Blocks may have come back, and reusing them keeps the working set small.
                    messages = self._channel.receive(wait=False) if lent else []
                else:
                    messages = self._wait()
        finally:
            if probe:
                probe.stop()

    def _take(self, message: tuple[Any, ...]) -> None:
        kind, *fields = message
        if kind == BEGIN:
            self._pass, epoch = fields
            self._tasks.clear()
            if isinstance(self._worker, Worker):
                self._worker.begin(epoch)
        else:
            returns, tasks = fields
            for place, emptied in returns:
                self._arena.take_back(place, emptied)
            self._tasks.extend(map(Task._make, tasks))

    def _wait(self) -> list[Any]:
        if self._arena.in_use():
            poller = select.poll()
            poller.register(self._channel.socket, select.POLLIN)
            while not poller.poll(TRIM_SECONDS * 1000) and self._arena.trim():
                pass
        return self._channel.receive(wait=True)

    def _answer(self, task: Task) -> bool:
        """True if the answer lent a block."""
        cells = self._cells
        if cells[PASS] != self._pass:
            return False
        cells[TASK] = task.number
        if isinstance(self._worker, Worker):
            result = self._worker.run(task)
        else:
            result = Result(task.number, Status.FATAL, self._worker)
        loaded = perf_counter()
        packet = self._pack(result)
        while self._arena.opened:
            segment, size = self._arena.opened.pop(0)
            self._channel.send((SEGMENT, size), segment.fd)
        r, now = result, perf_counter()
        header = (
            r.number,
            r.status,
            None,
            r.samples,
            r.began,
            r.fetch,
            r.collate,
            r.position,
            r.notes,
        )
        self._channel.send((RESULT, self._pass, packet, *header, now - loaded))
        cells[TASK] = cells[OFFSET] = -1
        if now - self._trimmed > TRIM_SECONDS:
            self._trimmed = now
            self._arena.trim()
        return bool(packet[1])

    def _pack(self, result: Result) -> Any:
        if not self._knows_torch and (torch := torch_support()):
            self._knows_torch = True
            self._packer.extend(torch.batch_reducers())
        if result.status < Status.ERROR:
            try:
                self._packer.pickle(result.value)
            except Exception as error:
                roots = {"batch": result.value}
                result.value = failures.explain_pickling(error, roots, self._packer.pickle)
                result.status = Status.FATAL if self._job and self._job.stream else Status.ERROR
        if result.status >= Status.ERROR:
            self._packer.pickle(failures.capture(result.value, self._number))
        result.value = None  # before sealing, or every block would look as if it were still in use
        return self._packer.seal()
