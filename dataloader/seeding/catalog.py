"""The generators that a loader's dataset holds, each with the state that it was first seen in."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from dataloader.inspection.reach import Reach, Reached, walk_from
from dataloader.seeding.generators import Rng, State, generator_types, global_rngs, is_kept, rng_of
from dataloader.seeding.heap import keeps_own_generators, scan_heap

FEW = 64
"""Up to this many generators are re-seeded before each batch; more, once per worker and epoch."""


@dataclass
class Held:
    rng: Rng
    path: str
    """Empty for a stray: one that only the heap scan found."""
    origin: str
    """A hash of its first state. Seeds depend on it, so the user's seed matters and twins stay."""
    kept: bool = False
    of_library: bool = False
    last_seen: str = ""
    """A hash of the state that the user last left it in."""
    private: State = None
    """The state that a loader without workers has run it on to, if the caller must not see it."""

    @property
    def name(self) -> str:
        return self.path or self.origin

    def notice_change(self) -> bool:
        """If the user has changed its state, that counts as its first state from now on."""
        before, self.last_seen = self.last_seen, self.rng.fingerprint()
        if self.last_seen != before:
            self.origin = self.last_seen
        return self.last_seen != before


def held_in(reach: Reach, strays: Iterable[object] = ()) -> list[Held]:
    """One entry for each stream of numbers, under a path of its own, without the global ones."""
    found: dict[int, Held] = {}
    paths: Counter[str] = Counter()
    reached = [*reach.of_type(*generator_types()), *(Reached("", one, "") for one in strays)]
    for path, generator, owner, _ in reached:
        if (rng := rng_of(generator)) and rng.on_cpu and id(rng.core) not in found:
            paths[path] += 1
            unique = f"{path}#{paths[path]}" if path and paths[path] > 1 else path
            found[id(rng.core)] = Held(rng, unique, "", is_kept(rng), keeps_own_generators(owner))
    for rng in global_rngs().values():
        found.pop(id(rng.core), None)
    return list(found.values())


def held_by(**roots: object) -> list[Held]:
    """Without looking into large containers."""
    return held_in(walk_from(roots, shallow=True))


def cores_of(generators: Iterable[Held]) -> set[int]:
    return {id(held.rng.core) for held in generators}


@contextlib.contextmanager
def privately(generators: list[Held]) -> Iterator[None]:
    callers = [held.rng.get_state() for held in generators]
    for held in generators:
        if held.private is not None:
            held.rng.set_state(held.private)
    try:
        yield
    finally:
        for held, saved in zip(generators, callers, strict=True):
            held.private = held.rng.get_state()
            held.rng.set_state(saved)


class Catalog:
    def __init__(self) -> None:
        self.held: list[Held] = []
        self._strays: list[Any] | None = None
        self._saved_origins: dict[str, str] = {}
        self._saved_keeps: set[str] = set()
        self.origins: dict[str, str] = {}
        """By path, for checkpoints."""
        self._at_loading: dict[str, str] = {}

    def update(self, found: Reach, *, scan: bool) -> None:
        """Take stock anew. The heap is scanned only once."""
        if scan and self._strays is None:
            rngs = [*global_rngs().values(), *(held.rng for held in held_in(found))]
            self._strays = scan_heap([rng.core for rng in rngs])
        known = {id(held.rng.core): held for held in self.held}
        self.held = held_in(found, self._strays or ())
        for held in self.held:
            held.notice_change()
            # A path can change on the way to another process, but then the state has not.
            name = held.path if held.path in self._saved_origins else held.origin
            held.kept |= name in self._saved_keeps
            if before := known.get(id(held.rng.core)):
                held.kept |= before.kept
                if held.last_seen == before.last_seen:
                    held.origin, held.private = before.origin, before.private
            if self._at_loading.get(held.path, held.last_seen) == held.last_seen:
                held.origin = self._saved_origins.get(held.path, held.origin)
        self._saved_origins, self._saved_keeps, self._at_loading = {}, set(), {}
        self._list_origins()

    def _list_origins(self) -> None:
        named = self.named()
        self.origins = {held.path: held.origin for held in named} if len(named) <= FEW else {}

    def changes(self) -> dict[str, Any]:
        """For workers that live on: the states that the user has changed since the last look."""
        named = [held for held in self.held if held.path and not held.of_library]
        changed = {held.path: held.rng.export() for held in named if held.notice_change()}
        self._list_origins()
        return changed

    def named(self) -> list[Held]:
        """Those that may be re-seeded and that the dataset reaches."""
        return [held for held in self.to_reseed() if held.path]

    def to_reseed(self) -> list[Held]:
        return [held for held in self.held if not held.kept and not held.of_library]

    def all_follow_batches(self) -> bool:
        """False if some held generator runs on from one batch of a worker to its next."""
        runs_on = any(held.path and (held.kept or held.of_library) for held in self.held)
        return not runs_on and len(self.to_reseed()) <= FEW

    def load(self, origins: dict[str, str], found: Reach) -> None:
        """Take first states from a checkpoint. Those in `found` lose them if they are changed."""
        self.origins = self._saved_origins = dict(origins)
        self._at_loading = {held.path: held.rng.fingerprint() for held in held_in(found)}

    def keep_origins(self) -> None:
        """The saved epoch goes on, and needs the numbers that it began with."""
        self._at_loading = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has other objects, and takes stock of them by itself."""
        origins = {held.path: held.origin for held in self.held if held.path} | self.origins
        kept = [held for held in self.held if held.kept]
        keeps = {name for held in kept for name in (held.path, held.rng.fingerprint())}
        return (
            Catalog,
            (),
            {"_saved_origins": origins, "_saved_keeps": keeps, "origins": self.origins},
        )
