"""Base classes for datasets, and datasets made of other datasets."""

import bisect
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from dataloader.bridge import TorchSlot
from dataloader.data.orders import Order, Share
from dataloader.inspection.objects import attributes

T_co = TypeVar("T_co", covariant=True)


class TorchData(Protocol):
    DATA: ModuleType
    """`torch.utils.data`."""

    def ranks(self) -> tuple[int, int] | None: ...
    def count_devices(self) -> int: ...
    def shuffle_datapipe(self, dataset: object, shuffle: bool | None) -> None: ...
    def is_stock_sampler(self, sampler: Any) -> bool: ...
    def order(self, sampler: Any, seed: int | None) -> Order: ...
    def share_of(self, sampler: Any) -> Share | None: ...
    def whole_order(self, sampler: Any) -> Order: ...


torch_data: TorchSlot[TorchData] = TorchSlot()


def with_torchs(ours: type) -> Any:
    """One of our stock classes, and torch's of the same name if torch is loaded."""
    return (ours, getattr(torch.DATA, ours.__name__)) if (torch := torch_data.get()) else (ours,)


class Dataset(Generic[T_co]):
    """Samples by index. Any object with `__getitem__` and `__len__` will do as well.

    A dataset may also define `__getitems__(indices)`, which returns a whole batch's samples.
    """

    def __getitem__(self, index: Any) -> T_co:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __add__(self, other: Any) -> "Dataset[T_co]":
        return ConcatDataset([self, other])


class IterableDataset(Dataset[T_co], Iterable[T_co]):
    """A stream of samples. Any object with `__iter__` and no `__getitem__` will do as well.

    Each worker iterates its own copy: split it by `get_worker_info()`, or use `dataloader.pipes`.
    """

    def __add__(self, other: Any) -> "Dataset[T_co]":
        return ChainDataset([self, other])


def is_stream(dataset: object) -> bool:
    if isinstance(dataset, with_torchs(IterableDataset)):
        return True
    return hasattr(dataset, "__iter__") and not hasattr(dataset, "__getitem__")


def check_transform(transform: object) -> None:
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function or None, not {type(transform).__name__}")


def one_index(owner: str, index: Any) -> int:
    try:
        return operator.index(index)
    except TypeError:
        raise TypeError(f"{owner} takes one integer as index, not {index!r}") from None


def _common_length(owner: object, parts: dict[Any, Any]) -> int:
    lengths = {name: len(part) for name, part in parts.items()}
    if not lengths:
        raise ValueError(f"{type(owner).__name__} needs at least one argument")
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the parts of a {type(owner).__name__} differ in length: {lengths}")
    return next(iter(lengths.values()))


class TensorDataset(Dataset[tuple[Any, ...]]):
    """Sample `i` is the tuple of row `i` of each array: NumPy's, shm's or torch's."""

    def __init__(self, *tensors: Any) -> None:
        _common_length(self, dict(enumerate(tensors)))
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class StackDataset(Dataset[Any]):
    """Datasets of one length side by side: tuples if given by position, dicts if by keyword."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if args and kwargs:
            raise ValueError("give a StackDataset its datasets by position or by keyword, not both")
        self._length = _common_length(self, {**dict(enumerate(args)), **kwargs})
        self.datasets: tuple[Any, ...] | dict[str, Any] = kwargs or args

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self.datasets, dict):
            return {name: dataset[index] for name, dataset in self.datasets.items()}
        return tuple(dataset[index] for dataset in self.datasets)

    def __len__(self) -> int:
        return self._length


class ConcatDataset(Dataset[T_co]):
    """Indexed datasets end to end."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise ValueError("ConcatDataset needs at least one dataset")
        if any(map(is_stream, self.datasets)):
            raise TypeError("ConcatDataset joins indexed datasets: use ChainDataset for streams")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> T_co:
        part, index = locate(self.cumulative_sizes, index)
        sample: T_co = self.datasets[part][index]
        return sample

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


def locate(ends: Sequence[int], index: int) -> tuple[int, int]:
    """Which of several parts holds `index`, and its index there."""
    index = operator.index(index)  # a narrow NumPy integer would overflow below
    if not -ends[-1] <= index < ends[-1]:
        raise IndexError(f"index {index} is out of range for {ends[-1]} samples")
    index %= ends[-1]
    part = bisect.bisect_right(ends, index)
    return part, index - (ends[part - 1] if part else 0)


class ChainDataset(IterableDataset[T_co]):
    """Streams end to end."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not all(map(is_stream, self.datasets)):
            raise TypeError("ChainDataset joins streams: use ConcatDataset for indexed datasets")

    def __iter__(self) -> Iterator[T_co]:
        return itertools.chain.from_iterable(self.datasets)

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


def plain(index: Any) -> Any:
    """Indices are kept in arrays, but datasets get Python ints."""
    return int(index) if isinstance(index, np.integer) else index


class Subset(Dataset[T_co]):
    """The samples of `dataset` at `indices`."""

    def __init__(self, dataset: Any, indices: Any) -> None:
        if str(getattr(indices, "dtype", "")).endswith("bool"):
            raise TypeError("Subset takes indices, not a mask: use np.flatnonzero(mask)")
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> T_co:
        if isinstance(index, list):
            return self.dataset[[plain(self.indices[i]) for i in index]]  # type: ignore[no-any-return]
        return self.dataset[plain(self.indices[index])]  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self.indices)


def call_set_epoch(target: Any, epoch: int, seen: set[int]) -> None:
    """Pass an epoch to `target`, or to what it wraps if it takes none itself."""
    if target is None or id(target) in seen:
        return
    seen.add(id(target))
    fields = attributes(target)
    if callable(fields.get("set_epoch", getattr(type(target), "set_epoch", None))):
        target.set_epoch(epoch)
        return
    parts = fields.get("datasets", ())
    parts = list(parts.values()) if isinstance(parts, dict) else parts
    wrapped = [fields.get(name) for name in ("sampler", "batch_sampler", "dataset")]
    for part in [*wrapped, *(parts if isinstance(parts, list | tuple) else ())]:
        call_set_epoch(part, epoch, seen)
