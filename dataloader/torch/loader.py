"""The drop-in: the plain loader with torch's defaults, attributes and draws of random numbers."""

import functools
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from dataloader import loader
from dataloader.data.datasets import is_stream
from dataloader.loader import T_co
from dataloader.options import Extras
from dataloader.resume import format
from dataloader.torch.core import TorchCore, keep_iterator
from dataloader.torch.iterator import TorchIterator, iterate
from dataloader.torch.private import EndlessSampler
from dataloader.worker.managed import ManagedStream


class _Option:
    """One of ours, for a loader that has no attribute of that name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: Any, owner: type) -> Any:
        return getattr(Extras if loader is None else loader._loader_core.extras, self._name)


class _PipeSampler(EndlessSampler, data.DistributedSampler):
    """A pipe is split among ranks already. Lightning sees that by this class, and adds no other."""

    def __init__(self) -> None:
        pass

    def __len__(self) -> int:
        raise TypeError("a pipe has no indices")


class DataLoader(loader.DataLoader[T_co], data.DataLoader[T_co]):
    """A `torch.utils.data.DataLoader` that returns what torch's does, in the same order.

    It takes the options of `dataloader.DataLoader`. A class may inherit from it and from another
    subclass of torch's loader, in either order.
    """

    _core_class = TorchCore
    _samplers = data
    _default_collate = staticmethod(data.default_collate)
    _default_convert = staticmethod(data.default_convert)
    _IterableDataset_len_called: int | None = None

    shuffle, seed, reseed, threads_per_worker = _Option(), _Option(), _Option(), _Option()
    skip_errors, max_restarts, device, backend = _Option(), _Option(), _Option(), _Option()
    even_ranks = _Option()

    def __init_subclass__(cls, **options: Any) -> None:
        """This class stands in for torch's, so it has to come after all that build on that."""
        super().__init_subclass__(**options)
        later = cls.__mro__[cls.__mro__.index(DataLoader) + 1 :]
        if any(issubclass(base, data.DataLoader) and base is not data.DataLoader for base in later):
            bases = [base for base in cls.__bases__ if base is not DataLoader]
            last = max(n for n, base in enumerate(bases) if issubclass(base, data.DataLoader))
            cls.__bases__ = (*bases[: last + 1], DataLoader, *bases[last + 1 :])

    @functools.cached_property
    def _loader_core(self) -> TorchCore:  # type: ignore[override]
        """For a subclass that calls torch's constructor by name, and so passes ours by."""
        return TorchCore(Extras())

    def _finish_init(self, extras: Extras) -> None:
        """Libraries pass all public attributes to a constructor, so only needed ones are there."""
        shown = extras.changed()
        if not is_stream(self.dataset):
            shown.pop("shuffle", None)  # the sampler has it
        self.__dict__.update(shown | vars(self))
        if extras.backend is None:
            self.check_worker_number_rationality()

    def __iter__(self) -> Iterator[Any]:
        return self._get_iterator()

    def _get_iterator(self) -> Iterator[Any]:
        return iterate(self._loader_core, self)

    def __len__(self) -> int:
        if is_stream(self.dataset):
            self._IterableDataset_len_called = len(self.dataset)
        return super().__len__()

    def state_dict(self) -> dict[str, Any]:
        for batches in reversed(self._live_iterators()):
            if trained := batches.read_ahead and batches.read_ahead.trained():
                return format.save(trained)
        return super().state_dict()

    def _live_iterators(self) -> list[TorchIterator]:
        iterators = self._loader_core.planner.iterators
        return [one for one in iterators if isinstance(one, TorchIterator)]

    def _default_sampler(self, shuffle: bool | None) -> Any:
        if is_stream(self.dataset):
            return _PipeSampler() if isinstance(self.dataset, ManagedStream) else EndlessSampler()
        if shuffle:
            return data.RandomSampler(self.dataset, generator=self.generator)
        return data.SequentialSampler(self.dataset)

    @property
    def _dataset_kind(self) -> int:
        return int(is_stream(self.dataset))

    @_dataset_kind.setter
    def _dataset_kind(self, kind: int) -> None:
        pass  # torch's constructor assigns what follows from the dataset

    def _kept_iterator(self) -> object:
        """Programs reach the persistent workers through it, also between epochs."""
        core, assigned = self._loader_core, vars(self).get("_iterator")
        if assigned is not None or not core.planner.worker_pids():
            return assigned
        return (self._live_iterators() or [TorchIterator(core, core.config(self))])[-1]

    _iterator = property(_kept_iterator, keep_iterator, keep_iterator)
