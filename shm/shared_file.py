"""Shared memory that grows as it is written, with locks that a killed process cannot keep."""

import errno
import fcntl
import os
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from shm import system
from shm.segment import Bytes, Segment

_MAPPED = 4 << 20  # more is cheaper to map than to copy


class SharedFile:
    """A forked or spawned process gets the same memory. Any other copy starts empty.

    It does not count against the size of /dev/shm. Its locks have numbers and belong to a process,
    so they do not keep threads apart.
    """

    def __init__(self, segment: Segment | None = None) -> None:
        self._segment = segment or Segment(system.open_anonymous_object())
        self.fd, self.write = self._segment.fd, self._segment.write

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFile, (self._segment,) if get_spawning_popen() else ()

    def extend_to(self, size: int) -> None:
        """Make the first `size` bytes safe to map. Call it before others write."""
        if os.fstat(self.fd).st_size < size:
            os.ftruncate(self.fd, size)

    def view(self, offset: int, size: int) -> Bytes:
        """Only the parts that have been written, or extended to, may be touched."""
        return self._segment.map(size, offset).bytes()

    def copy(self, offset: int, size: int) -> Bytes:
        """Bytes of the caller's own, for a range that is never written again."""
        if size >= _MAPPED:
            before = offset % system.PAGE
            return self._segment.map(before + size, offset - before, shared=False).bytes()[before:]
        data = np.empty(size, np.uint8)
        os.preadv(self.fd, [data.data], offset)
        return data

    def read(self, offset: int, size: int) -> bytes:
        """What has not been written reads as zeros."""
        data = os.pread(self.fd, size, offset)
        while len(data) < size:  # one call reads at most 2 GiB
            rest = size - len(data)
            data += os.pread(self.fd, rest, offset + len(data)) or bytes(rest)
        return data

    def read_numbers(self, offset: int, count: int) -> list[int]:
        return memoryview(self.read(offset, 8 * count)).cast("q").tolist()

    def write_numbers(self, offset: int, *numbers: int) -> None:
        self.write(offset, np.array(numbers, np.int64).view(np.uint8))

    def lock(self, first: int, count: int = 1, *, shared: bool = False, wait: bool = True) -> bool:
        """Take `count` locks. Without `wait`, it is False if another process has one of them."""
        mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
        try:
            fcntl.lockf(self.fd, mode, count, first)
        except OSError as error:
            if wait or error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            return False
        return True

    def unlock(self, first: int = 0, count: int = 0) -> None:
        """By default, all that this process holds."""
        fcntl.lockf(self.fd, fcntl.LOCK_UN, count, first)
