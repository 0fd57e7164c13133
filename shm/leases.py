"""Blocks of another process's arena, leased until their last view here dies."""

import contextlib
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable

from shm import forks, system
from shm.arena import Place
from shm.segment import Bytes, Mapping, Span


class Lease(Span):
    """The base of every view of a block, in any library."""

    def __init__(self, ledger: "Ledger", place: Place, address: int) -> None:
        self.address, self.size = address, place[2]
        self.place = place
        self.generation = forks.generation
        self._ledger = ledger

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self._ledger.end(self)


class Ledger:
    """The consumer's record of one arena: its mappings, and the blocks that are out."""

    def __init__(self) -> None:
        self.idle = False
        """Set while nobody collects `returns`, so that ended leases free their pages at once."""
        self._mappings: list[Mapping] = []
        # Private mappings of the same segments, for forked children. They are never touched here,
        # and stand in for descriptors, of which a program that keeps batches would run out.
        self._twins: list[Mapping] = []
        self._out: set[Place] = set()
        self._returns: deque[tuple[Place, bool]] = deque()
        self._inherited: deque[tuple[Place, range]] = deque()  # with the forks that saw each
        self._witnesses: list[forks.Witness] = []
        forks.observers.add(self)
        _ledgers.add(self)

    def attach(self, fd: int, size: int) -> None:
        """Map the arena's next segment. The caller may then close `fd`."""
        # Read-only, or a system that does not overcommit would reserve memory for all of it.
        twin = Mapping(size, fd, shared=False, writable=False)
        self._mappings.append(Mapping(size, fd, shared=True))
        self._twins.append(twin)

    def lease(self, place: Place) -> Bytes:
        self._out.add(place)
        return Lease(self, place, self._address(place)).bytes()

    def end(self, lease: Lease) -> None:
        if lease.generation != forks.generation:  # always so in a forked child
            self._inherited.append((lease.place, range(lease.generation, forks.generation)))
            if self.idle and self in forks.observers:  # never so in a forked child
                self._release_inherited()
        else:
            self._release(lease.place)

    def returns(self) -> list[tuple[Place, bool]]:
        """The blocks that are free again, as arguments for `Arena.take_back`."""
        if self._inherited:
            self._release_inherited()
        return [self._returns.popleft() for _ in range(len(self._returns))]

    def due(self, size: int) -> bool:
        """Whether a block of at least `size` bytes was the last to end its lease."""
        return bool(self._returns) and self._returns[-1][0][2] >= size

    def leased_bytes(self) -> int:
        return sum(size for _, _, size in self._out.copy())

    def close(self) -> None:
        """Free every page that is not leased. Call it once the producer has ended."""
        self.idle = True
        forks.sweep()
        self._release_inherited()
        kept = sorted(self._out.copy())
        for number, mapping in enumerate(self._mappings):
            start = 0
            for _, offset, size in (place for place in kept if place[0] == number):
                system.discard_shared_pages(mapping.address + start, offset - start)
                start = offset + size
            system.discard_shared_pages(mapping.address + start, mapping.size - start)
            mapping.shrink(start)
            self._twins[number].shrink(start)

    def isolate(self) -> None:
        """In a forked child: make the leased blocks copy-on-write, like the rest of its memory."""
        for number, twin in enumerate(self._twins):
            ends = (offset + size for segment, offset, size in self._out if segment == number)
            twin.shrink(max(ends, default=0))
            if twin.size:
                twin.move_over(self._mappings[number])

    def exposed(self) -> bool:
        return bool(self._out)

    def forked(self, witness: forks.Witness) -> None:
        self._release_inherited()
        self._witnesses.append(witness)

    def _address(self, place: Place) -> int:
        return self._mappings[place[0]].address + place[1]

    def _release(self, place: Place) -> None:
        if emptied := self.idle:
            system.discard_shared_pages(self._address(place), place[2])
        self._out.discard(place)
        self._returns.append((place, emptied))

    def _release_inherited(self) -> None:
        self._witnesses = [witness for witness in self._witnesses if not witness.ended()]
        with contextlib.suppress(IndexError):  # a lease that died meanwhile has done the rest
            for _ in range(len(self._inherited)):
                place, seen_by = self._inherited.popleft()
                if any(witness.generation in seen_by for witness in self._witnesses):
                    self._inherited.append((place, seen_by))
                else:
                    self._release(place)


_ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()


def _isolate_ledgers() -> None:
    inherited = list(_ledgers)
    _ledgers.clear()  # this child's own children inherit private pages
    for ledger in inherited:
        ledger.isolate()


os.register_at_fork(after_in_child=_isolate_ledgers)
