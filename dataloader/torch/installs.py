"""The calls of `install` that are in force, and the options that they give to every loader."""

import functools
import pkgutil
from dataclasses import dataclass, replace
from typing import Any

from dataloader import options
from dataloader.data.samplers import check_count
from dataloader.data.worker_info import get_worker_info
from dataloader.options import Extras

OPTIONS = (
    "reseed",
    "threads_per_worker",
    "skip_errors",
    "max_restarts",
    "device",
    "backend",
    "even_ranks",
)


@dataclass(frozen=True, eq=False)
class Installation:
    extras: dict[str, Any]
    prefetch_factor: int | None
    quiet: bool

    def __post_init__(self) -> None:
        if "seed" in self.extras:
            raise TypeError(
                "one seed cannot serve every loader: those that are made anew for each epoch would "
                "repeat themselves. Call torch.manual_seed(), which fixes the order and the "
                "augmentations."
            )
        if unknown := sorted(self.extras.keys() - OPTIONS):
            known = ", ".join([*OPTIONS, "prefetch_factor", "quiet"])
            raise TypeError(f"install takes {known}, not {', '.join(unknown)}")
        names = self.extras.get("skip_errors")
        later = {"skip_errors": None} if isinstance(names, str) and "." in names else {}
        options.check_extras(Extras(**_resolved(self.extras | later)))
        if self.prefetch_factor is not None:
            check_count("prefetch_factor", self.prefetch_factor)


active: list[Installation] = []
"""From the oldest. Where two give the same option, the newer one holds."""


def fill_in(own: Extras) -> Extras:
    """A loader's own options, with the installed ones where it has the default."""
    if not active:
        return own
    given = {name: value for one in active for name, value in one.extras.items()}
    if get_worker_info():  # a loader inside a dataset feeds that, and not the training loop
        given |= {"device": None, "backend": None, "even_ranks": False}
    return replace(own, **_resolved(given) | own.changed())


def prefetch_factor() -> int | None:
    return next(filter(None, (one.prefetch_factor for one in reversed(active))), None)


def is_quiet() -> bool:
    return all(one.quiet for one in active)


def _resolved(extras: dict[str, Any]) -> dict[str, Any]:
    names = extras.get("skip_errors")
    return extras | {"skip_errors": _classes(names)} if isinstance(names, str) else extras


@functools.cache
def _classes(names: str) -> tuple[object, ...]:
    """A dotted name is looked up only when a loader runs, since the script may define it."""
    try:
        dotted = (name if "." in name else f"builtins.{name}" for name in names.split(","))
        return tuple(map(pkgutil.resolve_name, dotted))
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"skip_errors cannot find {names!r}: {error}") from None
