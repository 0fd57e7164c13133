"""The life of a worker process."""

import contextlib
import functools
import gc
import io
import os
import select
import signal
import socket
from collections import deque
from dataclasses import dataclass
from multiprocessing.connection import Connection
from time import perf_counter
from typing import Any

from dataloader import native_threads
from dataloader.executors.processes.channel import BEGIN, RESULT, SEGMENT, Channel
from dataloader.executors.processes.status_page import LOADED, OFFSET, PASS, TASK, StatusPage
from dataloader.inspection.reach import Reach
from dataloader.interrupts import PREEMPTION, outlive_preemption
from dataloader.worker import files
from dataloader.worker.managed import ManagedStream, seems_to_split
from dataloader.worker.messages import QUESTION, Job, Task
from dataloader.worker.shipping import unpack
from dataloader.worker.wire import Responder, blocks_of
from shm import system
from shm.parcel import Packed

TRIM_SECONDS = 2.0
"""Pages of the arena that stay unused for one to two such periods are given back."""


@dataclass
class Inheritance:
    """What a forked worker needs, all of which its parent has worked out already."""

    job: Job
    found: Reach
    libraries: list[Any]
    file_offsets: dict[int, int]


def main(
    payload: Inheritance | Packed,
    number: int,
    end: socket.socket,
    lifeline: Connection,
    status: StatusPage,
    trainer: int,
) -> None:
    if isinstance(payload, Inheritance):
        gc.freeze()  # a collection would finalize the trainer's garbage, and copy its pages
    channel = Channel(end, status.ring)
    system.leave_the_terminal()
    _take_signals(trainer, status)
    status.attend()
    with contextlib.suppress(EOFError, ConnectionError):
        first: list[Any] = []
        while not first:
            first = channel.receive(wait=True)
        # The parent has armed it by now, for this process alone. Widen it to the descendants.
        system.kill_on_hangup(lifeline.fileno(), -os.getpid())
        responder = Responder(functools.partial(_settle, payload), number, status.cells[OFFSET:])
        gc.freeze()
        gc.enable()
        gc.set_threshold(gc.get_threshold()[0] or 700)
        _Server(responder, channel, status).serve(first)


def _take_signals(trainer: int, status: StatusPage) -> None:
    def may_live(number: int) -> bool:
        is_dismissed = status.cells[PASS] < 0
        return not is_dismissed and system.survives_signal(trainer, number)

    signal.set_wakeup_fd(-1)
    outlive_preemption(may_live)
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass on to subprocesses
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, *PREEMPTION])


def files_in(reach: Reach) -> list[io.IOBase]:
    return [one for one in reach.having("readinto").values() if isinstance(one, io.IOBase)]


def _settle(payload: Inheritance | Packed) -> tuple[Job, Reach]:
    if isinstance(payload, Packed):
        job, found = unpack(payload.load())
        offsets = files.find_offsets(files_in(found))  # a fork server may have opened some
    else:
        job, found, offsets = payload.job, payload.found, payload.file_offsets
        native_threads.limit(payload.libraries)
    # A stream that picks its own part would miss whatever other workers have read.
    picks = not job.stream or isinstance(job.dataset, ManagedStream) or seems_to_split(found)
    files.inherit(offsets, files_in(found), picks=picks, has_hook=bool(job.worker_init_fn))
    return job, found


class _Server:
    def __init__(self, responder: Responder, channel: Channel, status: StatusPage) -> None:
        self._responder, self._arena = responder, responder.arena
        self._channel, self._cells = channel, status.cells
        self._tasks: deque[Task] = deque()
        self._pass = 0
        self._trimmed = perf_counter()

    def serve(self, messages: list[Any]) -> None:
        while True:
            for message in messages:
                self._take(*message)
            lent = self._tasks and self._answer(self._tasks.popleft())
            if self._tasks:
                # Blocks may have come back, and reusing them keeps the working set small.
                is_due = lent or (self._responder.has_threads and len(self._tasks) < 2)
                messages = self._channel.receive(wait=False) if is_due else []
            else:
                messages = self._wait()

    def _take(self, kind: int, *fields: Any) -> None:
        if kind == BEGIN:
            self._pass, epoch = fields
            self._tasks.clear()
            self._responder.begin(epoch)
            native_threads.remove_registration(os.getpid())  # now, since the trainer may be killed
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
        upcoming = self._tasks[0] if self._responder.has_threads and self._tasks else None
        answer = self._responder.answer(task, upcoming)
        while self._arena.opened:
            segment, size = self._arena.opened.pop(0)
            self._channel.send((SEGMENT, size), segment.fd)
        self._channel.send((RESULT, self._pass, answer))
        cells[TASK] = cells[OFFSET] = -1
        cells[LOADED] |= task.number != QUESTION
        if (now := perf_counter()) - self._trimmed > TRIM_SECONDS:
            self._trimmed = now
            self._arena.trim()
        return bool(blocks_of(answer))
