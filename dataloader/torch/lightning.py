"""Lightning reads one batch ahead of training when a loader has no length.

It saves the loader's state without allowing for that, so resuming would lose the batch.
"""

import inspect
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from dataloader.errors import private_name
from dataloader.resume.position import History

_FETCHERS = "lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers"


def find_prefetcher() -> object:
    """Lightning's fetcher, if it is the one that is calling `iter(loader)` and it reads ahead."""
    modules = (sys.modules[name] for name in _FETCHERS if name in sys.modules)
    if kinds := tuple(private_name(module, "_PrefetchDataFetcher") for module in modules):
        for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), 12):
            is_iter = frame.f_code.co_name == "__iter__"
            if is_iter and isinstance(fetcher := frame.f_locals.get("self"), kinds):
                return fetcher if private_name(fetcher, "length") is None else None
    return None


class OneBehind(Iterator[Any]):
    """Passes batches on, and keeps the history from before the latest."""

    def __init__(self, batches: Iterator[Any], now: Callable[[], History], fetcher: object) -> None:
        self._batches, self._now, self._fetcher = batches, now, weakref.ref(fetcher)
        self._before: History | None = None

    def __next__(self) -> Any:
        self._before = self._now()
        return next(self._batches)

    def trained(self) -> History | None:
        """None unless Lightning holds a batch that it has not trained on."""
        fetcher = self._fetcher()
        return self._before if fetcher is not None and private_name(fetcher, "batches") else None
