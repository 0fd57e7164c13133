"""Arrays that move to shared memory and take every alias with them."""

import sys

if sys.platform == "win32":
    raise ImportError("shm-dataloader needs a POSIX system, so on Windows please run it under WSL.")

from shm.creation import arange, empty, from_dlpack, from_numpy, frombuffer, ones, tensor, zeros
from shm.shared_list import SharedList
from shm.storage import Storage
from shm.tensors import Tensor

__all__ = [
    "SharedList",
    "Storage",
    "Tensor",
    "arange",
    "empty",
    "from_dlpack",
    "from_numpy",
    "frombuffer",
    "ones",
    "tensor",
    "zeros",
]
