"""Accelerate builds a new loader from each one that it is given. This makes the new one ours."""

import contextlib
import functools
from typing import Any
from unittest import mock

from torch.utils import data

from dataloader import options as checks
from dataloader.data.datasets import is_stream
from dataloader.errors import private_name
from dataloader.options import Extras
from dataloader.torch.accelerate_pipes import is_wrapped_pipe
from dataloader.torch.core import CORE, StockCore, TorchCore
from dataloader.torch.installs import OPTIONS
from dataloader.torch.loader import DataLoader
from dataloader.torch.patching import install
from dataloader.worker.managed import ManagedStream

# Not `device`: Accelerate has an option of that name, and places the batches itself.
_CARRIED = [name for name in OPTIONS if name != "device"]


def use_in_accelerate(**options: Any) -> contextlib.ExitStack:
    """Call `install`, and make each loader that Accelerate prepares a drop-in, which has a state.

    A `dataloader.torch.DataLoader` keeps its `reseed`, `threads_per_worker`, `skip_errors`,
    `max_restarts`, `backend` and `even_ranks`. `options` sets these for stock loaders, such as the
    Trainer's. The call holds for the process. To limit it to a block, use it in a `with` statement.
    """
    from accelerate import data_loader

    if unknown := sorted(options.keys() - _CARRIED):
        raise TypeError(f"use_in_accelerate takes {', '.join(_CARRIED)}, not {', '.join(unknown)}")
    checks.check_extras(Extras(**options))
    adapter = private_name(data_loader, "DataLoaderAdapter")
    copied = private_name(data_loader, "_PYTORCH_DATALOADER_KWARGS")  # from the old loader
    undo = install(quiet=True)
    undo.enter_context(mock.patch.dict(copied, {CORE: None}))
    undo.enter_context(
        mock.patch.object(data_loader, "DataLoader", _BuildsOurs("", (), {"given": options}))
    )
    undo.enter_context(mock.patch.object(adapter, "__init__", _with_our_state(adapter.__init__)))
    return undo


class _BuildsOurs(type):
    """Takes the place of torch's class: calling it gives our loader, and any loader is one."""

    given: dict[str, Any]

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, data.DataLoader)

    def __call__(cls, dataset: Any, **options: Any) -> DataLoader[Any]:
        core = options.pop(CORE, None)
        is_stock = not isinstance(core, TorchCore) or isinstance(core, StockCore)
        own = cls.given if is_stock else core.extras.changed()
        carried = {name: own[name] for name in _CARRIED if name in own}
        if not is_stream(dataset):
            carried.pop("even_ranks", None)
        is_pipe = isinstance(dataset, ManagedStream) or is_wrapped_pipe(dataset)
        if "seed" in own and not is_pipe:
            raise ValueError(
                "a loader that Accelerate prepares cannot have a seed: skip_first_batches() would "
                "take another order, and lose samples. Call accelerate.utils.set_seed() instead."
            )
        loader: DataLoader[Any] = DataLoader(dataset, **options, **carried)
        if is_pipe:  # the constructor would not know it inside Accelerate's wrapper
            of_pipes = {name: own[name] for name in ("seed", "shuffle") if name in own}
            loader._loader_core = TorchCore(Extras(**carried, **of_pipes))
        return loader


def _with_our_state(original: Any) -> Any:
    """Accelerate is to save our loader's own state, and to refuse where that would be wrong."""
    from accelerate import PartialState, data_loader

    @functools.wraps(original)
    def init(self: Any, dataset: Any, use_stateful_dataloader: bool = False, **kwargs: Any) -> None:
        is_alone = PartialState().num_processes == 1
        if use_stateful_dataloader and not is_alone:
            raise ValueError(
                "with use_stateful_dataloader=True, all processes write one file at once, which "
                "can damage it. Leave it off, and call accelerator.register_for_checkpointing() "
                "on the prepared loader."
            )
        original(self, dataset, **kwargs)
        self.use_stateful_dataloader = use_stateful_dataloader
        self.adjust_state_dict_for_prefetch = _leave_as_it_is  # it expects torchdata's keys
        if type(self) is data_loader.DataLoaderDispatcher and not is_alone:
            self.state_dict = _refuse_state

    return init


def _leave_as_it_is() -> None:
    pass


def _refuse_state() -> None:
    raise RuntimeError(
        "a loader that dispatches to other processes has read ahead of them, so resuming from "
        "its state would lose batches. Use DataLoaderConfiguration(dispatch_batches=False)."
    )
