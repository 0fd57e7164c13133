"""What the engine needs of a pipe. A subclass with `__iter__` gets it all by replaying."""

import collections
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from dataloader.errors import CheckpointError
from dataloader.inspection.reach import walk_from
from dataloader.inspection.trail import Mark, Trail
from dataloader.pipes import agreement
from dataloader.pipes.handover import Handover, refusal
from dataloader.pipes.run import Address, Pairs, Run, State
from dataloader.resume import checksums_v1
from dataloader.resume.recording import pass_counters
from dataloader.resume.replay import require_same
from dataloader.seeding import sample
from dataloader.seeding.catalog import held_in
from dataloader.seeding.generators import Borrowed, generator_types


class Step:
    """To add a step: keep its inputs in attributes, and override `produce` and `recall`."""

    splits_itself: bool | None = None
    """Whether a source picks its own part for each worker. None lets its code tell."""
    _pipe_seems_to_split = False  # set on the loader's copy, if that is only a guess
    splits_with_inputs = False
    """Whether it gives each item once in all when each worker has a part of its inputs."""

    def reset(self) -> None:
        """Called before each pass, but not before one that resumes a pickle. Set up lazily here."""

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the sources that take one."""
        for source in self.inputs():
            source.set_epoch(epoch)

    def generate(self) -> Iterable[Any]:
        """The items of a source, or of a user's `__iter__`."""
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")

    def inputs(self) -> list["Step"]:
        found: list[Step] = []
        self._with_inputs(lambda source: found.append(source) or source)  # type: ignore[func-returns-value]
        return found

    def rebuilt(self, change: Callable[["Step"], "Step"]) -> Self:
        """A copy on changed inputs."""
        clone = object.__new__(type(self))
        vars(clone).update(self._with_inputs(change))
        return clone

    def _with_inputs(self, change: Callable[["Step"], "Step"]) -> dict[str, Any]:
        def visit(value: Any) -> Any:
            if type(value) in (list, tuple) and value and isinstance(value[0], Step):
                return type(value)(map(visit, value))
            return change(value) if isinstance(value, Step) else value

        return {name: visit(value) for name, value in vars(self).items()}

    def walk(self) -> Iterator["Step"]:
        yield self
        for source in self.inputs():
            yield from source.walk()

    def outline(self, describe: Callable[[Any], str]) -> str:
        inputs = ", ".join(source.outline(describe) for source in self.inputs())
        return f"{type(self).__name__}({inputs})"

    def is_endless(self) -> bool:
        return self.splits_with_inputs and any(source.is_endless() for source in self.inputs())

    def is_source(self) -> bool:
        """Whether its items come from `generate`, and so from code that the engine cannot see."""
        return type(self).produce is Step.produce

    def survives_a_crash(self) -> bool:
        return not self.is_source() and all(source.survives_a_crash() for source in self.inputs())

    def is_collection(self) -> bool:
        return False

    def is_one_shot(self) -> bool:
        return False

    def gives_shards(self) -> bool:
        """Whether each of its items stands for one item of a list that was dealt out."""
        return False

    def size_of(self, address: Address, path: str) -> float:
        """The size of a shard, for a step at `path` that `gives_shards`."""
        raise NotImplementedError

    def begin_next_lap(self, run: Run) -> None:
        """Forget where it stands, for another lap."""
        if run.path in run.states:
            run.states[run.path] = State()
        for number, source in enumerate(self.inputs()):
            source.begin_next_lap(run.input(number))

    def hand_over(self, handover: Handover) -> None:
        """Give what is left in the former workers to the new ones."""
        if self.is_source():
            raise refusal(self.name_in_errors(), "picks its own part for each worker")
        for number, source in enumerate(self.inputs()):
            source.hand_over(handover.input(number))

    def name_in_errors(self) -> str:
        return f"the step {type(self).__name__}"

    def count_pass(self) -> None:
        """Called in the parent when a loader is about to read this step."""

    def open(self, run: Run) -> Pairs:
        """The step's items, from where its state in `run` says."""
        state = run.state()
        if state.attributes is None:
            self.reset()
            state.attributes = self.snapshot() if not run.setting and self.is_source() else {}
        elif self.is_source():  # restored from a pickle, and about to replay
            vars(self).update(state.attributes)
            state.attributes = self.snapshot()
        return self.produce(run)

    def snapshot(self) -> dict[str, Any]:
        """The attributes that a replay of `generate` has to start from."""
        containers = list, dict, set, collections.deque
        copies = dict.fromkeys(containers, copy.copy) | dict.fromkeys(
            generator_types(), copy.deepcopy
        )
        own = ((name, value) for name, value in vars(self).items() if not name.startswith("_pipe_"))
        return {name: copies[type(v)](v) if type(v) in copies else v for name, v in own}

    def produce(self, run: Run) -> Pairs:
        state = run.state(0, ())  # items given, and their checksums
        counters, trail = state.counters, Trail()
        pairs = agreement.follow_source(run, self.numbered(run), trail, self._pipe_seems_to_split)
        if counters[0]:
            _replay(pairs, state, trail)
        state.trail = trail
        for pair in pairs:
            counters[0] += 1
            yield pair

    def numbered(self, run: Run, *, again: bool = False) -> Pairs:
        """`again` is for an extra pass."""
        scope = run.scope()
        sample.current.set(scope)
        if (runner := run.runner(self)) is None:
            items = self.generate()
        elif self.inputs() or any(run.laps):
            items = runner.iterate(0, self.generate)
        else:
            items = runner.iterate_source(self.generate, again=again)
        for pair in enumerate(items):
            yield pair
            sample.current.set(scope)

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        """The items at `addresses`, with as little reading as can be."""
        found = walk_from({"source": self}, shallow=True)
        rngs = [held.rng for held in held_in(found)]
        others = [rng for rng in rngs if not (run.generators and run.generators.tracks(rng))]
        # This extra pass must leave the source as it found it, for the pass that counts.
        with Borrowed([*others, *pass_counters(found).values()], remember=False):
            self.reset()
            pairs = itertools.islice(self.numbered(run, again=True), max(addresses) + 1)
            return check_found({at: item for at, item in pairs if at in addresses}, addresses, self)


def _replay(pairs: Pairs, state: State, trail: Trail) -> None:
    """Read a source up to where `state` stands. `trail` follows `pairs`."""
    count, saved = state.counters
    if state.trail:  # of a pipe that was pickled
        saved = list(state.trail.mark().save())
    older = None if saved and type(saved[0]) is int else checksums_v1.TrailV1(saved)
    for _, item in itertools.islice(pairs, count):
        if older:
            older.add(item)
    require_same(older.agrees() if older else trail.mark().agrees(Mark.load(saved)))


def check_found(
    found: dict[Address, Any], wanted: set[Address], source: object
) -> dict[Address, Any]:
    if len(found) < len(wanted):
        raise CheckpointError(
            f"cannot resume: {source!r} has fewer items than when the state was saved"
        )
    return found
