"""The fork server imports this module, and with it the libraries that `fork_server` asks for."""

import contextlib
import functools
import importlib
import json
import os
import secrets
import signal
import sys
from collections.abc import Iterator

import numpy as np
import psutil

from dataloader.executors.processes.fork_server import REQUEST, set_variables
from dataloader.inspection.throwaway import observe
from dataloader.interrupts import PREEMPTION
from dataloader.seeding.generators import Rng, rng_of
from dataloader.seeding.heap import scan_heap


def _preload(names: list[str]) -> None:
    had_torch = "torch" in sys.modules
    if any(name.startswith(("torch.", "dataloader.torch")) or name == "torch" for name in names):
        _import("dataloader.torch")  # known to start no thread, and too slow to import twice
    drawn_anew: list[Rng] = []
    while names := [name for name in names if name not in sys.modules]:
        before = _generators()
        safe = dict(observe(functools.partial(_while_harmless, names)).steps)
        for name in safe:
            _import(name)
        repeatable = set(before).union(*safe.values())
        drawn_anew += [rng for state, rng in _generators().items() if state not in repeatable]
        names = names[len(safe) + 1 :]
    # The program's other processes come from this server too, and expect numbers of their own.
    os.register_at_fork(after_in_child=functools.partial(_seed_anew, drawn_anew))
    if getattr(np.random.get_bit_generator(), "seed_seq", None) is not None:  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
        os.register_at_fork(after_in_child=np.random.seed)
    if not had_torch and (torch := sys.modules.get("torch")):
        _import("dataloader.torch")
        os.register_at_fork(after_in_child=torch.default_generator.seed)


def _seed_anew(rngs: list[Rng]) -> None:
    for rng in rngs:
        rng.reseed(secrets.randbits(62), 0)


def _import(name: str) -> None:
    with contextlib.suppress(Exception):  # it raises again in the worker that needs it
        importlib.import_module(name)


def _generators() -> dict[str, Rng]:
    return {rng.fingerprint(): rng for rng in map(rng_of, scan_heap([])) if rng}


def _while_harmless(names: list[str]) -> Iterator[tuple[str, set[str]]]:
    """Workers would lack the threads that an import starts, and share the files that it opens."""
    process = psutil.Process()
    descriptors = process.num_fds()
    for name in names:
        importlib.import_module(name)
        if not (pid := os.fork()):  # which ends the pools that know about forks
            os._exit(0)
        os.waitpid(pid, 0)
        if process.num_threads() > 1 or process.num_fds() > descriptors:
            return
        yield name, set(_generators())


if REQUEST in os.environ:
    _names, _variables = json.loads(os.environ[REQUEST])
    set_variables(_variables)
    os.register_at_fork(
        after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, PREEMPTION)
    )
    _preload(_names)
