"""The walk from a dataset to everything that it holds or names, and the scan of the whole heap."""

import enum
import functools
import gc
import io
import itertools
import logging
import math
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dataloader.inspection import objects as inspection
from dataloader.inspection.objects import class_name, is_plain_code, keeps_own_generators
from dataloader.seeding.generators import generator_types
from shm import Storage

_WIDE = 256  # a container with more items is searched in bulk, without paths
_PATIENCE = 20_000  # so is everything, after this many objects
_HUGE = 50_000
_CODE_DEPTH = 3  # how many globals deep to follow code; the heap scan covers the rest
_CODE_BREADTH = 100  # objects at each depth, the nearest first: a library's code leads everywhere

_ATOMS = frozenset(map(id, (str, bytes, int, float, bool, complex, type(None), range, bytearray)))
_FILE = io.IOBase.__base__  # what files derive from; `io.IOBase` would run their code
_KEEPERS = threading.local, type(functools.cache(id))
_CONTAINERS = dict, list, tuple, set, frozenset, deque
_OUR_STATE = (
    "dataloader.engine.",
    "dataloader.seeding.",
    "dataloader.pipes.run.",
    "dataloader.streams.",
)
_DEAD_ENDS = (
    types.ModuleType,
    types.FrameType,
    types.CodeType,
    types.TracebackType,
    logging.Logger,
    threading.Thread,
    np.generic,
)


class Sighting(NamedTuple):
    path: str
    generator: Any
    of_library: bool


@dataclass
class Survey:
    """What the loader needs to know of the objects that its workers get."""

    generators: list[Sighting] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)
    epoch_parts: dict[str, Any] = field(default_factory=dict)
    """The objects that have a `set_epoch`, by path."""
    indexed_parts: dict[str, Any] = field(default_factory=dict)
    counting_parts: dict[str, Any] = field(default_factory=dict)
    """Those that have an `epoch` but no `set_epoch`, and so may count their own passes."""
    instances: dict[str, Any] = field(default_factory=dict)
    """Whatever has attributes of its own, by path."""
    files: list[io.IOBase] = field(default_factory=list)
    classes: list[type] = field(default_factory=list)
    instantiated: set[str] = field(default_factory=set)
    """The dotted names of the classes that have instances here."""
    names: set[str] = field(default_factory=set)
    """The globals and attributes that the code names."""
    modules: set[str] = field(default_factory=set)
    """The modules among those, each with a dot after its name."""
    seen: dict[int, Any] = field(default_factory=dict)


class _Role(enum.Enum):
    END = enum.auto()
    GENERATOR = enum.auto()
    STORAGE = enum.auto()
    FUNCTION = enum.auto()
    CLASS = enum.auto()
    ARRAY = enum.auto()
    HOLDER = enum.auto()


class _Kind:
    """What the walk needs to know of a type."""

    def __init__(self, cls: type, generators: tuple[type, ...]) -> None:
        self.cls, self.name = cls, class_name(cls)
        self.role = self._find_role(generators)
        if self.role is _Role.HOLDER:
            self.container: Any = next((c for c in _CONTAINERS if issubclass(cls, c)), None)
            self.fields = inspection.fields_of(cls)
            self.has_epoch = inspection.defines(cls, "set_epoch")
            self.indexed = not inspection.is_plain_class(cls) and all(
                inspection.defines(cls, method) for method in ("__getitem__", "__len__")
            )
            self.is_file = any(base is _FILE for base in inspection.bases(cls))
            self.hides_dicts = issubclass(cls, _KEEPERS)
            self.needs_visit = self.has_epoch or self.is_file

    def _find_role(self, generators: tuple[type, ...]) -> _Role:
        ours = self.name.startswith(_OUR_STATE)
        if id(self.cls) in _ATOMS or issubclass(self.cls, _DEAD_ENDS) or ours:
            return _Role.END
        roles: list[tuple[Any, _Role]] = [
            (generators, _Role.GENERATOR),
            (Storage, _Role.STORAGE),
            (types.FunctionType, _Role.FUNCTION),
            (type, _Role.CLASS),
            (np.ndarray, _Role.ARRAY),
        ]
        return next((role for base, role in roles if issubclass(self.cls, base)), _Role.HOLDER)


def survey(roots: dict[str, Any], *, shallow: bool = False, code: bool = True) -> Survey:
    """Walk from `roots`. A `shallow` walk leaves large containers out, and so their pages alone.

    With `code`, it goes on to the globals that functions name.
    """
    return _Walk(shallow, _CODE_DEPTH if code else 0).run(roots)


class _Walk:
    def __init__(self, shallow: bool, depth: int) -> None:
        self._shallow = shallow
        self._generators = generator_types()
        self._sought = *self._generators, Storage
        self._kinds: dict[int, _Kind] = {}
        self._found = Survey()
        self._visits = 0
        # Data goes first, so that a generator is named by an attribute if it can be.
        self._queues: list[deque[tuple[str, Any, bool]]] = [deque() for _ in range(depth + 1)]
        self._depth = 0

    def run(self, roots: dict[str, Any]) -> Survey:
        self._add(roots.items())
        seen = self._found.seen
        for self._depth, queue in enumerate(self._queues):  # noqa: B020
            room = len(seen) + _CODE_BREADTH if self._depth else math.inf
            while queue:
                path, obj, of_library = queue.popleft()
                if id(obj) not in seen and (
                    len(seen) < room or issubclass(type(obj), self._sought)
                ):
                    seen[id(obj)] = obj
                    self._visit(path, obj, of_library)
        return self._found

    def _add(self, edges: Iterable[tuple[str, Any]], owner: str = "", deeper: bool = False) -> None:
        if (depth := self._depth + deeper) < len(self._queues):
            of_library = keeps_own_generators(owner)
            self._queues[depth].extend(
                (path, obj, of_library) for path, obj in edges if id(type(obj)) not in _ATOMS
            )

    def _kind(self, cls: type) -> _Kind:
        if (kind := self._kinds.get(id(cls))) is None:
            kind = self._kinds[id(cls)] = _Kind(cls, self._generators)
            self._found.instantiated.add(kind.name)
            if kind.role is _Role.HOLDER:
                self._add([(kind.name, cls)])
        return kind

    def _visit(self, path: str, obj: Any, of_library: bool) -> None:
        kind = self._kind(type(obj))
        match kind.role:
            case _Role.GENERATOR:
                self._found.generators.append(Sighting(path, obj, of_library))
            case _Role.STORAGE:
                self._found.storages.append(obj)
            case _Role.FUNCTION:
                self._visit_function(path, obj)
            case _Role.CLASS:
                self._visit_class(obj)
            case _Role.ARRAY if kind.cls is np.ndarray and obj.dtype == object:
                if obj.size <= _WIDE or not self._shallow:
                    self._add([(path, obj.ravel().tolist())])
            case _Role.HOLDER:
                self._visit_holder(path, obj, kind)

    def _visit_holder(self, path: str, obj: Any, kind: _Kind) -> None:
        if kind.has_epoch:
            self._found.epoch_parts[path] = obj
        if kind.indexed:
            self._found.indexed_parts[path] = obj
        if kind.is_file:
            self._found.files.append(obj)
        self._visits += 1
        if self._visits > _PATIENCE or (kind.container and kind.container.__len__(obj) > _WIDE):
            if not self._shallow:
                self._add(
                    (f"{path}[~{n}]", o)
                    for n, o in enumerate(self._search_in_bulk([obj], self._found.seen))
                )
            return
        named = inspection.attributes(obj, kind.fields)
        if named:
            self._found.instances[path] = obj
        if "set_epoch" in named:
            self._found.epoch_parts[path] = obj
        if type(named.get("epoch")) is int and not kind.has_epoch:
            self._found.counting_parts[path] = obj
        self._add(((f"{path}.{n}", o) for n, o in named.items() if type(n) is str), kind.name)
        if kind.container is dict:
            items = enumerate(list(dict.items(obj)))
            self._add((f"{path}[{_label(key, n)}]", value) for n, (key, value) in items)
        elif kind.container:
            items = enumerate(list(kind.container.__iter__(obj)))
            self._add((f"{path}[{n}]", value) for n, value in items)
        if kind.container is None or kind.cls is not kind.container:
            # What only C knows of: a builtin method's self, an iterator's source, and so on.
            hidden = gc.get_referents(obj)
            self._add((path, one) for one in hidden if kind.hides_dicts or type(one) is not dict)

    def _visit_class(self, cls: type) -> None:
        if inspection.is_plain_class(cls):
            return
        name = class_name(cls)
        self._found.classes.append(cls)
        members = list(inspection.namespace(cls).items())
        self._add(((f"{name}.{key}", value) for key, value in members), name)
        self._add((name, base) for base in inspection.bases(cls))

    def _visit_function(self, path: str, function: types.FunctionType) -> None:
        code = function.__code__
        self._found.names.add(code.co_name)  # whatever name it was imported under
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add((f"{path}.{name}", value) for value in gc.get_referents(cell))
        defaults = function.__defaults__, function.__kwdefaults__, function.__dict__
        self._add((f"{path}.defaults", held) for held in defaults if held)
        if not is_plain_code(_module_name(function.__globals__)):
            names = inspection.names_in(code)
            self._found.names.update(names)
            if self._depth + 1 < len(self._queues):
                self._add_globals(function.__globals__, names, set())
                for name in filter(sys.modules.__contains__, names):  # it may import them itself
                    self._add_module(sys.modules[name], names, set())

    def _add_globals(self, scope: dict[str, Any], names: tuple[str, ...], done: set[int]) -> None:
        prefix = _module_name(scope)
        for name in filter(scope.__contains__, names):
            if type(value := scope[name]) is types.ModuleType:
                self._add_module(value, names, done)
            else:
                self._add([(prefix + name, value)], prefix, deeper=True)

    def _add_module(self, module: object, names: tuple[str, ...], done: set[int]) -> None:
        if type(module) is types.ModuleType and id(module) not in done:
            done.add(id(module))
            self._found.modules.add(name := _module_name(vars(module)))
            if not is_plain_code(name):
                self._add_globals(vars(module), names, done)

    def _search_in_bulk(self, level: list[Any], seen: dict[int, Any]) -> Iterator[Any]:
        """The objects below `level` that need a visit, found a level at a time by C loops."""
        while level := gc.get_referents(*level):
            if len(level) > _HUGE and self._is_barren(level):
                return
            classes = list(map(type, level))
            kinds = list(
                map(self._kind, dict(zip(map(id, classes), classes, strict=True)).values())
            )
            wanted = {id(kind.cls) for kind in kinds if kind.role not in (_Role.END, _Role.ARRAY)}
            plain = {id(k.cls) for k in kinds if k.role is _Role.HOLDER and not k.needs_visit}
            level = list(_of_types(level, wanted))
            fresh = dict(zip(map(id, level), level, strict=True))
            for known in fresh.keys() & seen.keys():
                del fresh[known]
            yield from _of_types(list(fresh.values()), wanted - plain)
            level = list(_of_types(list(fresh.values()), plain))
            seen.update(zip(map(id, level), level, strict=True))

    def _is_barren(self, level: list[Any]) -> bool:
        """Millions of annotations would take seconds, so runs of probes speak for them."""
        starts = range(0, len(level), len(level) // 100)
        probes = [one for start in starts for one in level[start : start + 20]]
        found = self._search_in_bulk([probes], self._found.seen.copy())
        return all(self._kind(type(one)).role is _Role.CLASS for one in found)


def _of_types(objects: list[Any], type_ids: set[int]) -> Iterator[Any]:
    return itertools.compress(objects, map(type_ids.__contains__, map(id, map(type, objects))))


def _on_the_heap(type_ids: set[int]) -> list[Any]:
    """Fetches, filters and drops the collector's objects in one C loop, so no other thread runs.

    A thread that is building a tuple fails if someone else holds that tuple meanwhile.
    """
    heap: list[Any] = []
    fetch, drop = map(heap.extend, map(gc.get_objects, [None])), map(list.clear, [heap])
    return list(itertools.chain(filter(None, fetch), _of_types(heap, type_ids), filter(None, drop)))


def _label(key: object, position: int) -> str:
    return repr(key) if type(key) is str or type(key) is int else f"~{position}"


def _module_name(scope: dict[str, Any]) -> str:
    name = dict.get(scope, "__name__")
    return f"{name}.".replace("__mp_main__", "__main__") if type(name) is str else "?."


def scan_heap() -> list[Any]:
    """Every generator that the collector or a module knows of, except libraries' own."""
    scopes = [vars(m) for m in list(sys.modules.values()) if type(m) is types.ModuleType]
    kinds = [kind for kind in generator_types() if kind is not np.random.BitGenerator]
    for kind in kinds:
        kinds.extend(type.__subclasses__(kind))
    type_ids = set(map(id, kinds))
    generators = *_on_the_heap(type_ids), *_of_types(gc.get_referents(*scopes), type_ids)
    found = {id(generator): generator for generator in generators}
    # A library's own are its globals, or attributes of them.
    level = [scope for scope in scopes if keeps_own_generators(_module_name(scope))]
    for generator in gc.get_referents(*level):
        found.pop(id(generator), None)
    if names := dict.get(vars(sys.modules.get("tempfile", sys)), "_name_sequence"):
        found.pop(id(inspection.attributes(names).get("_rng")), None)
    return list(found.values())
