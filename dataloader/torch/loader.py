"""The drop-in: the plain loader with torch's defaults, attributes and draws of random numbers."""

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
from dataloader.progress import Progress
from dataloader.torch.generators import draw
from dataloader.torch.workers import is_datapipe, ranks


class DataLoader(loader.DataLoader[T_co], data.DataLoader[T_co]):
    """A `torch.utils.data.DataLoader` that returns what torch's does, in the same order.

    It takes the options of `dataloader.DataLoader`.
    """

    _samplers = data
    _default_collate = staticmethod(data.default_collate)
    _default_convert = staticmethod(data.default_convert)
    _IterableDataset_len_called = None
    _workers_seed: int | None = None  # persistent workers draw theirs only once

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

    def close(self) -> None:
        """Stop all workers and iterators. Iterating again starts new ones."""
        self._workers_seed = None
        super().close()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from `state`. If that does not fit, raise and change nothing."""
        super().load_state_dict(state)
        self._workers_seed = self._history.latest and self._history.latest.seed

    def _ensure_seed(self) -> None:
        pass  # without `seed=`, each epoch draws its own

    def _epoch_generator(self) -> Any:
        return self.generator

    def _open(self, progress: Progress) -> tuple[Source, Epoch]:
        if self._history.seed is not None:
            return super()._open(progress)
        source = self._source(progress) if progress.seed is not None else self._draw(progress)
        assert progress.seed is not None
        kept = self.persistent_workers and self.num_workers > 0
        epoch = self._epoch(progress, progress.seed, progress.epoch if kept else 0)
        shared_seed = epoch.shared_seed if progress.shared_seed is None else progress.shared_seed
        return source, replace(epoch, base_seed=progress.seed, shared_seed=shared_seed)

    def _draw(self, progress: Progress) -> Source:
        """Draw the seeds, and call the sampler, as often and in the same order as torch does."""
        if pipe := is_datapipe(self.dataset):
            progress.shared_seed = self._draw_for_all_ranks()
        if not self.num_workers:
            source = self._source(progress)
            progress.seed = draw(self.generator)
            return source
        if self._workers_seed is None or not self.persistent_workers:
            iter(self._index_sampler)
            self._workers_seed = draw(self.generator)
            if pipe:
                self._draw_for_all_ranks()
        progress.seed = self._workers_seed
        return self._source(progress)

    def _draw_for_all_ranks(self) -> int:
        seed = torch.tensor(draw(self.generator), device="cpu")
        if ranks():
            torch.distributed.broadcast(seed, 0, torch.distributed.new_group(backend="gloo"))
        return int(seed)
