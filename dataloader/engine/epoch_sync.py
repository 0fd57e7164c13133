"""Carrying what `set_epoch` did in the parent over to persistent workers."""

import contextlib
import itertools
import pickle
import zlib
from typing import Any

import cloudpickle
import numpy as np

from dataloader.seeding.catalog import held_in
from dataloader.seeding.generators import Handle
from dataloader.seeding.inspection import attributes
from dataloader.seeding.search import Survey, survey

_SCALARS = int, float, str, bytes, range, type(None), np.generic
_ITEMS, _BYTES = 1000, 1 << 24  # of anything longer, only so much is compared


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


def _parts(dataset: Any, found: Survey) -> tuple[dict[str, Any], dict[str, Handle]]:
    """The objects that have a `set_epoch` or that one of those holds, and their generators."""
    if not found.epoch_parts:
        return {}, {}
    below, now = (
        tuple(f"{p}." for p in found.epoch_parts),
        survey({"dataset": dataset}, shallow=True),
    )
    parts = {path: one for path, one in now.instances.items() if path.startswith(below)}
    held = held_in(now.generators, origin=False)
    return found.epoch_parts | parts, {h.path: h.handle for h in held if h.path.startswith(below)}


def _summary(value: Any, depth: int = 0) -> Any:
    """Cheap to make, and different if `value` is replaced or changed."""
    if isinstance(value, _SCALARS):
        return repr(value)
    if type(value) in (list, tuple, dict, set) and depth < 2:
        count = _ITEMS if not depth else 8
        items = value.items() if type(value) is dict else value
        some = itertools.islice(items, 0, None, len(value) // count + 1)
        return len(value), [_summary(item, depth + 1) for item in some]
    if hasattr(type(value), "__array__") and hasattr(value, "ndim") and not depth:
        with contextlib.suppress(Exception):
            array = np.asarray(value)
            step = 1 if array.nbytes <= _BYTES else array.size // _ITEMS + 1
            data = array.tobytes() if step == 1 else array.flat[::step].tobytes()
            return id(value), array.shape, zlib.crc32(data)
    return id(value)


class EpochSync:
    def __init__(self, dataset: Any, found: Survey, shares_memory: bool) -> None:
        self._dataset, self._found, self._shares_memory = dataset, found, shares_memory
        self._values, self._states = self._take()

    def _take(self) -> tuple[dict[tuple[str, str], tuple[Any, Any]], dict[str, Any]]:
        parts, generators = _parts(self._dataset, self._found)
        values = {
            (path, name): (_summary(value), value)  # the value keeps its id taken
            for path, part in parts.items()
            for name, value in attributes(part).items()
            if not (self._shares_memory and hasattr(type(value), "is_shared") and value.is_shared())
        }
        return values, {path: handle.export() for path, handle in generators.items()}

    def changes(self, announce: int | None) -> bytes:
        """For `apply`. `announce` is an epoch that the user has given to the loader."""
        old_values, old_states = self._values, self._states
        self._values, self._states = self._take()
        values = {}
        for key, (summary, value) in self._values.items():
            if key not in old_values or summary != old_values[key][0]:
                with contextlib.suppress(Exception):  # such as a file that the parent has opened
                    values[key] = cloudpickle.dumps(value)
        states = {path: one for path, one in self._states.items() if one != old_states.get(path)}
        return pickle.dumps((announce, values, states))


def apply(changes: bytes, dataset: Any, found: Survey) -> bool:
    """In a worker. True if there was anything to do."""
    announce, values, states = pickle.loads(changes)
    if announce is not None:
        call_set_epoch(dataset, announce, set())
    parts, generators = _parts(dataset, found) if values or states else ({}, {})
    for (path, name), value in values.items():
        if path in parts:
            with contextlib.suppress(AttributeError):  # read-only
                object.__setattr__(parts[path], name, pickle.loads(value))
    for path in states.keys() & generators.keys():
        generators[path].restore(states[path])
    return announce is not None or bool(values)
