"""Starting worker processes under each start method."""

import contextlib
import errno
import multiprocessing
import os
import signal
import socket
from collections.abc import Iterator
from multiprocessing import resource_tracker
from multiprocessing.context import BaseContext
from typing import Any

from dataloader import native_threads
from dataloader.errors import WorkerError
from dataloader.executors.processes import channel, child, fork_server
from dataloader.executors.processes.process import WorkerProcess
from dataloader.inspection.reach import Reach
from dataloader.interrupts import PREEMPTION, undisturbed
from dataloader.worker import files
from dataloader.worker.messages import Job, torch_worker
from dataloader.worker.shipping import ship
from shm import Storage, forks, system
from shm.parcel import Packed, Parcel

NO_GUARD = (
    "Under the start method {!r}, each worker first imports the main script, and that failed. "
    'Put the script\'s work under `if __name__ == "__main__":`.'
)

_SHORTAGES = {
    errno.EMFILE: "descriptors (see `ulimit -n`)",
    errno.ENFILE: "descriptors",
    errno.ENOMEM: "memory or mappings (see vm.max_map_count)",
    errno.ENOSPC: "shared memory",
    errno.EAGAIN: "processes or memory (see `ulimit -u`)",
}


class Launcher:
    def __init__(self, job: Job, found: Reach, context: BaseContext) -> None:
        self._job, self._found, self._context = job, found, context
        self.method: str = context.get_start_method()
        with explain_shortage():
            Storage.share_with_workers([one.value for one in found.of_type(Storage)])
        self._parcel: Parcel | None = None

    def forget_copies(self) -> None:
        """The dataset's arrays may have changed, so a worker that starts later needs new ones."""
        self._parcel = None

    def start(self, number: int, workers: dict[int, WorkerProcess]) -> None:
        """Start a worker and enter it in `workers`, as one step that no interrupt can split."""
        undisturbed(lambda: self._start(number, workers))

    def _start(self, number: int, workers: dict[int, WorkerProcess]) -> None:
        with explain_shortage(), contextlib.ExitStack() as theirs, contextlib.ExitStack() as undo:
            _check_descriptors()
            payload = self._payload()
            with _starting():
                our_end, end = socket.socketpair()
                theirs.enter_context(end)
                undo.enter_context(our_end)
                read_end, lifeline = multiprocessing.Pipe(duplex=False)
                theirs.enter_context(read_end)
                undo.enter_context(lifeline)
                channel.private.add(lifeline)
                worker = WorkerProcess(number, our_end, lifeline)
                undo.callback(worker.status.segment.close)
                args = payload, number, end, read_end, worker.status, os.getpid()
                make = self._context.Process  # type: ignore[attr-defined]
                name = f"dataloader-worker-{number}"
                worker.process = make(target=child.main, args=args, name=name)
                try:
                    worker.process.start()
                except (ConnectionError, EOFError) as error:  # the fork server has died
                    raise WorkerError(NO_GUARD.format(self.method)) from error
                # Else multiprocessing would wait for it at exit, and in forked children too.
                multiprocessing.process._children.discard(worker.process)  # type: ignore[attr-defined]
                workers[number] = worker
                undo.pop_all()
                with contextlib.suppress(ProcessLookupError):
                    system.kill_on_hangup(read_end.fileno(), worker.process.pid)
                theirs.close()

    def _payload(self) -> object:
        job = self._job
        if self.method != "fork":
            with _blocking(*PREEMPTION):  # these helpers keep the mask, and so survive them
                resource_tracker.ensure_running()
            if self.method == "forkserver":
                with _blocking(*PREEMPTION):  # again, since that call unblocks some
                    fork_server.ensure_running(job, self._found)
            reducers = torch.dataset_reducers() if (torch := torch_worker.get()) else {}
            self._parcel = self._parcel or Parcel(reducers)
            return _Shipment(job, self._parcel)
        offsets = files.find_offsets(child.files_in(self._found))
        return child.Inheritance(job, self._found, native_threads.find_libraries(), offsets)


class _Shipment:
    """Pickles the job while `Process.start` pickles this, and arrives as a `Packed`."""

    def __init__(self, job: Job, parcel: Parcel) -> None:
        self._job, self._parcel = job, parcel

    def __reduce__(self) -> tuple[Any, ...]:
        self._packed = ship(self._job, self._parcel.dump)  # kept open until the process has started
        return Packed, tuple(self._packed)


def _check_descriptors() -> None:
    """Fail early: half-way through a start, multiprocessing leaks them or loses its fork server."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, first := os.open(os.devnull, os.O_RDONLY))
        for _ in range(12):
            stack.callback(os.close, os.dup(first))


_lock = forks.new_lock()


@contextlib.contextmanager
def _starting() -> Iterator[None]:
    """One start at a time, or a worker forked by another thread would inherit this one's ends."""
    current = multiprocessing.current_process()
    with _lock, _blocking(signal.SIGINT, *PREEMPTION):  # until the worker has its handlers
        # A daemon may have no children lest they be orphaned, which the lifeline rules out.
        daemon, current.daemon = current.daemon, False
        try:
            yield
        finally:
            current.daemon = daemon


@contextlib.contextmanager
def _blocking(*numbers: int) -> Iterator[None]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def explain_shortage() -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError) as error:
        if (lack := _SHORTAGES.get(getattr(error, "errno", errno.ENOMEM))) is None:
            raise
        raise WorkerError(
            f"cannot start the workers: out of {lack}. Raise the limit, or lower num_workers."
        ) from error
