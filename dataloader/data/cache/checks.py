"""Watching that a dataset makes the same sample each time, so that keeping it changes nothing."""

import os
import threading
from typing import Any

import numpy as np

from dataloader.errors import CacheError
from dataloader.inspection.digest import digest
from dataloader.inspection.objects import attributes, class_name
from dataloader.inspection.reach import Reach, walk_from
from dataloader.seeding import sample
from dataloader.seeding.catalog import FEW, cores_of, held_by, held_in
from dataloader.seeding.generators import Exported, Rng, global_rngs

_ADVICE = (
    "so the cache would give the same augmentation in every epoch. Move the random part to "
    "CachedDataset's transform, which runs on every read."
)
_MOST_DOUBTS, _THEN_EVERY = 32, 16

Seeded = dict[str, Exported]
"""The states in which a sample leaves the generators that it seeds, by their names."""


class _WatchedScope(sample.Scope):
    was_used = False

    def rng(self) -> np.random.Generator:
        self.was_used = True
        return super().rng()


class DrawWatch:
    """Makes samples, and raises if that takes random numbers each time."""

    def __init__(self) -> None:
        self._held: dict[str, Rng] | None = None
        self._seeded: set[str] = set()
        self._in_vain: set[str] = set()
        self._doubts = 0
        self.is_misled = False
        """Whether set-up has come from a generator that this worker had re-seeded.

        Its samples are then wrong. The loader finds that out too, and replaces the worker.
        """

    def __reduce__(self) -> tuple[Any, ...]:
        return DrawWatch, ()

    def _rngs(self, dataset: Any) -> dict[str, Rng]:
        if self._held is None:
            reach = walk_from({"dataset": dataset}, shallow=True)
            found, idle = [h for h in held_in(reach) if not h.of_library], _drawn_in_vain(reach)
            self._in_vain = {held.path for held in found if id(held.rng.core) in idle}
            self._held = {held.path: held.rng for held in found[:FEW]}
        return global_rngs() | self._held

    def make(self, dataset: Any, index: int) -> tuple[Any, Seeded]:
        rngs = self._rngs(dataset)
        before = _states(rngs)
        made = _read(dataset, index)
        moved = _moved(rngs, before)
        if moved - self._seeded and (self._doubts < _MOST_DOUBTS or not index % _THEN_EVERY):
            self._examine(dataset, index, made, moved)
        return made, {name: rngs[name].export() for name in moved & self._seeded}

    def _examine(self, dataset: Any, index: int, made: Any, moved: set[str]) -> None:
        """Noise moves a generator at each read, and set-up only at the first."""
        rngs, is_alone = self._rngs(dataset), threading.active_count() == 1
        after, content = _states(rngs), digest(made)
        again = _read(dataset, index)
        if noisy := _moved(rngs, after):
            if (is_alone and noisy - self._in_vain) or digest(again) != content:
                names = ", ".join(sorted(noisy))
                raise CacheError(f"sample {index} draws random numbers from {names}, {_ADVICE}")
            self._doubts += 1  # they were drawn in vain, or by another thread
            return
        for name in moved:  # a sample that seeds a generator brings it back to the same state
            rngs[name].draw()
        disturbed = _states(rngs)
        _read(dataset, index)
        self._seeded |= moved - _moved(rngs, after)
        for name in moved - _moved(rngs, disturbed):
            rngs[name].set_state(after[name])
        reseeded = scope.reseeded if (scope := sample.current.get()) else ()
        self.is_misled |= any(id(rngs[name].core) in reseeded for name in moved - self._seeded)

    def replay(self, dataset: Any, seeded: Seeded) -> None:
        """Leave the generators as making the sample would have."""
        rngs = self._rngs(dataset)
        for name in seeded.keys() & rngs.keys():
            rngs[name].restore(seeded[name])


def _drawn_in_vain(reach: Reach) -> set[int]:
    """albumentations draws even for steps that always run. Only the samples tell if those vary."""
    steps = [
        o.value for o in reach.objects if class_name(type(o.value)).startswith("albumentations.")
    ]
    is_certain = all(attributes(step).get("p", 1) in (0, 1) for step in steps)
    return cores_of(held_by(steps=steps)) if steps and is_certain else set()


def _states(rngs: dict[str, Rng]) -> dict[str, Any]:
    return {name: rng.get_state() for name, rng in rngs.items()}


def _moved(rngs: dict[str, Rng], states: dict[str, Any]) -> set[str]:
    return {name for name, state in states.items() if rngs[name].get_state() != state}


def _read(dataset: Any, index: int) -> Any:
    token = sample.current.set(scope := _WatchedScope(None, [0]))
    try:
        made = dataset[index]
    finally:
        sample.current.reset(token)
    if scope.was_used:
        raise CacheError(f"sample {index} draws from sample_rng(), {_ADVICE}")
    return made


class SpotChecks:
    """Chooses the hits that are made again: in each process and epoch the 1st, 2nd, 4th, 16th..."""

    def __init__(self) -> None:
        self._epoch: object = None
        self._hits = 0

    def is_due(self, length: int) -> bool:
        scope = sample.current.get()
        epoch = os.getpid(), scope and scope.key
        if epoch != self._epoch or self._hits >= length:  # another loader tells of no epochs
            self._epoch, self._hits = epoch, 0
        hits = self._hits = self._hits + 1
        return hits == 2 or (hits.bit_count() == 1 and hits.bit_length() % 2 == 1)


def stale_error(index: int) -> CacheError:
    return CacheError(
        f"sample {index} differs from the one that was cached, so the dataset is random, or it "
        "changes from epoch to epoch. Move the part that varies to CachedDataset's transform, "
        "which runs on every read, or make a new CachedDataset when the samples change."
    )
