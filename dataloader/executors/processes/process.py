"""The parent's end of one worker process."""

import contextlib
import os
import signal
import socket
import time
from multiprocessing.connection import Connection
from typing import Any

import psutil

from dataloader import native_threads
from dataloader.errors import add_note
from dataloader.executors.processes.channel import BEGIN, SEGMENT, TASKS, Channel
from dataloader.executors.processes.deadlock import DeadlockWatch
from dataloader.executors.processes.status_page import PASS, StatusPage
from dataloader.worker.messages import Epoch, Result, Task
from dataloader.worker.wire import blocks_of, open_answer
from shm.leases import Ledger

UNKNOWN_FATE = 255
"""The exit code of a fork server's children once that server has been killed."""

_ASK_SECONDS, _TERMINATE_SECONDS = 1.0, 0.4


class WorkerProcess:
    process: Any

    def __init__(self, number: int, end: socket.socket, lifeline: Connection) -> None:
        self.number, self.status = number, StatusPage()
        self.channel = Channel(end, self.status.ring)
        end.setblocking(False)  # macOS may wait in `send` despite MSG_DONTWAIT
        self.ledger, self.watch = Ledger(), DeadlockWatch()
        self._lifeline = lifeline  # the kernel kills the worker when this end closes
        self._pass = 0
        self._code: int | None = None
        self._dismissed: float | None = None

    @property
    def pid(self) -> int:
        return int(self.process.pid)

    def begin(self, epoch: Epoch) -> None:
        self._pass += 1
        self.status.cells[PASS] = self._pass
        self.ledger.wake()
        self.channel.post((BEGIN, self._pass, epoch))

    def submit(self, tasks: list[Task]) -> None:
        """Free blocks go along."""
        try:
            self.channel.post((TASKS, self.ledger.returns(), list(map(tuple, tasks))))
        except Exception as error:
            add_note(error, "Raised while sending the sampler's indices to a worker.")
            raise

    def rest(self) -> None:
        self._pass += 1
        self.status.cells[PASS] = self._pass
        with contextlib.suppress(EOFError):  # the next epoch will find that out
            while messages := self.channel.receive(wait=False):
                self._read(messages)
        self.submit([])  # the next epoch reuses these blocks, or else the worker soon frees them
        self.ledger.rest()
        self.submit([])

    def receive(self) -> list[Result]:
        return self._read(self.channel.receive(wait=False))

    def _read(self, messages: list[Any]) -> list[Result]:
        results = []
        for message in messages:
            if message[0] == SEGMENT:
                self.ledger.attach(self.channel.descriptors[0], message[1])
                os.close(self.channel.descriptors.popleft())
            elif message[1] == self._pass:
                results.append(open_answer(message[2], self.number, self.ledger.lease))
            else:
                for place in blocks_of(message[2]):  # of an abandoned pass: the lease ends at once
                    self.ledger.lease(place)
        return results

    def dismiss(self) -> None:
        if self._dismissed is None:
            self._dismissed = time.monotonic()
            self.status.cells[PASS] = -1
            with contextlib.suppress(OSError):
                self.channel.socket.shutdown(socket.SHUT_RDWR)  # also wakes a waiting thread

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def join_or_terminate(self) -> None:
        if self._code is None and not self._ends_within(_ASK_SECONDS):
            self._signal(signal.SIGTERM)

    def join_or_kill(self) -> int:
        """Free everything, and return the exit code."""
        if self._code is None:
            self._ends_within(_ASK_SECONDS + _TERMINATE_SECONDS)
            self.kill()  # for the processes that it started, if not for itself
            self.process.join()
            self._code = self.process.exitcode or 0
            native_threads.remove_registration(self.pid)
        with contextlib.suppress(ValueError):  # the program ignores SIGCHLD, or has reaped it
            self.process.close()
        for end in (self.channel, self._lifeline, self.status.segment, self.ledger):
            end.close()
        return self._code

    def _ends_within(self, seconds: float) -> bool:
        """Counted from the dismissal, so all workers share one deadline."""
        assert self._dismissed is not None
        self.process.join(max(self._dismissed + seconds - time.monotonic(), 0))
        return not self.is_alive()

    def is_alive(self) -> bool:
        return self.process.exitcode in (None, UNKNOWN_FATE) and psutil.pid_exists(self.process.pid)

    def _signal(self, number: int) -> None:
        """Only once: a second one could come while the worker swaps its handler."""
        try:
            os.killpg(self.pid, number)
        except (ProcessLookupError, PermissionError):
            if self.is_alive():  # it has not formed its group yet
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.pid, number)
