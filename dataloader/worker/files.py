"""Giving a forked worker offsets of its own in the files that it has inherited.

Workers that share an offset read one another's bytes. But writers to one log need to share it,
and so does a stream that hands out records by reading on from wherever the last worker stopped.
"""

import contextlib
import io
import os
from collections.abc import Callable
from typing import Any

from shm import system

_shared: dict[int, int] = {}  # in a worker: the offset at the fork, of each file not yet its own


def find_offsets(files: list[io.IOBase]) -> dict[int, int]:
    """In the parent: for all that it has open for reading, and for `files` that can be read."""
    offsets = system.read_only_files()
    for file in files:
        with contextlib.suppress(OSError, ValueError):  # closed, or a pipe
            if isinstance(file, io.FileIO) and file.readable():
                offsets[file.fileno()] = os.lseek(file.fileno(), 0, os.SEEK_CUR)
    return offsets


def inherit(
    offsets: dict[int, int], files: list[io.IOBase], *, picks: bool, has_hook: bool
) -> None:
    """Unless the dataset `picks` its samples, a file stays shared until the worker seeks in it."""
    _shared.clear()
    _shared.update(offsets)
    if picks:
        own_read_only_files()
    for file in files:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if type(file).__module__ == "_io" and (fd := file.fileno()) in _shared:
                # A hook may split the stream, and a buffer rules out handing out whole records.
                if has_hook and isinstance(file, io.BufferedReader):
                    _own(fd)
                is_raw_update = isinstance(file, io.FileIO) and file.writable()
                for name in ("seek", "read", "readinto", "readall") if is_raw_update else ("seek",):
                    setattr(file, name, _owning(fd, getattr(file, name)))


def _owning(fd: int, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        if fd in _shared and args != (0, os.SEEK_CUR):  # a flush makes that seek
            _own(fd)
        return method(*args)

    return call


def _own(fd: int) -> None:
    with contextlib.suppress(OSError):
        system.reopen_file(fd, _shared.pop(fd))


def own_read_only_files() -> None:
    for fd in list(_shared):
        with contextlib.suppress(OSError):
            if system.access_mode(fd) == os.O_RDONLY:
                _own(fd)
