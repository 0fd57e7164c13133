"""The drop-in: the plain loader with torch's defaults, attributes and draws of random numbers."""

import functools
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils import data
from torch.utils.data.dataloader import _InfiniteConstantSampler

from dataloader import loader
from dataloader.datasets import is_stream
from dataloader.engine.messages import Epoch
from dataloader.engine.sources import Source
from dataloader.loader import T_co
from dataloader.options import Options, index_sampler
from dataloader.planner import Planner
from dataloader.progress import Progress
from dataloader.torch.generators import draw
from dataloader.torch.lightning import OneBehind, find_prefetcher
from dataloader.torch.workers import is_datapipe, ranks

# Kept outside the planners, which have to pickle.
_read_ahead: weakref.WeakKeyDictionary[Planner, weakref.ref[OneBehind]] = (
    weakref.WeakKeyDictionary()
)


class _TorchPlanner(Planner):
    """Without `seed=`, each epoch draws its seeds as torch's loader does."""

    _workers_seed: int | None = None  # persistent workers draw theirs only once

    def iterate(self, loader: Options) -> Iterator[Any]:
        batches = super().iterate(loader)
        if not (fetcher := find_prefetcher()):
            return batches
        behind = OneBehind(batches, functools.partial(super().save, loader), fetcher)
        _read_ahead[self] = weakref.ref(behind)
        return behind

    def save(self, loader: Options) -> dict[str, Any]:
        behind = _read_ahead[self]() if self in _read_ahead else None
        return dict((behind and behind.trained_state()) or super().save(loader))

    def ensure_seed(self, loader: Options) -> None:
        pass

    def epoch_generator(self, loader: Options) -> Any:
        return loader.generator

    def load(self, loader: Options, state: dict[str, Any]) -> None:
        super().load(loader, state)
        self._workers_seed = self.history.latest.seed if self.history.latest else None

    def close(self) -> None:
        self._workers_seed = None
        super().close()

    def open(self, loader: Options, progress: Progress) -> tuple[Source, Epoch]:
        if self.history.seed is not None:
            return super().open(loader, progress)
        source = (self._draw if progress.seed is None else self.source)(loader, progress)
        assert progress.seed is not None
        kept = loader.persistent_workers and loader.num_workers > 0
        epoch = self.epoch(loader, progress, progress.seed, progress.epoch if kept else 0)
        shared_seed = epoch.shared_seed if progress.shared_seed is None else progress.shared_seed
        return source, replace(epoch, base_seed=progress.seed, shared_seed=shared_seed)

    def _draw(self, loader: Options, progress: Progress) -> Source:
        """Draw the seeds, and call the sampler, as often and in the same order as torch does."""
        if pipe := is_datapipe(loader.dataset):
            progress.shared_seed = _draw_for_all_ranks(loader.generator)
        if not loader.num_workers:
            source = self.source(loader, progress)
            progress.seed = draw(loader.generator)
            return source
        if self._workers_seed is None or not loader.persistent_workers:
            iter(index_sampler(loader))
            self._workers_seed = draw(loader.generator)
            if pipe:
                _draw_for_all_ranks(loader.generator)
        progress.seed = self._workers_seed
        return self.source(loader, progress)


def _draw_for_all_ranks(generator: Any) -> int:
    seed = torch.tensor(draw(generator), device="cpu")
    if ranks():
        torch.distributed.broadcast(seed, 0, torch.distributed.new_group(backend="gloo"))
    return int(seed)


class DataLoader(loader.DataLoader[T_co], data.DataLoader[T_co]):
    """A `torch.utils.data.DataLoader` that returns what torch's does, in the same order.

    It takes the options of `dataloader.DataLoader`.
    """

    _planner_class = _TorchPlanner
    _samplers = data
    _default_collate = staticmethod(data.default_collate)
    _default_convert = staticmethod(data.default_convert)
    _IterableDataset_len_called = None

    def _default_sampler(self) -> Any:
        if is_stream(self.dataset):
            return _InfiniteConstantSampler()
        if self.shuffle:
            return data.RandomSampler(self.dataset, generator=self.generator)
        return data.SequentialSampler(self.dataset)

    @property
    def _dataset_kind(self) -> int:
        return int(is_stream(self.dataset))

    @property
    def _iterator(self) -> None:
        return None

    @_iterator.setter
    def _iterator(self, value: None) -> None:
        self.close()  # this is how Lightning ends persistent workers
