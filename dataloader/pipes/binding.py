"""Fitting a copy of a pipe to one worker and epoch, and reading it there."""

import itertools
from collections.abc import Iterator
from typing import Any

from dataloader.pipes import released, splitting
from dataloader.pipes.arranging import arrange
from dataloader.pipes.handover import Former
from dataloader.pipes.limits import Repeat
from dataloader.pipes.run import Run, State
from dataloader.pipes.sharding import Shard
from dataloader.pipes.step import Step
from dataloader.pipes.step_seeding import PipeGenerators
from dataloader.resume.bundles import tupled
from dataloader.resume.position import StepChange, StepState
from dataloader.worker.managed import (
    Arrangement,
    Setting,
    is_known_to_split,
    seems_to_split,
    worker_key,
)


def _bind(step: Step, setting: Setting) -> Step:
    bound = step.rebuilt(lambda source: _bind(source, setting))
    if isinstance(bound, Shard):
        bound.bind(setting)
    if isinstance(bound, Repeat):
        bound.readers = setting.seat.readers
    if bound.is_source() and bound.splits_itself is None:
        found = splitting.reach_of(bound)
        bound._pipe_seems_to_split = seems_to_split(found) and not is_known_to_split(found)
    return bound


class PipeCursor:
    """One worker's pass through its part of a pipe."""

    def __init__(self, pipe: Step, setting: Setting, saved: dict[str, StepState]) -> None:
        epoch, may_skip = setting.epoch, bool(setting.job.skip_errors)
        if epoch.world_size > 1 and not epoch.released:
            splitting.check_split_by_rank(pipe)
        step = arrange(pipe, Arrangement(epoch.shuffle, may_skip, epoch.released, epoch.rest))
        self._step, self._setting = step, setting
        self._key = worker_key(epoch.pipe_seed, setting.seat)
        self._generators = PipeGenerators(
            setting, [fn for part in step.walk() if (fn := vars(part).get("fn"))]
        )
        if epoch.released and saved:
            saved = released.upgraded(step, Former(setting.seat, self._key, saved))
        self._reported = {
            path: (counters, len(buffer), dict(enumerate(buffer)))
            for path, (counters, buffer) in saved.items()
        }
        self._is_replaying = bool(saved)
        self._open()

    def _open(self) -> None:
        """Go to where the pipe stood after its latest batch."""
        self._states = {
            path: State(list(tupled(counters)), missing=[slots[slot] for slot in range(length)])
            for path, (counters, length, slots) in self._reported.items()
        }
        run = Run(
            self._key,
            self._states,
            setting=self._setting,
            generators=self._generators,
            resumed=bool(self._states),
        )
        self._items = run.items(_bind(self._step, self._setting).open(run))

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
            notes.quotas, notes.dropped = {}, 0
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
        if self._setting.seat.readers > 1:
            self._generators.put_back()
        else:  # as in a plain loop, a source that lives on gets new numbers
            self._generators.move_on(self._setting.epoch.number)
