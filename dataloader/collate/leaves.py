"""The plain loader's collation: arrays keep their type, and numbers become NumPy arrays."""

import numbers
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from dataloader.bridge import TorchSlot
from dataloader.collate.promotion import common_dtype, same_dtype, to_array
from dataloader.collate.walker import (
    TYPE_ADVICE,
    Collator,
    Column,
    Rule,
    Wrap,
    check_alike,
    check_shapes,
    describe_type,
)
from dataloader.errors import RoundingError
from shm import Tensor, arena

_ROW_BY_ROW = 2048  # bytes a sample; below, `np.array` and a later copy to a block are faster
T = TypeVar("T")


class TorchCollate(Protocol):
    TENSOR: type
    COLLATOR: Collator

    def is_default_collate(self, function: object) -> bool: ...
    def split_tensor(self, leaf: object) -> tuple[np.ndarray, Wrap] | None: ...
    def stack_without_rounding(self, column: Column) -> object: ...
    def from_numpy(self, array: np.ndarray) -> object: ...


torch_collate: TorchSlot[TorchCollate] = TorchSlot()


def stack_arrays(column: Column) -> np.ndarray:
    """`np.stack`, straight into shared memory when that pays."""
    first = column[0]
    try:
        if first.nbytes < _ROW_BY_ROW or first.nbytes * len(column) < arena.LARGE:
            stacked = to_array(list(column))
            if stacked.dtype.hasobject and not first.dtype.hasobject:
                check_alike(column, describe_type, TYPE_ADVICE)
            return stacked
        if same_dtype(column):
            dtype = np.result_type(first.dtype)
        else:
            column = [to_array(array, position) for position, array in enumerate(column)]
            dtype = common_dtype(column)
        out = arena.empty((len(column), *first.shape), dtype)
        return np.stack(column, out=out, casting="unsafe")
    except RoundingError:
        raise
    except ValueError:
        check_shapes(column)
        raise


def _stack_numbers(column: Column) -> np.ndarray:
    try:
        stacked = to_array(list(column))
    except ValueError:
        check_shapes(column)
        raise
    if stacked.dtype.kind in "OUS":  # else None or a string would pass unnoticed
        check_alike(column, _describe_number, TYPE_ADVICE)
    return stacked


def _describe_number(value: Any) -> str:
    return "a number" if isinstance(value, numbers.Number | np.generic) else describe_type(value)


def _stack_tensors(column: Column) -> Tensor:
    return Tensor.adopt(stack_arrays([t.peek() if isinstance(t, Tensor) else t for t in column]))


def _stack_masked(column: Column) -> Any:
    check_shapes(column)
    if not same_dtype(column):
        dtype = common_dtype([np.ma.compressed(array) for array in column])
        column = [np.ma.asarray(array).astype(dtype) for array in column]
    return np.ma.stack(column)


def _stack_foreign(column: Column) -> np.ndarray:
    return stack_arrays([np.asarray(array) for array in column])


def split_array(leaf: Any) -> np.ndarray | None:
    """The values of a plain numeric array of NumPy or shm."""
    if type(leaf) is Tensor:
        leaf = leaf.peek()
    elif type(leaf) is not np.ndarray and type(leaf) is not np.memmap:
        return None
    return np.asarray(leaf) if leaf.dtype.kind in "biufc" and leaf.dtype.isnative else None


user_rules: dict[type, Rule] = {}


class NumpyCollator(Collator):
    def __init__(self) -> None:
        super().__init__()
        self._seen_rules: dict[type, Rule] = {}

    def refresh(self) -> None:
        if self._seen_rules != user_rules:
            self._seen_rules = dict(user_rules)
            self.forget_rules()

    def leaf_rule(self, kind: type) -> Rule | None:
        return _user_rule(kind) or self.stock_rule(kind)

    def stock_rule(self, kind: type) -> Rule | None:
        if issubclass(kind, str | bytes):
            return list
        if issubclass(kind, int | float | complex | np.generic):
            return _stack_numbers
        if issubclass(kind, np.ndarray):
            return _stack_masked if hasattr(kind, "mask") else stack_arrays
        if issubclass(kind, Tensor):
            return _stack_tensors
        if (torch := torch_collate.get()) and issubclass(kind, torch.TENSOR):
            rule: Rule = torch.stack_without_rounding
            return rule
        return _stack_foreign if hasattr(kind, "__array__") and hasattr(kind, "dtype") else None

    def convert_leaf(self, leaf: Any) -> Any:
        return leaf

    def split(self, leaf: Any) -> tuple[np.ndarray, Wrap] | None:
        if (array := split_array(leaf)) is not None:
            kinds = type(leaf), np.ndarray, array.dtype.type
            if user_rules and any(map(_user_rule, kinds)):
                return None
            return array, Tensor.adopt if type(leaf) is Tensor else np.asarray
        torch = torch_collate.get()
        return torch.split_tensor(leaf) if torch and not _user_rule(type(leaf)) else None


def _user_rule(kind: type) -> Rule | None:
    if not user_rules:
        return None
    bases = [base for base in kind.__mro__ if base in user_rules]
    bases += [base for base in user_rules if issubclass(kind, base)]  # abstract ones
    return user_rules[bases[0]] if bases else None


NUMPY = NumpyCollator()


def default_collate(batch: Column) -> Any:
    """Stack a list of samples, field by field, along a new first axis.

    Containers keep their type, and so do arrays. Numbers become NumPy arrays and strings lists.
    Mixed dtypes promote as in `np.stack`, but an integer is never rounded: it gets a dtype that
    holds it, or raises `CollateError`.
    """
    return NUMPY(batch)


def default_convert(sample: Any) -> Any:
    """Rebuild a sample's containers and leave its values alone. Used with `batch_size=None`."""
    return NUMPY.convert(sample)


def register_collate(kind: type[T], rule: Callable[[list[T]], Any]) -> None:
    """Make `default_collate` call `rule(values)` for each field of type `kind` or a subclass."""
    if not isinstance(kind, type) or not callable(rule):
        raise TypeError(f"register_collate takes a type and a function, not {kind!r} and {rule!r}")
    user_rules[kind] = _ListRule(rule)


class _ListRule:
    def __init__(self, rule: Callable[[list[Any]], Any]) -> None:
        self.rule = rule

    def __call__(self, column: Column) -> Any:
        return self.rule(list(column))
