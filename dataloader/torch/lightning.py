"""Lightning reads one batch ahead of training when a loader has no length.

It saves the loader's state without allowing for that, so resuming would lose the batch.
"""

import inspect
import itertools
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self


def find_prefetcher() -> Any:
    """Lightning's fetcher, if it is the one that is calling `iter(loader)` and it reads ahead."""
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), 12):
        if frame.f_code.co_qualname == "_PrefetchDataFetcher.__iter__":
            fetcher = frame.f_locals["self"]
            return fetcher if fetcher.length is None else None
    return None


class OneBehind(Iterator[Any]):
    """Passes batches on, and keeps the state from before the latest."""

    def __init__(self, batches: Iterator[Any], save: Callable[[], Any], fetcher: Any) -> None:
        self._batches, self._save, self._fetcher = batches, save, weakref.ref(fetcher)
        self._before: Any = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._before = self._save()
        return next(self._batches)

    def trained_state(self) -> Any:
        """None unless Lightning holds a batch that it has not trained on."""
        return self._before if getattr(self._fetcher(), "batches", None) else None
