"""Looking into objects without running their code: no properties, hooks, hashes or comparisons."""

import contextlib
import functools
import sys
import types
from collections.abc import Mapping
from typing import Any

_HEAP_TYPE = 1 << 9  # the flag of every class that Python code has made

_mro = type.__dict__["__mro__"].__get__
_namespace = type.__dict__["__dict__"].__get__


def bases(cls: type) -> tuple[type, ...]:
    return _mro(cls)  # type: ignore[no-any-return]


def namespace(cls: type) -> Mapping[str, Any]:
    return _namespace(cls)  # type: ignore[no-any-return]


def class_name(cls: type) -> str:
    """The dotted name, which is the same in a spawned process."""
    return type.__repr__(cls)[len("<class '") : -2].replace("__mp_main__", "__main__")


def defines(cls: type, name: str) -> bool:
    return any(name in namespace(base) for base in bases(cls))


def pickles_plainly(cls: type) -> bool:
    """Whether an instance is nothing but its attributes."""
    methods = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"}
    return cls is types.SimpleNamespace or all(
        type.__dict__["__flags__"].__get__(base) & _HEAP_TYPE
        and methods.isdisjoint(namespace(base))
        for base in bases(cls)[:-1]
    )


def fields_of(cls: type) -> list[tuple[str, Any]]:
    """The descriptors of the instance dict and of the slots."""
    return [
        (name, descriptor)
        for base in bases(cls)
        for name, descriptor in namespace(base).items()
        if type(descriptor) is types.MemberDescriptorType
        or (name == "__dict__" and type(descriptor) is types.GetSetDescriptorType)
    ]


def attributes(obj: object, fields: list[tuple[str, Any]] | None = None) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, descriptor in fields_of(type(obj)) if fields is None else fields:
        with contextlib.suppress(Exception):  # an empty slot
            value = descriptor.__get__(obj)
            found.update(dict.items(value) if name == "__dict__" else [(name, value)])
    return found


@functools.lru_cache(maxsize=8192)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that a function names, its inner functions included."""
    inner = [names_in(const) for const in code.co_consts if type(const) is types.CodeType]
    return tuple(dict.fromkeys([*code.co_names, *(name for names in inner for name in names)]))


_PLAIN_CODE = (sys.stdlib_module_names | {"numpy", "torch", "shm", "dataloader"}) - {"test"}


def is_plain_code(dotted_name: str) -> bool:
    """Whether a module is known to use only the global generators, so that it needs no search."""
    return dotted_name.partition(".")[0] in _PLAIN_CODE


def is_plain_class(cls: type) -> bool:
    """A class made at run time may name `abc` or `types` as its module, without being there."""
    if not type.__dict__["__flags__"].__get__(cls) & _HEAP_TYPE:
        return True
    module, _, name = (dotted_name := class_name(cls)).rpartition(".")
    scope = vars(sys.modules[module]) if type(sys.modules.get(module)) is types.ModuleType else {}
    return is_plain_code(dotted_name) and scope.get(name) is cls


def module_name(scope: dict[str, object]) -> str:
    """With a dot after it. It is the same in a spawned process."""
    name = dict.get(scope, "__name__")
    return f"{name}.".replace("__mp_main__", "__main__") if type(name) is str else "?."


def is_stock(obj: object, stock: type, *methods: str) -> bool:
    """Whether `obj` has these methods of `stock`, so that no override of a user's is bypassed."""
    return all(getattr(type(obj), name, None) is getattr(stock, name, None) for name in methods)
