"""Loaders by the hundred, with random kills and early breaks: python -m tests.soak [SECONDS]"""

import collections
import contextlib
import gc
import os
import random
import signal
import sys
import threading
import time
import warnings

import numpy as np
import psutil

import dataloader as dl
from dataloader.pipes import IterableWrapper
from tests.helpers import START_METHODS

MEMORY_SLACK = 20e6


class Samples:
    def __init__(self, length, width):
        self.length, self.width = length, width

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.full(self.width, index), index, os.getpid()


def use_a_loader(rng, tally):
    dataset = samples = Samples(rng.randrange(20, 300), rng.choice([1, 3000, 40_000]))
    if rng.random() < 0.3:
        dataset = IterableWrapper(range(len(samples))).map(samples.__getitem__)
    loader = dl.DataLoader(
        dataset,
        batch_size=rng.randrange(1, 9),
        shuffle=True,
        num_workers=rng.randrange(1, 5),
        multiprocessing_context=rng.choices(START_METHODS, [20, 1, 2])[0],
        persistent_workers=rng.random() < 0.5,
        in_order=rng.random() < 0.8,
        max_restarts=10,
    )
    for _ in range(rng.randrange(1, 4)):
        kept, early = [], rng.random() < 0.3
        for values, indices, pids in loader:
            kept.append((values[:, -1], indices))
            if rng.random() < 0.02:
                tally["kills"] += kill_if_ours(int(pids[0]))
            if early and rng.random() < 0.2:
                tally["early breaks"] += 1
                break
        else:
            tally["whole epochs"] += 1
            assert sorted(np.concatenate([i for _, i in kept])) == list(range(len(samples)))
        assert all((values == indices).all() for values, indices in kept)
    tally.update(loaders=1, samples=loader.stats().samples, restarts=loader.stats().restarts)
    if rng.random() < 0.5:
        loader.close()


def kill_if_ours(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        if psutil.Process() in (worker := psutil.Process(pid)).parents():
            worker.send_signal(signal.SIGKILL)
            return True
    return False


def resources():
    gc.collect()
    me = psutil.Process()
    counts = {
        "processes": len(me.children(recursive=True)),
        "descriptors": me.num_fds(),
        "threads": len(threading.enumerate()),
        "shared mappings": sum("/dev/shm" in m.path for m in me.memory_maps(grouped=False)),
        "names": len(os.listdir("/dev/shm")),
    }
    return counts, me.memory_info().rss


def main(seconds=180):
    warnings.simplefilter("error")
    warnings.simplefilter("ignore", dl.WorkerRestartWarning)
    rng, tally = random.Random(0), collections.Counter()
    list(
        dl.DataLoader([0], num_workers=1, multiprocessing_context="forkserver")
    )  # its helpers stay
    for _ in range(30):
        use_a_loader(rng, tally)
    (counts, first_memory), deadline = resources(), time.monotonic() + float(seconds)
    while time.monotonic() < deadline:
        use_a_loader(rng, tally)
        now, memory = resources()
        assert now == counts and memory < first_memory + MEMORY_SLACK, (now, counts, memory)
    print(", ".join(f"{count:,} {name}" for name, count in tally.items()))
    print(f"flat: {counts}; memory from {first_memory / 1e6:.1f} to {memory / 1e6:.1f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
