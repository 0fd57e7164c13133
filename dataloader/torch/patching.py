"""Putting the engine under torch's own loader class."""

import contextlib
import functools
import json
import os
from multiprocessing.context import BaseContext
from typing import Any
from unittest import mock

from torch.utils import data

from dataloader.data.datasets import IterableDataset
from dataloader.torch import installs, report
from dataloader.torch.core import CORE, StockCore, existing_core, keep_iterator
from dataloader.torch.iterator import iterate
from dataloader.torch.private import BaseIterator, forget_stream_classes
from dataloader.worker.managed import ManagedStream
from shm.weak import WeakList

VARIABLE = "DATALOADER_INSTALL"
"""Holds the options of `python -m dataloader.torch`, for each process of the program."""

_patches = contextlib.ExitStack()
_adopted: WeakList[Any] = WeakList()


def install(
    *, prefetch_factor: int | None = None, quiet: bool = False, **options: Any
) -> contextlib.ExitStack:
    """Run every `torch.utils.data.DataLoader` and subclass in this process on our engine.

    The call holds for the process. To limit it to a block, use it in a `with` statement.

    Args:
        prefetch_factor: For loaders that have the default, under which small batches are read
            further ahead than torch reads them.
        quiet: Leave out the line that says, for each loader, which engine runs it.
        **options: `reseed`, `threads_per_worker`, `skip_errors`, `max_restarts`, `device` and
            `backend`, as `dataloader.DataLoader` takes them. A drop-in keeps those of its own
            that differ from the defaults.
    """
    installation = installs.Installation(options, prefetch_factor, quiet)
    if not installs.active:
        _patch()
    installs.active.append(installation)
    undo = contextlib.ExitStack()
    undo.callback(_uninstall, installation)
    return undo


def install_for_command() -> None:
    if VARIABLE in os.environ:
        install(**json.loads(os.environ[VARIABLE]))


def _patch() -> None:
    kept = property(lambda loader: vars(loader).get("_iterator"), keep_iterator, keep_iterator)
    _patches.callback(forget_stream_classes)
    for owner, name, value in (
        (data.DataLoader, "_get_iterator", _on_our_engine(data.DataLoader._get_iterator)),
        (data.DataLoader, "_iterator", kept),
        (data.IterableDataset, "__subclasshook__", classmethod(_takes_our_streams)),
        (BaseIterator, "__init__", _reporting(BaseIterator.__init__)),
    ):
        _patches.enter_context(mock.patch.object(owner, name, value, create=True))
    forget_stream_classes()


def _uninstall(installation: installs.Installation) -> None:
    installs.active.remove(installation)
    if not installs.active:
        _patches.close()
        for loader in _adopted:  # a pass that is under way goes on to its end
            vars(loader).pop(CORE, None)
            loader._iterator = None
        _adopted.clear()
        report.forget()


def _on_our_engine(original: Any) -> Any:
    @functools.wraps(original)
    def get_iterator(loader: Any) -> Any:
        context = loader.multiprocessing_context
        if context is not None and type(context).__module__ != BaseContext.__module__:
            return original(loader)  # such as MONAI's, whose processes are threads
        if (core := existing_core(loader)) is None:
            core = vars(loader)[CORE] = StockCore(loader)
            _adopted.add(loader)
        core.planner.retire_workers()  # only `_reset` goes on with persistent ones
        return iterate(core, loader)

    return get_iterator


def _takes_our_streams(cls: type, other: type) -> Any:
    """Frameworks take anything for an indexed dataset that is not one of torch's streams."""
    is_ours = cls is data.IterableDataset and issubclass(other, IterableDataset)
    return is_ours or NotImplemented


def _reporting(original: Any) -> Any:
    @functools.wraps(original)
    def init(iterator: object, loader: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(loader.dataset, ManagedStream):
            raise TypeError(
                f"{type(loader).__name__} makes its own iterator, which would not split a pipe "
                "among workers and ranks. Use dataloader.torch.DataLoader."
            )
        if line := report.due_for(loader):
            line.say_theirs()
        original(iterator, loader, *args, **kwargs)

    return init
