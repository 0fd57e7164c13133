"""Noticing what an indexed dataset makes on first use: generators, orders and cursors."""

import contextlib
import itertools
import operator
import random
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from dataloader.errors import DisagreementError
from dataloader.inspection.digest import digest
from dataloader.inspection.objects import attributes, defines
from dataloader.inspection.reach import Reach
from dataloader.seeding.generators import NUMPY_LOCK

OrderDigests = tuple[str, str]
"""Checksums of a sequence's items, and of their order."""

_MOST_WATCHED = 256
_MOST_RECORDS = 100_000  # items that are more than numbers and strings take microseconds each
_FALSE_ALARMS = 8
_CONTAINERS = dict, list, set, deque


class ChangeWatch:
    """Tells after each batch, in about a microsecond, whether a closer look is worthwhile."""

    def __init__(self, found: Reach) -> None:
        owners = {id(one): one for one in (*found.datasets().values(), *found.instances().values())}
        scopes = [s for s in map(_scope_of, owners.values()) if s is not None][:_MOST_WATCHED]
        slots = ((scope, name, value) for scope in scopes for name, value in scope.items())
        self._watch(list(itertools.islice(slots, _MOST_WATCHED)))
        self._sized: list[Any] = [*scopes, *(v for v in self._values if type(v) in _CONTAINERS)]
        self._lengths, self._scopes = list(map(len, self._sized)), len(scopes)
        self._census, self._alarms = _census(), 0
        self._at_first = [(scope, scope.copy()) for scope in scopes]
        self.keeps_state = any(map(_is_cursor, self._values))
        """Whether reading has changed the dataset, or may have."""

    def _watch(self, slots: list[tuple[dict[str, Any], str, Any]]) -> None:
        self._owners = [scope for scope, _, _ in slots]
        self._names = [name for _, name, _ in slots]
        self._values = [value for _, _, value in slots]

    def has_new_generators(self) -> bool:
        """Whether there may be, wherever they are kept."""
        if (census := _census()) == self._census or self._alarms == _FALSE_ALARMS:
            return False
        self._census, self._alarms = census, self._alarms + 1
        return True

    def has_new_data(self) -> bool:
        """Whether an attribute that held none has been given a list, an array or the like."""
        scopes, self._at_first = self._at_first, [(now, now.copy()) for now, _ in self._at_first]
        pairs = ((value, then.get(name)) for now, then in scopes for name, value in now.items())
        return any(_is_data(value) and not _is_data(before) for value, before in pairs)

    def has_changed(self) -> bool:
        """Whether an attribute has changed for the first time, so a counter shows only once."""
        same = map(operator.is_, map(dict.get, self._owners, self._names), self._values)
        if all(same) and list(map(len, self._sized)) == self._lengths:
            return False
        slots = zip(self._owners, self._names, self._values, strict=True)
        self._watch(
            [(scope, name, value) for scope, name, value in slots if scope.get(name) is value]
        )
        sized = enumerate(zip(self._sized, self._lengths, strict=True))
        self._sized = [one for n, (one, length) in sized if n < self._scopes or len(one) == length]
        self._lengths, self.keeps_state = list(map(len, self._sized)), True
        return True


def _census() -> int:
    """Each `Random` refers to its class, and each of NumPy's generators has a lock that does."""
    return sys.getrefcount(random.Random) + sys.getrefcount(NUMPY_LOCK)


def _scope_of(owner: object) -> dict[str, Any] | None:
    with contextlib.suppress(Exception):
        if type(scope := object.__getattribute__(owner, "__dict__")) is dict:
            return scope
    return None


def _is_data(value: Any) -> bool:
    is_filled = type(value) in (tuple, *_CONTAINERS) and len(value) > 0
    return is_filled or defines(type(value), "__dlpack__")


def _is_cursor(value: object) -> bool:
    kind = type(value)
    return defines(kind, "__next__") and not defines(kind, "seek")


def describe_order(items: list[Any]) -> OrderDigests:
    checksums = items if type(items[0]) in (int, str) else list(map(digest, items))
    return str(digest(sorted(checksums))), str(digest(checksums))


class OrderWatch:
    """Catches a dataset that shuffles itself on first use, and so differently in each worker."""

    def __init__(self, found: Reach, describe: Callable[[list[Any]], OrderDigests]) -> None:
        self._describe = describe
        self._parts = found.datasets()
        self._before = {path: attributes(part) for path, part in self._parts.items()}
        self._used: set[str] = set()

    def new_orders(self) -> dict[str, OrderDigests]:
        """Of each new attribute that has an item for each sample."""
        orders = {}
        for path, part in self._parts.items():
            before, now = self._before[path], attributes(part)
            for name, value in now.items():
                # A part that replaces its order while it is in use does that on purpose.
                is_first = path not in self._used or before.get(name) is None
                if value is not before.get(name) and is_first:
                    with contextlib.suppress(Exception):  # no sequence, or not of sortable items
                        is_ordered = not isinstance(value, dict | set | str | bytes)
                        if is_ordered and len(value) == len(part):
                            orders[f"{path}.{name}"] = self._order_of(value)
            if any(value is not before.get(name) for name, value in now.items()):
                self._used.add(path)
            self._before[path] = now
        return orders

    def _order_of(self, sequence: Any) -> OrderDigests:
        if getattr(sequence, "ndim", 1) != 1 or getattr(sequence[0], "ndim", 0):
            raise TypeError("samples, not an order")
        items = list(sequence) if isinstance(sequence, list | tuple) else sequence.tolist()
        if type(items[0]).__hash__ is None and len(items) > _MOST_RECORDS:
            raise TypeError("too many to compare")
        distinct = len(set(items if type(items[0]) in (int, str) else map(digest, items)))
        if distinct * 2 < len(items):
            raise TypeError("mostly one value: a cache, or flags for what this worker has read")
        unordered, ordered = self._describe(items)
        # Distinct small ints are indices, even where each worker has picked other ones.
        indices = type(items[0]) is int and distinct == len(items) > max(items) / 100
        return "indices" if indices else unordered, ordered


def check_orders(seen: dict[str, OrderDigests], new: dict[str, OrderDigests]) -> None:
    """In the parent: compare one worker's orders with those of the others."""
    for path, (items, order) in new.items():
        other_items, other_order = seen.setdefault(path, (items, order))
        if items == other_items and order != other_order:
            raise DisagreementError(
                f"{path} is made on first use, and differs between workers or from before the "
                "checkpoint, so samples would be lost and repeated. Make the order in __init__, "
                "or draw it from a generator of the dataset's own that is wrapped in "
                "dataloader.keep_state(). If it is meant to differ, reseed=False switches this "
                "check off."
            )
