"""The point where items are dealt out. Up to it, all workers have to see the same items."""

import itertools
from dataclasses import replace
from typing import Any

from dataloader.pipes.run import Address, Pairs, Run
from dataloader.pipes.step import Step
from dataloader.seeding.catalog import held_in
from dataloader.seeding.generators import global_handles
from dataloader.seeding.search import survey
from dataloader.seeding.seeds import derive
from dataloader.seeding.tape import Swap
from dataloader.streams import Setting
from dataloader.worker_info import get_worker_info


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
        if self.setting is None:
            return run.input()
        return replace(run.input(), key=self.setting.epoch.shared_seed)

    def produce(self, run: Run) -> Pairs:
        return self._deal(run, self.setting) if self.setting else self.source.open(run.input())

    def _deal(self, run: Run, setting: Setting) -> Pairs:
        shard, shards = place(setting, self.by_rank)
        counters = run.state(False).counters  # whether this worker has had an item
        # After each of its own items, a worker is a whole round away from the next.
        skip = shards - 1 if counters[0] else shard
        for pair in itertools.islice(self._in_step(run, setting), skip, None, shards):
            counters[0] = True
            yield pair
        if not counters[0] and shards > 1:
            setting.advise(
                f"The pipe has fewer items at its point of sharding than the {shards} workers "
                "that share them, so some have nothing to do. Use more source items, fewer "
                "workers, or a later sharding_filter()."
            )

    def _in_step(self, run: Run, setting: Setting) -> Pairs:
        """The source's items, made under random numbers that all workers share."""
        info = get_worker_info()
        swap, reads = self._agree(run, setting), info and info.id_reads
        with swap:
            before = [(handle, handle.export()) for handle in global_handles().values()]
            pairs = self.source.open(self._shared(run))
            pair = next(pairs, None)
            # Swapping is dear, so it stops for the globals that the first item left alone.
            unused = {id(handle) for handle, state in before if handle.export() == state}
        swap.keep_only([handle for handle in swap.handles if id(handle) not in unused])
        if (
            info
            and info.id_reads != reads
            and self.source.is_source()
            and self.source.splits_itself is None
        ):
            raise RuntimeError(
                f"{self.source!r} asked for its worker's id, so it may split itself and must not "
                "be split again. Set its splits_itself to True, or to False if it does not."
            )
        while pair is not None:
            yield pair
            if not swap.handles:
                yield from pairs
                return
            with swap:
                pair = next(pairs, None)

    def _agree(self, run: Run, setting: Setting) -> Swap:
        job, epoch = setting.job, setting.epoch
        seeds = [
            (h, derive(name, epoch.shared_seed, run.path)) for name, h in global_handles().items()
        ]
        if job.reseed:
            origins = {id(held.handle.core): held.origin for held in job.catalog.to_reseed()}
            found = survey({"source": self.source}, shallow=True)
            for held in held_in(found.generators, origin=False):
                if origin := origins.get(id(held.handle.core)):
                    seeds.append((held.handle, derive(origin, epoch.agreed_number())))
        swap = Swap([handle for handle, _ in seeds], remember=True)
        with swap:
            for handle, seed in seeds:
                handle.reseed(derive(seed, run.laps), 0)
        return swap

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        if self.setting is None:
            return self.source.recall(run.input(), addresses)
        with self._agree(run, self.setting):
            return self.source.recall(self._shared(run), addresses)
