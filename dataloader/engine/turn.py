"""The lock around an iterator."""

import threading
import time


class Turn:
    """It is let go with `del turn.holder[0]`, which unlike a call cannot be interrupted."""

    def __init__(self) -> None:
        self.holder: dict[int, list[int]] = {}

    def take(self, token: list[int], seconds: float) -> bool:
        """`token` holds the thread's id. False at once if this thread has the turn already."""
        deadline = time.monotonic() + seconds
        while (holder := self.holder.setdefault(0, token)) is not token:
            if holder == token or time.monotonic() >= deadline:
                return False
            time.sleep(0.0002)
        return True

    def leave(self, token: list[int]) -> None:
        if self.holder.get(0) is token:
            del self.holder[0]


def new_token() -> list[int]:
    return [threading.get_ident()]
