"""The lock around an iterator, and what the iterator is doing with its workers."""

import contextlib
import enum
import threading
import time
from collections.abc import Iterator


class Doing(enum.Enum):
    NOTHING = enum.auto()
    WORKING = enum.auto()
    """If it was interrupted here, messages to or from the workers may be lost."""
    WAITING = enum.auto()


class Turn:
    """It is let go with `del turn.holder[0]`, which unlike a call cannot be interrupted."""

    def __init__(self) -> None:
        self.holder: dict[int, list[int]] = {}
        self.doing = Doing.NOTHING

    def take(self, token: list[int], seconds: float) -> bool:
        """`token` holds the thread's id. False at once if this thread has the turn already."""
        deadline = time.monotonic() + seconds
        while (holder := self.holder.setdefault(0, token)) is not token:
            if holder == token or time.monotonic() >= deadline:
                return False
            time.sleep(0.0002)
        return True

    @contextlib.contextmanager
    def attempt(self, seconds: float = 0) -> Iterator[bool]:
        token = [threading.get_ident()]
        try:
            yield self.take(token, seconds)
        finally:
            if self.holder.get(0) is token:
                del self.holder[0]
