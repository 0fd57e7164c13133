"""Fitting a copy of a pipe to one worker and epoch. The user's own pipe stays as it is."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from dataloader.pipes import splitting
from dataloader.pipes.run import Run
from dataloader.pipes.sharding import Shard
from dataloader.pipes.shuffling import Shuffle
from dataloader.pipes.step import Step
from dataloader.pipes.step_seeding import PipeGenerators
from dataloader.resume.migration import PipeUnpickler
from dataloader.resume.position import StepChange, StepState
from dataloader.seeding.seeds import derive
from dataloader.worker.managed import Setting, is_known_to_split, seems_to_split


def _bind(step: Step, setting: Setting) -> Step:
    bound = step.rebuilt(lambda source: _bind(source, setting))
    if isinstance(bound, Shuffle) and setting.epoch.shuffle is not None:
        bound.set_shuffle(setting.epoch.shuffle)
    if isinstance(bound, Shard):
        if splitting.is_split(bound.source):
            raise ValueError("sharding_filter() follows a part that is split already: remove it")
        bound.setting = setting
    if bound.is_source() and bound.splits_itself is None:
        found = splitting.reach_of(bound)
        bound._pipe_seems_to_split = seems_to_split(found) and not is_known_to_split(found)
    return bound


class _Rest(Step):
    """What a pipe that was restored from a pickle has yet to give."""

    splits_itself = False

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def generate(self) -> Iterable[Any]:
        return PipeUnpickler.loads(self._pickled)  # type: ignore[no-any-return]


class PipeCursor:
    """One worker's pass through its part of a pipe."""

    def __init__(
        self, pipe: Step, setting: Setting, saved: dict[str, StepState], rest: bytes | None
    ) -> None:
        epoch = setting.epoch
        if epoch.world_size > 1 and not epoch.released:
            splitting.check_split_by_rank(pipe)
        step = splitting.split(_Rest(rest) if rest else pipe, setting)
        if epoch.shuffle and not any(isinstance(one, Shuffle) for one in pipe.walk()):
            step = Shuffle(step)
        self._step, self._setting = step, setting
        self._generators = PipeGenerators(
            setting, [fn for part in step.walk() if (fn := vars(part).get("fn"))]
        )
        self._reported = {
            path: (counters, len(buffer), dict(enumerate(buffer)))
            for path, (counters, buffer) in saved.items()
        }
        self._is_replaying = bool(saved)
        self._open()

    def _open(self) -> None:
        """Go to where the pipe stood after its latest batch."""
        setting, epoch = self._setting, self._setting.epoch
        self._states = Run.load_states(
            {
                path: (counters, [slots[slot] for slot in range(length)])
                for path, (counters, length, slots) in self._reported.items()
            }
        )
        key = derive(*epoch.pipe_seed, epoch.rank, setting.worker)
        run = Run(
            key,
            self._states,
            setting=setting,
            generators=self._generators,
            resumed=bool(self._states),
        )
        self._items = run.items(_bind(self._step, setting).open(run))

    def read(self, count: int) -> list[Any]:
        while True:
            self._generators.begin_batch()
            try:
                items = list(itertools.islice(self._items, count))
            except Exception:
                if self._is_sound():
                    raise
            else:
                if self._is_sound():
                    break
            notes = self._setting.notes()
            notes.skipped, notes.shared, notes.parts = [], {}, {}
            self._generators.put_back()
            self._setting.reseed_batch()
            self._open()
        self._is_replaying = False
        if len(items) < count:
            self.close()
        return items

    def _is_sound(self) -> bool:
        """False if a step has drawn numbers that would not repeat, and the batch can be redone."""
        if self._generators.end_batch():
            return True
        # A source with code of its own may not start afresh, and a second reading would lose items.
        sources = [part for part in self._step.walk() if part.is_source()]
        if self._is_replaying:
            return any(isinstance(vars(one).get("iterable"), Iterator) for one in sources)
        return not all(one.is_collection() for one in sources)

    def changes(self) -> dict[str, StepChange]:
        changes = {path: state.report() for path, state in self._states.items()}
        for path, (counters, length, slots) in changes.items():
            known = self._reported[path][2] if path in self._reported else {}
            known.update(slots)
            self._reported[path] = counters, length, known
        return changes

    def close(self) -> None:
        """The next pass must not depend on where this one stopped, or on where it was resumed."""
        if self._setting.readers > 1:
            self._generators.put_back()
        else:  # as in a plain loop, a source that lives on gets new numbers
            self._generators.move_on(self._setting.epoch.number)
