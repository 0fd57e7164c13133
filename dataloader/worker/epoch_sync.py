"""Carrying what `set_epoch` did in the parent over to persistent workers.

The parent compares digests of all that lies below an object with a `set_epoch`, and sends the
attributes that have changed. The objects that hold them stay, and keep their caches.
"""

import contextlib
import functools
import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from dataloader.data.datasets import call_set_epoch
from dataloader.inspection import objects
from dataloader.inspection.digest import local_digest
from dataloader.inspection.reach import walk_from
from dataloader.inspection.throwaway import observe
from dataloader.seeding.generators import generator_types
from dataloader.worker.messages import Updates
from shm import Tensor, system
from shm.pages import Region
from shm.segment import Span, address_of, root_of

Slot = tuple[str, str]
"""The path of an object, and the name of an attribute."""
Glance = dict[Slot, tuple[int, int]]


class _Scope(NamedTuple):
    """The attributes of an object, those of a class, or the globals that a `set_epoch` names."""

    values: dict[str, Any]
    write: Callable[[str, Any], object]
    delete: Callable[[str], object]


class _Scopes:
    """What `set_epoch` may change, by path. The parent and its workers find the same paths."""

    def __init__(self, parts: dict[str, Any]) -> None:
        found = walk_from(parts, shallow=True, code=False)
        plain = {
            p: one for p, one in found.instances().items() if objects.pickles_plainly(type(one))
        }
        owners = {path: one for path, one in (plain | parts).items() if not isinstance(one, dict)}
        self.objects = (
            owners | parts | {one.path: one.value for one in found.of_type(*generator_types())}
        )
        self.scopes = {path: _scope_of_object(one) for path, one in (owners | parts).items()}
        for part in parts.values():
            for cls in objects.bases(type(part)):
                if not objects.is_plain_class(cls):
                    self._add_class(cls)

    def _add_class(self, cls: type) -> None:
        name, members = objects.class_name(cls), objects.namespace(cls)
        write, delete = (types.MethodType(method, cls) for method in (setattr, delattr))
        self.scopes[f"class {name}"] = _Scope(_data_in(members), write, delete)
        if type(method := members.get("set_epoch")) is types.FunctionType:
            scope = method.__globals__
            named = {key: scope[key] for key in objects.names_in(method.__code__) if key in scope}
            self.scopes[f"globals {name}"] = _Scope(_data_in(named), scope.__setitem__, scope.pop)


def _scope_of_object(owner: object) -> _Scope:
    methods = object.__setattr__, object.__delattr__
    write, delete = (types.MethodType(method, owner) for method in methods)
    return _Scope(objects.attributes(owner), write, delete)


def _data_in(scope: Any) -> dict[str, Any]:
    code = type, types.ModuleType, types.FunctionType, property, classmethod, staticmethod
    return {
        name: value
        for name, value in scope.items()
        if not name.startswith("__") and not issubclass(type(value), code)
    }


def glance(parts: dict[str, Any]) -> Glance:
    """Enough to tell which attributes a hook has replaced or cut up."""
    return {
        (path, name): (id(value), len(value) if type(value) in (list, dict, set) else 0)
        for path, scope in _Scopes(parts).scopes.items()
        for name, value in scope.values.items()
    }


class CannotSendError(Exception):
    """Only new workers can get this change."""


class EpochSync:
    def __init__(self, parts: dict[str, Any], shares_memory: bool) -> None:
        self._parts, self._shares_memory = parts, shares_memory
        self._look()

    def _look(self) -> None:
        _is_shared_root.cache_clear()
        self._reach = _Scopes(self._parts)
        self._known = set(map(id, self._reach.objects.values()))
        self._by_identity: list[object] = []  # so that their ids stay taken
        self._digests = {
            (path, name): local_digest(value, self._stand_in) or self._identity(value)
            for path, scope in self._reach.scopes.items()
            for name, value in scope.values.items()
        }

    def _identity(self, value: object) -> tuple[str, int]:
        self._by_identity.append(value)
        return "object", id(value)

    def _stand_in(self, value: Any) -> object:
        if type(value) is types.FunctionType:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return self._identity(value.__code__), cells, value.__defaults__, value.__kwdefaults__
        is_arrow = objects.class_name(type(value)).startswith("pyarrow.")  # large, and immutable
        if id(value) in self._known or is_arrow or self._is_shared(value) or _is_opaque(value):
            return self._identity(value)
        return None

    def _is_shared(self, value: Any) -> bool:
        if not self._shares_memory:
            return False
        if isinstance(value, np.ndarray):
            return _lies_in_shared_memory(value)
        if type(value) is Tensor:
            return value.storage().shares_writes()
        is_tensor = hasattr(type(value), "is_shared")
        return bool(value.is_shared()) if is_tensor else hasattr(type(value), "_b_base_")  # ctypes

    def changes(self, set_by_hook: set[Slot]) -> tuple[bytes, bool]:
        """What to give to `apply`, and whether there are new generators in it."""
        before, digests, _keeps_ids_taken = self._reach, self._digests, self._by_identity
        self._look()
        paths = {id(one): path for path, one in before.objects.items()}
        owners = {path: paths.get(id(one)) for path, one in self._reach.objects.items()}
        values, present = {}, set()
        for (path, name), now in self._digests.items():
            if (old_path := owners.get(path, path)) is not None:  # a new object is sent whole
                present.add((old_path, name))
                if digests.get((old_path, name)) != now:
                    values[old_path, name] = self._reach.scopes[path].values[name]
        kept = set(owners.values())
        gone = [slot for slot in digests.keys() - present if slot[0] in kept]
        if not values and not gone:
            return b"", False
        if not set_by_hook.isdisjoint(values):  # such as a list that it has cut up
            raise CannotSendError
        pickler = _Pickler(file := io.BytesIO(), paths, self._is_shared)
        try:
            pickler.dump((values, gone))
        except Exception as error:
            raise CannotSendError from error
        return file.getvalue(), pickler.met_generator


def _lies_in_shared_memory(array: np.ndarray) -> bool:
    owner: object = root_of(array).base
    if isinstance(owner, Span):  # ours: an export, or a batch
        return isinstance(owner, Region) and owner.segment is not None and owner.mover is None
    is_borrowed = owner is not None and type(owner) not in (bytes, bytearray)
    return is_borrowed and array.size > 0 and _is_shared_root(address_of(root_of(array)))


@functools.lru_cache(maxsize=1)  # the views of one array come one after another
def _is_shared_root(address: int) -> bool:
    return system.is_mapped_shared(address)


def _is_opaque(value: Any) -> bool:
    """Such as a lock or an open file."""
    kind = type(value)
    if issubclass(kind, type | types.FunctionType) or hasattr(kind, "__dlpack__"):
        return False
    try:
        value.__reduce_ex__(4)
    except Exception:
        return True
    return False


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, file: io.BytesIO, paths: dict[int, str], is_shared: Callable[[Any], bool]
    ) -> None:
        super().__init__(file)
        self._paths, self._is_shared, self._generators = paths, is_shared, generator_types()
        self.met_generator = False

    def persistent_id(self, obj: object) -> str | None:
        return self._paths.get(id(obj))

    def reducer_override(self, obj: object) -> Any:
        if self._is_shared(obj) or isinstance(obj, io.IOBase):
            raise pickle.PicklingError("a copy would not be the same thing")
        self.met_generator |= isinstance(obj, self._generators)
        if isinstance(obj, type | types.FunctionType) and _of_script(obj.__qualname__) is obj:
            return _find_or_load, (obj.__qualname__, cloudpickle.dumps(obj))
        return super().reducer_override(obj)


def _of_script(name: str) -> object:
    return getattr(sys.modules["__main__"], name, None)


def _find_or_load(name: str, by_value: bytes) -> object:
    """A copy of one of the script's classes would not be the class that the worker knows."""
    return _of_script(name) or pickle.loads(by_value)


def _is_empty(value: Any) -> bool:
    return value is None or (type(value) in (list, dict, set) and not value)


def _has_filled_in(parts: dict[str, Any], fresh: Glance) -> bool:
    nothing = id(None), 0
    then = ((fresh.get(slot, nothing), now) for slot, now in glance(parts).items())
    return any(now != was and (was == nothing or now[1] > was[1] == 0) for was, now in then)


def _cleared_by_set_epoch(parts: dict[str, Any], epoch: int) -> list[dict[Slot, Any]]:
    """In a throwaway process: what `set_epoch` empties. `...` stands for a deleted attribute."""
    before = _Scopes(parts).scopes
    filled = [
        (p, n) for p, scope in before.items() for n, v in scope.values.items() if not _is_empty(v)
    ]
    for part in parts.values():
        part.set_epoch(epoch)
    after = _Scopes(parts).scopes
    now = {
        (path, name): after[path].values.get(name, ...) for path, name in filled if path in after
    }
    return [{slot: value for slot, value in now.items() if value is ... or _is_empty(value)}]


def apply(
    updates: Updates, dataset: object, parts: dict[str, Any], epoch: int, fresh: Glance
) -> None:
    """In a worker. `fresh` is from before it had read anything."""
    announce, changes, _ = updates
    reach = _Scopes(parts if changes else {})

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, path: str) -> Any:
            if path not in reach.objects:
                raise RuntimeError(f"set_epoch needs {path}, which this worker has replaced")
            return reach.objects[path]

    if announce is not None:
        call_set_epoch(dataset, announce, set())
    values, gone = Unpickler(io.BytesIO(changes)).load() if changes else ({}, [])
    if changes and announce is None and _has_filled_in(parts, fresh):
        # The parent cannot see a cache being cleared that only workers fill.
        look = functools.partial(_cleared_by_set_epoch, parts, epoch)
        for cleared in observe(look, sealed=True).steps:
            gone += [slot for slot, value in cleared.items() if value is ... and slot not in values]
            values = {slot: value for slot, value in cleared.items() if value is not ...} | values
    for (path, name), value in values.items():
        if path in reach.scopes:  # else the worker has no such object any more
            with contextlib.suppress(AttributeError):  # read-only
                reach.scopes[path].write(name, value)
    for path, name in gone:
        with contextlib.suppress(AttributeError, KeyError):
            reach.scopes[path].delete(name)
