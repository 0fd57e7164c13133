"""A pipe's source."""

import math
import numbers
import os
import reprlib
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dataloader.data.datasets import call_set_epoch
from dataloader.data.samplers import pull_from
from dataloader.pipes import agreement
from dataloader.pipes.run import Address, Pairs, Run
from dataloader.pipes.step import Step, check_found


class _Uses:
    """Shared by the copies that the loader makes of a source."""

    announced = opened = gave_items = False


class IterableSource(Step):
    sizes: tuple[float, ...] | None = None

    def __init__(
        self,
        iterable: Iterable[Any],
        size: Callable[[Any], float] | None = None,
        *,
        splits_itself: bool | None = None,
    ) -> None:
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            raise TypeError(f"a pipe starts from an iterable, not {type(iterable).__name__}")
        if isinstance(iterable, str | bytes):
            raise TypeError(
                f"a pipe would read {iterable[:40]!r} letter by letter: put it in a list"
            )
        if isinstance(iterable, set | frozenset):
            raise TypeError("a set has another order in each process: start from sorted(items)")
        self.iterable, self.splits_itself = iterable, splits_itself
        self._uses = _Uses()
        if size is not None:
            if not callable(size):
                raise TypeError("size takes a function of a shard, such as os.path.getsize")
            if splits_itself:
                raise ValueError("size cannot be combined with splits_itself=True")
            self.iterable, self.splits_itself = list(iterable), False
            self.sizes = _weigh(self.iterable, size)

    def __repr__(self) -> str:
        return f"the source ({type(self.iterable).__name__})"

    def name_in_errors(self) -> str:
        return repr(self)

    def is_list(self) -> bool:
        """Whether it has no code that could draw numbers, or differ between workers."""
        return type(self.iterable) in (list, tuple, range)

    def set_epoch(self, epoch: int) -> None:
        call_set_epoch(self.iterable, epoch, set())

    def outline(self, describe: Callable[[Any], str]) -> str:
        return describe(self.iterable) if isinstance(self.iterable, Sequence) else "source"

    def is_source(self) -> bool:
        return True

    def snapshot(self) -> dict[str, Any]:
        return {}

    def survives_a_crash(self) -> bool:
        if isinstance(self.iterable, Step):
            return self.iterable.survives_a_crash()
        return hasattr(self.iterable, "__len__")  # unlike a queue, it reads the same again

    def count_pass(self) -> None:
        self._check_unused(self._uses.announced or self._uses.opened)
        self._uses.announced = True

    def is_collection(self) -> bool:
        return isinstance(self.iterable, Sequence | dict | np.ndarray)

    def is_one_shot(self) -> bool:
        """An iterator with an `__iter__` of its own may start afresh there."""
        method = getattr(type(self.iterable), "__iter__", None)
        may_rewind = isinstance(method, types.FunctionType) and method is not Iterator.__iter__
        return isinstance(self.iterable, Iterator) and not may_rewind

    def _check_unused(self, used: bool) -> None:
        if used and self.is_one_shot():
            raise self._used_up()

    def _used_up(self) -> RuntimeError:
        return RuntimeError(
            f"{self!r} is an iterator, which can be read only once. Give IterableWrapper a "
            "list, or an object whose __iter__ starts afresh."
        )

    def generate(self) -> Iterable[Any]:
        self._check_unused(self._uses.opened)
        self._uses.opened = True
        is_iterator = isinstance(self.iterable, Iterator)
        return self._unless_used_up() if is_iterator and not self.is_one_shot() else self.iterable

    def _unless_used_up(self) -> Iterator[Any]:
        is_empty = True
        for item in self.iterable:
            is_empty, self._uses.gave_items = False, True
            yield item
        if is_empty and self._uses.gave_items:
            raise self._used_up()

    def produce(self, run: Run) -> Pairs:
        counters, items = run.state(0, ()).counters, self.iterable
        if self.is_list():
            agreement.check_list(run, items)
            rest = items[counters[0] :] if counters[0] else items  # type: ignore[index]
        elif counters[0] and not run.setting and isinstance(items, Iterator):
            rest = pull_from(items)  # it was pickled with its position
        else:
            yield from super().produce(run)
            return
        for pair in enumerate(rest, counters[0]):
            counters[0] += 1
            yield pair

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        if not isinstance(items := self.iterable, Sequence):
            return super().recall(run, addresses)
        return check_found({at: items[at] for at in addresses if at < len(items)}, addresses, self)


def _weigh(shards: Iterable[Any], size: Callable[[Any], float]) -> tuple[float, ...]:
    sizes: list[float] = []
    for shard in shards:
        if not isinstance(found := size(shard), numbers.Real) or not 0 <= float(found) < math.inf:
            raise ValueError(
                f"size gave {found!r} for {name_shard(shard)}, and not a number of 0 or more"
            )
        sizes.append(float(found))
    least = min(filter(None, sizes), default=1) / 1024  # or one worker would get all the empty ones
    return tuple(found or least for found in sizes)


def has_sizes(step: Step) -> bool:
    return any(isinstance(one, IterableSource) and one.sizes for one in step.walk())


def name_shard(shard: object) -> str:
    """A path in full, and anything else in short."""
    if isinstance(shard, os.PathLike):
        shard = os.fspath(shard)
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 300
    return brief.repr(shard)
