"""The loader's options: their types, their defaults and their checks."""

import multiprocessing
import numbers
from typing import Any, Protocol

from dataloader.datasets import is_stream
from dataloader.distributed import cpus_per_rank
from dataloader.samplers import check_count
from dataloader.seeding.generators import require_handle


class Options(Protocol):
    """A loader, as far as the rest of the package knows it."""

    dataset: Any
    batch_size: int | None
    shuffle: bool | None
    sampler: Any
    batch_sampler: Any
    num_workers: int
    collate_fn: Any
    pin_memory: bool
    drop_last: bool
    timeout: float
    worker_init_fn: Any
    multiprocessing_context: Any
    generator: Any
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory_device: str
    in_order: bool
    seed: int | None
    reseed: bool
    threads_per_worker: int
    skip_errors: Any
    max_restarts: int
    device: Any
    backend: Any

    def __len__(self) -> int: ...


def is_batched(loader: Options) -> bool:
    return loader.batch_size is not None or loader.batch_sampler is not None


def index_sampler(loader: Options) -> Any:
    """What gives each task's indices."""
    return loader.batch_sampler if is_batched(loader) else loader.sampler


class Chosen(int):
    """A number that the loader chose. It stays marked when a framework copies the options."""


def resolve_workers(num_workers: Any) -> int:
    if isinstance(num_workers, str) and num_workers == "auto":
        return Chosen(cpus_per_rank())
    check_count("num_workers", num_workers, 0)
    return num_workers  # type: ignore[no-any-return]


def resolve_context(context: Any) -> Any:
    if isinstance(context, str):
        if context not in (methods := multiprocessing.get_all_start_methods()):
            raise ValueError(f"multiprocessing_context must be one of {methods}, not {context!r}")
        return multiprocessing.get_context(context)
    if context is not None and not isinstance(context, multiprocessing.context.BaseContext):
        raise TypeError(
            f"multiprocessing_context must be a start method or a context, not {context!r}"
        )
    return context


def default_context() -> Any:
    """multiprocessing's default, found without fixing it: the user may yet set another."""
    method = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.get_context(method or multiprocessing.get_all_start_methods()[0])


def resolve_skip_errors(skip_errors: Any) -> tuple[type[BaseException], ...]:
    if skip_errors is None:
        return ()
    kinds = tuple(skip_errors) if isinstance(skip_errors, tuple | list | set) else (skip_errors,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise TypeError(
            f"skip_errors takes exception classes, such as (OSError,), not {skip_errors!r}"
        )
    return kinds


def check(options: dict[str, Any], *, shuffles_itself: bool) -> None:
    """Raise for a bad value, or for two options that contradict each other."""
    _check_values(options)
    dataset, workers = options["dataset"], options["num_workers"]
    given = {
        name: f"{name}={options[name]!r}" if name in _SHOWN else name
        for name, unset in _UNSET.items()
        if not any(
            options[name] is one or (type(one) is int and options[name] == one) for one in unset
        )
    }
    causes = {name: _EXCLUDES[name] for name in _EXCLUDES if name in given}
    if is_stream(dataset):
        given["stream"] = f"a stream as the dataset ({type(dataset).__name__})"
        causes["stream"] = (
            "sampler",
            "batch_sampler",
            "threads_per_worker",
            *(() if shuffles_itself else ("shuffle",)),
        )
    if options["batch_size"] is None:
        given["unbatched"], causes["unbatched"] = "batch_size=None", ("drop_last",)
    if workers == 0 and not isinstance(workers, Chosen):
        given["inline"], causes["inline"] = "num_workers=0", _NEED_WORKERS
    for cause, excluded in causes.items():
        for name in excluded:
            if name in given:
                raise ValueError(f"{given[name]} cannot be combined with {given[cause]}")


_UNSET: dict[str, tuple[Any, ...]] = {
    "batch_size": (1, None),
    "shuffle": (None, 0),
    "drop_last": (None, 0),
    "timeout": (0,),
    "persistent_workers": (0,),
    "threads_per_worker": (1,),
    **dict.fromkeys(("sampler", "batch_sampler", "prefetch_factor", "generator", "seed"), (None,)),
    **dict.fromkeys(("multiprocessing_context", "backend"), (None,)),
}
_SHOWN = _UNSET.keys() - {"sampler", "batch_sampler", "generator", "multiprocessing_context"}
_EXCLUDES: dict[str, tuple[str, ...]] = {
    "sampler": ("shuffle",),
    "batch_sampler": ("batch_size", "shuffle", "sampler", "drop_last"),
    "seed": ("generator",),
    "backend": ("multiprocessing_context",),
}
_NEED_WORKERS = (
    "prefetch_factor",
    "persistent_workers",
    "multiprocessing_context",
    "timeout",
    "backend",
)


def _check_values(options: dict[str, Any]) -> None:
    dataset, timeout = options["dataset"], options["timeout"]
    if not hasattr(dataset, "__getitem__") and not hasattr(dataset, "__iter__"):
        raise TypeError(
            f"a dataset needs __getitem__ or __iter__, and {type(dataset).__name__} has neither"
        )
    for name, least in (("batch_size", 1), ("prefetch_factor", 1), ("seed", 0)):
        if options[name] is not None:
            check_count(name, options[name], least)
    check_count("threads_per_worker", options["threads_per_worker"])
    check_count("max_restarts", options["max_restarts"], 0)
    if not isinstance(timeout, numbers.Real) or not float(timeout) >= 0:
        raise ValueError(f"timeout must be a number of seconds, 0 for none, not {timeout!r}")
    for name in ("collate_fn", "worker_init_fn"):
        if options[name] is not None and not callable(options[name]):
            raise TypeError(f"{name} must be callable, not {options[name]!r}")
    if options["generator"] is not None:
        require_handle(options["generator"])
    resolve_skip_errors(options["skip_errors"])
    backend = options["backend"]
    if backend not in (None, "ray") and not hasattr(backend, "make_backend"):
        raise ValueError(
            f'backend must be None, "ray" or a dataloader.ray.RayOptions, not {backend!r}'
        )
