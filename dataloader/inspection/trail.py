"""Telling whether two runs of samples are the same, although their noise may differ."""

import dataclasses
import enum
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataloader.inspection.digest import Digest, digest, digest_column
from dataloader.inspection.objects import attributes, pickles_plainly

_FIELDS = 32  # any more count as one
_NAMES = str, int, np.integer, os.PathLike
_TICKS = 1, 1e3, 1e6, 1e9
_LONGEST_SEQUENCE = 100_000  # of one that is no list, and so may have to fetch each item


SavedMark = tuple[int, tuple[tuple[Any, ...], ...]]


class Kind(enum.IntEnum):
    """The higher, the less likely it is that a field is noise."""

    FLOATS = 0
    OTHER = 1
    NAMES = 2
    """Whole numbers, strings or paths."""


class Field(NamedTuple):
    checksum: Digest
    varies: bool
    kind: int


class Mark(NamedTuple):
    """A checksum for each field of the first `length` items."""

    length: int
    fields: tuple[Field, ...]

    @classmethod
    def load(cls, saved: Sequence[Any]) -> "Mark":
        length, fields = saved
        return cls(length, tuple(Field(*field) for field in fields))

    def save(self) -> SavedMark:
        return self.length, tuple(map(tuple, self.fields))

    def is_identical(self, other: "Mark") -> bool:
        return self == other and all(field.checksum is not None for field in self.fields)

    def agrees(self, other: "Mark", *, strict: bool = False) -> bool | None:
        """Whether a field that best tells items apart is equal. None if that cannot be read.

        With `strict`, all varying fields that hold names have to be equal too.
        """
        if (self.length, len(self.fields)) != (other.length, len(other.fields)):
            return False
        pairs = list(zip(self.fields, other.fields, strict=True))
        known = [(a, b) for a, b in pairs if a.checksum is not None and b.checksum is not None]
        if strict and any(
            a.kind == Kind.NAMES and a.varies and a.checksum != b.checksum for a, b in known
        ):
            return False
        if telling := [(a, b) for a, b in known if a.varies or b.varies]:
            best = max(a.kind for a, _ in telling)
            return any(a.checksum == b.checksum for a, b in telling if a.kind == best)
        if len(known) < len(pairs):
            return None
        return not known or any(a == b for a, b in known)

    def varies(self) -> bool:
        return any(field.varies for field in self.fields)


class Trail:
    """Follows a run of items. Each is read when it is added, since its buffer may be reused."""

    def __init__(self, items: Iterable[object] = ()) -> None:
        self.length = 0
        self._sums: list[Digest] = []
        self._constants: list[Digest] = []  # None once the field has varied
        self._kinds: list[int] = []
        for item in items:
            self.add(item)

    def add(self, item: object) -> None:
        self.length += 1
        sums, constants = self._sums, self._constants
        for at, field in enumerate(fields_of(item)):
            if at == len(sums):
                sums.append(checksum := digest(field))
                constants.append(checksum)
                self._kinds.append(int(_kind_of(field)))
            elif (running := sums[at]) is not None:
                sums[at] = _chain(running, checksum := digest(field))
                if checksum != constants[at]:
                    constants[at] = None

    def add_batch(self, items: Sequence[object]) -> None:
        """Several times as fast as `add`. Its checksums compare only with those of like batches."""
        if not self.length and items:
            self.add(items[0])
            items = items[1:]
        self.length += len(items)
        kinds = set(map(type, items))
        split: Any = dict.values if kinds == {dict} else tuple if kinds == {tuple} else fields_of
        is_wide = split is not fields_of and len(self._sums) > _FIELDS
        columns = itertools.zip_longest(*map(fields_of if is_wide else split, items))
        for at, column in enumerate(columns):
            if at == len(self._sums):  # the first item lacked it
                self._sums.append(0)
                self._constants.append(None)
                self._kinds.append(int(_kind_of(next((v for v in column if v is not None), None))))
            if (running := self._sums[at]) is not None:
                self._sums[at] = _chain(running, checksum := digest_column(column))
                if (constant := self._constants[at]) is not None and not (
                    digest(column[0]) == constant
                    and digest_column(column[:1] * len(column)) == checksum
                ):
                    self._constants[at] = None
        # Only the fields that best tell items apart are compared, so the others need no reading.
        fields = zip(self._sums, self._constants, self._kinds, strict=True)
        if any(total is not None and one is None and k == Kind.NAMES for total, one, k in fields):
            named = zip(self._sums, self._kinds, strict=True)
            self._sums = [total if kind == Kind.NAMES else None for total, kind in named]

    def mark(self) -> Mark:
        columns = zip(self._sums, self._constants, self._kinds, strict=True)
        fields = (Field(total, constant is None, kind) for total, constant, kind in columns)
        return Mark(self.length, tuple(fields))


def _chain(running: int, checksum: Digest) -> Digest:
    return None if checksum is None else (running * 1_000_003 + checksum) % 2**32


def _kind_of(value: object) -> Kind:
    if (
        type(value) is int
        and 0 < value < 2**64
        and any(abs(value / unit - time.time()) < 3600 for unit in _TICKS)
    ):
        return Kind.FLOATS  # the time
    if isinstance(value, _NAMES):
        return Kind.NAMES
    is_float = isinstance(value, float) or "float" in str(getattr(value, "dtype", ""))
    return Kind.FLOATS if is_float else Kind.OTHER


def fields_of(item: Any) -> Sequence[object]:
    split = _splitter(type(item))  # type: ignore[arg-type]
    if split is None:
        return (item,)
    fields = split(item)
    return fields if len(fields) <= _FIELDS else (*fields[:_FIELDS], fields[_FIELDS:])


@functools.lru_cache(maxsize=256)
def _splitter(kind: type) -> Callable[[Any], tuple[object, ...]] | None:
    if issubclass(kind, tuple):
        return tuple
    if issubclass(kind, Mapping):
        return lambda mapping: tuple(mapping.values())
    if dataclasses.is_dataclass(kind) or pickles_plainly(kind):
        return lambda record: tuple(attributes(record).values()) or (record,)
    return None


def describe_sequence(items: Any) -> str:
    """Tells a list of indices or shards from any other, but not from itself in another folder."""
    length = len(items)
    if not isinstance(items, list | tuple | range) and not hasattr(items, "dtype"):
        items = [items[at] for at in range(0, length, length // _LONGEST_SEQUENCE + 1)]
    if isinstance(items, list | tuple) and length and isinstance(items[0], str | os.PathLike):
        items = _shortest_names(items)
    if (checksum := digest(items)) is None and isinstance(items, list | tuple):
        checksum = digest(list(map(digest, items)))
    return f"{length} items with checksum {checksum or 0:08x}"


def _shortest_names(paths: Sequence[Any]) -> list[Any]:
    """Each path with just enough of its folders to tell them all apart."""
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        return list(paths)
    whole = list(map(str, paths))
    distinct = len(set(whole))
    for depth in itertools.count(1):
        names = ["/".join(path.rsplit("/", depth)[-depth:]) for path in whole]
        if len(set(names)) == distinct:
            break
    return names
