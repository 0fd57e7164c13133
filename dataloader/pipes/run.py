"""One pass through a pipe: where each step stands, and its random numbers.

Items flow as (address, item). An address is made of ints and says where the item came from, so
a step's buffer can be saved as addresses and filled again by `IterDataPipe.recall`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from dataloader.inspection.trail import Trail
from dataloader.pipes.step_seeding import PipeGenerators, StepRunner
from dataloader.resume.position import StepChange
from dataloader.seeding import sample
from dataloader.seeding.seeds import derive, keyed_rng
from dataloader.worker.managed import Setting
from dataloader.worker.messages import Notes

Address = Any
Pair = tuple[Address, Any]
Pairs = Iterator[Pair]

_BLOCK = 1024


@dataclass
class State:
    """All that a step has to remember. It must be up to date whenever the step yields."""

    counters: list[Any] = field(default_factory=list)
    buffer: list[Pair] = field(default_factory=list)
    changed: set[int] = field(default_factory=set)
    """The slots of `buffer` that were written since the last report."""
    missing: list[Address] = field(default_factory=list)
    """The buffer of a checkpoint, until its items are recalled."""
    attributes: dict[str, Any] | None = None
    """Those of a user's pipe, as they were after `reset()`."""
    trail: Trail | None = None
    """Of a source's items. It is reported as the last counter."""

    def hold(self, pair: Pair | None) -> None:
        """For a buffer of one."""
        self.buffer[:] = [] if pair is None else [pair]
        self.changed.add(0)

    def report(self) -> StepChange:
        buffer, length = self.buffer, len(self.buffer)
        slots = {slot: buffer[slot][0] for slot in self.changed if slot < length}
        self.changed.clear()
        if self.trail:
            self.counters[-1] = self.trail.mark().save()
        return tuple(self.counters), length + len(self.missing), slots


@dataclass(frozen=True)
class Run:
    """A pass, as seen from one step."""

    key: int
    """Seeds the step. It is the same in all workers before the point of sharding."""
    states: dict[str, State] = field(default_factory=dict)
    path: str = "0"
    laps: tuple[int, ...] = ()
    """The count of each `repeat` further on."""
    setting: Setting | None = None
    """None outside a loader."""
    shared: bool = False
    """Whether all workers run the step alike, and the items are dealt out later."""
    must_repeat: bool = False
    """Whether the step's items have to be the same if it makes them again."""
    generators: PipeGenerators | None = None
    resumed: bool = False
    lap: int = 0
    """`laps` as one number: how often the step has been through its items."""
    lap_count: int | None = 1
    """How often it will have been in the end. None is for ever."""
    is_undealt: bool = False
    """Whether the worker gets all items of this lap, and not only its share."""

    def input(self, number: int = 0) -> "Run":
        return replace(self, path=f"{self.path}.{number}")

    def recalled_input(self) -> "Run":
        """The input of a step that holds items across a checkpoint."""
        return replace(self.input(), must_repeat=True)

    def runner(self, code: object, *, must_repeat: bool = True) -> StepRunner | None:
        """What runs the user's `code` in a loader."""
        if not (self.generators and self.setting):
            return None
        key = derive(self.key, self.path, self.laps)
        origins = self.setting.epoch.lineages.get(self.key, {})
        return self.generators.runner(code, key, origins, must_repeat=must_repeat)

    def notes(self) -> Notes:
        """For counting. Of workers that run a step alike, only the first is heard."""
        setting = self.setting
        return setting.notes() if setting and not (self.shared and setting.worker) else Notes()

    def state(self, *counters: Any) -> State:
        """This step's state, with these counters if it is new."""
        state = self.states.setdefault(self.path, State())
        state.counters = state.counters or list(counters)
        return state

    def restart(self) -> None:
        """Forget where this step and those before it stand."""
        for path in self.states:
            if f"{path}.".startswith(f"{self.path}."):
                self.states[path] = State()

    def scope(self) -> sample.Scope:
        """For `sample_rng`: store an item's address, in a tuple, to its cell."""
        return sample.Scope((self.key, self.path, self.laps), [()])

    def uniforms(self, start: int) -> Iterator[float]:
        """Random numbers in [0, 1) that can be taken up at any count."""
        block, offset = divmod(start, _BLOCK)
        while True:
            rng = keyed_rng(self.key, self.path, self.laps, "uniforms", block)
            yield from rng.random(_BLOCK)[offset:].tolist()
            block, offset = block + 1, 0

    def items(self, pairs: Pairs) -> Iterator[Any]:
        """The end of a pipe. The steps' scopes do not outlast a pull."""
        current = sample.current
        while True:
            token = current.set(current.get())
            try:
                pair = next(pairs, None)
            finally:
                current.reset(token)
            if pair is None:
                return
            yield pair[1]


def group(addresses: set[Address]) -> dict[Any, set[Address]]:
    """Addresses of the form (outer, inner), by outer."""
    groups: dict[Any, set[Address]] = {}
    for outer, inner in addresses:
        groups.setdefault(outer, set()).add(inner)
    return groups
