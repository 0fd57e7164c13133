"""The one hook that ends whatever is still running when the program does."""

import atexit
import os
from multiprocessing import util
from typing import Protocol

from dataloader.executors.protocol import Executor
from shm.weak import WeakList


class Closable(Protocol):
    def close(self) -> None: ...


class Locking(Protocol):
    def renew_lock(self) -> None: ...


class Registry:
    """Weak, so that it keeps nothing alive."""

    def __init__(self) -> None:
        self.deliveries: WeakList[Closable] = WeakList()
        self.iterators: WeakList[Closable] = WeakList()
        self.executors: WeakList[Executor] = WeakList()
        self.pid = os.getpid()
        self.exiting = False
        self._hooked = False

    def add(self, executor: Executor) -> None:
        self.executors.add(executor)
        if not self._hooked:
            self._hooked = True
            # A multiprocessing child runs no atexit hooks before Python 3.13, but it runs these.
            util.Finalize(None, shut_down, exitpriority=0)


registry = Registry()
after_fork: WeakList[Locking] = WeakList()


def shut_down() -> None:
    registry.exiting = True
    for delivery in list(registry.deliveries):  # threads that still use batches go first
        delivery.close()
    executors = list(registry.executors)
    for executor in executors:  # all at once, so that they share one deadline
        executor.dismiss()
    for running in (*registry.iterators, *executors):
        running.close()


def _start_afresh() -> None:
    Registry.__init__(registry)
    for owner in after_fork:  # another thread may have held its lock
        owner.renew_lock()


atexit.register(shut_down)
os.register_at_fork(after_in_child=_start_afresh)
