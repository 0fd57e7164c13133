"""What `iter(loader)` returns."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any, Self

from dataloader.engine.epoch import Pass
from dataloader.engine.messages import Result
from dataloader.errors import CheckpointError
from dataloader.stats import Counters


class Batches(Iterator[Any]):
    """The batches of the first of `passes` that has any.

    There are two when a run resumes, since the saved epoch may turn out to have been complete.
    `lenient` says that it probably was, so that it may be left if it cannot be replayed.
    """

    def __init__(
        self,
        passes: Sequence[Callable[[], Pass]],
        counters: Counters,
        length: Callable[[], int],
        *,
        lazy: bool,
        lenient: bool,
    ) -> None:
        self._passes, self._counters, self._length = passes, counters, length
        self._ignorable = (CheckpointError,) if lenient and len(passes) > 1 else ()
        self._clock = perf_counter()
        counters.epochs += 1
        self._pass: Pass | None = None
        if not lazy:
            self._pass, self._passes = passes[0](), ()
        self._account(self._clock)

    def _account(self, asked: float) -> float:
        now, counters = perf_counter(), self._counters
        counters.waited += now - asked
        counters.elapsed += now - self._clock
        self._clock = now
        return now

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        asked = perf_counter()
        result = self._pass.next(asked) if self._pass else self._start(asked)
        if result is None:
            if self._pass:
                self._account(asked)
            self._pass = None
            raise StopIteration
        self._counters.add_batch(result, asked, self._account(asked))
        return result.value

    def _start(self, asked: float) -> Result | None:
        passes, self._passes = self._passes, ()
        for start in passes:
            with contextlib.suppress(*self._ignorable):
                self._pass = start()
                if result := self._pass.next(asked):
                    return result
            self._ignorable = ()
        return None

    def __len__(self) -> int:
        return self._length()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an iterator cannot be pickled: save loader.state_dict() instead")
