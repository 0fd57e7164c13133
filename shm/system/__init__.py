"""The calls to the operating system. Those that only Linux has are chosen here, once."""

import contextlib
import ctypes
import fcntl
import itertools
import mmap
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator

from shm.system.libc import MAP_FIXED, libc, mapped

IS_PORTABLE = sys.platform != "linux" or os.environ.get("SHM_PORTABLE") == "1"
if IS_PORTABLE:
    from shm.system import portable as _calls
else:
    from shm.system import linux as _calls  # type: ignore[no-redef]

FREE_SHARED_PAGES = _calls.FREE_SHARED_PAGES
SEND_FLAGS, RECEIVE_FLAGS = _calls.SEND_FLAGS, _calls.RECEIVE_FLAGS
commit_pages = _calls.commit_pages
free_memory = _calls.free_memory
is_mapped_shared = _calls.is_mapped_shared
kill_on_hangup = _calls.kill_on_hangup
leave_the_terminal = _calls.leave_the_terminal
mapped_file = _calls.mapped_file
move_pages = _calls.move_pages
open_anonymous_object = _calls.open_anonymous_object
populate_pages = _calls.populate_pages
seconds_queued = _calls.seconds_queued
stuck_threads = _calls.stuck_threads
survives_signal = _calls.survives_signal
usable_cpus = _calls.usable_cpus

PAGE = mmap.PAGESIZE
SHM_DIRECTORY = "/dev/shm"

_MOST_COPIED = 32 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def round_up(size: int, unit: int = PAGE) -> int:
    return -(-size // unit) * unit


def open_shared_object() -> int:
    return _calls.open_in_folder(SHM_DIRECTORY)


def map_pages(
    size: int, fd: int = -1, offset: int = 0, *, shared: bool, at: int = 0, writable: bool = True
) -> int:
    """Map `fd`, or fresh pages without one. With `at`, replace whatever is mapped there."""
    flags = _calls.MAP_NO_RESERVE | (mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE)
    flags |= (mmap.MAP_ANON if fd < 0 else 0) | (MAP_FIXED if at else 0)
    access = mmap.PROT_READ | mmap.PROT_WRITE if writable else mmap.PROT_READ
    return mapped(libc.mmap(at, size, access, flags, fd, offset), size)


# The C functions as they are, so that they can run when an object dies.
unmap_pages: Callable[[int, int], object] = libc.munmap
advise: Callable[[int, int, int], object] = libc.madvise


def discard_private_pages(address: int, size: int) -> None:
    libc.madvise(address, size, mmap.MADV_DONTNEED)


def discard_shared_pages(address: int, size: int) -> None:
    """Free the pages behind a shared mapping, for every process that maps them."""
    advise(address, size, FREE_SHARED_PAGES)


def keep_freed_memory() -> None:
    """Make glibc reuse large freed buffers instead of faulting in fresh pages for each."""
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def save_signal_actions(numbers: Iterable[int]) -> Iterator[object]:
    """What the signals do now, as C sees it. Exhausting the result puts that back."""
    saved = [(number, ctypes.create_string_buffer(256), None) for number in numbers]
    for number, action, _ in saved:
        libc.sigaction(number, None, action)
    return itertools.starmap(libc.sigaction, saved)


def read_only_files() -> dict[int, int]:
    """The offset of each regular file that this process has open for reading only."""
    offsets = {}
    for fd in map(int, os.listdir(_calls.DESCRIPTORS)):
        with contextlib.suppress(OSError):  # closed meanwhile, like the listing's own
            read_only = access_mode(fd) == os.O_RDONLY
            if read_only and stat.S_ISREG(os.fstat(fd).st_mode):
                offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)
    return offsets


def reopen_file(fd: int, offset: int) -> None:
    """Give an inherited descriptor an offset of its own."""
    fresh = os.open(_calls.path_of(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_NOFOLLOW)
    os.lseek(fresh, offset, os.SEEK_SET)
    os.dup2(fresh, fd, inheritable=os.get_inheritable(fd))
    os.close(fresh)


def stop_sharing(keep: set[int]) -> None:
    """In a forked process: part from every connection, offset and page shared with the parent.

    Only the descriptors in `keep` stay as they are.
    """
    files: dict[int, int] = {}  # a descriptor for each inode
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in set(map(int, os.listdir(_calls.DESCRIPTORS))) - keep - {nothing}:
        with contextlib.suppress(OSError):  # the listing's own is closed
            status = os.fstat(fd)
            is_output = os.isatty(fd) or fd in (1, 2) or access_mode(fd) == os.O_WRONLY
            if stat.S_ISREG(status.st_mode) and not is_output:
                files[status.st_ino] = fd
                reopen_file(fd, os.lseek(fd, 0, os.SEEK_CUR))
            elif is_output or not (stat.S_ISDIR(status.st_mode) or stat.S_ISCHR(status.st_mode)):
                os.dup2(nothing, fd)
    for addresses, inode, offset in list(_calls.shared_mappings()):
        start, size = addresses.start, len(addresses)
        if inode in files:
            map_pages(size, files[inode], offset, shared=False, at=start)
        elif size <= _MOST_COPIED:
            data = ctypes.string_at(start, size)
            ctypes.memmove(map_pages(size, shared=False, at=start), data, size)


def access_mode(fd: int) -> int:
    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
