"""Bringing an exception from a worker to the caller, and naming what cannot be pickled."""

import contextlib
import pickle
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle

from dataloader.inspection.objects import attributes, class_name, names_in

Dumps = Callable[[Any], object]


class WorkerTraceback(Exception):
    """Shown as the cause of a worker's exception, since a traceback cannot be pickled."""


class Failure(NamedTuple):
    """An exception taken apart, so that it comes back whatever its constructor takes."""

    kind: type[BaseException]
    args: tuple[Any, ...]
    fields: dict[str, Any]
    traceback: str

    def rebuild(self) -> BaseException:
        native = _native_base(self.kind)
        args = self.args
        if issubclass(self.kind, BaseExceptionGroup):
            args = args[0], [member.rebuild() for member in args[1]]
        error: BaseException = native.__new__(self.kind, *args)
        with contextlib.suppress(TypeError):
            native.__init__(error, *args)  # sets what C keeps, such as errno
        for name, value in self.fields.items():
            with contextlib.suppress(AttributeError, TypeError):  # read-only
                object.__setattr__(error, name, value)
        object.__setattr__(error, "__cause__", WorkerTraceback(self.traceback))
        return error


def _native_base(kind: type[BaseException]) -> Any:
    bases = [base for base in kind.__mro__ if base.__module__ == "builtins"]
    # With several, such as RuntimeError and OSError, the largest has the instance's layout.
    return max(bases[:-1], key=lambda base: base.__basicsize__)


def capture(error: BaseException, worker: int) -> Failure:
    text = f"in worker {worker}:\n" + "".join(traceback.format_exception(error)).rstrip()
    native = _native_base(type(error))
    # An AttributeError's `obj` could drag the whole dataset along, and C's unset slots stay so.
    unwanted = "obj", "exceptions", "__suppress_context__"
    fields = {
        name: value
        for name, value in attributes(error).items()
        if not hasattr(native, name) or (value is not None and name not in unwanted)
    }
    notes = list(fields.pop("__notes__", ()))

    def portable(value: Any, where: str) -> Any:
        if _round_trips(value):
            return value
        notes.append(
            f"Its {where}, a {class_name(type(value))}, cannot be pickled: this is a repr."
        )
        return object.__repr__(value)

    if isinstance(error, BaseExceptionGroup):
        args: tuple[Any, ...] = error.message, [capture(one, worker) for one in error.exceptions]
    else:
        originals = enumerate(native.__reduce__(error)[1])
        args = tuple(portable(arg, f"args[{n}]") for n, arg in originals)
    fields = {name: portable(value, f"attribute {name!r}") for name, value in fields.items()}
    kind = type(error)
    if not _pickles(cloudpickle.dumps, kind):
        notes.append(f"It was a {class_name(kind)}, a class that cannot be pickled.")
        kind = native
    return Failure(kind, args, fields | ({"__notes__": notes} if notes else {}), text)


def _round_trips(value: Any) -> bool:
    return _pickles(lambda obj: pickle.loads(cloudpickle.dumps(obj)), value)


def _pickles(dumps: Dumps, value: Any) -> bool:
    try:
        dumps(value)
    except Exception:
        return False
    return True


def explain_pickling(error: Exception, roots: dict[str, Any], dumps: Dumps) -> Exception:
    """An error that names the innermost object that `dumps` fails on, and the way to it."""
    seen: set[int] = set()
    culprit, parts = None, iter(roots.items())
    while found := next(
        (p for p in parts if id(p[1]) not in seen and not _pickles(dumps, p[1])), None
    ):
        seen.add(id(found[1]))
        culprit, parts = found, _parts(*found)
    if culprit is None:
        return error
    path, value = culprit
    explained = pickle.PicklingError(
        f"cannot pickle {path}, a {class_name(type(value))}: {error}\n"
        "It has to pass between processes. Leave it out, or make it where it is used."
    )
    explained.__cause__ = error
    return explained


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        yield from ((f"{path}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"{path}[{n}]", item) for n, item in enumerate(value))
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from ((f"{path}.{name}", cell.cell_contents) for name, cell in cells)
        names = names_in(value.__code__)
        yield from ((f"{path}.{n}", value.__globals__[n]) for n in names if n in value.__globals__)
    else:
        yield from ((f"{path}.{name}", item) for name, item in attributes(value).items())
