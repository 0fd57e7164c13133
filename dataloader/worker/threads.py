"""A pool of daemon threads.

`ThreadPoolExecutor` would make the program's exit wait for a stuck sample, and refuses work from
a training thread once the main thread has ended.
"""

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from shm.segment import finalize


class Threads:
    def __init__(self, count: int, name: str) -> None:
        self._queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=_serve, args=(self._queue,), name=name, daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()
            finalize(self, self._queue.put, None)

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._queue.put(functools.partial(_run, future, function, args))
        return future

    def start(self, work: Callable[[], object]) -> None:
        """For work that reports by itself, which saves most of the cost of `submit`."""
        self._queue.put(work)

    def close(self) -> None:
        threads, self._threads = self._threads, []
        for _ in threads:
            self._queue.put(None)
        deadline = time.monotonic() + 0.4
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))


def _serve(queue: SimpleQueue[Callable[[], object] | None]) -> None:
    while work := queue.get():
        work()
        del work  # an idle thread must not keep a batch alive


def _run(future: Future[Any], function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    try:
        future.set_result(function(*args))
    except BaseException as error:
        future.set_exception(error)
