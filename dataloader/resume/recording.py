"""Recording generators' states, so that a sampler or a stream can be played again."""

import contextlib
from collections.abc import Iterator

from dataloader.inspection.objects import attributes
from dataloader.inspection.reach import Reach
from dataloader.resume.position import States
from dataloader.seeding.generators import Borrowed, Rng


class PassCounter(Rng):
    """The `epoch` of an object that seeds its shuffles by it. It is recorded like a generator."""

    def get_state(self) -> int:
        return int(self.core.epoch)

    def set_state(self, state: int) -> None:
        object.__setattr__(self.core, "epoch", state)

    export, restore = get_state, set_state  # type: ignore[assignment]


def pass_counters(reach: Reach) -> dict[str, Rng]:
    """Of the objects that have an `epoch` but no `set_epoch`, and so may count their own passes."""
    told = reach.having("set_epoch")
    return {
        f"{path}.epoch": PassCounter(part)
        for path, part in reach.having("epoch").items()
        if path not in told and type(attributes(part).get("epoch")) is int
    }


class GeneratorRecorder:
    """Records the state of `held` generators before each step, and of `watched` ones that it uses.

    A step that `recording` has already gets those states instead. Watched generators are the
    program's, so after such a step they are put back.
    """

    def __init__(
        self, held: dict[str, Rng], watched: dict[str, Rng], recording: list[States]
    ) -> None:
        self._held, self._watched, self._recording = held, watched, recording
        self._played = 0
        self._loaded: set[str] = set()
        self.left_off: States = {}
        """Where a replay has left the watched generators."""

    @property
    def will_replay(self) -> bool:
        return self._played < len(self._recording)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        self._played += 1
        if self._played <= len(self._recording):
            states = self._recording[self._played - 1]
            with Borrowed([rng for name, rng in self._watched.items() if name in states]):
                self.restore(states)
                yield
                self.left_off = {n: rng.export() for n, rng in self._watched.items() if n in states}
            return
        held, before = self.snapshot(), {name: rng.export() for name, rng in self._watched.items()}
        try:
            yield
        finally:
            used = {n: state for n, state in before.items() if self._watched[n].export() != state}
            self._recording.append(held | used)

    @contextlib.contextmanager
    def going_on(self) -> Iterator[None]:
        """For a batch after a replay, of a sampler that may draw from a watched generator for each.

        It gets the numbers that follow the replayed ones, until it draws none or they catch up with
        the program's, which may have been restored to a point that the loader had read ahead to.
        """
        rngs = {name: self._watched[name] for name in self.left_off}
        behind = {n: state for n, state in self.left_off.items() if rngs[n].export() != state}
        with Borrowed([rngs[name] for name in behind]):
            self.restore(behind)
            yield
            self.left_off = {n: now for n in behind if (now := rngs[n].export()) != behind[n]}

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """The generators that an object's own state sets are not wound back by later steps."""
        before = self.snapshot()
        yield
        self._loaded |= {path for path, state in self.snapshot().items() if state != before[path]}

    def snapshot(self) -> States:
        return {path: rng.export() for path, rng in self._held.items()}

    def restore(self, states: States) -> None:
        for path, rng in (self._held | self._watched).items():
            if path in states and path not in self._loaded:
                rng.restore(states[path])
