"""Runs a program under each loader, in forks of a process that has imported torch once."""

import contextlib
import dataclasses
import gc
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import types
from multiprocessing import forkserver
from pathlib import Path

import psutil

from tests.integration.differential import oracle, programs, source

FORK = multiprocessing.get_context("fork")
PRELOADED = ["numpy.random", "torch", "dataloader", "dataloader.torch"]
SECONDS = {"fork": 30, "forkserver": 30, "spawn": 120}


@dataclasses.dataclass(frozen=True)
class Verdict:
    program: programs.Program
    torch_is_right: bool
    faults: dict = dataclasses.field(default_factory=dict)  # by loader
    refused: bool = False


def prepare(checkout):
    """Does once what every run would spend seconds on. Returns where the loader was found."""
    sys.path.insert(0, str(checkout))
    os.chdir(checkout)  # the fork server looks here first
    multiprocessing.set_forkserver_preload(PRELOADED)
    forkserver.ensure_running()
    # All runs share this server. They cannot ask whether it lives, as it is not their child.
    forkserver.ensure_running = forkserver.ForkServer.ensure_running = lambda *_: None
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # or each collection in a fork would copy torch's pages
    return Path(sys.modules["dataloader"].__file__).parent


def check(seed):
    program = programs.build(seed)
    with tempfile.TemporaryDirectory(prefix="differential-") as folder:
        script = source.write(program, Path(folder))[-1]
        seconds = SECONDS[program.start_method]
        torchs = run(script, "torch", seconds)
        is_right = oracle.is_right(program, torchs)
        if torchs.error:  # every program is meant to run, so this is a fault of the test
            return Verdict(program, is_right, {"torch": torchs.error})
        if not is_right and program.kind != "sampling stream":
            return Verdict(program, is_right)
        results = {name: run(script, name, seconds) for name in ("plain", "drop-in")}
    faults = {
        name: fault
        for name, result in results.items()
        if (fault := oracle.find_fault(program, torchs, result))
    }
    refused = oracle.may_refuse(program) and any(result.refused for result in results.values())
    return Verdict(program, is_right, faults, refused)


def run(script, loader_name, seconds):
    output, log = (script.with_name(f"{loader_name}.{end}") for end in ("json", "log"))
    process = FORK.Process(target=_run_as_main, args=(script, loader_name, output, log))
    process.start()
    process.join(seconds)
    if process.is_alive():
        _kill_with_workers(process)
        return oracle.Result(error=f"hang: not done after {seconds} s")
    if process.exitcode:
        last_words = "".join(log.read_text().splitlines()[-1:])
        return oracle.Result(error=f"exit status {process.exitcode}: {last_words}")
    return oracle.Result(**json.loads(output.read_text()))


def _run_as_main(script, loader_name, output, log):
    for descriptor, path in ((1, output), (2, log)):
        with path.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    main = types.ModuleType("__main__")
    main.__file__ = str(script)
    # A spawned worker calls the script __mp_main__, and pickles its classes under that name.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    sys.argv = [str(script), loader_name]
    sys.path.insert(0, str(script.parent))
    exec(compile(script.read_text(), script, "exec"), vars(main))


def _kill_with_workers(process):
    parent = psutil.Process(process.pid)
    for member in [parent, *parent.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.join()
