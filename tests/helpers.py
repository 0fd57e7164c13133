import dataclasses
import os
import subprocess
import sys
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import shm

ROOT = Path(__file__).parent.parent
START_METHODS = ["fork", "spawn", "forkserver"]


class Resources(NamedTuple):
    processes: set
    descriptors: set
    names: set

    @classmethod
    def now(cls):
        children = {child.pid for child in psutil.Process().children(recursive=True)}
        links = {
            (fd, os.path.realpath(f"/proc/self/fd/{fd}")) for fd in os.listdir("/proc/self/fd")
        }
        listing = f"/proc/{os.getpid()}/fd"
        descriptors = {link for link in links if not link[1].startswith(f"{listing}/{link[0]}")}
        # Tests that run in parallel see each other's names, so those are checked after the last.
        names = set() if "PYTEST_XDIST_WORKER" in os.environ else set(os.listdir("/dev/shm"))
        return cls(children, descriptors, names)

    def beyond(self, before):
        pairs = zip(self._fields, self, before, strict=True)
        return {name: now - then for name, now, then in pairs if now - then}


def eventually(condition, seconds=5, fail=True):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert result or not fail, f"still false after {seconds} s"
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def environment(**extra):
    return os.environ | {"PYTHONPATH": str(ROOT)} | extra


def write_script(folder, source, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return path


def run_python(*args, check=True, prefix=(), cwd=None, timeout=50, **env):
    command = [*prefix, sys.executable, *map(str, args)]
    done = subprocess.run(
        command, env=environment(**env), cwd=cwd, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def assert_same(actual, expected):
    """Equal containers, types, dtypes and values."""
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray | shm.Tensor):
        np.testing.assert_array_equal(np.array(actual), np.array(expected), strict=True)
    elif isinstance(expected, Mapping):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif dataclasses.is_dataclass(expected):
        assert_same(vars(actual), vars(expected))
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    elif (torch := sys.modules.get("torch")) and isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert actual.requires_grad == expected.requires_grad
    else:
        assert actual == expected


def flat(batches):
    return [item for batch in batches for item in batch.tolist()]


class Indexed:
    """A dataset whose sample `i` is `read(self, i)`."""

    def __init__(self, length, read, **attributes):
        self.length, self.read = length, read
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(self, index)


class Stream:
    """A stream of the items of `produce(self)`."""

    def __init__(self, produce, **attributes):
        self.produce = produce
        vars(self).update(attributes)

    def __iter__(self):
        return iter(self.produce(self))
