"""The life of a worker process."""

import contextlib
import functools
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

from dataloader.engine import files, native_threads
from dataloader.engine.messages import Job, Task
from dataloader.engine.processes.board import OFFSET, PASS, TASK, Board
from dataloader.engine.processes.channel import BEGIN, RESULT, SEGMENT, Channel
from dataloader.engine.wire import Responder, blocks_of, take_stock
from dataloader.seeding.search import Survey
from dataloader.streams import ManagedStream, seems_to_split
from shm import system
from shm.parcel import Packed

TRIM_SECONDS = 2.0
"""Pages of the arena that stay unused for one to two such periods are given back."""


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
    with contextlib.suppress(EOFError, ConnectionError):
        first: list[Any] = []
        while not first:
            first = channel.receive(wait=True)
        # The parent has armed it by now, for this process alone. Widen it to the descendants.
        system.kill_on_hangup(lifeline.fileno(), -os.getpid())
        responder = Responder(functools.partial(_settle, payload), number, board.cells[OFFSET:])
        _Server(responder, channel, board).serve(first)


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
        return take_stock(payload.load())
    gc.freeze()  # a collection would write to every inherited object, and so copy its page
    native_threads.limit(payload.libraries)
    job, found = payload.job, payload.found
    # A stream that picks its own part would miss whatever other workers have read.
    picks = not job.stream or isinstance(job.dataset, ManagedStream) or seems_to_split(found)
    files.inherit(payload.file_offsets, found.files, picks=picks, has_hook=bool(job.worker_init_fn))
    return payload.job, payload.found


class _Server:
    def __init__(self, responder: Responder, channel: Channel, board: Board) -> None:
        self._responder, self._arena = responder, responder.arena
        self._channel, self._cells = channel, board.cells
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
                messages = self._channel.receive(wait=False) if lent else []
            else:
                messages = self._wait()

    def _take(self, kind: int, *fields: Any) -> None:
        if kind == BEGIN:
            self._pass, epoch = fields
            self._tasks.clear()
            self._responder.begin(epoch)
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
        answer = self._responder.answer(task)
        while self._arena.opened:
            segment, size = self._arena.opened.pop(0)
            self._channel.send((SEGMENT, size), segment.fd)
        self._channel.send((RESULT, self._pass, answer))
        cells[TASK] = cells[OFFSET] = -1
        if (now := perf_counter()) - self._trimmed > TRIM_SECONDS:
            self._trimmed = now
            self._arena.trim()
        return bool(blocks_of(answer))
