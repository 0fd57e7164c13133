"""Carrying what `set_epoch` did in the parent over to persistent workers."""

import contextlib
import itertools
import pickle
from typing import Any

import cloudpickle
import numpy as np

from dataloader.seeding.generators import generator_types
from dataloader.seeding.inspection import attributes

_SCALARS = int, float, str, bytes, range, type(None), np.generic
_PROBES = 64


def call_set_epoch(target: Any, epoch: int, seen: set[int]) -> None:
    """Pass an epoch to `target`, or to what it wraps if it takes none itself."""
    if target is None or id(target) in seen:
        return
    seen.add(id(target))
    if callable(set_epoch := getattr(type(target), "set_epoch", None)):
        set_epoch(target, epoch)
        return
    fields = attributes(target)
    parts = fields.get("datasets", ())
    parts = list(parts.values()) if isinstance(parts, dict) else parts
    wrapped = [fields.get(name) for name in ("sampler", "batch_sampler", "dataset")]
    for part in [*wrapped, *(parts if isinstance(parts, list | tuple) else ())]:
        call_set_epoch(part, epoch, seen)


def _summary(value: Any, depth: int = 0) -> Any:
    """Cheap to make, and different if `value` is replaced or shuffled. None if it is not plain."""
    if isinstance(value, _SCALARS):
        return [repr(value)]
    if isinstance(value, generator_types()):
        return [id(value)]
    if hasattr(type(value), "__array__") and getattr(value, "ndim", None) is not None:
        with contextlib.suppress(Exception):
            array = np.asarray(value)
            probes = array.flat[:: max(array.size // _PROBES, 1)]
            return [id(value), array.shape, probes.tobytes()]
    if type(value) not in (list, tuple, dict) or depth > 2:
        return None
    step = max(len(value) // _PROBES, 1)
    items = list(itertools.islice(value.items(), _PROBES)) if type(value) is dict else value[::step]
    parts = [_summary(item, depth + 1) for item in items]
    return None if None in parts else [id(value) * (not depth), len(value), parts]


class EpochSync:
    """Watches the plain attributes of the parts of a dataset that have a `set_epoch`."""

    def __init__(self, parts: dict[str, Any], shares_memory: bool) -> None:
        self._parts, self._shares_memory = parts, shares_memory
        self._last = self._take()

    def _take(self) -> dict[tuple[str, str], tuple[Any, Any]]:
        # The values are kept so that their ids stay taken.
        return {
            (path, name): (value, _summary(value))
            for path, part in self._parts.items()
            for name, value in attributes(part).items()
            if not (self._shares_memory and hasattr(type(value), "is_shared") and value.is_shared())
        }

    def changes(self, announce: int | None) -> bytes:
        """For `apply`. `announce` is an epoch that the user has given to the loader."""
        before, self._last = self._last, self._take()
        changed = {
            key: value
            for key, (value, summary) in self._last.items()
            if summary is not None and summary != before.get(key, (None, None))[1]
        }
        return cloudpickle.dumps((announce, changed))  # type: ignore[no-any-return]


def apply(changes: bytes, dataset: Any, parts: dict[str, Any]) -> bool:
    """In a worker. True if there was anything to do."""
    announce, changed = pickle.loads(changes)
    if announce is not None:
        call_set_epoch(dataset, announce, set())
    for (path, name), value in changed.items():
        if path in parts:
            object.__setattr__(parts[path], name, value)
    return announce is not None or bool(changed)
