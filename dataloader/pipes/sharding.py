"""The point where items are dealt out. Up to it, all workers have to see the same items."""

from typing import Any

from dataloader.pipes.deals import Deal, ListDeal, StreamDeal, Terms, shared
from dataloader.pipes.handover import Handover
from dataloader.pipes.run import Address, Pairs, Run
from dataloader.pipes.source import IterableSource
from dataloader.pipes.step import Step
from dataloader.worker.managed import Setting


class Shard(Step):
    terms = Terms()
    _bound: tuple[Deal, Setting] | None = None  # without it, the step lets everything through

    def __init__(self, source: Step, by_rank: bool = True) -> None:
        self.source, self.by_rank = source, by_rank

    def deal(self) -> Deal:
        kind = ListDeal if self.gives_shards() else StreamDeal
        return kind(self.source, self.by_rank, self.terms)

    def bind(self, setting: Setting) -> None:
        """For the loader's copy. A user's step runs its inputs in a `Run` that has no setting."""
        self._bound = self.deal(), setting

    def is_endless(self) -> bool:
        return self.source.is_endless()

    def gives_shards(self) -> bool:
        return isinstance(self.source, IterableSource) and self.source.is_list()

    def size_of(self, address: Address, path: str) -> float:
        assert isinstance(self.source, IterableSource)
        return self.source.sizes[address] if self.source.sizes else 1

    def produce(self, run: Run) -> Pairs:
        if self._bound is None:
            return self.source.open(run.input())
        deal, setting = self._bound
        return deal.produce(run, setting)

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        return self.source.recall(
            shared(run, self._bound[1]) if self._bound else run.input(), addresses
        )

    def begin_next_lap(self, run: Run) -> None:
        if self._bound is None:  # else the deal runs on into the next lap
            super().begin_next_lap(run)

    def hand_over(self, handover: Handover) -> None:
        self.deal().hand_over(handover)
