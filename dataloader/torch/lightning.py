"""Lightning reads one batch ahead of training when a loader has no length.

It saves the loader's state without allowing for that, so resuming would lose the batch.
"""

import weakref
from typing import Self

from dataloader.errors import private_name
from dataloader.resume.position import History
from dataloader.torch.callers import find_caller

_FETCHERS = "lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers"


class ReadAhead:
    before: History | None = None
    """The history from before the latest batch."""

    def __init__(self, fetcher: object) -> None:
        self._fetcher = weakref.ref(fetcher)

    @classmethod
    def of_caller(cls) -> Self | None:
        """None unless Lightning is calling `iter(loader)`, and reads ahead."""
        fetcher = find_caller("_PrefetchDataFetcher", *_FETCHERS)
        return (
            None if fetcher is None or private_name(fetcher, "length") is not None else cls(fetcher)
        )

    def trained(self) -> History | None:
        """None unless Lightning holds a batch that it has not trained on."""
        fetcher = self._fetcher()
        return self.before if fetcher is not None and private_name(fetcher, "batches") else None
