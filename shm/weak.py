"""Weak containers that run no Python code when a member dies.

Those of `weakref` do, and Python swallows a Ctrl-C that arrives there.
"""

import functools
import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Iterator
from typing import Generic, TypeVar

K = TypeVar("K")
T = TypeVar("T")


class WeakValues(Generic[K, T]):
    def __init__(self) -> None:
        self._references: dict[K, weakref.ref[T]] = {}

    def __setitem__(self, key: K, value: T) -> None:
        remove = functools.partial(next, map(_remove_dead_weakref, [self._references], [key]))
        self._references[key] = weakref.ref(value, remove)

    def get(self, key: K) -> T | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def __getitem__(self, key: K) -> T:
        if (value := self.get(key)) is None:
            raise KeyError(key)
        return value

    def discard(self, key: K) -> None:
        self._references.pop(key, None)

    def values(self) -> list[T]:
        values = [reference() for reference in self._references.copy().values()]
        return [value for value in values if value is not None]

    def __len__(self) -> int:
        return len(self._references)

    def clear(self) -> None:
        self._references.clear()


class WeakList(WeakValues[int, T]):
    """Holds each member once, in the order in which they were added."""

    def add(self, member: T) -> None:
        self[id(member)] = member

    def __contains__(self, member: object) -> bool:
        return self.get(id(member)) is member

    def __iter__(self) -> Iterator[T]:
        return iter(self.values())
