"""Collation for fields whose length varies."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dataloader.collate.leaves import NumpyCollator, torch_collate
from dataloader.collate.promotion import common_dtype, holds, to_array
from dataloader.collate.walker import Column, Rule, check_alike
from shm import arena


class Padded(NamedTuple):
    """A padded field: its `values`, and the `lengths` of each sample's first axis."""

    values: Any
    lengths: Any


class _PaddingCollator(NumpyCollator):
    def __init__(self, value: Any, fields: frozenset[Any] | None) -> None:
        super().__init__()
        self._value, self._only = value, fields
        self._plain = NumpyCollator()

    def __reduce__(self) -> tuple[Any, ...]:
        return _PaddingCollator, (self._value, self._only)

    def stock_rule(self, kind: type) -> Rule | None:
        rule = super().stock_rule(kind)
        if kind is list:
            return self._pad_lists
        return functools.partial(self._pad_arrays, rule) if rule and hasattr(kind, "ndim") else rule

    def field(self, key: Any, column: Column) -> Any:
        if self._only is None:
            return self.column(column)
        if key in self._only:
            return _PaddingCollator(self._value, None)(column)
        nested = self.leaf_rule(type(column[0])) is None
        return self.column(column) if nested else self._plain(column)

    def _pad_lists(self, column: Column) -> Any:
        innermost = next(filter(None, column), [0])
        while isinstance(innermost, list) and innermost:
            innermost = innermost[0]
        if not isinstance(innermost, numbers.Number | np.generic):
            return self.sequences(column)
        arrays = [to_array(items, position) for position, items in enumerate(column)]
        axes = max(array.ndim for array in arrays)
        return self._pad([a if len(a) else a.reshape((0,) * axes) for a in arrays], np.asarray)

    def _pad_arrays(self, stack: Rule, column: Column) -> Any:
        if not column[0].ndim:
            return stack(column)
        parts = [
            self.split(leaf) or (to_array(leaf, n), np.asarray) for n, leaf in enumerate(column)
        ]
        if parts[0][0].dtype.kind == "V":  # a type that NumPy lacks, such as bfloat16
            fill = self.split(column[0].new_full((), self._value))
            return self._pad([array for array, _ in parts], parts[0][1], fill and fill[0])
        return self._pad([array for array, _ in parts], parts[0][1])

    def _pad(self, arrays: list[Any], wrap: Callable[[Any], Any], fill: Any = None) -> Padded:
        check_alike(arrays, lambda array: f"{array.ndim} axes", "Padding cannot add axes.")
        # An empty list has no dtype of its own.
        model = next((array for array in arrays if array.size), arrays[0])
        dtype = common_dtype([a if a.size else np.empty(0, model.dtype) for a in arrays])
        shapes = np.array([array.shape for array in arrays])
        values = arena.empty((len(arrays), *shapes.max(axis=0).tolist()), dtype)
        if not holds(dtype, self._value):
            raise ValueError(
                f"cannot pad a field of {values.dtype} with {self._value!r}: "
                "choose another value, or leave the field out of `fields`"
            )
        values[...] = self._value if fill is None else fill
        for row, array in zip(values, arrays, strict=True):
            row[tuple(map(slice, array.shape))] = array
        padded, lengths = wrap(values), shapes[:, 0].copy()
        torch = torch_collate.get()
        if torch and isinstance(padded, torch.TENSOR):
            return Padded(padded, torch.from_numpy(lengths))
        return Padded(padded, lengths)


def pad_collate(value: Any = 0, fields: Any = None) -> Callable[[Column], Any]:
    """A `collate_fn` that pads arrays and lists of numbers with `value`, at the end of each axis.

    Each such field becomes a `Padded(values, lengths)`, also in a batch where the lengths happen
    to be equal. To pad only some, list their keys, names or positions in `fields`.
    """
    only = None if fields is None else frozenset([fields] if isinstance(fields, str) else fields)
    return _PaddingCollator(value, only)
