"""Keeping what signal handlers raise from being swallowed, and from leaving work half done."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in slow, interruptible code
import _thread
import functools
import inspect
import itertools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from shm import system
from shm.segment import run_when_dropped

T = TypeVar("T")
Handler = Callable[[int, FrameType | None], object]

PREEMPTION = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
"""What schedulers send to all processes of a job, some time before they kill it."""

_SIGNALS = list(map(int, signal.valid_signals()))


def raise_if_interrupt(error: BaseException) -> None:
    """What a signal handler raises says nothing about the code that it has interrupted."""
    if _signals_behind(error):
        raise error


def _signals_behind(error: BaseException) -> list[int]:
    """A handler shows in the traceback by its code, or by having been handed a frame of it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for number, handler in handled_signals().items():
        code = getattr(getattr(handler, "func", handler), "__code__", None)
        if any(frame.f_code is code for frame in frames):
            return [number]
    for frame in frames:
        arguments = inspect.getargvalues(frame)
        given = [arguments.locals.get(name) for name in arguments.args]
        if type(rest := arguments.locals.get(arguments.varargs or "")) is tuple:
            given += rest
        for first, second in itertools.pairwise(given):
            if type(first) is int and type(second) is FrameType and second in frames:
                return [first]
    return [signal.SIGINT] * isinstance(error, KeyboardInterrupt)


def handled_signals() -> dict[int, Handler]:
    """The handlers that the program has written in Python."""
    handlers = zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True)
    return {
        number: handler.original if isinstance(handler, _Deferral) else handler
        for number, handler in handlers
        if callable(handler)
    }


class _Deferral:
    def __init__(self, original: Handler, arrived: list[int]) -> None:
        self.original, self.arrived = original, arrived

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.arrived is _deferring.get(os.getpid()):
            self.arrived.extend({number}.difference(self.arrived))
        else:  # in a forked child, or while the handlers are being put back
            self.original(number, frame)


_deferring: dict[int, list[int]] = {}


def undisturbed(work: Callable[[], T]) -> T:
    """For short work that may not be split. Signals that arrive meanwhile are handled after it."""
    arrived: list[int] = []
    try:
        return _noting_signals(work, arrived)
    finally:
        _handle(arrived)


def _handle(numbers: list[int]) -> None:
    if numbers:
        try:
            _signal.getsignal(numbers[0])(numbers[0], inspect.currentframe())
        finally:
            _handle(numbers[1:])


def _noting_signals(work: Callable[[], T], arrived: list[int]) -> T:
    if (pid := os.getpid()) in _deferring or threading.current_thread() != threading.main_thread():
        return work()
    handlers = handled_signals()
    actions = system.save_signal_actions(handlers)  # a library may have wrapped Python's in C
    deferrals = [_Deferral(handler, arrived) for handler in handlers.values()]
    put_back = itertools.chain(map(_signal.signal, handlers, handlers.values()), actions)
    try:
        _deferring[pid] = arrived
        list(map(_signal.signal, handlers, deferrals))
        return work()
    finally:
        del _deferring[pid]
        list(put_back)


def outlive_preemption(may_live: Callable[[int], bool]) -> None:
    """In a helper process: go on after a scheduler's warning if `may_live`."""
    signal_handler = functools.partial(_decide, may_live)
    for number in PREEMPTION:
        signal.signal(number, signal_handler)  # SIG_IGN would pass on to subprocesses


def _decide(may_live: Callable[[int], bool], number: int, _: object) -> None:
    # In a fork, numba's OpenMP sends itself SIGTERM, and if that returns, skips the computation.
    if (number == signal.SIGTERM and _inherits_numba) or not may_live(number):
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


_inherits_numba = False


def _after_fork() -> None:
    global _inherits_numba
    _inherits_numba = "numba.np.ufunc.omppool" in sys.modules
    for number, handler in handled_signals().items():
        if getattr(handler, "func", None) is _decide:  # a dataset may terminate its own forks
            signal.signal(number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_after_fork)


def call_when_dropped(owner: object, work: Callable[[], object]) -> Callable[[], object]:
    """Returns what calls it earlier instead.

    Python swallows what a finalizer raises, so signals that arrive meanwhile are sent again after.
    """
    arrived: list[Any] = []

    # A generator, since it resumes inside its `try`. A function could be interrupted before that.
    def when_dropped() -> Iterator[None]:
        try:
            yield
            _noting_signals(work, arrived)
        except GeneratorExit:
            pass
        except BaseException as error:
            if not (numbers := _signals_behind(error)):
                raise
            arrived.extend(numbers)
            _noting_signals(work, arrived)

    next(steps := when_dropped())
    all_steps = itertools.chain(steps, map(_thread.interrupt_main, arrived))
    return run_when_dropped(owner, map(list, [all_steps]))
