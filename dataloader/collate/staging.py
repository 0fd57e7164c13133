"""Copying each large array into its batch as soon as it is made, while it is still in cache.

The sample then holds a `Row` in its place, so the allocator can reuse the same warm memory for
the next sample, and collating finds the stack ready.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from shm import Tensor, arena

Staging = Callable[[Any], Any]


class Rules(Protocol):
    def leaf_rule(self, kind: type) -> object: ...
    def split(self, leaf: Any) -> tuple[np.ndarray, Callable[[np.ndarray], Any]] | None: ...


class Row:
    __slots__ = ("position", "stack")

    def __init__(self, stack: "_Stack", position: int) -> None:
        self.stack, self.position = stack, position


class _Stack:
    def __init__(self, rules: Rules, model: Any, parts: tuple[np.ndarray, Any], rows: int) -> None:
        array, self._wrap = parts
        # A sample may be of another library than its batch: the drop-in makes tensors of arrays.
        self._restore: Callable[[np.ndarray], Any] = self._wrap
        if isinstance(model, np.ndarray | Tensor):
            self._restore = Tensor.adopt if isinstance(model, Tensor) else np.asarray
        self._rules = rules
        self._signature = type(model), model.dtype, model.shape
        self._rows = arena.empty((rows, *array.shape), array.dtype)
        self._filled = 0

    def add(self, leaf: Any) -> Any:
        parts = self._rules.split(leaf)
        if parts is None or (type(leaf), leaf.dtype, leaf.shape) != self._signature:
            return leaf
        self._rows[self._filled] = parts[0]
        self._filled += 1
        return Row(self, self._filled - 1)

    def finish(self, column: Sequence[Any], collate: Callable[[list[Any]], Any]) -> Any:
        if self._filled == len(column):
            return self._wrap(self._rows[: self._filled])
        # Some sample differs, so the usual rule has to promote or to explain.
        return collate(
            [self._restore(self._rows[v.position]) if type(v) is Row else v for v in column]
        )


def _plan(rules: Rules, sample: Any, rows: int) -> Staging | None:
    """What stages samples that are shaped like `sample`, if it has large arrays."""
    kind = type(sample)
    if kind is not tuple and kind is not list and kind is not dict:
        if (parts := rules.split(sample)) is None or parts[0].nbytes < arena.LARGE:
            return None
        return _Stack(rules, sample, parts, rows).add
    if rules.leaf_rule(kind) or (length := len(sample)) > 1000:
        return None
    fields = sample.items() if kind is dict else enumerate(sample)
    stages = [(key, stage) for key, value in fields if (stage := _plan(rules, value, rows))]

    def stage_fields(other: Any) -> Any:
        if type(other) is not kind or len(other) != length:
            return other
        staged = dict(other) if kind is dict else list(other)
        for key, stage in stages:
            if kind is not dict or key in staged:
                staged[key] = stage(staged[key])
        return tuple(staged) if kind is tuple else staged

    return stage_fields if stages else None


class Stager:
    """Collects a batch's samples, and stages them if the first has large arrays."""

    def __init__(self, rules: Rules, count: int) -> None:
        self.samples: list[Any] = []
        self.useful = False
        self._rules, self._count = rules, count
        self._stage: Staging | None = None

    def append(self, sample: Any) -> None:
        if not self.samples:
            self._stage = _plan(self._rules, sample, self._count)
            self.useful = self._stage is not None
        self.samples.append(self._stage(sample) if self._stage else sample)
