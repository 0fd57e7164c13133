"""Accelerate builds a new loader from each one that it is given. This makes the new one ours."""

import contextlib
import inspect
import warnings
from typing import Any
from unittest import mock

from torch.utils import data

from dataloader.errors import private_name
from dataloader.torch.loader import DataLoader

# Not `device`: Accelerate has an option of that name, and places the batches itself.
_CARRIED = "reseed", "threads_per_worker", "skip_errors", "max_restarts", "backend"


def use_in_accelerate(**options: Any) -> contextlib.ExitStack:
    """Make every loader that Accelerate or `transformers.Trainer` prepares from now on one of ours.

    A `dataloader.torch.DataLoader` keeps its `reseed`, `threads_per_worker`, `skip_errors`,
    `max_restarts` and `backend`. `options` sets these for stock loaders, such as the Trainer's.
    The call holds for the process. To limit it to a block, use it in a `with` statement.
    """
    from accelerate import data_loader

    if unknown := sorted(options.keys() - _CARRIED):
        raise TypeError(f"use_in_accelerate takes {', '.join(_CARRIED)}, not {', '.join(unknown)}")
    parameters = inspect.signature(DataLoader).parameters
    defaults = {name: parameters[name].default for name in (*_CARRIED, "seed")}
    adapter = data_loader.DataLoaderAdapter
    patches = contextlib.ExitStack()
    for patch in (
        mock.patch.object(data_loader, "DataLoader", _StandIn),
        # The attributes that it copies from the old loader, with their defaults.
        mock.patch.dict(
            private_name(data_loader, "_PYTORCH_DATALOADER_KWARGS"), defaults | options
        ),
        mock.patch.object(adapter, "__init__", _without_torchdata(adapter.__init__)),
        mock.patch.object(data_loader.DataLoaderDispatcher, "state_dict", _dispatchers_state),
    ):
        patches.enter_context(patch)
    return patches


class _BuildsOurs(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, data.DataLoader)

    def __call__(cls, *args: Any, seed: int | None = None, **options: Any) -> DataLoader[Any]:
        # skip_first_batches() makes a loader that knows neither the epoch nor the stock sampler.
        # With a seed it would take another order than the run that it resumes, and lose samples.
        if seed is not None:
            warnings.warn(
                "seed= has no effect on a loader that Accelerate prepares. "
                "Call accelerate.utils.set_seed() instead.",
                stacklevel=2,
            )
        return DataLoader(*args, **options)


class _StandIn(metaclass=_BuildsOurs):
    """Takes the place of torch's class: calling it gives our loader, and any loader is one."""


def _without_torchdata(original: Any) -> Any:
    """With `use_stateful_dataloader=True`, Accelerate is to save our loader's own state."""
    from accelerate import PartialState

    def init(self: Any, dataset: Any, use_stateful_dataloader: bool = False, **kwargs: Any) -> None:
        if use_stateful_dataloader and PartialState().num_processes > 1:
            raise ValueError(
                "with use_stateful_dataloader=True, all processes write one file at once, which "
                "can damage it. Leave it off, and call accelerator.register_for_checkpointing() "
                "on the prepared loader."
            )
        original(self, dataset, **kwargs)
        self.use_stateful_dataloader = use_stateful_dataloader

    return init


def _dispatchers_state(self: Any) -> Any:
    if self.state.num_processes > 1:
        raise RuntimeError(
            "a loader that dispatches to other processes has read ahead of them, so resuming from "
            "its state would lose batches. Use DataLoaderConfiguration(dispatch_batches=False)."
        )
    return self.dl_state_dict
