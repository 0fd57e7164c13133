"""Blocks of another process's arena, leased until their last view here dies."""

import functools
import itertools
import os
import weakref
from collections import deque

from shm import forks, system
from shm.arena import Place
from shm.segment import Bytes, Mapping, Span
from shm.weak import WeakList


class Lease(Span):
    """The base of every view of a block, in any library."""

    def __init__(self, ledger: "Ledger", address: int, size: int) -> None:
        self.address, self.size, self._ledger = address, size, ledger


class _Loan(weakref.ref[Lease]):
    """A lease's entry in the ledger. Only C code runs when the lease dies."""

    __slots__ = ("generation", "place", "seen_by")
    place: Place
    generation: int
    seen_by: range
    """The forks during its lease, once that has ended."""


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
        self._witnesses: dict[forks.Witness, list[_Loan]] = {}  # and the ended loans that each sees
        self._ends: list[int] = []  # how far each segment has been leased
        self._is_idle = False
        self._freeing: dict[Place, object] = {}  # references that free a block with its lease
        self._gates: dict[int, list[bool]] = {}  # by generation: they do so while this is filled
        self._ungated: dict[Place, _Loan] = {}
        forks.observers.add(self)
        _ledgers.add(self)

    def attach(self, fd: int, size: int) -> None:
        """Map the arena's next segment. The caller may then close `fd`."""
        # Read-only, or a system that does not overcommit would reserve memory for all of it.
        twin = Mapping(size, fd, shared=False, writable=False)
        self._mappings.append(Mapping(size, fd, shared=True))
        self._twins.append(twin)
        self._ends.append(0)

    def lease(self, place: Place) -> Bytes:
        number, offset, size = place
        lease = Lease(self, self._mappings[number].address + offset, size)
        loan = _Loan(lease, self._ended.append)
        loan.place, loan.generation = place, forks.generation
        self._out[place] = self._ungated[place] = loan
        if offset + size > self._ends[number]:
            self._ends[number] = offset + size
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
            self._is_idle = False
            self._close_gates()

    def tidy(self) -> None:
        with _lock:
            self._settle()
            if self._is_idle:
                while self._ungated:
                    self._free_with_lease(self._ungated.popitem()[1])
                newest = max([witness.generation for witness in self._witnesses], default=-1)
                for generation, gate in self._gates.items():
                    gate[:] = [True] * (generation > newest)

    def _free_with_lease(self, loan: _Loan) -> None:
        if (lease := loan()) is not None:
            arguments = lease.address, lease.size, system.FREE_SHARED_PAGES
            gate = self._gates.setdefault(loan.generation, [])
            if_open = itertools.compress([arguments], itertools.chain.from_iterable([gate]))
            calls = itertools.starmap(system.advise, if_open)
            self._freeing[loan.place] = weakref.ref(lease, functools.partial(next, calls))

    def _close_gates(self) -> None:
        for gate in self._gates.values():
            gate.clear()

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
        for mapping, twin, end in zip(self._mappings, self._twins, self._ends, strict=True):
            twin.shrink(min(end, twin.size) if self._out else 0)
            if twin.size:
                twin.move_over(mapping)
        # They are the parent's. Dropping them would write to their pages, and so copy those.
        self._parents, self._out, self._ended = (self._out, self._ended), {}, deque()
        self._witnesses, self._is_idle = {}, False

    def exposed(self) -> bool:
        with _lock:
            self._close_gates()  # the child is about to see these blocks
            self._settle()
        return bool(self._out)

    def forked(self, witness: forks.Witness) -> None:
        self._witnesses[witness] = []

    def _settle(self) -> None:
        """Release the blocks whose leases have ended, unless a forked child may still see them."""
        if self._witnesses:
            for witness in list(filter(forks.Witness.ended, list(self._witnesses))):
                for loan in self._witnesses.pop(witness):
                    self._pass_on(loan)
        while self._ended:
            loan = self._ended.popleft()
            if self._witnesses:
                loan.seen_by = range(loan.generation, forks.generation)
                self._pass_on(loan)
            else:
                self._release(loan.place)

    def _pass_on(self, loan: _Loan) -> None:
        for witness, seen in list(self._witnesses.items()):
            if witness.generation in loan.seen_by:
                return seen.append(loan)
        self._release(loan.place)

    def _release(self, place: Place) -> None:
        del self._out[place]
        self._ungated.pop(place, None)
        if emptied := self._freeing.pop(place, None) is not None or self._is_idle:
            system.discard_shared_pages(self._mappings[place[0]].address + place[1], place[2])
        self._returns.append((place, emptied))


_ledgers: WeakList[Ledger] = WeakList()
_lock = forks.new_lock()


def _isolate_ledgers() -> None:
    inherited = list(_ledgers)
    _ledgers.clear()  # this child's own children inherit private pages
    for ledger in inherited:
        ledger.isolate()


os.register_at_fork(after_in_child=_isolate_ledgers)
