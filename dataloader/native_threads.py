"""One BLAS and OpenMP thread in each worker, unless the user has chosen a number."""

import _posixshmem  # type: ignore[import-not-found]
import contextlib
import ctypes
import functools
import os
import sys
from typing import Any

import threadpoolctl

_VARIABLES = {"openmp": "OMP", "openblas": "OPENBLAS", "mkl": "MKL", "blis": "BLIS"}


def find_libraries() -> list[Any]:
    """Takes milliseconds, so a parent calls it for the workers that it is about to fork."""
    return _libraries_among(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _libraries_among(modules: int) -> list[Any]:
    return threadpoolctl.ThreadpoolController().lib_controllers  # type: ignore[no-any-return]


def limit(libraries: list[Any]) -> None:
    if "OMP_NUM_THREADS" in os.environ:  # all of them read this one
        return
    names = {api: f"{prefix}_NUM_THREADS" for api, prefix in _VARIABLES.items()}
    chosen = {api for api, name in names.items() if name in os.environ}
    os.environ.update({names[api]: "1" for api in names.keys() - chosen})  # for later imports
    for library in libraries:
        if library.internal_api not in chosen and not _limit_openblas(library):
            library.set_num_threads(1)


def limit_this_thread(libraries: list[Any]) -> None:
    """OpenMP's count is each thread's own. torch's setter would also change later threads'."""
    for library in libraries:
        if library.user_api == "openmp":
            library.set_num_threads(1)


def remove_registration(pid: int) -> None:
    """LLVM's OpenMP names shared memory after each process, and removes it only in C's `exit`."""
    for name in (f"/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}", f"/__KMP_REGISTERED_LIB_{pid}"):
        with contextlib.suppress(OSError):
            _posixshmem.shm_unlink(name)


def _limit_openblas(library: Any) -> bool:
    """After a fork, OpenBLAS's own setter starts a pool whose threads spin for 0.1 s each."""
    if library.internal_api == "openblas" and library.threading_layer == "pthreads":
        with contextlib.suppress(ValueError):
            ctypes.c_int.in_dll(library.dynlib, "blas_cpu_number").value = 1
            return True
    return False
