"""Keeping Ctrl-C from being swallowed, and from leaving processes or descriptors half made."""

import _thread
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from shm.segment import run_when_dropped


@contextlib.contextmanager
def deferring_ctrl_c() -> Iterator[None]:
    """For short work that Python may not split, or in which it would swallow an exception."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    pressed: list[object] = []
    try:
        signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            _thread.interrupt_main()


def call_when_dropped(owner: object, work: Callable[[], object]) -> Callable[[], object]:
    """Returns what calls it earlier instead. A Ctrl-C during `work` is raised after it."""

    def was_interrupted(work: Callable[[], object]) -> signal.Signals | None:
        try:
            work()
        except KeyboardInterrupt:
            return signal.SIGINT
        return None

    return run_when_dropped(
        owner, map(_thread.interrupt_main, filter(None, map(was_interrupted, [work])))
    )
