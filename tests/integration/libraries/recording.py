"""What the scripts in this folder print. Like them, it knows nothing of the loader under test."""

import functools
import hashlib
import multiprocessing
import os

import torch


def show(*tensors):
    parts = [(t.dtype, tuple(t.shape), t.tolist()) for t in tensors]
    os.write(1, f"batch {hashlib.sha256(repr(parts).encode()).hexdigest()}\n".encode())


def show_global_generator():
    show(torch.get_rng_state())


def in_worker(sample):
    """A transform that changes nothing, and prints the name of the worker that it runs in."""
    if torch.utils.data.get_worker_info() is not None:
        _say_once(multiprocessing.current_process().name)
    return sample


@functools.cache
def _say_once(name):
    os.write(1, f"worker {name}\n".encode())


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return in_worker((torch.full((3,), float(index)), index % 2))
