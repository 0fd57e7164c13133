"""Runs each measurement in a process of its own."""

import faulthandler
import multiprocessing
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

TIME_LIMIT = 180

_from_template = False


def isolated(function: Callable[..., T], *args: Any, preload_torch: bool = False) -> T:
    """Call a function in a new process.

    Importing torch takes longer than most measurements do. With `preload_torch` the process is
    forked from a template that has imported torch and done nothing else.
    """
    multiprocessing.set_forkserver_preload(["torch"])
    context = multiprocessing.get_context("forkserver" if preload_torch else "spawn")
    with ProcessPoolExecutor(1, context, _prepare, (preload_torch,)) as pool:
        return pool.submit(function, *args).result()


def tree_pss() -> int:
    """The proportional set size of this measurement's processes, in bytes.

    The template counts too, since it holds a share of torch's pages. Shared memory that no process
    has mapped, such as a batch in one of torch's queues, is in nobody's PSS.
    """
    me = psutil.Process()
    total = 0
    for process in [me, *me.children(recursive=True), *([me.parent()] if _from_template else [])]:
        try:
            total += process.memory_full_info().pss
        except psutil.NoSuchProcess:
            continue
    return total


def _prepare(from_template: bool) -> None:
    global _from_template
    _from_template = from_template
    # Loaders must start their workers as in a user's program, not as this process was started.
    multiprocessing.set_start_method(None, force=True)
    # A hang ends with a traceback. An alarm needs no thread, which a forking loader would inherit.
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(TIME_LIMIT)
