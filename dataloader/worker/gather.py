"""Reading a whole batch in one call, through any nesting of the stock datasets.

A dataset counts as stock by its `__getitem__`, so a subclass that overrides it is never bypassed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dataloader.collate.leaves import torch_collate
from dataloader.collate.walker import Collator, Wrap
from dataloader.data.chunked import ChunkedDataset, rows_in_memory
from dataloader.data.datasets import (
    ConcatDataset,
    StackDataset,
    Subset,
    TensorDataset,
    locate,
    plain,
    with_torchs,
)
from dataloader.data.orders import Indices, fits_int64
from dataloader.inspection.objects import is_stock
from dataloader.worker.windows import WindowReader
from shm import arena

_STOCK = TensorDataset, StackDataset, ConcatDataset, Subset


def _role(dataset: Any) -> type | None:
    """Which of our stock datasets `dataset` behaves like."""
    for role in _STOCK:
        if any(is_stock(dataset, one, "__getitem__", "__getitems__") for one in with_torchs(role)):
            return role
    return None


def is_subset(dataset: Any) -> bool:
    return _role(dataset) is Subset


def _parts(dataset: Any, role: type) -> Any:
    if role is Subset:
        return [dataset.dataset]
    return dataset.tensors if role is TensorDataset else dataset.datasets


def _values(parts: Any) -> Sequence[Any]:
    return list(parts.values()) if isinstance(parts, dict) else parts


def _inner_rows(subset: Any, rows: Indices) -> Indices:
    table = subset.indices
    if (torch := torch_collate.get()) and (parts := torch.split_tensor(table)):
        table = parts[0]
    if type(table) is np.ndarray:
        inner = table[rows]
    else:
        keys = list(map(table.__getitem__, rows.tolist()))
        if not all(issubclass(kind, int | np.integer) for kind in set(map(type, keys))):
            raise _NotArraysError
        inner = np.array(keys)
    return _as_rows(inner)


def _as_rows(indices: np.ndarray) -> Indices:
    """NumPy would wrap a large uint64 around to a negative row, and a narrow dtype in a sum."""
    if not fits_int64(indices):
        raise _NotArraysError
    return indices.astype(np.int64, copy=False)


def reads_in_bulk(dataset: Any) -> bool:
    """Whether a `__getitems__` of the user's is at the bottom of `dataset`."""
    if role := _role(dataset):
        if role is ConcatDataset and not isinstance(dataset, role):
            return False  # torch's never calls its parts' `__getitems__`
        return any(map(reads_in_bulk, _values(_parts(dataset, role))))
    return bool(getattr(dataset, "__getitems__", None))


def read_in_bulk(dataset: Any, indices: Any) -> Any:
    """The samples at `indices`, with one `__getitems__` call to each part that has the method."""
    if not reads_in_bulk(dataset):
        return [dataset[index] for index in indices]
    role = _role(dataset)
    if role is None:
        return dataset.__getitems__(indices)
    if role is Subset:
        return read_in_bulk(dataset.dataset, [plain(dataset.indices[index]) for index in indices])
    parts = _parts(dataset, role)
    if role is ConcatDataset:
        places = [locate(dataset.cumulative_sizes, index) for index in indices]
        found = {
            number: iter(read_in_bulk(parts[number], [i for n, i in places if n == number]))
            for number in dict(places)
        }
        return [next(found[number]) for number, _ in places]
    rows = zip(*(read_in_bulk(part, indices) for part in _values(parts)), strict=True)
    return [dict(zip(parts, row, strict=True)) for row in rows] if type(parts) is dict else [*rows]


class _NotArraysError(Exception):
    pass


class _Pick(NamedTuple):
    """One field of a batch: (array, its rows, their positions in the batch) for each source."""

    sources: list[tuple[np.ndarray, Indices, Indices | None]]
    wrap: Wrap
    signature: tuple[Any, ...]


class Gatherer:
    """Makes what `collator` would make of the samples, where the dataset is arrays throughout."""

    def __init__(self, collator: Collator) -> None:
        self._collator = collator
        self._roles: dict[type, type | None] = {}

    def gather(self, dataset: Any, indices: Indices) -> Any:
        """The batch, or None if each sample needs a visit, if only to fail at the right one."""
        self._collator.refresh()
        try:
            return self._fill(self._pick(dataset, _as_rows(indices), None), len(indices))
        except (_NotArraysError, IndexError):
            return None

    def _pick(self, dataset: Any, rows: Indices, where: Indices | None) -> Any:
        if (kind := type(dataset)) not in self._roles:
            self._roles[kind] = _role(dataset)
        role = self._roles[kind]
        if role is None and isinstance(dataset, ChunkedDataset):
            return self._pick_from_windows(dataset, rows, where)
        if role is None:
            if (parts := self._collator.split(dataset)) is None:
                raise _NotArraysError
            array, wrap = parts
            return _Pick([(array, rows, where)], wrap, (kind, dataset.dtype, array.shape[1:]))
        if role is Subset:
            return self._pick(dataset.dataset, _inner_rows(dataset, rows), where)
        if role is ConcatDataset:
            return self._pick_across(
                dataset, rows, np.arange(len(rows)) if where is None else where
            )
        fields = _parts(dataset, role)
        if isinstance(fields, dict):
            return {key: self._pick(field, rows, where) for key, field in fields.items()}
        return tuple([self._pick(field, rows, where) for field in fields])

    def _pick_from_windows(self, dataset: Any, rows: Indices, where: Indices | None) -> Any:
        reader, methods = rows_in_memory.get(), ("__getitem__", "__getitems__")
        is_plain = is_stock(dataset, ChunkedDataset, *methods) and dataset.transform is None
        if not (is_plain and isinstance(reader, WindowReader)):
            raise _NotArraysError
        places = list(reader.locate(dataset, rows))
        if sum(len(inner) for _, inner, _ in places) < len(rows):
            raise _NotArraysError
        if len(places) == 1:
            return tuple([self._pick(column, places[0][1], where) for column in places[0][0]])
        where = np.arange(len(rows)) if where is None else where
        return _merge(
            [
                tuple([self._pick(column, inner, where[found]) for column in columns])
                for columns, inner, found in places
            ]
        )

    def _pick_across(self, dataset: Any, rows: Indices, where: Indices) -> Any:
        ends = dataset.cumulative_sizes
        if (lowest := rows.min()) < -ends[-1]:
            raise _NotArraysError
        if lowest < 0:
            rows = np.where(rows < 0, rows + ends[-1], rows)
        numbers = np.searchsorted(ends, rows, side="right")
        picks = []
        for number in np.unique(numbers).tolist():
            inside, start = numbers == number, ends[number - 1] if number else 0
            picks.append(self._pick(dataset.datasets[number], rows[inside] - start, where[inside]))
        return _merge(picks)

    def _fill(self, pick: Any, count: int) -> Any:
        if type(pick) is _Pick:
            return pick.wrap(_take(pick.sources, count))
        if self._collator.leaf_rule(type(pick)):
            raise _NotArraysError
        if type(pick) is dict:
            return {key: self._fill(field, count) for key, field in pick.items()}
        return self._collator.tuple_type([self._fill(field, count) for field in pick])


def _merge(picks: list[Any]) -> Any:
    first = picks[0]
    if any(type(pick) is not type(first) or _layout(pick) != _layout(first) for pick in picks):
        raise _NotArraysError
    if type(first) is _Pick:
        return first._replace(sources=[source for pick in picks for source in pick.sources])
    if type(first) is dict:
        return {key: _merge([pick[key] for pick in picks]) for key in first}
    return tuple(_merge(list(fields)) for fields in zip(*picks, strict=True))


def _layout(pick: Any) -> Any:
    if type(pick) is _Pick:
        return pick.signature
    return list(pick) if type(pick) is dict else len(pick)


def _take(sources: list[tuple[np.ndarray, Indices, Indices | None]], count: int) -> np.ndarray:
    array, rows, where = sources[0]
    # `take` would first copy the whole of any other array.
    direct = where is None and array.flags.c_contiguous and array.flags.aligned
    if direct and array.nbytes * count < arena.LARGE * len(array):
        return array.take(rows, axis=0)
    out = arena.empty((count, *array.shape[1:]), array.dtype)
    if direct and -len(array) <= rows.min() and rows.max() < len(array):
        return array.take(rows, axis=0, out=out, mode="wrap")  # the checking mode buffers `out`
    for array, rows, where in sources:
        out[... if where is None else where] = array[rows]
    return out
