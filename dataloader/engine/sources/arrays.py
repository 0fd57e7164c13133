"""The tasks of a stock sampler, cut from its order as arrays."""

from collections.abc import Iterable, Iterator
from typing import Any

from dataloader.data.chunks import orders as chunk_orders
from dataloader.data.chunks.chunking import Chunking
from dataloader.data.datasets import Subset, torch_data, with_torchs
from dataloader.data.orders import BLOCK, Order, key_table
from dataloader.data.ranks import chunks_for_rank
from dataloader.data.samplers import (
    ArraySampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    count_batches,
)
from dataloader.engine.config import Config
from dataloader.engine.sources.base import IndexSource, new_tuple
from dataloader.engine.sources.stock import share_of, unbatch
from dataloader.engine.sources.windows import WindowPlan
from dataloader.resume.position import (
    Progress,
)
from dataloader.resume.recording import GeneratorRecorder
from dataloader.seeding.generators import draw_seed, global_rngs
from dataloader.worker.messages import Task
from shm import system


class ArraySource(IndexSource):
    predictable = True

    def __init__(
        self, config: Config, progress: Progress, recorder: GeneratorRecorder, seed: int | None
    ) -> None:
        super().__init__(progress, recorder)
        self._sampler, size, self._drop_last = unbatch(config)
        self._dataset, self._seed, self._batch_size = config.job.dataset, seed, size or 1
        self._exhausted_at: int | None = None
        self._chunking = chunking = Chunking.of(self._dataset)
        self.tasks = self._read()
        if chunking:  # the scheduler has to know now how far it may read ahead
            self._open()
            if windows := self._order.windows:
                chunking.check_room(system.free_memory())
                depth = config.prefetch_factor * config.job.num_workers
                plan = WindowPlan(windows, self._batch_size, depth, chunking.window_rows())
                self.tasks, self.most_ahead = map(plan.attach, self.tasks), plan.most_ahead

    def _make_order(self) -> Order:
        sampler, progress, dataset = self._sampler, self._progress, self._dataset
        ours = isinstance(sampler, ArraySampler)
        if share := share_of(sampler):
            if progress.sampler_epoch is not None:
                sampler.epoch = progress.sampler_epoch
            progress.sampler_epoch = int(sampler.epoch)
            if order := chunks_for_rank(sampler, share, dataset, progress.skipped, progress.legs):
                return order
            whole = sampler.whole_order() if ours else torch_data.require().whole_order(sampler)
            return share.deal(whole, progress.skipped)
        if self._chunking and (order := self._by_chunks(self._chunking, dataset)):
            return order
        return (
            sampler.order(self._seed) if ours else torch_data.require().order(sampler, self._seed)
        )

    def _by_chunks(self, chunking: Chunking, dataset: Any) -> Order | None:
        """None for a sampler that does more than go through the samples once."""
        sampler, window = self._sampler, chunking.window
        if isinstance(sampler, with_torchs(SubsetRandomSampler)):
            indices = key_table(self._sampler.indices)
            runs = chunking.runs(Subset(dataset, indices))
            return chunk_orders.shuffled(runs, window, self._draw_seed()).then(indices.__getitem__)
        if not len(sampler) == len(getattr(sampler, "data_source", ())) == len(dataset):
            return None
        if isinstance(sampler, with_torchs(SequentialSampler)):
            return chunk_orders.in_sequence(chunking.runs(dataset), window)
        if isinstance(sampler, with_torchs(RandomSampler)) and not self._sampler.replacement:
            return chunk_orders.shuffled(chunking.runs(dataset), window, self._draw_seed())
        return None

    def _draw_seed(self) -> int:
        if self._seed is not None and self._sampler.generator is None:
            return self._seed
        if self._sampler.generator is None and not isinstance(self._sampler, ArraySampler):
            return global_rngs()["torch"].draw()
        return draw_seed(self._sampler.generator)

    def _open(self) -> None:
        progress, size = self._progress, self._batch_size
        has_own = progress.borrowed and getattr(self._sampler, "generator", None) is not None
        if has_own and progress.recording and "sampler" not in progress.recording[0]:
            for _ in range(progress.epoch):  # this rank's generator, as the earlier epochs left it
                self._make_order().on_exhausted()
            progress.recording.clear()
        with self._recorder.step():
            self._order = self._make_order()
        self._exhausted_at = self._order.length // size + 1
        self._total = count_batches(self._order.length, size, self._drop_last)

    def _read(self) -> Iterator[Task]:
        if self._total is None:
            self._open()
        yield from self._between(self._start.batches, self._total or 0, self._start.ahead)

    def earlier(self) -> Iterable[Task]:
        yield from self._between(0, self._start.batches, frozenset())

    def _between(self, first: int, end: int, ahead: frozenset[int]) -> Iterator[Task]:
        size = self._batch_size
        per_block = max(BLOCK // size, 1)
        for start in range(first, end, per_block):
            block = self._order.batches(start, min(start + per_block, end), size)
            for number, indices in enumerate(block, start):
                if number not in ahead:
                    yield new_tuple(Task, (number, number * size, indices, True, ()))

    def reach(self, requests: int) -> None:
        if self._exhausted_at is not None and requests >= self._exhausted_at:
            self._exhausted_at = None
            self._order.on_exhausted()
