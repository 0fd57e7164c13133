"""How torch support reaches the layers below it, which never import it.

Each layer says in a protocol what it needs of torch, and has a slot that `dataloader.torch` fills.
"""

import sys
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

on_first_use: list[Callable[[], object]] = []
"""Fills the slots. A program that has not imported torch never gets that far."""


class TorchSlot(Generic[T]):
    support: T | None = None

    def get(self) -> T | None:
        """None unless the program has imported torch."""
        if self.support is None and "torch" in sys.modules:
            on_first_use[0]()
        return self.support

    def require(self, feature: str = "this") -> T:
        try:
            if self.support is None:
                on_first_use[0]()
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            raise ModuleNotFoundError(f"{feature} needs torch, which is not installed") from error
        assert self.support is not None
        return self.support
