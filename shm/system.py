"""Every call that only Linux has. A port to another POSIX system starts and ends here."""

import contextlib
import ctypes
import errno
import fcntl
import itertools
import math
import mmap
import os
import signal
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

PAGE = mmap.PAGESIZE
SHM_DIRECTORY = "/dev/shm"

_MOST_COPIED = 32 << 20
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MADV_POPULATE_WRITE = 23
_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mremap.restype = ctypes.c_ssize_t
_libc.mremap.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_void_p]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def round_up(size: int, unit: int = PAGE) -> int:
    return -(-size // unit) * unit


def open_shared_object() -> int:
    """Create a POSIX shared-memory object that never has a name, so no kill can leave one."""
    return os.open(SHM_DIRECTORY, os.O_TMPFILE | os.O_RDWR, 0o600)


def open_anonymous_object() -> int:
    """Create shared memory that does not count against the size of /dev/shm."""
    return os.memfd_create("shm-dataloader")


def map_pages(
    size: int, fd: int = -1, offset: int = 0, *, shared: bool, at: int = 0, writable: bool = True
) -> int:
    """Map `fd`, or fresh pages without one. With `at`, replace whatever is mapped there."""
    flags = _MAP_NORESERVE | (mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE)
    flags |= (mmap.MAP_ANONYMOUS if fd < 0 else 0) | (_MAP_FIXED if at else 0)
    access = _READ_WRITE if writable else mmap.PROT_READ
    return _mapped(_libc.mmap(at, size, access, flags, fd, offset), size)


def move_pages(address: int, size: int, to: int) -> None:
    """Move a mapping over whatever is at `to`, and make it writable. It needs no descriptor."""
    _mapped(_libc.mremap(address, size, size, _MREMAP_MAYMOVE | _MREMAP_FIXED, to), size)
    _mapped(_libc.mprotect(to, size, _READ_WRITE), size)


def _mapped(result: int, size: int) -> int:
    if result == -1:
        code = ctypes.get_errno()
        hint = " (or too many mappings: see vm.max_map_count)" * (code == errno.ENOMEM)
        raise OSError(code, f"cannot map {size:,} bytes: {os.strerror(code)}{hint}")
    return result


# The C functions as they are, so that they can run when an object dies.
unmap_pages: Callable[[int, int], object] = _libc.munmap
advise: Callable[[int, int, int], object] = _libc.madvise
FREE_SHARED_PAGES = mmap.MADV_REMOVE


def populate_pages(address: int, size: int) -> None:
    """Fault pages in with one call instead of one trap each. Old kernels ignore this."""
    _libc.madvise(address, size, _MADV_POPULATE_WRITE)


def discard_private_pages(address: int, size: int) -> None:
    _libc.madvise(address, size, mmap.MADV_DONTNEED)


def discard_shared_pages(address: int, size: int) -> None:
    """Free the pages behind a shared mapping, for every process that maps them."""
    advise(address, size, FREE_SHARED_PAGES)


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


def mapped_file(address: int) -> str | None:
    """The path of the file mapped at `address`, unless it has been deleted or replaced."""
    paths = [mapped.path for mapped in _mappings() if address in mapped.addresses]
    return paths[0] if paths and os.path.isfile(paths[0]) else None


def is_mapped_shared(address: int) -> bool:
    return any(address in mapped.addresses and "s" in mapped.access for mapped in _mappings())


def keep_freed_memory() -> None:
    """Make glibc reuse large freed buffers instead of faulting in fresh pages for each."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc accepts
        _libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def save_signal_actions(numbers: Iterable[int]) -> Iterator[object]:
    """What the signals do now, as C sees it. Exhausting the result puts that back."""
    saved = [(number, ctypes.create_string_buffer(256), None) for number in numbers]
    for number, action, _ in saved:
        _libc.sigaction(number, None, action)
    return itertools.starmap(_libc.sigaction, saved)


def kill_on_hangup(read_end: int, target: int) -> None:
    """Have the kernel kill `target` (a pid, or minus a group) when a pipe loses its last writer."""
    fcntl.fcntl(read_end, fcntl.F_SETOWN, target)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def read_only_files() -> dict[int, int]:
    """The offset of each regular file that this process has open for reading only."""
    offsets = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # closed meanwhile, like the listing's own
            read_only = access_mode(fd) == os.O_RDONLY
            if read_only and stat.S_ISREG(os.fstat(fd).st_mode):
                offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)
    return offsets


def reopen_file(fd: int, offset: int) -> None:
    """Give an inherited descriptor an offset of its own."""
    fresh = os.open(f"/proc/self/fd/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_NOFOLLOW)
    os.lseek(fresh, offset, os.SEEK_SET)
    os.dup2(fresh, fd, inheritable=os.get_inheritable(fd))
    os.close(fresh)


def usable_cpus(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The CPUs that this process may use, by its affinity and by every cgroup quota above it."""
    cpus = len(os.sched_getaffinity(0))
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            with contextlib.suppress(OSError):  # this level has no CPU controller
                text = " ".join((cgroups / controllers / level / f).read_text() for f in files)
                quota, period = text.split()
                if quota not in ("max", "-1"):
                    cpus = min(cpus, math.ceil(int(quota) / int(period)))
    return cpus


def seconds_queued() -> float:
    """How long this thread has been ready to run with no CPU free, or 0 if that is not kept."""
    with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb") as file:
        return int(file.read().split()[1]) / 1e9
    return 0.0


def stop_sharing(keep: set[int]) -> None:
    """In a forked process: part from every connection, offset and page shared with the parent.

    Only the descriptors in `keep` stay as they are.
    """
    files: dict[int, int] = {}  # a descriptor for each inode
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - keep - {nothing}:
        with contextlib.suppress(OSError):  # the listing's own is closed
            status = os.fstat(fd)
            is_output = fd in (1, 2) or access_mode(fd) == os.O_WRONLY
            if stat.S_ISREG(status.st_mode) and not is_output:
                files[status.st_ino] = fd
                reopen_file(fd, os.lseek(fd, 0, os.SEEK_CUR))
            elif is_output or not (stat.S_ISDIR(status.st_mode) or stat.S_ISCHR(status.st_mode)):
                os.dup2(nothing, fd)
    for addresses, access, offset, inode, path in _mappings():
        start, size = addresses.start, len(addresses)
        is_device = path.startswith("/dev/") and not path.startswith(("/dev/shm/", "/dev/zero"))
        if access == "rw-s" and inode in files:
            map_pages(size, files[inode], offset, shared=False, at=start)
        elif access == "rw-s" and size <= _MOST_COPIED and not is_device:
            data = ctypes.string_at(start, size)
            ctypes.memmove(map_pages(size, shared=False, at=start), data, size)


def access_mode(fd: int) -> int:
    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
