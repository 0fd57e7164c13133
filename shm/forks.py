"""Which forked children may still see this process's shared pages.

Forks are numbered. Memory that was in use from `generation` g to h is visible to the children of
forks g to h - 1, so it is free for other uses at once if g == h, and otherwise when they end.
"""

import _thread
import os
import select
import threading
from typing import Protocol

from shm.segment import finalize
from shm.weak import WeakList

generation = 0


class RLock(_thread.RLock):  # type: ignore[misc, unused-ignore]
    """A class of its own, since a new lock of the plain class may be a sign of a new generator."""


def new_lock() -> RLock:
    """A lock that is free in a forked child, whichever thread held it in the parent.

    It is not wrapped, since an interrupt in a wrapper's `__exit__` would leave it held.
    """
    lock = RLock()
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock


class Witness:
    """Tells when a forked child and all its descendants have ended, or called exec."""

    def __init__(self, number: int, read_end: int | None) -> None:
        self.generation = number
        self._poller, self._ended = select.poll(), False
        if read_end is not None:
            self._poller.register(read_end, select.POLLIN)
            self._close = finalize(self, os.close, read_end)
            _witnesses.add(self)

    def ended(self) -> bool:
        with _polling:
            if not self._ended and self._poller.poll(0):
                self._ended = True
                self._close()
        return self._ended


_witnesses: WeakList[Witness] = WeakList()
_polling = new_lock()


def sweep() -> None:
    """Close the descriptors of the witnesses whose children have ended."""
    for witness in list(_witnesses):
        witness.ended()


class Observer(Protocol):
    def exposed(self) -> bool:
        """Whether a child forked now would see memory that this object may want to reuse."""

    def forked(self, witness: Witness) -> None: ...


observers: WeakList[Observer] = WeakList()
_forking = threading.local()


def _before_fork() -> None:
    global generation
    number, generation = generation, generation + 1
    _forking.write_end = None
    if exposed := [observer for observer in list(observers) if observer.exposed()]:
        try:
            read_end, _forking.write_end = os.pipe()
        except OSError:
            read_end = None  # out of descriptors: assume that the child never ends
        witness = Witness(number, read_end)
        for observer in exposed:
            observer.forked(witness)


def _after_fork_in_parent() -> None:
    if _forking.write_end is not None:
        os.close(_forking.write_end)


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=observers.clear
)
