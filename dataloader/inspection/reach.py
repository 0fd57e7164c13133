"""The walk from a user's objects to everything that they hold or name."""

import functools
import gc
import itertools
import logging
import math
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dataloader.inspection import objects
from dataloader.inspection.objects import class_name, is_plain_code, module_name
from shm import Storage

sought_types: list[type] = [Storage]
"""The walk reports their instances wherever they are, and does not look inside them."""
_SOUGHT_METHODS = "set_epoch", "readinto"  # it reports whatever has one of these as well

_WIDE = 256  # a container with more items is searched in bulk, without paths
_PATIENCE = 20_000  # so is everything, after this many objects
_HUGE = 50_000
_CODE_DEPTH = 3  # how many globals deep to follow code
_CODE_BREADTH = 100  # objects at each depth, the nearest first: a library's code leads everywhere

_ATOMS = frozenset(map(id, (str, bytes, int, float, bool, complex, type(None), range, bytearray)))
_CONTAINERS = dict, list, tuple, set, frozenset, deque
_KEEPERS = threading.local, type(functools.cache(id))  # of dicts that are no attributes
_PARTS = "core engine worker seeding data.cache pipes.run torch.core torch.iterator"
_OURS = tuple(f"dataloader.{part}." for part in _PARTS.split())
_DEAD_ENDS = (
    types.ModuleType,
    types.FrameType,
    types.CodeType,
    types.TracebackType,
    logging.Logger,
    threading.Thread,
    np.generic,
)


class Reached(NamedTuple):
    path: str
    value: Any
    owner: str
    """The dotted name of the class or module that holds it."""
    attributes: tuple[str, ...] = ()


@dataclass
class Reach:
    """What a walk has met. Each of its users picks out what it needs."""

    objects: list[Reached] = field(default_factory=list)
    classes: list[type] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    """The globals and attributes that the code names."""
    modules: set[str] = field(default_factory=set)
    """The modules among those, each with a dot after its name."""

    def of_type(self, *kinds: type) -> list[Reached]:
        return [one for one in self.objects if issubclass(type(one.value), kinds)]

    def having(self, name: str) -> dict[str, Any]:
        """The objects that have such an attribute or method, by path."""
        kinds = {id(type(one.value)): type(one.value) for one in self.objects}
        defining = {key for key, kind in kinds.items() if objects.defines(kind, name)}
        found = (o for o in self.objects if id(type(o.value)) in defining or name in o.attributes)
        return {one.path: one.value for one in found}

    def instances(self) -> dict[str, Any]:
        return {one.path: one.value for one in self.objects if one.attributes}

    def datasets(self) -> dict[str, Any]:
        """Whatever can be indexed, and is of a user's or a library's own class."""
        indexed = self.having("__getitem__").items()
        return {path: one for path, one in indexed if not objects.is_plain_class(type(one))}


class _TypeFacts:
    def __init__(self, cls: type) -> None:
        self.cls, self.name = cls, class_name(cls)
        self.is_end = (
            id(cls) in _ATOMS or issubclass(cls, _DEAD_ENDS) or self.name.startswith(_OURS)
        )
        self.is_sought = issubclass(cls, tuple(sought_types))
        special = self.is_sought or issubclass(cls, types.FunctionType | type | np.ndarray)
        self.is_holder = not (self.is_end or special)
        if self.is_holder:
            self.container: Any = next((c for c in _CONTAINERS if issubclass(cls, c)), None)
            self.fields = objects.fields_of(cls)
        self.only_holds = self.is_holder and not any(
            objects.defines(cls, m) for m in _SOUGHT_METHODS
        )


def walk_from(roots: Mapping[str, object], *, shallow: bool = False, code: bool = True) -> Reach:
    """A `shallow` walk leaves large containers out, and so their pages alone.

    With `code`, it goes on to the globals that functions name.
    """
    return _Walk(shallow, _CODE_DEPTH if code else 0).run(roots)


class _Walk:
    def __init__(self, shallow: bool, depth: int) -> None:
        self._shallow = shallow
        self._facts: dict[int, _TypeFacts] = {}
        self._reach = Reach()
        self._seen: dict[int, object] = {}
        # Data goes first, so that an object is named by an attribute if it can be.
        self._queues: list[deque[tuple[str, object, str]]] = [deque() for _ in range(depth + 1)]
        self._depth = self._visits = 0

    def run(self, roots: Mapping[str, object]) -> Reach:
        self._add(roots.items())
        seen, sought = self._seen, tuple(sought_types)
        for self._depth, queue in enumerate(self._queues):  # noqa: B020
            room = len(seen) + _CODE_BREADTH if self._depth else math.inf
            while queue:
                path, obj, owner = queue.popleft()
                if id(obj) not in seen and (len(seen) < room or issubclass(type(obj), sought)):
                    seen[id(obj)] = obj
                    self._visit(path, obj, owner)
        return self._reach

    def _add(
        self, edges: Iterable[tuple[str, object]], owner: str = "", deeper: bool = False
    ) -> None:
        if (depth := self._depth + deeper) < len(self._queues):
            self._queues[depth].extend(
                (path, obj, owner) for path, obj in edges if id(type(obj)) not in _ATOMS
            )

    def _facts_of(self, cls: type) -> _TypeFacts:
        if (facts := self._facts.get(id(cls))) is None:
            facts = self._facts[id(cls)] = _TypeFacts(cls)
            if facts.is_holder:
                self._add([(facts.name, cls)])
        return facts

    def _visit(self, path: str, obj: Any, owner: str) -> None:
        facts = self._facts_of(type(obj))
        if facts.is_holder:
            self._visit_holder(path, obj, owner, facts)
        elif facts.is_sought:
            self._reach.objects.append(Reached(path, obj, owner))
        elif facts.cls is types.FunctionType:
            self._visit_function(path, obj)
        elif issubclass(facts.cls, type):
            self._visit_class(obj)
        elif facts.cls is np.ndarray and obj.dtype == object:
            is_wanted = obj.size <= _WIDE or not self._shallow
            self._add([(path, obj.ravel().tolist())] if is_wanted else ())

    def _visit_holder(self, path: str, obj: Any, owner: str, facts: _TypeFacts) -> None:
        container, named = facts.container, objects.attributes(obj, facts.fields)
        if facts.cls is not container:
            self._reach.objects.append(Reached(path, obj, owner, tuple(named)))
        self._visits += 1
        if self._visits > _PATIENCE or (container and container.__len__(obj) > _WIDE):
            if not self._shallow:
                found = enumerate(self._search_in_bulk([obj], self._seen))
                self._add((f"{path}[~{n}]", one) for n, one in found)
            return
        self._add(((f"{path}.{n}", o) for n, o in named.items() if type(n) is str), facts.name)
        if container is dict:
            items = enumerate(list(container.items(obj)))
            self._add((f"{path}[{_label(key, n)}]", value) for n, (key, value) in items)
        elif container:
            self._add((f"{path}[{n}]", v) for n, v in enumerate(list(container.__iter__(obj))))
        if facts.cls is not container:
            # What only C knows of: a builtin method's self, an iterator's source, and so on.
            keeps, hidden = issubclass(facts.cls, _KEEPERS), gc.get_referents(obj)
            self._add((path, one) for one in hidden if keeps or type(one) is not dict)

    def _visit_class(self, cls: type) -> None:
        if not objects.is_plain_class(cls):
            self._reach.classes.append(cls)
            name, members = class_name(cls), list(objects.namespace(cls).items())
            self._add(((f"{name}.{key}", value) for key, value in members), name)
            self._add((name, base) for base in objects.bases(cls))

    def _visit_function(self, path: str, function: types.FunctionType) -> None:
        code = function.__code__
        self._reach.names.add(code.co_name)  # whatever name it was imported under
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add((f"{path}.{name}", value) for value in gc.get_referents(cell))
        defaults = function.__defaults__, function.__kwdefaults__, function.__dict__
        self._add((f"{path}.defaults", held) for held in defaults if held)
        if not is_plain_code(module_name(function.__globals__)):
            self._reach.names.update(names := objects.names_in(code))
            if self._depth + 1 < len(self._queues):
                self._add_globals(function.__globals__, names, set())
                for name in filter(sys.modules.__contains__, names):  # it may import them itself
                    self._add_module(sys.modules[name], names, set())

    def _add_globals(
        self, scope: dict[str, object], names: tuple[str, ...], done: set[int]
    ) -> None:
        prefix = module_name(scope)
        for name in filter(scope.__contains__, names):
            if type(value := scope[name]) is types.ModuleType:
                self._add_module(value, names, done)
            else:
                self._add([(prefix + name, value)], prefix, deeper=True)

    def _add_module(self, module: object, names: tuple[str, ...], done: set[int]) -> None:
        if type(module) is types.ModuleType and id(module) not in done:
            done.add(id(module))
            self._reach.modules.add(name := module_name(vars(module)))
            if not is_plain_code(name):
                self._add_globals(vars(module), names, done)

    def _search_in_bulk(self, level: list[object], seen: dict[int, object]) -> Iterator[object]:
        """The objects below `level` that need a visit, found a level at a time by C loops."""
        while level := gc.get_referents(*level):
            if len(level) > _HUGE and self._is_barren(level):
                return
            classes = list(map(type, level))
            kinds = list(
                map(self._facts_of, dict(zip(map(id, classes), classes, strict=True)).values())
            )
            wanted = {id(k.cls) for k in kinds if not (k.is_end or issubclass(k.cls, np.ndarray))}
            plain = {id(kind.cls) for kind in kinds if kind.only_holds}
            level = list(of_types(level, wanted))
            fresh = dict(zip(map(id, level), level, strict=True))
            for known in fresh.keys() & seen.keys():
                del fresh[known]
            yield from of_types(list(fresh.values()), wanted - plain)
            level = list(of_types(list(fresh.values()), plain))
            seen.update(zip(map(id, level), level, strict=True))

    def _is_barren(self, level: list[object]) -> bool:
        """Millions of annotations would take seconds, so runs of probes speak for them."""
        starts = range(0, len(level), len(level) // 100)
        probes = [one for start in starts for one in level[start : start + 20]]
        found = self._search_in_bulk([probes], self._seen.copy())
        return all(issubclass(type(one), type) for one in found)


def of_types(values: list[object], type_ids: Set[int]) -> Iterator[object]:
    return itertools.compress(values, map(type_ids.__contains__, map(id, map(type, values))))


def _label(key: object, position: int) -> str:
    return repr(key) if type(key) is str or type(key) is int else f"~{position}"
