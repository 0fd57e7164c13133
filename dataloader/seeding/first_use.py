"""Catching a dataset that shuffles itself on first use, and so differently in each worker."""

import contextlib
import hashlib
from typing import Any

from dataloader.seeding.inspection import attributes
from dataloader.seeding.search import Survey


class OrderWatch:
    """Made before a worker's first batch."""

    def __init__(self, found: Survey) -> None:
        self._before = [
            (path, part, attributes(part)) for path, part in found.indexed_parts.items()
        ]

    def new_orders(self) -> dict[str, tuple[str, str]]:
        """Hashes of the items and of the order of each new attribute with an item per sample."""
        orders = {}
        for path, part, before in self._before:
            for name, value in attributes(part).items():
                if value is not before.get(name) and not isinstance(
                    value, dict | set | str | bytes
                ):
                    with contextlib.suppress(Exception):  # no sequence, or not of sortable items
                        if len(value) == len(part):
                            orders[f"{path}.{name}"] = _hashes(value)
        return orders


def _hashes(sequence: Any) -> tuple[str, str]:
    if getattr(sequence, "ndim", 1) != 1:
        raise TypeError("samples, not an order")
    items = list(sequence) if isinstance(sequence, list | tuple) else sequence.tolist()
    if len(set(items)) * 2 < len(items):
        raise TypeError("mostly one value: a cache, or flags for what this worker has read")
    texts = repr(sorted(items)), repr(items)
    unordered, ordered = (hashlib.blake2b(text.encode()).hexdigest() for text in texts)
    # Distinct small ints are indices, even where each worker has picked other ones.
    indices = type(items[0]) is int and len(set(items)) == len(items) > max(items) / 100
    return "indices" if indices else unordered, ordered


def check_orders(seen: dict[str, tuple[str, str]], new: dict[str, tuple[str, str]]) -> None:
    """In the parent: compare one worker's orders with those of the others."""
    for path, (items, order) in new.items():
        other_items, other_order = seen.setdefault(path, (items, order))
        if items == other_items and order != other_order:
            raise RuntimeError(
                f"{path} is made on first use, and differs between workers or from before the "
                "checkpoint, so samples would be lost and repeated. Make the order in __init__, "
                "or draw it from a generator that is wrapped in dataloader.keep_state()."
            )
