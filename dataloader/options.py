"""The loader's options: their types, their defaults and their checks."""

import multiprocessing
import numbers
import threading
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any

from dataloader.data.datasets import is_stream
from dataloader.data.ranks import cpus_per_rank
from dataloader.data.samplers import check_count
from dataloader.engine.delivery import torch_delivery
from dataloader.seeding.generators import require_rng
from dataloader.worker.managed import ManagedStream


@dataclass(frozen=True)
class Extras:
    """The options that torch lacks or does not keep. A subclass may use their names for itself."""

    shuffle: bool | None = None
    seed: int | None = None
    reseed: bool = True
    threads_per_worker: int = 1
    skip_errors: object = None
    max_restarts: int = 3
    device: object = None
    backend: Any = None
    even_ranks: bool = False

    def changed(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(Extras, name)}


class Chosen(int):
    """A number that the loader chose. It stays marked when a framework copies the options."""


def resolve_workers(num_workers: int | str) -> int:
    if isinstance(num_workers, str) and num_workers == "auto":
        return Chosen(cpus_per_rank())
    check_count("num_workers", num_workers, 0)
    return num_workers  # type: ignore[return-value]


def resolve_context(context: object) -> BaseContext | None:
    if isinstance(context, str):
        if context not in (methods := multiprocessing.get_all_start_methods()):
            raise ValueError(f"multiprocessing_context must be one of {methods}, not {context!r}")
        return multiprocessing.get_context(context)
    if context is not None and not isinstance(context, BaseContext):
        raise TypeError(
            f"multiprocessing_context must be a start method or a context, not {context!r}"
        )
    if threading.Thread in getattr(getattr(context, "Process", None), "__mro__", ()):
        raise TypeError("multiprocessing_context makes threads: use threads_per_worker instead")
    return context


def default_context() -> BaseContext:
    """multiprocessing's default, found without fixing it: the user may yet set another."""
    method = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.get_context(method or multiprocessing.get_all_start_methods()[0])


def resolve_skip_errors(skip_errors: object) -> tuple[type[BaseException], ...]:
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

    def is_set(name: str) -> bool:
        value = options[name]
        return value is not None and not (name in _NEUTRAL and value == _NEUTRAL[name])

    def show(name: str) -> str:
        return f"{name}={options[name]!r}" if isinstance(options[name], int | float | str) else name

    def exclude(cause: str, *names: str) -> None:
        for name in filter(is_set, names):
            raise ValueError(f"{show(name)} cannot be combined with {cause}")

    for name in filter(is_set, _EXCLUDES):
        exclude(show(name), *_EXCLUDES[name])
    if is_stream(options["dataset"]):
        stream = f"a stream as the dataset ({type(options['dataset']).__name__})"
        exclude(stream, "sampler", "batch_sampler", "threads_per_worker")
        if not shuffles_itself:
            exclude(stream, "shuffle")
    elif options["even_ranks"]:
        raise ValueError(
            "even_ranks=True is for streams. For an indexed dataset, DistributedSampler gives all "
            "ranks the same number of batches."
        )
    if options["batch_size"] is None:
        exclude("batch_size=None", "drop_last")
    if options["num_workers"] == 0 and not isinstance(options["num_workers"], Chosen):
        exclude("num_workers=0", "prefetch_factor", "persistent_workers", "timeout")
        exclude("num_workers=0", "multiprocessing_context", "backend")


_NEUTRAL = {
    "batch_size": 1,
    "shuffle": False,
    "drop_last": False,
    "timeout": 0,
    "persistent_workers": False,
    "threads_per_worker": 1,
}
_EXCLUDES = {
    "sampler": ["shuffle"],
    "batch_sampler": ["batch_size", "shuffle", "sampler", "drop_last"],
    "seed": ["generator"],
    "backend": ["multiprocessing_context"],
}


def _check_values(options: dict[str, Any]) -> None:
    dataset, timeout = options["dataset"], options["timeout"]
    if not hasattr(dataset, "__getitem__") and not hasattr(dataset, "__iter__"):
        raise TypeError(
            f"a dataset needs __getitem__ or __iter__, and {type(dataset).__name__} has neither"
        )
    for name in ("batch_size", "prefetch_factor"):
        if options[name] is not None:
            check_count(name, options[name])
    if not isinstance(timeout, numbers.Real) or not float(timeout) >= 0:
        raise ValueError(f"timeout must be a number of seconds, 0 for none, not {timeout!r}")
    for name in ("collate_fn", "worker_init_fn"):
        if options[name] is not None and not callable(options[name]):
            raise TypeError(f"{name} must be callable, not {options[name]!r}")
    parts = vars(dataset).get("datasets") if hasattr(dataset, "__dict__") else None
    if isinstance(parts, list | tuple) and any(isinstance(part, ManagedStream) for part in parts):
        raise TypeError(
            f"pipes in a {type(dataset).__name__} would not be sharded: use pipe.concat()"
        )
    if options["generator"] is not None:
        require_rng(options["generator"])


def check_device(device: object) -> None:
    torch_delivery.require("pin_memory or device").check_device(device)


def check_extras(extras: Extras) -> None:
    if extras.seed is not None:
        check_count("seed", extras.seed, 0)
    check_count("threads_per_worker", extras.threads_per_worker)
    check_count("max_restarts", extras.max_restarts, 0)
    resolve_skip_errors(extras.skip_errors)
    if extras.device is not None:
        check_device(extras.device)
    backend = extras.backend
    if backend not in (None, "ray") and not hasattr(backend, "make_backend"):
        raise ValueError(
            f'backend must be None, "ray" or a dataloader.ray.RayOptions, not {backend!r}'
        )
