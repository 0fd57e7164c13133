"""Recording generators' states, so that a sampler or a stream can be played again."""

import contextlib
from collections.abc import Iterator
from typing import Any

from dataloader.seeding.generators import Handle
from dataloader.seeding.search import Survey


class PassCounter(Handle):
    """The `epoch` of an object that seeds its shuffles by it. It is taped like a generator."""

    def export(self) -> Any:
        return self.core.epoch

    def restore(self, exported: Any) -> None:
        object.__setattr__(self.core, "epoch", exported)

    save, load = export, restore  # type: ignore[assignment]


def pass_counters(found: Survey) -> dict[str, Handle]:
    return {f"{path}.epoch": PassCounter(part) for path, part in found.counting_parts.items()}


class Tape:
    """Records the state of `held` generators before each step, and of `watched` ones that it uses.

    Given a recording, it restores those states instead. Watched generators are the program's, so
    after a replayed step they are put back.
    """

    def __init__(
        self, held: dict[str, Handle], watched: dict[str, Handle], recording: list[Any] | None
    ) -> None:
        self._held, self._watched = held, watched
        self.recording: list[dict[str, Any]] = list(recording or [])
        self._played = 0

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        self._played += 1
        with self._replay() if self._played <= len(self.recording) else self._record():
            yield

    def snapshot(self) -> dict[str, Any]:
        return {path: handle.export() for path, handle in self._held.items()}

    def restore(self, states: dict[str, Any]) -> None:
        for path, handle in (self._held | self._watched).items():
            if path in states:
                handle.restore(states[path])

    @contextlib.contextmanager
    def _record(self) -> Iterator[None]:
        held = self.snapshot()
        before = {name: handle.export() for name, handle in self._watched.items()}
        try:
            yield
        finally:
            used = {n: state for n, state in before.items() if self._watched[n].export() != state}
            self.recording = [*self.recording, held | used]

    @contextlib.contextmanager
    def _replay(self) -> Iterator[None]:
        states = self.recording[self._played - 1]
        callers = [(h, h.save()) for name, h in self._watched.items() if name in states]
        self.restore(states)
        try:
            yield
        finally:
            for handle, saved in callers:
                handle.load(saved)


class Swap:
    """Gives generators a second set of states, which holds only inside `with`."""

    def __init__(self, handles: list[Handle], *, remember: bool) -> None:
        self.handles = handles
        self._remember = remember
        self._inside: list[tuple[Handle, Any]] = []

    def __enter__(self) -> None:
        self._outside = [(handle, handle.save()) for handle in self.handles]
        for handle, saved in self._inside:
            handle.load(saved)

    def __exit__(self, *exception: object) -> None:
        if self._remember:
            self._inside = [(handle, handle.save()) for handle in self.handles]
        for handle, saved in self._outside:
            handle.load(saved)
