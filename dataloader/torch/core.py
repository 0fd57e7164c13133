"""The core of a loader that is one of torch's: the drop-in, or any that `install` has reached."""

import weakref
from functools import partial
from typing import Any

from dataloader.core import LoaderCore
from dataloader.engine.config import Config
from dataloader.engine.lengths import count_stream_batches
from dataloader.options import Extras
from dataloader.torch import accelerate_pipes, installs
from dataloader.torch.planner import TorchPlanner

CORE = "_loader_core"
"""The attribute in which a loader holds its core."""


class TorchCore(LoaderCore):
    planner_class = TorchPlanner

    def extras_in_force(self) -> Extras:
        return installs.fill_in(self.extras)

    def config(self, loader: Any) -> Config:
        # torch's loader may hold its iterator, and dropping it has to end the workers at once.
        config = super().config(loader)._replace(length=partial(len, weakref.proxy(loader)))
        if config.adaptive and (depth := installs.prefetch_factor()):
            config = config._replace(prefetch_factor=depth, adaptive=False)
        return accelerate_pipes.unwrap(config) if config.job.stream else config

    def config_for_pass(self, loader: Any) -> Config:
        config = accelerate_pipes.read_for_all(super().config_for_pass(loader))
        return accelerate_pipes.follow(self.planner, config)

    def count_batches(self, loader: Any) -> int:
        config = accelerate_pipes.read_for_all(self.config(loader))
        return count_stream_batches(config, self.planner.history, len(loader.dataset))

    def drop_iterator(self) -> None:
        self.close()


class StockCore(TorchCore):
    """It is no part of its loader: a copy of that gets another, and a pickle none."""

    def __init__(self, loader: object) -> None:
        super().__init__(Extras())
        self.owner = id(loader)

    def is_depth_default(self, prefetch_factor: int | None) -> bool:
        return prefetch_factor in (None, 2)  # torch's constructor has put 2 in place of None

    def drop_iterator(self) -> None:
        self.planner.retire_workers()  # whoever else holds it may go on

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


def existing_core(loader: object) -> TorchCore | None:
    core = vars(loader).get(CORE)
    return None if isinstance(core, StockCore) and core.owner != id(loader) else core


def keep_iterator(loader: Any, iterator: object = None) -> None:
    """Assigns to `_iterator`. Under torch, dropping that ends the persistent workers."""
    vars(loader)["_iterator"] = iterator
    if iterator is None and (core := existing_core(loader)) and loader.persistent_workers:
        core.drop_iterator()
