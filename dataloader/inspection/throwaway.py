"""Running a user's code in a forked process that is thrown away, to see what the code does."""

import contextlib
import gc
import os
import pickle
import select
import signal
import sys
import warnings
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Generic, NamedTuple, NoReturn, TypeVar

import psutil

from dataloader import native_threads
from dataloader.interrupts import call_when_dropped, outlive_preemption, undisturbed
from shm import pages, system

T = TypeVar("T")

IDLE_SECONDS = 5.0
"""The process has only one thread, so it is given up once it has waited this long in one step."""
_BUSY_SECONDS = 300.0
_TICK = 0.25


is_inside = False
"""Whether this process is one that is thrown away."""


class Observed(NamedTuple, Generic[T]):
    steps: list[T]
    complete: bool
    """False if the process raised, died or hung."""


def observe(work: Callable[[], Iterable[T]], *, sealed: bool = False) -> Observed[T]:
    """What `work()` yields in a copy of this process, which shares no connection or memory.

    A `sealed` one may not reach out either, lest it take items from a live stream for good.
    """

    def start() -> tuple[Connection, int]:
        (reader, writer), (lifeline, held) = (_pipe(stack) for _ in range(2))
        with warnings.catch_warnings(action="ignore"):  # of a fork among threads: a hang is handled
            pid = os.fork()
        if not pid:
            held.close()
            _run(work, writer, lifeline, sealed)
        stack.callback(_end, pid)
        writer.close()
        return reader, pid

    stack = contextlib.ExitStack()
    clean_up = call_when_dropped(start, stack.close)
    try:
        return _listen(*undisturbed(start))
    finally:
        clean_up()


def _refuse_to_reach_out(event: str, _: object) -> None:
    if event in ("socket.connect", "subprocess.Popen", "os.remove", "os.rename", "sqlite3.connect"):
        raise PermissionError(event)


def _pipe(stack: contextlib.ExitStack) -> tuple[Connection, Connection]:
    read_end, write_end = os.pipe()
    return stack.enter_context(Connection(read_end)), stack.enter_context(Connection(write_end))


def _run(
    work: Callable[[], Iterable[T]], writer: Connection, lifeline: Connection, sealed: bool
) -> NoReturn:
    global is_inside
    try:
        is_inside = True
        gc.disable()  # the finalizers of inherited garbage are the parent's to run
        gc.unfreeze()
        os.setpgid(0, 0)
        system.kill_on_hangup(lifeline.fileno(), -os.getpid())
        signal.set_wakeup_fd(-1)
        outlive_preemption(bool)
        pages.map_copy_on_write(pages.shared_regions())
        system.stop_sharing(keep={writer.fileno(), lifeline.fileno()})
        gc.freeze()
        gc.enable()
        if sealed:
            sys.addaudithook(_refuse_to_reach_out)
        for step in work():
            writer.send_bytes(pickle.dumps(step))
        writer.send_bytes(b"")
    finally:
        os._exit(0)


def _listen(reader: Connection, pid: int) -> Observed[T]:
    steps: list[T] = []
    with contextlib.suppress(EOFError, OSError, psutil.Error):
        while _has_spoken(reader, pid):
            if not (data := reader.recv_bytes()):
                return Observed(steps, complete=True)
            steps.append(pickle.loads(data))
    return Observed(steps, complete=False)


def _has_spoken(reader: Connection, pid: int) -> bool:
    poller = select.poll()
    poller.register(reader, select.POLLIN)
    used = idle = waited = 0.0  # counted in ticks, since the job may be suspended meanwhile
    while not poller.poll(_TICK * 1000):
        before, used = used, sum(psutil.Process(pid).cpu_times()[:2])
        idle, waited = 0 if used > before else idle + _TICK, waited + _TICK
        if idle > IDLE_SECONDS or waited > _BUSY_SECONDS:
            return False
    return True


def _end(pid: int) -> None:
    for target in (-pid, pid):  # it may not have formed its group yet
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(target, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):  # the program ignores SIGCHLD
        os.waitpid(pid, 0)
    native_threads.remove_registration(pid)
