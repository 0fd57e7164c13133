"""A NumPy array that is exported from a tensor, before the tensor moves to shared memory."""

import importlib.util

import shm


def compare(name: str, tensor) -> None:
    alias = tensor.numpy()
    tensor.share_memory_()
    # Only addresses are compared, since reading a dangling array could crash.
    follows = alias.ctypes.data == tensor.data_ptr()
    print(f"{name}: the array {'follows the tensor' if follows else 'points at freed memory'}")


if __name__ == "__main__":
    compare("shm", shm.arange(100_000))
    if importlib.util.find_spec("torch"):
        import torch

        compare("torch", torch.arange(100_000))
