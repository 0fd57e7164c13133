"""A pipe's source."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dataloader.engine.epoch_sync import call_set_epoch
from dataloader.pipes.run import Address, Pairs, Run
from dataloader.pipes.step import Step, check_found
from dataloader.replay import Trail, sequence_digest


class _Uses:
    """Shared by the copies that the loader makes of a source."""

    announced = opened = False


class Source(Step):
    def __init__(self, iterable: Iterable[Any], *, splits_itself: bool | None = None) -> None:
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

    def __repr__(self) -> str:
        return f"the source ({type(self.iterable).__name__})"

    def set_epoch(self, epoch: int) -> None:
        call_set_epoch(self.iterable, epoch, set())

    def outline(self) -> str:
        return sequence_digest(self.iterable) if isinstance(self.iterable, Sequence) else "source"

    def snapshot(self) -> dict[str, Any]:
        return {}

    def survives_a_crash(self) -> bool:
        return hasattr(
            self.iterable, "__len__"
        )  # unlike a queue or a socket, it reads the same again

    def count_pass(self) -> None:
        self._check_unused(self._uses.announced or self._uses.opened)
        self._uses.announced = True

    def _check_unused(self, used: bool) -> None:
        if used and isinstance(self.iterable, Iterator):
            raise RuntimeError(
                f"{self!r} is an iterator, which can be read only once. Give IterableWrapper a "
                "list, or an object whose __iter__ starts afresh."
            )

    def generate(self) -> Iterable[Any]:
        self._check_unused(self._uses.opened)
        self._uses.opened = True
        return self.iterable

    def numbered(self, run: Run, start: int, trail: Trail) -> Pairs:
        if start and not run.setting and isinstance(self.iterable, Iterator):
            return enumerate(self.iterable, start)  # it was pickled with its position
        if type(self.iterable) in (list, tuple, range):  # no code that could draw numbers
            return enumerate(self.iterable[start:] if start else self.iterable, start)  # type: ignore[index]
        return super().numbered(run, start, trail)

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        if not isinstance(items := self.iterable, Sequence):
            return super().recall(run, addresses)
        return check_found({at: items[at] for at in addresses if at < len(items)}, addresses, self)
