"""The point where items are dealt out. Up to it, all workers have to see the same items."""

import itertools
from dataclasses import replace
from typing import Any

from dataloader.pipes import agreement
from dataloader.pipes.run import Address, Pairs, Run
from dataloader.pipes.step import Step
from dataloader.worker.managed import Setting


def place(setting: Setting, by_rank: bool) -> tuple[int, int]:
    """This worker's shard, and how many there are. A rank's part is the same with any workers."""
    rank, ranks = (setting.epoch.rank, setting.epoch.world_size) if by_rank else (0, 1)
    return setting.worker * ranks + rank, max(setting.job.num_workers, 1) * ranks


class Shard(Step):
    def __init__(self, source: Step, by_rank: bool = True) -> None:
        self.source, self.by_rank = source, by_rank
        self.setting: Setting | None = None
        """Set on the loader's copy. Without it, the step lets everything through."""

    def is_endless(self) -> bool:
        return self.source.is_endless()

    def _shared(self, run: Run) -> Run:
        if (setting := self.setting) is None:
            return run.input()
        key = setting.epoch.shared_seed
        return replace(run.input(), key=key, setting=setting, shared=True, must_repeat=True)

    def produce(self, run: Run) -> Pairs:
        pairs = self.source.open(shared := self._shared(run))
        if self.source.inputs():  # a source is checked by its items
            pairs = agreement.follow(shared, pairs, "addresses", lambda pair: hash(pair[0]))
        return self._deal(run, pairs, self.setting) if self.setting else pairs

    def _deal(self, run: Run, pairs: Pairs, setting: Setting) -> Pairs:
        shard, shards = place(setting, self.by_rank)
        counters = run.state(False).counters  # whether this worker has had an item
        # After each of its own items, a worker is a whole round away from the next.
        for pair in itertools.islice(pairs, shards - 1 if counters[0] else shard, None, shards):
            counters[0] = True
            yield pair
        if not counters[0] and shards > 1:
            setting.advise(
                f"The pipe has fewer items at its point of sharding than the {shards} workers "
                "that share them, so some have nothing to do. Use more source items, fewer "
                "workers, or a later sharding_filter()."
            )

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        return self.source.recall(self._shared(run), addresses)
