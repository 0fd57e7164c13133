"""`sample_rng`, and the scope that tells it which sample is being read."""

from collections.abc import Collection
from contextvars import ContextVar
from typing import Any

import numpy as np

from dataloader.seeding.seeds import keyed_rng


class Scope:
    """Names the current sample by `key` and its position, `first + cell[0]`.

    A reading loop only stores to `cell`, so samples that want no generator pay for none.
    """

    __slots__ = ("_for", "_rng", "cell", "first", "key", "reseeded")

    def __init__(self, key: Any, cell: Any, first: int = 0) -> None:
        self.key, self.cell, self.first = key, cell, first
        self._for: Any = None
        self.reseeded: Collection[int] = ()
        """The ids of the cores of the held generators that the worker re-seeds."""

    def rng(self) -> np.random.Generator:
        offset = self.cell[0]
        if type(offset) is not int:  # a pipe's address
            sample = self.key, offset
        else:
            sample = self.key, self.first + offset if offset >= 0 else ("batch", self.first)
        if sample != self._for:
            self._for, self._rng = sample, keyed_rng(sample)
        return self._rng


current: ContextVar[Scope | None] = ContextVar("sample", default=None)


def sample_rng() -> np.random.Generator:
    """The generator of the sample being read, for use in `__getitem__` and transforms.

    Its numbers depend on the loader's seed, the epoch, the rank and the sample's position in the
    epoch, and not on the batch size, the worker or the thread. A hand-written stream gets one
    generator per worker and epoch. Outside a loader, it is seeded by the operating system.
    """
    scope = current.get()
    return np.random.default_rng() if scope is None else scope.rng()
