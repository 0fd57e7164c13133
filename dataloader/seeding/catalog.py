"""The generators that a loader's dataset holds, each with the state that it was first seen in."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dataloader.seeding.generators import Handle, global_handles, handle_of, is_kept
from dataloader.seeding.search import Sighting, Survey, scan_heap

FEW = 64
"""Up to this many generators are re-seeded before each batch; more, once per worker and epoch."""


@dataclass
class Held:
    handle: Handle
    path: str
    """Empty for a stray: one that only the heap scan found."""
    origin: str
    """A hash of its first state. Seeds depend on it, so the user's seed matters and twins stay."""
    kept: bool = False
    of_library: bool = False
    last_seen: str = ""
    """A hash of the state that the user last left it in."""
    private: Any = None
    """The state that a loader without workers has run it on to, if the caller must not see it."""

    @property
    def name(self) -> str:
        return self.path or self.origin

    def notice_change(self) -> bool:
        """If the user has changed its state, that counts as its first state from now on."""
        before, self.last_seen = self.last_seen, self.handle.fingerprint()
        if self.last_seen != before:
            self.origin = self.last_seen
        return self.last_seen != before


def held_in(sightings: list[Sighting], origin: bool = True) -> list[Held]:
    """One entry for each stream of numbers, under a path of its own, without the global ones."""
    found: dict[int, Held] = {}
    paths: Counter[str] = Counter()
    for path, generator, of_library in sightings:
        if (handle := handle_of(generator)) and handle.on_cpu and id(handle.core) not in found:
            paths[path] += 1
            unique = f"{path}#{paths[path]}" if path and paths[path] > 1 else path
            first = handle.fingerprint() if origin else ""
            found[id(handle.core)] = Held(handle, unique, first, is_kept(handle), of_library, first)
    for handle in global_handles().values():
        found.pop(id(handle.core), None)
    return list(found.values())


@contextlib.contextmanager
def privately(generators: list[Held]) -> Iterator[None]:
    callers = [held.handle.save() for held in generators]
    for held in generators:
        if held.private is not None:
            held.handle.load(held.private)
    try:
        yield
    finally:
        for held, saved in zip(generators, callers, strict=True):
            held.private = held.handle.save()
            held.handle.load(saved)


class Catalog:
    def __init__(self) -> None:
        self.held: list[Held] = []
        self._strays: list[Any] | None = None
        self._saved_origins: dict[str, str] = {}
        self._saved_keeps: set[str] = set()
        self.origins: dict[str, str] = {}
        """By path, for checkpoints."""
        self._at_loading: dict[str, str] = {}

    def update(self, found: Survey, *, scan: bool) -> None:
        """Take stock anew. The heap is scanned only once."""
        if scan and self._strays is None:
            self._strays = scan_heap()
        known = {id(held.handle.core): held for held in self.held}
        strays = [Sighting("", generator, False) for generator in self._strays or ()]
        self.held = held_in(found.generators + strays)
        for held in self.held:
            # A path can change on the way to another process, but then the state has not.
            name = held.path if held.path in self._saved_origins else held.origin
            held.kept |= name in self._saved_keeps
            if before := known.get(id(held.handle.core)):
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
        changed = {held.path: held.handle.export() for held in named if held.notice_change()}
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

    def load(self, origins: dict[str, str], found: Survey) -> None:
        """Take first states from a checkpoint. Those in `found` lose them if they are changed."""
        self.origins = self._saved_origins = dict(origins)
        self._at_loading = {held.path: held.last_seen for held in held_in(found.generators)}

    def keep_origins(self) -> None:
        """The saved epoch goes on, and needs the numbers that it began with."""
        self._at_loading = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has other objects, and takes stock of them by itself."""
        origins = {held.path: held.origin for held in self.held if held.path} | self.origins
        kept = [held for held in self.held if held.kept]
        keeps = {name for held in kept for name in (held.path, held.handle.fingerprint())}
        return (
            Catalog,
            (),
            {"_saved_origins": origins, "_saved_keeps": keeps, "origins": self.origins},
        )
