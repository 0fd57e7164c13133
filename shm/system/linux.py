"""The calls that only Linux has. Each has a twin in `portable`."""

import contextlib
import ctypes
import fcntl
import math
import mmap
import os
import platform
import re
import signal
import socket
import termios
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from shm.system.libc import libc, mapped

DESCRIPTORS = "/proc/self/fd"
MAP_NO_RESERVE = 0x4000
FREE_SHARED_PAGES = mmap.MADV_REMOVE
SEND_FLAGS, RECEIVE_FLAGS = int(socket.MSG_NOSIGNAL), int(socket.MSG_CMSG_CLOEXEC)

_MADV_POPULATE_WRITE = 23
_MFD_CLOEXEC = 1
_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2
_FUTEX = {"x86_64": "202", "ppc64le": "221"}.get(platform.machine(), "98")
_PRIVATE_WAITS, _FUTEX_CLOCK = (128, 137), 256  # FUTEX_WAIT and FUTEX_WAIT_BITSET

libc.mremap.restype = ctypes.c_ssize_t
libc.mremap.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_void_p]


def open_in_folder(folder: str) -> int:
    """Create shared memory that never has a name, so no kill can leave one."""
    return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)


def open_anonymous_object() -> int:
    """Create shared memory that does not count against the size of /dev/shm."""
    fd: int = libc.memfd_create(b"shm-dataloader", _MFD_CLOEXEC)  # some Pythons lack os's
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return fd


def commit_pages(fd: int, offset: int, size: int) -> None:
    """Back an unused range, or raise if memory is short."""
    os.posix_fallocate(fd, offset, size)


def populate_pages(address: int, size: int) -> None:
    """Fault pages in with one call instead of one trap each. Old kernels ignore this."""
    libc.madvise(address, size, _MADV_POPULATE_WRITE)


def move_pages(address: int, size: int, to: int) -> None:
    """Move a private mapping over a shared one of the same pages, and make it writable."""
    mapped(libc.mremap(address, size, size, _MREMAP_MAYMOVE | _MREMAP_FIXED, to), size)
    mapped(libc.mprotect(to, size, mmap.PROT_READ | mmap.PROT_WRITE), size)


class _Mapped(NamedTuple):
    addresses: range
    access: str
    offset: int
    inode: int
    path: str


def _mappings() -> Iterator[_Mapped]:
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        span, access, offset, _, inode, *path = line.split(maxsplit=5)
        addresses = range(*(int(edge, 16) for edge in span.split("-")))
        yield _Mapped(addresses, access, int(offset, 16), int(inode), "".join(path))


def mapped_file(array: np.memmap) -> str | None:
    """The path of its file, unless that has been deleted or replaced."""
    address = array.ctypes.data
    paths = [one.path for one in _mappings() if address in one.addresses]
    return paths[0] if paths and os.path.isfile(paths[0]) else None


def is_mapped_shared(address: int) -> bool:
    return any(address in one.addresses and "s" in one.access for one in _mappings())


def shared_mappings() -> Iterator[tuple[range, int, int]]:
    """The addresses, inode and offset of each mapping whose writes other processes see."""
    for addresses, access, offset, inode, path in _mappings():
        is_device = path.startswith("/dev/") and not path.startswith(("/dev/shm/", "/dev/zero"))
        if access == "rw-s" and not is_device:
            yield addresses, inode, offset


def path_of(fd: int) -> str:
    """Opening it gives the same file with another offset."""
    return f"{DESCRIPTORS}/{fd}"


def kill_on_hangup(read_end: int, target: int) -> None:
    """Have `target` (a pid, or minus a group) killed when a pipe loses its last writer."""
    fcntl.fcntl(read_end, fcntl.F_SETOWN, target)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def leave_the_terminal() -> None:
    """Lead a process group that Ctrl-C does not reach, but that may still read the terminal.

    A new session would do too, but schedulers tell a job's processes by theirs.
    """
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)
    os.setpgid(0, 0)


def survives_signal(pid: int, number: int) -> bool:
    """Whether a process handles or ignores it."""
    with contextlib.suppress(OSError):
        masks = re.findall(rb"Sig(?:Ign|Cgt):\s(\w+)", Path(f"/proc/{pid}/status").read_bytes())
        return any(int(mask, 16) >> number - 1 & 1 for mask in masks)
    return False


def stuck_threads(pid: int) -> list[bytes] | None:
    """None unless each thread waits, with no timeout, for another thread of its own process.

    The result changes whenever one of them has run.
    """
    switches = []
    with contextlib.suppress(OSError):  # it has ended, or may not be looked at
        for thread in Path(f"/proc/{pid}/task").iterdir():
            call, *arguments = (thread / "syscall").read_text().split()
            if call != _FUTEX or int(arguments[1], 16) & ~_FUTEX_CLOCK not in _PRIVATE_WAITS:
                return None
            has_timeout, status = int(arguments[3], 16), (thread / "status").read_bytes()
            if has_timeout or b"(sleeping)" not in status:
                return None
            switches += re.findall(rb"ctxt_switches:\s(\d+)", status)
        return switches or None
    return None


_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _groups(cgroups: Path, membership: Path) -> Iterator[tuple[Path, bool]]:
    """The folder of each cgroup that this process is in or below, and whether it is of v1."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            yield cgroups / controllers / level, bool(controllers)


def usable_cpus(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The CPUs that this process may use, by its affinity and by every cgroup quota above it."""
    cpus = len(os.sched_getaffinity(0))
    for group, is_v1 in _groups(cgroups, membership):
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_v1 else ["cpu.max"]
        with contextlib.suppress(OSError):  # this level has no CPU controller
            quota, period = " ".join((group / file).read_text() for file in files).split()
            if quota not in ("max", "-1"):
                cpus = min(cpus, math.ceil(int(quota) / int(period)))
    return cpus


def free_memory(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The bytes that can be had without swapping, within every cgroup limit above this process."""
    free: int = psutil.virtual_memory().available
    for group, is_v1 in _groups(cgroups, membership):
        names = ["limit_in_bytes", "usage_in_bytes"] if is_v1 else ["max", "current"]
        with contextlib.suppress(OSError):  # this level has no memory controller
            limit, used, stat = ((group / f"memory.{n}").read_text() for n in (*names, "stat"))
            # The kernel drops the pages of files when it needs their room.
            files = re.findall(rf"^{'total_' * is_v1}(?:in)?active_file (\d+)", stat, re.M)
            if limit.strip() != "max":
                free = min(free, int(limit) - int(used) + sum(map(int, files)))
    return max(free, 0)


def seconds_queued() -> float:
    """How long this thread has been ready to run with no CPU free, or 0 if that is not kept."""
    with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb") as file:
        return int(file.read().split()[1]) / 1e9
    return 0.0
