"""Supervising a pool of worker processes."""

import contextlib
import functools
import os
import select
import signal
import threading
from typing import Any

from dataloader.engine.messages import Death, Epoch, Job, Result, Task, Whereabouts
from dataloader.engine.processes.handle import Handle
from dataloader.engine.processes.launch import Launcher
from dataloader.seeding.search import Survey
from dataloader.stats import Counters
from shm.segment import finalize

_RETURN_AT_ONCE = 1 << 20  # bytes; smaller blocks wait for the worker's next tasks
_READ, _WRITE = select.POLLIN, select.POLLOUT


class ProcessExecutor:
    shares_memory = True

    def __init__(self, job: Job, found: Survey, context: Any, counters: Counters) -> None:
        self._launcher = Launcher(job, found, context)
        self._counters = counters
        self._handles: dict[int, Handle] = {}
        self._by_fd: dict[int, Handle] = {}
        self._poller = select.poll()
        self._dismissed = False
        self._stop = functools.partial(_stop, self._handles, os.getpid(), threading.RLock())
        finalize(self, self._stop)

    def begin(self, worker: int, epoch: Epoch) -> None:
        if epoch.updates:
            self._launcher.forget_copies()
        if worker not in self._handles:
            self._launcher.start(worker, self._handles)
            handle = self._handles[worker]
            self._by_fd[handle.channel.socket.fileno()] = handle
            self._poller.register(handle.channel.socket, _READ)
            self._counters.ledgers.add(handle.ledger)
        self._handles[worker].begin(epoch)

    def submit(self, worker: int, tasks: list[Task]) -> None:
        self._handles[worker].submit(tasks)

    def collect(self, timeout: float) -> list[Result | Death]:
        for fd, handle in self._by_fd.items():
            if handle.ledger.due(_RETURN_AT_ONCE):
                handle.submit([])
            if handle.channel.unsent:
                self._poller.modify(fd, _READ | _WRITE)
        ready = self._poller.poll(timeout * 1000)
        events: list[Result | Death] = []
        if self._dismissed:
            return events
        for fd, happened in ready:
            handle = self._by_fd[fd]
            if happened & _WRITE:
                self._poller.modify(fd, _READ)
                handle.channel.flush()
            try:
                events += handle.receive()
            except EOFError:
                events.append(self._bury(fd))
        if not ready and timeout > 0.1:
            # A child that C code has forked can hold a dead worker's socket open.
            events += [self._bury(fd) for fd, h in list(self._by_fd.items()) if not h.is_alive()]
        return events

    def _bury(self, fd: int) -> Death:
        handle = self._by_fd.pop(fd)
        self._poller.unregister(fd)
        handle.dismiss()
        code = handle.join_or_kill()
        del self._handles[handle.number]
        last_seen = handle.board.read()
        if code < 0:
            name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
            advice = _OUT_OF_MEMORY if name == "SIGKILL" else ""
            return Death(handle.number, f"was killed by {name}", advice, last_seen)
        # A fork server reports 255 for a child whose fate it could not pass on.
        unguarded = not last_seen.started and self._launcher.method != "fork" and code != 255
        advice = _NO_GUARD.format(self._launcher.method) if unguarded else ""
        return Death(handle.number, f"exited with code {code}", advice, last_seen, unguarded)

    def locate(self, worker: int) -> Whereabouts:
        handle = self._handles[worker]
        whereabouts = handle.board.read()
        if whereabouts.started:
            with contextlib.suppress(ProcessLookupError):
                return whereabouts._replace(stack=handle.board.stack(handle.process.pid))
        return whereabouts

    def rest(self) -> None:
        for handle in self._handles.values():
            handle.rest()

    def dismiss(self) -> None:
        self._dismissed = True
        for handle in list(self._handles.values()):
            handle.dismiss()

    def close(self) -> None:
        self._dismissed = True
        self._by_fd = {}
        self._stop()


def _stop(handles: dict[int, Handle], owner: int, lock: Any) -> None:
    """Ask, terminate, kill. A forked child leaves its parent's workers alone."""
    if owner != os.getpid():
        return
    with lock:
        try:
            for handle in handles.values():
                handle.dismiss()
            for handle in handles.values():
                handle.join_or_terminate()
        finally:  # also after a second Ctrl-C
            while handles:
                handles.popitem()[1].join_or_kill()


_OUT_OF_MEMORY = (
    "The likely cause is that the system ran out of memory: "
    "lower num_workers, batch_size or prefetch_factor."
)
_NO_GUARD = (
    "Under the start method {!r}, each worker first imports the main script, and that failed. "
    'Put the script\'s work under `if __name__ == "__main__":`.'
)
