"""Steps that hold items from one batch to the next, and so have to bring them back on resuming.

An item that a former worker made has to be made again with that worker's random numbers. So the
step that takes it up wraps its address as (minus the length of the step's path, key, address).
"""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from dataloader.pipes import handover as handovers
from dataloader.pipes.handover import Handover, Lot, Weighed
from dataloader.pipes.run import Address, Pairs, Run, State
from dataloader.pipes.step import Step


def unwrap(address: Address, path: str) -> tuple[int | None, Address]:
    """The former worker's key, if the step at `path` took the item up, and the plain address."""
    if type(address) is tuple and len(address) == 3 and address[0] == -len(path):
        return address[1], address[2]
    return None, address


def _wrap(address: Address, path: str, key: int) -> Address:
    return (-len(path), key, address) if unwrap(address, path)[0] is None else address


class Holding(Step):
    splits_with_inputs = True
    source: Step
    uses_parts = False
    """Whether it holds one item, and its first counter says how much of that is used up."""

    def refilled(self, run: Run, *counters: Any) -> State:
        """Its state, with the buffer of a checkpoint brought back."""
        state = run.state(*counters)
        if state.missing:
            items = self.recall_inputs(run, state.missing)
            state.buffer[:], state.missing = [(at, items[at]) for at in state.missing], []
        return state

    def open_input(self, run: Run, state: State) -> Pairs:
        """Its backlog, and then the items of its source."""
        pairs = self.source.open(run.recalled_input())
        has_backlog = handovers.has_backlog(run)
        return itertools.chain(self._take_up(run, state), pairs) if has_backlog else pairs

    def _take_up(self, run: Run, state: State) -> Pairs:
        for lot, taking in handovers.backlog_of(run):
            wrapped = {at: _wrap(at, run.path, lot.key) for at in lot.addresses}
            items = self.recall_inputs(run, wrapped.values())
            for address in map(wrapped.__getitem__, taking):
                if self.uses_parts:
                    state.counters[0] = lot.offset
                yield address, items[address]

    def recall_inputs(self, run: Run, addresses: Iterable[Address]) -> dict[Address, Any]:
        by_key: dict[int | None, dict[Address, Address]] = {}
        for address in addresses:
            key, plain = unwrap(address, run.path)
            by_key.setdefault(key, {})[plain] = address
        found: dict[Address, Any] = {}
        for key, wanted in by_key.items():
            theirs = run if key is None else replace(run, key=key)
            items = self.source.recall(theirs.recalled_input(), set(wanted))
            found |= {address: items[plain] for plain, address in wanted.items()}
        return found

    def size_of_input(self, address: Address, path: str) -> float:
        return self.source.size_of(unwrap(address, path)[1], f"{path}.0")

    def lots(self, handover: Handover) -> list[Lot]:
        """All that this step held, or had yet to take up, in the former workers."""
        lots: list[Lot] = []
        for former in handover.former:
            if former.buffer:
                offset = former.counters[0] if self.uses_parts else 0
                lots.append(Lot(former.lap, former.key, offset, former.buffer))
            lots += former.backlog()
        return lots

    def weighed(self, handover: Handover) -> list[Weighed]:
        """`lots` of a step whose input gives shards."""
        return handover.weigh(self.lots(handover), lambda at: self.size_of_input(at, handover.path))

    def hand_over(self, handover: Handover) -> None:
        if handover.shards is None:
            handover.deal_by_count(self.lots(handover))
        else:
            handover.shards.extend(self.weighed(handover))
        self.source.hand_over(handover.input())
