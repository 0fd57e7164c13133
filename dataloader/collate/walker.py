"""The walk over nested samples. What becomes of a leaf is a subclass's business."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np

from dataloader.collate.staging import Row
from dataloader.errors import CollateError, name_field
from dataloader.inspection.objects import attributes

Column = Sequence[Any]
"""One field's values, a sample each."""

Rule = Callable[[Column], Any]
Wrap = Callable[[np.ndarray], Any]


class NoRuleError(TypeError):
    """A field of a type that has no rule."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.field: list[Any] = []

    def __str__(self) -> str:
        return (
            f"cannot stack {name_field(self.field)}: there is no rule for {self.args[0]}.\n"
            "Return arrays, numbers, strings or containers of them, or register a rule."
        )


class Collator:
    """Collates containers field by field, and keeps their types."""

    tuple_type: type = tuple
    """What a plain tuple becomes."""
    ignores_extra_keys = False

    def __init__(self) -> None:
        self._rules: dict[type, Rule] = {}

    def leaf_rule(self, kind: type) -> Rule | None:
        """The rule for a type, if it is a leaf or the user has given it one."""
        raise NotImplementedError

    def convert_leaf(self, leaf: Any) -> Any:
        raise NotImplementedError

    def split(self, leaf: Any) -> tuple[np.ndarray, Wrap] | None:
        """For an array that is simply stacked: its values, and what makes a batch of a stack.

        This lets rows be copied into a batch without a visit to each sample.
        """
        raise NotImplementedError

    def refresh(self) -> None:
        """Catch up with rules that the user may have changed."""

    def forget_rules(self) -> None:
        self._rules.clear()

    def __call__(self, batch: Column) -> Any:
        if not len(batch):
            raise ValueError("cannot collate an empty batch")
        self.refresh()
        return self.column(batch)

    def column(self, column: Column) -> Any:
        kind = type(column[0])
        rule = self._rules.get(kind)
        if rule is None:
            rule = self._rules[kind] = self._find_rule(kind)
        return rule(column)

    def convert(self, sample: Any) -> Any:
        """What a sample becomes when there is no batching."""
        if isinstance(sample, Mapping):
            return _rebuild_mapping(sample, {key: self.convert(sample[key]) for key in sample})
        if isinstance(sample, Sequence) and not isinstance(sample, str | bytes):
            return self._rebuild_sequence(sample, [self.convert(item) for item in sample])
        if dataclasses.is_dataclass(type(sample)):
            fields = {name: self.convert(getattr(sample, name)) for name in _field_names(sample)}
            return _rebuild_record(sample, fields)
        return self.convert_leaf(sample)

    def _find_rule(self, kind: type) -> Rule:
        if kind is Row:
            return lambda column: column[0].stack.finish(column, self.column)
        if rule := self.leaf_rule(kind):
            return rule
        if issubclass(kind, Mapping):
            return self._mappings
        if issubclass(kind, Sequence):
            return self.sequences
        if dataclasses.is_dataclass(kind):
            return self._records
        raise NoRuleError(f"{kind.__module__}.{kind.__qualname__}")

    def field(self, key: Any, column: Column) -> Any:
        return self.column(column)

    def _fields(self, keys: Iterable[Any], columns: Iterable[Column]) -> dict[Any, Any]:
        collated = {}
        for key, column in zip(keys, columns, strict=True):
            try:
                collated[key] = self.field(key, column)
            except (CollateError, NoRuleError) as error:
                error.field.insert(0, key)
                raise
        return collated

    def _mappings(self, column: Column) -> Any:
        first = column[0]
        try:
            if not self.ignores_extra_keys and len(set(map(len, column))) > 1:
                raise KeyError
            columns = [[sample[key] for sample in column] for key in first]
        except (LookupError, TypeError):
            check_alike(column, _describe_keys, "Give every sample the same fields.")
            raise
        return _rebuild_mapping(first, self._fields(first, columns))

    def sequences(self, column: Column) -> Any:
        first = column[0]
        try:
            columns = list(zip(*column, strict=True))
        except (ValueError, TypeError):
            check_alike(column, _describe_length, PAD_ADVICE.format("lengths"))
            raise
        keys = getattr(first, "_fields", None) or range(len(columns))
        return self._rebuild_sequence(first, list(self._fields(keys, columns).values()))

    def _records(self, column: Column) -> Any:
        check_alike(column, describe_type, TYPE_ADVICE)
        names = _field_names(column[0])
        columns = [[getattr(sample, name) for sample in column] for name in names]
        return _rebuild_record(column[0], self._fields(names, columns))

    def _rebuild_sequence(self, model: Any, items: list[Any]) -> Any:
        kind = type(model)
        if kind is list:
            return items
        if isinstance(model, tuple):
            if hasattr(model, "_fields"):
                return kind(*items)
            if kind is tuple or self.tuple_type is not tuple:
                return self.tuple_type(items)
        try:
            if not isinstance(model, MutableSequence):
                return kind(items)
            clone = _clone(model)
            for position, item in enumerate(items):
                clone[position] = item
        except TypeError:
            return items
        return clone


def _clone(container: Any) -> Any:
    """A copy that keeps a subclass's attributes, and that can be filled without a write to it."""
    clone, inner = copy.copy(container), getattr(container, "__dict__", {})
    if inner is container:  # a dict whose keys are its attributes
        clone.__dict__ = clone
    elif not isinstance(container, dict | list):
        for name, wrapped in attributes(clone).items():  # slots too
            if isinstance(wrapped, dict | list | deque):
                object.__setattr__(clone, name, wrapped.copy())
    return clone


def _rebuild_mapping(model: Any, fields: dict[Any, Any]) -> Any:
    if type(model) is dict:
        return fields
    try:
        if not isinstance(model, MutableMapping):
            return type(model)(fields)
        clone = _clone(model)
        for key, value in fields.items():
            clone[key] = value
    except TypeError:
        return fields
    return clone


def _field_names(record: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(record)]


def _rebuild_record(model: Any, fields: dict[str, Any]) -> Any:
    clone = copy.copy(model)  # no __post_init__, which expects one sample
    for name, value in fields.items():
        object.__setattr__(clone, name, value)
    return clone


PAD_ADVICE = "Make the {} equal, or pad them with collate_fn=dataloader.pad_collate()."
TYPE_ADVICE = "Give the field the same type in every sample."


def check_alike(column: Column, describe: Callable[[Any], str], advice: str) -> None:
    """Raise for the first value whose description differs from the first's."""
    first = describe(column[0])
    for position, value in enumerate(column):
        if (other := describe(value)) != first:
            raise CollateError(first, position, other, advice) from None


def check_shapes(column: Column) -> None:
    check_alike(column, _describe_shape, PAD_ADVICE.format("shapes"))


def describe_type(value: Any) -> str:
    return f"type {type(value).__name__}"


def _describe_shape(value: Any) -> str:
    if isinstance(value, int | float | complex):
        return "shape ()"
    return f"shape {tuple(value.shape)}" if hasattr(value, "shape") else describe_type(value)


def _describe_keys(value: Any) -> str:
    return f"keys {sorted(value, key=repr)}" if isinstance(value, Mapping) else describe_type(value)


def _describe_length(value: Any) -> str:
    return f"length {len(value)}" if hasattr(value, "__len__") else describe_type(value)
