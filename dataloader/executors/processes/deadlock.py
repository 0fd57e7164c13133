"""Telling a worker that can never go on from one that merely waits."""

import sys
from time import perf_counter

from shm import system

_SECONDS = 2.0
"""The threads of a healthy pool all wait for an instant too, but not for this long."""
_POOLED = "polars", "tokenizers", "numba", "jax", "tensorflow", "pyarrow", "grpc", "cv2", "torch"


class DeadlockWatch:
    def __init__(self) -> None:
        self._switches: list[bytes] | None = None
        self._since = 0.0

    def is_deadlocked(self, pid: int) -> bool:
        """Call it now and then."""
        before, self._switches = self._switches, system.stuck_threads(pid)
        if self._switches is None or self._switches != before:
            self._since = perf_counter()
        return perf_counter() - self._since >= _SECONDS


def cure(method: str) -> str:
    """For a worker that lacks the threads of the process that it was forked from."""
    if method == "fork":
        return (
            "A fork copies locks and thread pools, but not their threads. "
            'Pass multiprocessing_context="forkserver" to start workers from a clean process.'
        )
    if method == "forkserver":
        return (
            'If the script uses a thread pool outside `if __name__ == "__main__":`, move that '
            'there, or pass multiprocessing_context="spawn".'
        )
    return ""


def explain(method: str, stack: str) -> str:
    loaded = [name for name in _POOLED if name in sys.modules]
    suspects = [name for name in loaded if f"/{name}/" in stack][:1] or loaded[:3]
    likely = f"The likely library is {' or '.join(suspects)}. " if suspects else ""
    waiting = "Each of its threads waits for another one. "
    return f"{waiting}{likely}{cure(method)}\nIts stack:\n{stack}"
