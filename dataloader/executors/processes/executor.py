"""Supervising a pool of worker processes."""

import contextlib
import functools
import os
import select
import signal
import threading
from multiprocessing.context import BaseContext

from dataloader.executors.processes.launch import Launcher
from dataloader.executors.processes.process import WorkerProcess
from dataloader.executors.protocol import Activity, Death
from dataloader.inspection.reach import Reach
from dataloader.interrupts import call_when_dropped, undisturbed
from dataloader.worker.messages import Epoch, Job, Result, Task
from shm.leases import Ledger

_RETURN_AT_ONCE = 1 << 20  # bytes; smaller blocks wait for the worker's next tasks
_READ, _WRITE = select.POLLIN, select.POLLOUT


class ProcessExecutor:
    shares_memory = True

    def __init__(self, job: Job, found: Reach, context: BaseContext) -> None:
        self._launcher = Launcher(job, found, context)
        self.ledgers: list[Ledger] = []
        self._ready: list[tuple[int, int]] = []
        self._workers: dict[int, WorkerProcess] = {}
        self._by_fd: dict[int, WorkerProcess] = {}
        self._poller = select.poll()
        self._dismissed = False
        self._stop = functools.partial(_stop, self._workers, os.getpid(), threading.RLock())
        self._stop_once = call_when_dropped(self, self._stop)

    def begin(self, worker: int, epoch: Epoch) -> None:
        if epoch.updates:
            self._launcher.forget_copies()
        if worker not in self._workers:
            self._launcher.start(worker, self._workers)
            process = self._workers[worker]
            self._by_fd[process.channel.socket.fileno()] = process
            self._poller.register(process.channel.socket, _READ)
            self.ledgers.append(process.ledger)
        self._workers[worker].begin(epoch)

    def submit(self, worker: int, tasks: list[Task]) -> None:
        process = self._workers[worker]
        process.submit(tasks)
        if process.channel.unsent:
            self._poller.modify(process.channel.socket, _READ | _WRITE)

    def wait(self, timeout: float) -> bool:
        self._ready = self._poller.poll(timeout * 1000)
        return bool(self._ready)

    def collect(self, *, stalled: bool = False) -> list[Result | Death]:
        for process in self._by_fd.values():
            if process.ledger.due(_RETURN_AT_ONCE):
                process.submit([])
        ready, self._ready = self._ready or self._poller.poll(0), []
        events: list[Result | Death] = []
        if self._dismissed:
            return events
        for fd, happened in ready:
            process = self._by_fd[fd]
            if happened & _WRITE:
                self._poller.modify(fd, _READ)
                process.channel.flush()
            try:
                events += process.receive()
            except EOFError:
                events.append(self._bury(fd))
        for fd, process in self._by_fd.items():
            if process.channel.unsent:
                self._poller.modify(fd, _READ | _WRITE)
        if stalled and not ready:
            # A child that C code has forked can hold a dead worker's socket open.
            events += [self._bury(fd) for fd, h in list(self._by_fd.items()) if not h.is_alive()]
        return events

    def _bury(self, fd: int) -> Death:
        process = self._by_fd.pop(fd)
        self._poller.unregister(fd)
        process.dismiss()
        code = process.join_or_kill()
        del self._workers[process.number]
        last_seen = process.status.read()
        if code < 0:
            name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
            advice = _OUT_OF_MEMORY if name == "SIGKILL" else ""
            return Death(process.number, f"was killed by {name}", advice, last_seen)
        # A fork server reports 255 for a child whose fate it could not pass on.
        unguarded = not last_seen.started and self._launcher.method != "fork" and code != 255
        advice = _NO_GUARD.format(self._launcher.method) if unguarded else ""
        return Death(process.number, f"exited with code {code}", advice, last_seen, unguarded)

    def locate(self, worker: int) -> Activity:
        process = self._workers[worker]
        activity = process.status.read()
        if activity.started:
            with contextlib.suppress(ProcessLookupError):
                return activity._replace(stack=process.status.stack(process.pid))
        return activity

    def rest(self) -> None:
        for process in self._workers.values():
            process.rest()

    def dismiss(self) -> None:
        self._dismissed = True
        for process in list(self._workers.values()):
            process.dismiss()

    def close(self) -> None:
        self._dismissed = True
        self._by_fd = {}
        self._stop()
        self._stop_once()  # so that no code has to run when this object dies


def _stop(workers: dict[int, WorkerProcess], owner: int, lock: threading.RLock) -> None:
    """Ask, terminate, kill. A forked child leaves its parent's workers alone."""
    if owner == os.getpid() and workers:
        undisturbed(lambda: _stop_all(workers, lock))


def _stop_all(workers: dict[int, WorkerProcess], lock: threading.RLock) -> None:
    with lock:
        try:
            for process in workers.values():
                process.dismiss()
            for process in workers.values():
                process.join_or_terminate()
        finally:
            for number in list(workers):
                workers[number].dismiss()
                workers[number].join_or_kill()
                del workers[number]


_OUT_OF_MEMORY = (
    "The likely cause is that the system ran out of memory: "
    "lower num_workers, batch_size or prefetch_factor."
)
_NO_GUARD = (
    "Under the start method {!r}, each worker first imports the main script, and that failed. "
    'Put the script\'s work under `if __name__ == "__main__":`.'
)
