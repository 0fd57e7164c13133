"""Blocks of another process's arena, leased until their last view here dies."""

import functools
import itertools
import os
import weakref
from collections import deque

from shm import forks, system
from shm.arena import Place
from shm.segment import Bytes, Mapping, Span


class Lease(Span):
    """The base of every view of a block, in any library."""

    def __init__(self, ledger: "Ledger", address: int, size: int) -> None:
        self.address, self.size, self._ledger = address, size, ledger


class _Loan(weakref.ref[Lease]):
    """A lease's entry in the ledger. Only C code runs when the lease dies."""

    __slots__ = ("emptied", "generation", "place")
    place: Place
    generation: int
    emptied: bool


class Ledger:
    """The consumer's record of one arena: its mappings, and the blocks that are out."""

    def __init__(self) -> None:
        self._mappings: list[Mapping] = []
        # Private mappings of the same segments, for forked children. They are never touched here,
        # and stand in for descriptors, of which a program that keeps batches would run out.
        self._twins: list[Mapping] = []
        self._out: dict[Place, _Loan] = {}
        self._ended: deque[_Loan] = deque()
        self._returns: list[tuple[Place, bool]] = []
        self._inherited: list[tuple[Place, range]] = []  # with the forks that saw each
        self._witnesses: list[forks.Witness] = []
        self._is_idle = False
        self._freeing: dict[Place, object] = {}  # references that free a block with its lease
        forks.observers.add(self)
        _ledgers.add(self)

    def attach(self, fd: int, size: int) -> None:
        """Map the arena's next segment. The caller may then close `fd`."""
        # Read-only, or a system that does not overcommit would reserve memory for all of it.
        twin = Mapping(size, fd, shared=False, writable=False)
        self._mappings.append(Mapping(size, fd, shared=True))
        self._twins.append(twin)

    def lease(self, place: Place) -> Bytes:
        lease = Lease(self, self._address(place), place[2])
        loan = _Loan(lease, self._ended.append)
        loan.place, loan.generation, loan.emptied = place, forks.generation, False
        self._out[place] = loan
        return lease.bytes()

    def returns(self) -> list[tuple[Place, bool]]:
        """The blocks that are free again, as arguments for `Arena.take_back`."""
        with _lock:
            self._settle()
            returns, self._returns = self._returns, []
        return returns

    def due(self, size: int) -> bool:
        """Whether a block of at least `size` bytes was the last to end its lease."""
        return bool(self._ended) and self._ended[-1].place[2] >= size

    def leased_bytes(self) -> int:
        self.tidy()
        return sum(size for _, _, size in self._out.copy())

    def rest(self) -> None:
        """Nobody collects `returns` until `wake`, so ended leases are to free their pages."""
        self._is_idle = True
        self.tidy()

    def wake(self) -> None:
        with _lock:
            self._is_idle, self._freeing = False, {}

    def tidy(self) -> None:
        with _lock:
            self._settle()
            if self._is_idle and len(self._freeing) < len(self._out):
                newest = max([witness.generation for witness in self._witnesses], default=-1)
                for place, loan in self._out.items():
                    if loan.generation > newest and place not in self._freeing:
                        self._free_with_lease(loan)

    def _free_with_lease(self, loan: _Loan) -> None:
        if (lease := loan()) is not None:
            arguments = lease.address, lease.size, system.FREE_SHARED_PAGES
            free = functools.partial(next, itertools.starmap(system.advise, [arguments]))
            loan.emptied, self._freeing[loan.place] = True, weakref.ref(lease, free)

    def close(self) -> None:
        """Free every page that is not leased. Call it once the producer has ended."""
        self.rest()
        forks.sweep()
        for ledger in _ledgers:  # the producer may have been the last to see their blocks
            ledger.tidy()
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
        self._out, self._inherited, self._freeing, self._ended = {}, [], {}, deque()  # the parent's

    def exposed(self) -> bool:
        self._freeing = {}  # the child is about to see these blocks
        with _lock:
            self._settle()
        return bool(self._out)

    def forked(self, witness: forks.Witness) -> None:
        self._witnesses.append(witness)

    def _address(self, place: Place) -> int:
        return self._mappings[place[0]].address + place[1]

    def _settle(self) -> None:
        """Release the blocks whose leases have ended, unless a forked child may still see them."""
        if self._witnesses:
            self._witnesses = [witness for witness in self._witnesses if not witness.ended()]
        while self._ended:
            loan = self._ended.popleft()
            if self._witnesses:
                self._inherited.append((loan.place, range(loan.generation, forks.generation)))
            else:
                self._release(loan.place)
        inherited, self._inherited = self._inherited, []
        for place, seen_by in inherited:
            if any([witness.generation in seen_by for witness in self._witnesses]):  # noqa: C419
                self._inherited.append((place, seen_by))
            else:
                self._release(place)

    def _release(self, place: Place) -> None:
        emptied = self._out.pop(place).emptied or self._is_idle
        if emptied and self._freeing.pop(place, None) is None:
            system.discard_shared_pages(self._address(place), place[2])
        self._returns.append((place, emptied))


_ledgers: forks.WeakList[Ledger] = forks.WeakList()
_lock = forks.new_lock()


def _isolate_ledgers() -> None:
    inherited = list(_ledgers)
    _ledgers.clear()  # this child's own children inherit private pages
    for ledger in inherited:
        ledger.isolate()


os.register_at_fork(after_in_child=_isolate_ledgers)
