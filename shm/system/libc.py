"""The C library's calls that every POSIX system has, and Python does not offer."""

import ctypes
import errno
import os

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

MAP_FIXED = 0x10


def mapped(result: int, size: int) -> int:
    if result == -1:
        code = ctypes.get_errno()
        hint = " (or too many mappings: see vm.max_map_count)" * (code == errno.ENOMEM)
        raise OSError(code, f"cannot map {size:,} bytes: {os.strerror(code)}{hint}")
    return result
