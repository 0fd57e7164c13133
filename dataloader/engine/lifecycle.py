"""The one hook that ends whatever is still running when the program does."""

import atexit
import os
import weakref
from multiprocessing import util
from typing import Protocol

from dataloader.engine.messages import Executor


class Closable(Protocol):
    def close(self) -> None: ...


class Registry:
    """Weak, so that it keeps nothing alive."""

    def __init__(self) -> None:
        self.stages: weakref.WeakSet[Closable] = weakref.WeakSet()
        self.passes: weakref.WeakSet[Closable] = weakref.WeakSet()
        self.executors: weakref.WeakSet[Executor] = weakref.WeakSet()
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


def shut_down() -> None:
    registry.exiting = True
    for stage in list(registry.stages):  # threads that still use batches go first
        stage.close()
    executors = list(registry.executors)
    for executor in executors:  # all at once, so that they share one deadline
        executor.dismiss()
    for running in (*registry.passes, *executors):
        running.close()


atexit.register(shut_down)
os.register_at_fork(after_in_child=registry.__init__)  # type: ignore[misc]
