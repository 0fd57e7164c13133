"""The scan of the whole heap, for generators that no walk from the dataset finds."""

import gc
import itertools
import sys
import types

import numpy as np

from dataloader.inspection.objects import attributes, module_name
from dataloader.inspection.reach import of_types
from dataloader.seeding.generators import generator_types

_BOOKKEEPERS = ("tempfile.", "sympy.", "datasets.", "webdataset.", "torch.utils.data.datapipes.")


def keeps_own_generators(dotted_name: str) -> bool:
    """Whether generators here serve a library's bookkeeping or sharding, not augmentation."""
    if not dotted_name.startswith(_BOOKKEEPERS):
        return False
    # Many projects have a module of their own by this name.
    return not dotted_name.startswith("datasets.") or "datasets.iterable_dataset" in sys.modules


def scan_heap() -> list[object]:
    """Every generator that the collector or a module knows of, except libraries' own."""
    scopes = [vars(m) for m in list(sys.modules.values()) if type(m) is types.ModuleType]
    kinds = [kind for kind in generator_types() if kind is not np.random.BitGenerator]
    for kind in kinds:
        kinds.extend(type.__subclasses__(kind))
    type_ids = set(map(id, kinds))
    generators = *_on_the_heap(type_ids), *of_types(gc.get_referents(*scopes), type_ids)
    found = {id(generator): generator for generator in generators}
    # A library's own are its globals, or attributes of them.
    level = [scope for scope in scopes if keeps_own_generators(module_name(scope))]
    for generator in gc.get_referents(*level):
        found.pop(id(generator), None)
    if names := dict.get(vars(sys.modules.get("tempfile", sys)), "_name_sequence"):
        found.pop(id(attributes(names).get("_rng")), None)
    return list(found.values())


def _on_the_heap(type_ids: set[int]) -> list[object]:
    """Fetches, filters and drops the collector's objects in one C loop, so no other thread runs.

    A thread that is building a tuple fails if someone else holds that tuple meanwhile.
    """
    heap: list[object] = []
    fetch, drop = map(heap.extend, map(gc.get_objects, [None])), map(list.clear, [heap])
    return list(itertools.chain(filter(None, fetch), of_types(heap, type_ids), filter(None, drop)))
