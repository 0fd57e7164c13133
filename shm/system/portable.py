"""The twins of the calls in `linux`, which describes them. These need only POSIX."""

import contextlib
import ctypes
import errno
import gc
import mmap
import os
import subprocess
import tempfile
from collections.abc import Iterator

import numpy as np
import psutil

from shm.system.libc import MAP_FIXED, libc, mapped

DESCRIPTORS = "/dev/fd"
MAP_NO_RESERVE = 0
FREE_SHARED_PAGES = mmap.MADV_DONTNEED  # the file keeps them until its last user has gone
SEND_FLAGS = RECEIVE_FLAGS = 0

_ZEROS = 1 << 20
_GUARD = "trap '' HUP INT TERM USR1 USR2; read line; kill -s KILL -- $0"


def open_in_folder(folder: str) -> int:
    return open_anonymous_object()


def open_anonymous_object() -> int:
    """A deleted file, since macOS can neither grow what `shm_open` makes nor map it privately."""
    fd, path = tempfile.mkstemp(prefix="shm-dataloader-")
    os.unlink(path)
    return fd


def commit_pages(fd: int, offset: int, size: int) -> None:
    end = offset + size
    while offset < end:
        offset += os.pwrite(fd, bytes(min(end - offset, _ZEROS)), offset)


def populate_pages(address: int, size: int) -> None:
    pass


def move_pages(address: int, size: int, to: int) -> None:
    """A private mapping need not show later writes, so it copies what `to` shows now."""
    flags, data = mmap.MAP_PRIVATE | mmap.MAP_ANON | MAP_FIXED, ctypes.string_at(to, size)
    mapped(libc.mmap(to, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0), size)
    ctypes.memmove(to, data, size)
    libc.munmap(address, size)


def mapped_file(array: np.memmap) -> str | None:
    """A map keeps its file open, so the path still leads to that file if this process has it."""
    files = []
    for fd in map(int, os.listdir(DESCRIPTORS)):
        with contextlib.suppress(OSError):
            files.append(os.fstat(fd))
    with contextlib.suppress(OSError):
        named, size = os.stat(array.filename or ""), array.base.size()  # type: ignore[union-attr, operator, unused-ignore]
        alike = [file for file in files if file.st_size == size]
        is_replaced = any(not file.st_nlink for file in alike)
        if not is_replaced and any(os.path.samestat(named, file) for file in alike):
            return str(array.filename)
    return None


def is_mapped_shared(address: int) -> bool:
    return any(address in addresses for addresses, _, _ in shared_mappings())


def shared_mappings() -> Iterator[tuple[range, int, int]]:
    """Only those that Python's `mmap` has made, as for `multiprocessing` and NumPy."""
    for one in gc.get_referrers(mmap.mmap):
        if type(one) is mmap.mmap and not one.closed and "ACCESS_COPY" not in repr(one):
            memory = np.frombuffer(one, np.uint8)
            if memory.flags.writeable:
                yield range(memory.ctypes.data, memory.ctypes.data + memory.size), 0, 0


def path_of(fd: int) -> str:
    for file in psutil.Process().open_files():
        if file.fd == fd and os.path.samestat(os.fstat(fd), os.stat(file.path)):
            return file.path
    raise OSError(errno.ENOENT, "the open file has no path any more")


def kill_on_hangup(read_end: int, target: int) -> None:
    """A shell in the group waits for it, since a thread would need the interpreter's lock."""
    if target < 0:
        command, quiet = ["/bin/sh", "-c", _GUARD, str(target)], subprocess.DEVNULL
        guard = subprocess.Popen(command, stdin=read_end, stdout=quiet, stderr=quiet)
        guard.returncode = 0  # nobody waits for it


def leave_the_terminal() -> None:
    os.setsid()


def survives_signal(pid: int, number: int) -> bool:
    return True  # if it does not, `kill_on_hangup` ends its workers


def stuck_threads(pid: int) -> list[bytes] | None:
    return None


def usable_cpus() -> int:
    return os.cpu_count() or 1


def free_memory() -> int:
    return psutil.virtual_memory().available


def seconds_queued() -> float:
    return 0.0
