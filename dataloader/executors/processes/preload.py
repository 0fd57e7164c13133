"""The fork server imports this module, and with it the libraries that `fork_server` asks for."""

import contextlib
import functools
import importlib
import json
import os
import sys
from collections.abc import Iterator

import numpy as np
import psutil

from dataloader.executors.processes.fork_server import REQUEST, set_variables
from dataloader.inspection.throwaway import observe


def _preload(names: list[str]) -> None:
    had_torch = "torch" in sys.modules
    if any(name.startswith(("torch.", "dataloader.torch")) or name == "torch" for name in names):
        _import("dataloader.torch")  # known to start no thread, and too slow to import twice
    while names := [name for name in names if name not in sys.modules]:
        safe = observe(functools.partial(_until_threads_start, names)).steps
        for name in safe:
            _import(name)
        names = names[len(safe) + 1 :]
    # The program's other processes come from this server too, and expect numbers of their own.
    if getattr(np.random.get_bit_generator(), "seed_seq", None) is not None:  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
        os.register_at_fork(after_in_child=np.random.seed)
    if not had_torch and (torch := sys.modules.get("torch")):
        _import("dataloader.torch")
        os.register_at_fork(after_in_child=torch.default_generator.seed)


def _import(name: str) -> None:
    with contextlib.suppress(Exception):  # it raises again in the worker that needs it
        importlib.import_module(name)


def _until_threads_start(names: list[str]) -> Iterator[str]:
    """Workers would lack the threads that an import starts, and wait for them."""
    for name in names:
        importlib.import_module(name)
        if not (pid := os.fork()):  # which ends the pools that know about forks
            os._exit(0)
        os.waitpid(pid, 0)
        if psutil.Process().num_threads() > 1:
            return
        yield name


if REQUEST in os.environ:
    _names, _variables = json.loads(os.environ[REQUEST])
    set_variables(_variables)
    _preload(_names)
