"""Collation with torch's results. Common leaves take a short cut; the rest go to torch's rules."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dataloader.collate.leaves import split_array, stack_arrays
from dataloader.collate.promotion import common_dtype, same_dtype
from dataloader.collate.walker import Collator, Column, Rule, Wrap, check_shapes
from dataloader.torch.private import collate as stock
from dataloader.torch.tensors import rebuild
from dataloader.torch.tensors import split_tensor as split_tensor
from shm import Tensor, arena

_RULES = stock.default_collate_fn_map


def stack_tensors(column: Column, *, collate_fn_map: Any = None) -> Any:
    first = column[0]
    if first.layout is not torch.strided or first.is_nested:
        return stock.collate_tensor_fn(column)
    try:
        if first.nbytes * len(column) < arena.LARGE or (parts := split_tensor(first)) is None:
            return torch.stack(column)
        if len({(type(t), t.dtype, t.shape, t.requires_grad) for t in column}) > 1:
            return torch.stack(column)
        array, wrap = parts
        return torch.stack(column, out=wrap(arena.empty((len(column), *array.shape), array.dtype)))
    except (RuntimeError, TypeError, AttributeError):
        check_shapes(column)
        raise


def stack_without_rounding(column: Column) -> Any:
    """For the plain loader. Where torch's promotion would change an integer, NumPy's takes over."""
    if same_dtype(column) or not all(isinstance(tensor, torch.Tensor) for tensor in column):
        return stack_tensors(column)
    integers = [t for t in column if not (t.is_floating_point() or t.is_complex())]
    with contextlib.suppress(RuntimeError):  # torch does not promote uint16 and wider
        dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in column})
        if all(torch.equal(t.to(dtype.to_real()).to(t.dtype), t) for t in integers):
            return stack_tensors(column)
    arrays = [(t.double() if t.is_floating_point() else t).numpy(force=True) for t in column]
    dtype = torch.from_numpy(np.empty(0, common_dtype(arrays))).dtype
    return stack_tensors([tensor.to(dtype) for tensor in column])


def _stack_arrays(column: Column, *, collate_fn_map: Any = None) -> Any:
    rules = _RULES if collate_fn_map is None else collate_fn_map
    plain = _is_stock(rules.get(torch.Tensor)) and split_array(column[0]) is not None
    if plain and same_dtype(column):  # torch promotes by rules of its own
        return torch.from_numpy(stack_arrays(column))
    check_shapes(column)
    return stock.collate_numpy_array_fn(column, collate_fn_map=rules)


def _numbers_rule(rule: Any, dtypes: set[np.dtype[Any]] | None) -> Callable[..., Any]:
    """A short cut for where NumPy arrives at one of `dtypes`, or where the types are all one."""

    def stack(column: Column, *, collate_fn_map: Any = None) -> Any:
        try:
            array = np.array(column)
        except (ValueError, RuntimeError):
            check_shapes(column)
            return rule(column)
        plain = array.dtype in dtypes if dtypes else len(set(map(type, column))) == 1
        return torch.from_numpy(array) if plain and array.dtype.kind in "biuf" else rule(column)

    return stack


_SHORT_CUTS = {
    stock.collate_tensor_fn: stack_tensors,
    stock.collate_numpy_array_fn: _stack_arrays,
    stock.collate_numpy_scalar_fn: _numbers_rule(stock.collate_numpy_scalar_fn, None),
    stock.collate_float_fn: _numbers_rule(stock.collate_float_fn, {np.dtype(float)}),
    stock.collate_int_fn: _numbers_rule(stock.collate_int_fn, {np.dtype(np.int64), np.dtype(bool)}),
}


def _short_cut(rule: Any) -> Any:
    return next((fast for slow, fast in _SHORT_CUTS.items() if rule is slow or rule is fast), None)


def _is_stock(rule: Any) -> bool:
    return rule is stack_tensors or rule is stock.collate_tensor_fn


def install_short_cuts() -> None:
    """In a worker: speed up torch's `default_collate` too, for users' functions that call it."""
    _RULES.update({kind: fast for kind, rule in _RULES.items() if (fast := _short_cut(rule))})
    torch.UntypedStorage._new_shared = staticmethod(_storage_for_batch)


def _storage_for_batch(size: int, *, device: Any = "cpu") -> torch.UntypedStorage:
    """MONAI and torch_geometric collate into this, as torch does, to save a copy when sending."""
    if size < arena.LARGE or torch.device(device).type != "cpu":
        return torch.UntypedStorage(size, device=device)
    return rebuild(arena.empty((size,), np.dtype(np.uint8))).untyped_storage()


def _entry(kind: type) -> Any:
    matches = (rule for base, rule in _RULES.items() if issubclass(kind, base))
    return _RULES[kind] if kind in _RULES else next(matches, None)


class TorchCollator(Collator):
    tuple_type = list
    ignores_extra_keys = True

    def __init__(self) -> None:
        super().__init__()
        self._seen_rules: dict[Any, Any] = {}
        self._customised = False

    def refresh(self) -> None:
        if self._seen_rules != _RULES:
            self._seen_rules = dict(_RULES)
            self.forget_rules()
            kinds = torch.Tensor, np.ndarray, np.memmap, *set(np.sctypeDict.values())
            numeric = [kind for kind in kinds if not issubclass(kind, np.flexible | np.datetime64)]
            self._customised = not all(_short_cut(_entry(kind)) for kind in numeric)

    def leaf_rule(self, kind: type) -> Rule | None:
        if (entry := _entry(kind)) is not None:
            return _short_cut(entry) or functools.partial(entry, collate_fn_map=_RULES)
        if issubclass(kind, Tensor):
            return lambda column: self.column([tensor.peek() for tensor in column])
        return None

    def convert_leaf(self, leaf: Any) -> Any:
        return (
            torch.from_numpy(leaf.numpy()) if type(leaf) is Tensor else stock.default_convert(leaf)
        )

    def split(self, leaf: Any) -> tuple[np.ndarray, Wrap] | None:
        if self._customised:
            return None
        array = split_array(leaf)
        return split_tensor(leaf) if array is None else (array, torch.from_numpy)


COLLATOR: Collator = TorchCollator()
TENSOR: type = torch.Tensor
from_numpy = torch.from_numpy


def is_default_collate(function: object) -> bool:
    return function is default_collate or function is stock.default_collate


def default_collate(batch: Column) -> Any:
    """What torch's `default_collate` returns, entries in its `default_collate_fn_map` included."""
    return COLLATOR(batch)


def default_convert(data: Any) -> Any:
    """What torch's `default_convert` returns: NumPy arrays and scalars become tensors."""
    return COLLATOR.convert(data)
