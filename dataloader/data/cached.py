"""A dataset that makes each sample once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dataloader.data.cache.checks import DrawWatch, SpotChecks, stale_error
from dataloader.data.cache.store import CacheStats, SampleStore
from dataloader.data.datasets import Dataset, check_transform, is_stream, one_index
from dataloader.data.freezing import Frames, freeze, thaw
from dataloader.data.samplers import check_count
from dataloader.errors import CacheError
from dataloader.inspection import throwaway
from dataloader.inspection.digest import digest
from dataloader.interrupts import raise_if_interrupt


class CachedDataset(Dataset[Any]):
    """Gives `transform(dataset[i])`, and keeps `dataset[i]` in memory that all workers share.

    The cache fills as it is read. Once it is full, the other samples are made at each read.

    Args:
        dataset: An indexed dataset whose samples pickle, and are the same each time.
        transform: Runs on every read, so random augmentation belongs here. It gets a copy.
        max_bytes: The most memory to use. By default, half of what is free, divided among this
            machine's ranks.
    """

    def __init__(
        self,
        dataset: Any,
        transform: Callable[[Any], Any] | None = None,
        *,
        max_bytes: int | None = None,
    ) -> None:
        if is_stream(dataset) or not hasattr(dataset, "__len__"):
            raise TypeError("CachedDataset takes a dataset with __getitem__ and __len__")
        check_transform(transform)
        if isinstance(max_bytes, float) and math.isfinite(max_bytes):  # such as 8e9
            max_bytes = int(max_bytes)
        if max_bytes is not None:
            check_count("max_bytes", max_bytes, 0)
        self.dataset, self.transform = dataset, transform
        self._store = SampleStore(len(dataset), max_bytes and int(max_bytes))
        self._draws, self._spot_checks = DrawWatch(), SpotChecks()

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        index = one_index("CachedDataset", index)
        # A trial has to see what the dataset does, and must leave no trace.
        sample = self.dataset[index] if throwaway.is_inside else self._read(index)
        return sample if self.transform is None else self.transform(sample)

    def stats(self) -> CacheStats:
        """Hits, misses and memory so far."""
        return self._store.stats()

    def _read(self, index: int) -> Any:
        store = self._store
        if (spoiled := store.spoiled_at()) is not None:
            raise stale_error(spoiled)
        is_kept = 0 <= index < store.length
        if not is_kept or (frames := store.get(index)) is None:
            frames = self._make(index)
            if is_kept and not self._draws.is_misled:
                store.put(index, frames)
            return _copy_out(frames)[0]  # as from a hit, and apart from the dataset's own memory
        if self._spot_checks.is_due(store.length):
            fresh = self._make(index)
            if not (self._draws.is_misled or _are_equal(frames, fresh)):
                store.spoil(index)
                raise stale_error(index)
        sample, seeded = thaw(frames)
        if seeded:
            self._draws.replay(self.dataset, seeded)
        return sample

    def _make(self, index: int) -> Frames:
        made = self._draws.make(self.dataset, index)
        try:
            return freeze(made)
        except OSError:  # Pillow decodes only now, and has met a damaged file
            raise
        except Exception as error:
            raise_if_interrupt(error)
            raise CacheError(
                f"sample {index} cannot be cached, since it does not pickle: {error}"
            ) from error


def _copy_out(frames: Frames) -> Any:
    return thaw([frames[0], *map(np.array, frames[1:])])


def _are_equal(kept: Frames, fresh: Frames) -> bool:
    if list(map(bytes, kept)) == list(map(bytes, fresh)):
        return True
    # Equal samples may still pickle differently, as sets do.
    content = digest(thaw(kept)[0])
    return content is not None and content == digest(thaw(fresh)[0])
