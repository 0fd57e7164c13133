"""Supervising a pool of worker processes."""

import contextlib
import functools
import os
import select
import signal
from collections.abc import Iterator
from multiprocessing.context import BaseContext
from time import perf_counter

from dataloader.executors.processes import deadlock
from dataloader.executors.processes.launch import NO_GUARD, Launcher
from dataloader.executors.processes.process import UNKNOWN_FATE, WorkerProcess
from dataloader.executors.processes.status_page import LOADED
from dataloader.executors.protocol import Activity, Death
from dataloader.inspection.reach import Reach
from dataloader.interrupts import call_when_dropped, undisturbed
from dataloader.worker.messages import Epoch, Job, Result, Task
from shm.forks import RLock
from shm.leases import Ledger

_RETURN_AT_ONCE = 1 << 20  # bytes; smaller blocks wait for the worker's next tasks
_LOOK_EVERY = 0.5  # seconds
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
        self._has_large_batches = False
        self._dismissed, self._next_look = False, perf_counter() + _LOOK_EVERY
        self._stop = functools.partial(_stop, self._workers, os.getpid(), RLock())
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
        self._watch_sending(self._workers[worker])

    def submit(self, worker: int, tasks: list[Task]) -> None:
        self._workers[worker].submit(tasks)
        self._watch_sending(self._workers[worker])

    def _watch_sending(self, process: WorkerProcess) -> None:
        if process.channel.unsent:
            self._poller.modify(process.channel.socket, _READ | _WRITE)

    def wait(self, timeout: float) -> bool:
        self._ready = self._poller.poll(timeout * 1000)
        return bool(self._ready)

    def collect(self, *, stalled: bool = False) -> list[Result | Death]:
        for process in self._by_fd.values() if self._has_large_batches else ():
            if process.ledger.due(_RETURN_AT_ONCE):
                self.submit(process.number, [])
        ready, self._ready = self._ready or self._poller.poll(0), []
        events: list[Result | Death] = []
        if self._dismissed:
            return events
        for fd, happened in ready:
            process = self._by_fd[fd]
            if happened & _WRITE:
                self._poller.modify(fd, _READ)
                process.channel.flush()
                self._watch_sending(process)
            try:
                if results := process.receive():
                    events += results
                    self._has_large_batches |= results[0].nbytes >= _RETURN_AT_ONCE
            except EOFError:
                if self._dismissed:  # by another thread, just now
                    return events
                events.append(self._bury(fd))
        if perf_counter() > self._next_look:
            events += self._find_silent_failures()
        return events

    def _find_silent_failures(self) -> Iterator[Death]:
        self._next_look, ready = perf_counter() + _LOOK_EVERY, dict(self._poller.poll(0))
        for fd, process in list(self._by_fd.items()):
            if fd in ready or self._dismissed:
                continue
            if not process.is_alive():  # a child that C code has forked can hold its socket open
                yield self._bury(fd)
            elif process.watch.is_deadlocked(process.pid):
                seen = self.locate(process.number)
                process.kill()
                advice = deadlock.explain(self._launcher.method, seen.stack)
                yield self._bury(fd)._replace(cause="is deadlocked", advice=advice, hopeless=True)

    def _bury(self, fd: int) -> Death:
        process, method = self._by_fd.pop(fd), self._launcher.method
        self._poller.unregister(fd)
        process.dismiss()
        code = process.join_or_kill()
        del self._workers[process.number]
        last_seen, cause, advice = process.status.read(), f"exited with code {code}", []
        if code < 0:
            name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
            cause, advice = f"was killed by {name}", [_OUT_OF_MEMORY] * (name == "SIGKILL")
        elif not last_seen.started and method != "fork" and code != UNKNOWN_FATE:
            return Death(process.number, cause, NO_GUARD.format(method), last_seen, hopeless=True)
        if method != "spawn" and not process.status.cells[LOADED]:
            advice += ["It had not loaded any batch.", deadlock.cure(method)]
        return Death(process.number, cause, " ".join(advice), last_seen)

    def locate(self, worker: int) -> Activity:
        process = self._workers[worker]
        activity = process.status.read()
        if activity.started:
            with contextlib.suppress(ProcessLookupError):
                return activity._replace(stack=process.status.stack(process.pid))
        return activity

    def pids(self) -> list[int]:
        return [process.pid for _, process in sorted(self._workers.items())]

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


def _stop(workers: dict[int, WorkerProcess], owner: int, lock: RLock) -> None:
    """Ask, terminate, kill. A forked child leaves its parent's workers alone."""
    if owner == os.getpid() and workers:
        undisturbed(lambda: _stop_all(workers, lock))


def _stop_all(workers: dict[int, WorkerProcess], lock: RLock) -> None:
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
