"""The scan of the whole heap, for generators that no walk from the dataset finds."""

import functools
import gc
import itertools
import random
import sys
import types
from collections import Counter
from threading import Condition
from typing import Any

import numpy as np

from dataloader.inspection.objects import attributes
from dataloader.inspection.reach import of_types
from dataloader.seeding.generators import NUMPY_LOCK, generator_types
from shm import forks
from shm.weak import WeakList, WeakValues

_NUMPYS = np.random.Generator, np.random.RandomState, np.random.BitGenerator
_MOST_LOCKS = 64  # each is compared with every reference on the heap
_MOST_KEPT = 16  # NumPy's take no weak references, so dead ones go only with a new scan
_others_locks: WeakList[object] = WeakList()
_BOOKKEEPERS = ("tempfile.", "sympy.", "datasets.", "webdataset.", "torch.utils.data.datapipes.")


class _LatestScan:
    """Each instance refers to its class, so a count of references shows any that is unlisted."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.locks: dict[int, object] = {}
        self._numpys: dict[int, object] = {}
        self._pythons: WeakValues[int, object] = WeakValues()
        self._unlisted: list[int] = []
        self._users: list[int] = []

    def add(self, generators: list[object]) -> None:
        for one in generators:
            if issubclass(type(one), random.Random):
                self._pythons[id(one)] = one
            elif (lock := _lock_of(one)) is not None:
                self._numpys[id(one)], self.locks[id(lock)] = one, lock

    def generators(self) -> list[object]:
        return [*self._pythons.values(), *self._numpys.values()]

    def _count_unlisted(self, classes: list[type]) -> list[int]:
        listed = Counter(map(id, map(type, [*self._pythons.values(), *self.locks.values()])))
        return [sys.getrefcount(kind) - listed[id(kind)] for kind in classes]

    def note_counts(self, classes: list[type]) -> None:
        self._unlisted = self._count_unlisted(classes)
        self._users = list(map(sys.getrefcount, self.locks.values()))

    def is_complete(self, classes: list[type]) -> bool:
        """A new generator on an old bit generator shows as one more user of its lock."""
        users = list(map(sys.getrefcount, self.locks.values()))[: len(self._users)]
        is_same = users == self._users and self._count_unlisted(classes) == self._unlisted
        return is_same and len(self._numpys) <= _MOST_KEPT


_latest, _scanning = _LatestScan(), forks.new_lock()


def keeps_own_generators(dotted_name: str) -> bool:
    """Whether generators here serve a library's bookkeeping or sharding, not augmentation."""
    if not dotted_name.startswith(_BOOKKEEPERS):
        return False
    # Many projects have a module of their own by this name.
    return not dotted_name.startswith("datasets.") or "datasets.iterable_dataset" in sys.modules


def scan_heap(known: list[object]) -> list[object]:
    """Every generator that the collector or a module knows of, except libraries' own.

    It may leave out the `known` cores. Touching an object copies its page, which live workers
    share, so it asks only for what refers to a class or a lock.
    """
    kinds = [kind for kind in generator_types() if kind is not np.random.BitGenerator]
    for kind in kinds:
        kinds.extend(type.__subclasses__(kind))
    type_ids = set(map(id, kinds))
    of_modules, of_libraries = _in_modules(len(sys.modules), frozenset(type_ids))
    classes = [NUMPY_LOCK, *(kind for kind in kinds if issubclass(kind, random.Random))]
    with _scanning:
        strays = _refresh(classes, known, type_ids)
    of_script = of_types(gc.get_referents(vars(sys.modules["__main__"])), type_ids)
    found = {id(generator): generator for generator in (*strays, *of_modules, *of_script)}
    names = dict.get(vars(sys.modules.get("tempfile", sys)), "_name_sequence")
    for generator in (*of_libraries, attributes(names).get("_rng")):
        found.pop(id(generator), None)
    return list(found.values())


def _refresh(classes: list[type], known: list[object], type_ids: set[int]) -> list[object]:
    _latest.add(known)
    if not _latest.is_complete(classes):
        _latest.clear()
        near = gc.get_referrers(*classes, Condition)
        _latest.add([*_owners_of_locks(near, known, type_ids), *of_types(near, type_ids), *known])
        _latest.locks |= {id(lock): lock for lock in of_types(near, {id(NUMPY_LOCK)})}
        del near
        _latest.note_counts(classes)
    return _latest.generators()


@functools.lru_cache(maxsize=1)
def _in_modules(count: int, type_ids: frozenset[int]) -> tuple[list[object], list[object]]:
    """The generators among all globals, and among libraries'. The collector misses torch's."""
    scopes = {n: vars(m) for n, m in sys.modules.copy().items() if type(m) is types.ModuleType}
    libraries = [scope for name, scope in scopes.items() if keeps_own_generators(f"{name}.")]
    everyones, theirs = gc.get_referents(*scopes.values()), gc.get_referents(*libraries)
    return list(of_types(everyones, type_ids)), list(of_types(theirs, type_ids))


def _owners_of_locks(near: list[Any], known: list[object], type_ids: set[int]) -> list[object]:
    """NumPy's generators refer to no class, but each shares a lock with its bit generator."""
    taken = set(map(id, map(_lock_of, known)))
    taken |= {id(vars(one).get("_lock")) for one in near if type(one) is Condition}
    # To compare with. It has one reference in place of an owner's, and one in place of `near`.
    single = [np.random.SFC64(0).lock] * 2
    locks = [*(one for one in near if type(one) is NUMPY_LOCK), single[0]]
    counts = list(map(sys.getrefcount, locks))
    locks = [
        lock
        for lock, count in zip(locks, counts, strict=True)
        if count > counts[-1] and id(lock) not in taken and lock not in _others_locks
    ]
    if len(locks) > _MOST_LOCKS:
        return _on_the_heap(type_ids)
    owners = list(of_types(gc.get_referrers(*locks), type_ids)) if locks else []
    theirs = set(map(id, gc.get_referents(*owners)))
    for lock in locks:
        if id(lock) not in theirs:
            _others_locks.add(lock)
    return owners


def _lock_of(generator: object) -> object:
    """None unless it is one of NumPy's."""
    if not issubclass(type(generator), _NUMPYS):
        return None
    return next((one for one in gc.get_referents(generator) if type(one) is NUMPY_LOCK), None)


def _on_the_heap(type_ids: set[int]) -> list[object]:
    """Fetches, filters and drops the collector's objects in one C loop, so no other thread runs.

    A thread that is building a tuple fails if someone else holds that tuple meanwhile.
    """
    heap: list[object] = []
    fetch, drop = map(heap.extend, map(gc.get_objects, [None])), map(list.clear, [heap])
    return list(itertools.chain(filter(None, fetch), of_types(heap, type_ids), filter(None, drop)))
