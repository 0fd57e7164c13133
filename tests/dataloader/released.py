"""A program for each kind of source, and how to save its states with a release.

`python -m tests.dataloader.released`, run on that release's package, prints the states.
"""

import itertools
import json
import os
import pickle
import random
from unittest import mock

import numpy as np

import dataloader as dl
from dataloader.pipes import IterableWrapper, IterDataPipe


class Noisy:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + (self.rng.random() + random.random() + dl.sample_rng().random()) / 3


class LazyOrder(Noisy):
    order = None

    def __getitem__(self, index):
        self.order = self.order or dl.keep_state(random.Random(0)).sample(range(12), 12)
        return self.order[index]


class Sampling:
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __iter__(self):
        return (self.rng.integers(1000).item() for _ in range(9))


class Shuffling(Sampling):
    def __iter__(self):
        return iter(self.rng.permutation(12).tolist())


class SplitsItself(Sampling):
    def __iter__(self):
        info = dl.get_worker_info()
        return iter(self.rng.permutation(18)[info.id :: info.num_workers].tolist())


class Stateful:
    at = 0

    def __iter__(self):
        while self.at < 9:
            self.at += 1
            yield self.at
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Doubling(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (item for item in self.source for _ in range(2))


def read(shard):
    lines = [int(shard[-1]) * 10 + n for n in range(6)]
    while lines:
        yield lines.pop(random.randrange(len(lines)))


def add_noise(item):
    return item + np.random.random()


def tokens(row):
    return row["tokens"].tolist()


def shards():
    return IterableWrapper([f"data/shard-{n}" for n in range(4)]).shuffle().flat_map(read)


def restored(source=range(20)):
    pipe = IterableWrapper(source).shuffle(buffer_size=3)
    np.random.seed(0)
    next(iter(pipe))
    return pickle.loads(pickle.dumps(pipe))


TWO = {"num_workers": 2}
KEPT = TWO | {"persistent_workers": True}
PROGRAMS = {
    "noise": lambda: (Noisy(), {"shuffle": True} | TWO),
    "noise inline": lambda: (Noisy(), {"sampler": dl.WeightedRandomSampler(range(12), 10)}),
    "lazy order": lambda: (LazyOrder(), TWO),
    "subset": lambda: (dl.Subset(range(99), list(range(5, 17))), {"shuffle": True}),
    "keys": lambda: (dict(zip("abcdefghij", range(10), strict=True)), {"sampler": [*"jihgfedcba"]}),
    "stateful sampler": lambda: (range(12), {"sampler": Stateful()}),
    "distributed": lambda: (Noisy(), {"sampler": dl.DistributedSampler(range(12), 2, 1)}),
    "sampling inline": lambda: (Sampling(), {}),
    "sampling on one": lambda: (Sampling(), {"num_workers": 1}),
    "sampling on two": lambda: (Sampling(), KEPT),
    "splitting": lambda: (SplitsItself(), KEPT),
    "stateful stream": lambda: (Stateful(), TWO),
    "drawing reader": lambda: (shards().shuffle(buffer_size=4), TWO),
    "noisy map": lambda: (IterableWrapper(range(20)).shuffle(buffer_size=4).map(add_noise), TWO),
    "reader and map": lambda: (shards().map(add_noise), {}),
    "shuffling source": lambda: (IterableWrapper(Shuffling()).shuffle(buffer_size=3), TWO),
    "sampling source": lambda: (IterableWrapper(Sampling()).repeat(2), {}),
    "splitting source": lambda: (IterableWrapper(SplitsItself()), TWO),
    "own step": lambda: (Doubling(IterableWrapper(range(9))), TWO),
    "joined": lambda: (shards().mix(IterableWrapper(range(5)).repeat()).take(20), TWO),
    "packed": lambda: (shards().batch(3).pack(4, overflow="split").flat_map(tokens), TWO),
    "restored": lambda: (restored(), {}),
    "restored subset": lambda: (restored(dl.Subset(range(99), list(range(5, 25)))), {}),
    "pipe on ranks": lambda: (shards().shuffle(buffer_size=3), {}),
}
CUTS = {"in the first epoch": (0, 2), "in the second": (1, 1), "at the end": (0, 99)}


def ranks_of(name):
    return mock.patch.dict(os.environ, {"RANK": "1", "WORLD_SIZE": "2"} if "ranks" in name else {})


def make(name, seed):
    dataset, options = PROGRAMS[name]()
    return dl.DataLoader(dataset, 2, seed=seed, **options)


def save(name, epoch, batches):
    with ranks_of(name), make(name, seed=3) as loader:
        for number in range(epoch + 1):
            loader.set_epoch(number)
            rest = iter(loader)
            list(itertools.islice(rest, batches if number == epoch else None))
        state = json.loads(json.dumps(loader.state_dict()))
        return {"epoch": epoch, "state": state, "rest": [batch.tolist() for batch in rest]}


if __name__ == "__main__":
    lines = (
        f"{json.dumps(f'{name}, {cut}')}: {json.dumps(save(name, *CUTS[cut]))}"
        for name, cut in itertools.product(PROGRAMS, CUTS)
    )
    print("{\n" + ",\n".join(lines) + "\n}")
