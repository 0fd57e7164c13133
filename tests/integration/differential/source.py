"""Writes a program out as Python, so that its code looks and lives like a user's.

Every sample stands for one number of the pool. With noise, it is a pair of that and a float.
"""

import shutil
import textwrap
from pathlib import Path
from typing import NamedTuple

from tests.integration.differential.programs import POOL, SHARD, TRAINING


class Spelling(NamedTuple):
    make: str
    uniform: str = "{rng}.random()"
    permutation: str = "self.rng.permutation({size}).tolist()"
    shuffle: str = "self.rng.shuffle(self.order)"


GENERATORS = {
    "Generator": Spelling("np.random.default_rng({seed})"),
    "RandomState": Spelling("np.random.RandomState({seed})"),
    "Random": Spelling(
        "random.Random({seed})", permutation="self.rng.sample(range({size}), {size})"
    ),
    "torch": Spelling(
        "torch.Generator().manual_seed({seed})",
        "torch.rand((), dtype=torch.float64, generator={rng}).item()",
        "torch.randperm({size}, generator=self.rng).tolist()",
        "self.order[:] = [self.order[i] for i in torch.randperm(POOL, generator=self.rng)]",
    ),
}

# How a number becomes a sample, and how the training loop gets it back.
SAMPLES = {
    "number": ("2**60 + number", "int(sample) - 2**60"),  # too large for a float
    "path": ('Path(f"images/{number}.jpg")', "int(sample.stem)"),
    "dataclass": ("Record(number)", "sample.number"),
    "buffer": ("fill(self.buffer, number)", "int(sample[0])"),
    "mixed dtypes": (
        "np.full(20_000, number, np.int32) if number % 2 else np.full(20_000, {wide})",
        "math.ceil(sample[-1])",
    ),
}

HEADER = f"""\
import dataclasses, functools, itertools, math, random
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import ChainDataset, ConcatDataset, Dataset, IterableDataset, get_worker_info

POOL, TRAINING, SHARD = {POOL}, {TRAINING}, {SHARD}"""

RECORD = """\
@dataclasses.dataclass
class Record:
    number: int"""

FILL = """\
def fill(buffer, number):
    buffer[:] = number
    return buffer"""

SHARE_BY_WORKER_INFO = """\
def share():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)"""

SHARE_BY_HELPER = """\
SHARE = 0, 1

def remember(worker, workers):
    global SHARE
    SHARE = worker, workers"""

SHARES = {"worker info": "share()", "hook": "self.share", "helper": "SHARE"}

ITERATORS = {
    "generator": """\
def __iter__(self):
    for number in {numbers}:
        yield self.load(number)""",
    "itself": """\
def __iter__(self):
    return self

def __next__(self):
    self.pending = self.pending or {numbers}
    for number in self.pending:
        return self.load(number)
    self.pending = None
    raise StopIteration""",
    "rewinds": """\
def __iter__(self):
    self.pending = {numbers}
    return self

def __next__(self):
    return self.load(next(self.pending))""",
}

MAIN = """\
if __name__ == "__main__":
    import sys, training

    training.main(sys.argv[1], {settings}, make_dataset, number_of, {hook})"""


def write(program, folder):
    """Writes the program's files, and returns those that differ by program, the script last."""
    shutil.copy(Path(__file__).with_name("training.py"), folder)
    code = definitions(program)
    main = MAIN.format(settings=vars(program), hook="hook" if hook(program) else None)
    files = {"script.py": join(code, main)}
    if program.home == "module":
        files = {"corpus.py": code, "script.py": join("from corpus import *", main)}
    elif program.home == "installed":
        find = "import os, sys\nsys.path.append(os.path.dirname(__file__) + '/site-packages')"
        files = {
            "site-packages/corpus.py": code,
            "script.py": join(find, "from corpus import *", main),
        }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text + "\n")
    return [folder / name for name in files]


def join(*pieces):
    return "\n\n".join(filter(None, pieces))


def block(head, *lines):
    return head + "\n" + textwrap.indent("\n".join(filter(None, lines)), "    ")


def definitions(program):
    asks_for_worker = program.split == "worker info" or has_strided_cursor(program)
    return join(
        HEADER,
        program.sample == "dataclass" and RECORD,
        program.sample == "buffer" and FILL,
        asks_for_worker and SHARE_BY_WORKER_INFO,
        program.split == "helper" and SHARE_BY_HELPER,
        dataset_class(program),
        program.nested and front_class(program),
        hook(program),
        make_dataset(program),
        block("def number_of(sample):", f"return {SAMPLES[program.sample][1]}"),
    )


def has_strided_cursor(program):
    return program.memory == "cursor" and program.workers > 1


def base(program):
    return "Dataset" if program.kind == "indexed" else "IterableDataset"


def permutation(program, size):
    return GENERATORS[program.generator].permutation.format(size=size)


def uniform(program, rng="self.rng"):
    return GENERATORS[program.generator].uniform.format(rng=rng)


def dataset_class(program):
    reading = indexed_methods if program.kind == "indexed" else stream_methods
    methods = join(constructor(program), setup_method(program), reading(program), load(program))
    statement = block(f"class Corpus({base(program)}):", methods)
    if program.home == "type()":
        body = (
            "__module__ = __name__",
            methods,
            f"return type('Corpus', ({base(program)},), locals())",
        )
    elif program.home == "local class":
        body = statement, "return Corpus"
    else:
        return statement
    return join(block("def make_class():", join(*body)), "Corpus = make_class()")


def constructor(program):
    make = GENERATORS[program.generator].make
    order = permutation(program, "POOL") if program.setup == "init" else "list(range(POOL))"
    return block(
        "def __init__(self, part):",
        "self.part = part",
        f"self.rng = {make.format(seed=program.seed)}",
        program.noise_generator == "own" and f"self.noise = {make.format(seed=program.seed + 1)}",
        program.setup in ("none", "init", "in place") and f"self.order = {order}",
        program.setup == "in place" and "self.shuffled = False",
        program.setup == "each shard" and "self.shard = None",
        program.memory == "cursor" and "self.cursor = 0",
        program.memory == "cache" and "self.cache = {}",
        program.iterator == "itself" and "self.pending = None",
        program.sample == "buffer" and "self.buffer = np.zeros(4, int)",
    )


def setup_method(program):
    """`number_at(place)` is the number at a place in the pool. The set-up decides which."""
    head, look_up = "def number_at(self, place):", "return self.order[place]"
    match program.setup:
        case "cached_property":
            order = block("def order(self):", f"return {permutation(program, 'POOL')}")
            return join("@functools.cached_property\n" + order, block(head, look_up))
        case "in place":
            shuffle = GENERATORS[program.generator].shuffle
            return block(
                head, block("if not self.shuffled:", shuffle, "self.shuffled = True"), look_up
            )
        case "each shard":
            enter = f"self.shard, self.order = shard, {permutation(program, 'SHARD')}"
            return block(
                head,
                "shard, row = divmod(place, SHARD)",
                block("if shard != self.shard:", enter),
                "return shard * SHARD + self.order[row]",
            )
    return program.setup != "coin" and block(head, look_up)


def indexed_methods(program):
    number = "self.number_at(self.part[index])"
    lines = []
    if has_strided_cursor(program):
        lines = [
            "worker, workers = share()",
            "index = (worker + self.cursor * workers) % len(self)",
        ]
    elif program.memory == "cursor":
        lines = ["index = self.cursor % len(self)"]
    elif program.memory == "cache":
        lines = [block("if index not in self.cache:", f"self.cache[index] = {number}")]
        number = "self.cache[index]"
    return join(
        block("def __len__(self):", "return len(self.part)"),
        block(
            "def __getitem__(self, index):",
            *lines,
            program.memory == "cursor" and "self.cursor += 1",
            f"return self.load({number})",
        ),
    )


def stream_methods(program):
    if program.kind == "sampling stream":
        numbers = f"(int({uniform(program)} * POOL) for _ in range(SHARD))"
    elif program.setup == "coin":
        numbers = f"(n for n in range(POOL) if int({uniform(program)} * POOL) in self.part)"
    else:
        numbers = "map(self.number_at, self.part)"
    anew = program.setup == "each pass" and f"self.order = {permutation(program, 'POOL')}"
    return join(
        block("def numbers(self):", anew, *return_own_share(program, numbers)),
        ITERATORS[program.iterator].format(numbers="self.numbers()"),
    )


def return_own_share(program, items):
    if program.split == "none":
        return [f"return {items}"]
    return [
        f"worker, workers = {SHARES[program.split]}",
        f"return itertools.islice({items}, worker, None, workers)",
    ]


def sample(program):
    # In a worker, torch cannot stack floats onto integers.
    wide = "number, np.int64" if program.workers else "number - 0.5"
    return SAMPLES[program.sample][0].replace("{wide}", wide)


def load(program):
    noise = uniform(program, "self.noise" if program.noise_generator == "own" else "self.rng")
    return block(
        "def load(self, number):",
        f"sample = {sample(program)}",
        {
            "none": "return sample",
            "every sample": f"return sample, {noise}",
            "some samples": f"return sample, {noise} if number % 5 == 3 else math.nan",
        }[program.noise],
    )


def front_class(program):
    """The first part of a nested dataset. It has no generator, so early batches show nothing."""
    if program.kind == "indexed":
        reading = join(
            block("def __len__(self):", "return len(self.part)"),
            block("def __getitem__(self, index):", "return self.load(self.part[index])"),
        )
    else:
        samples = "map(self.load, self.part)"
        reading = block("def __iter__(self):", *return_own_share(program, samples))
    buffer = program.sample == "buffer" and "self.buffer = np.zeros(4, int)"
    methods = join(
        block("def __init__(self, part):", "self.part = part", buffer),
        reading,
        block(
            "def load(self, number):",
            f"sample = {sample(program)}",
            "return sample" if program.noise == "none" else "return sample, math.nan",
        ),
    )
    return block(f"class Front({base(program)}):", methods)


def hook(program):
    dataset = "get_worker_info().dataset"
    parts = f"{dataset}.datasets" if program.nested else f"[{dataset}]"
    lines = []
    if program.seeding_hook:
        lines += ["np.random.seed(torch.initial_seed() % 2**32)", "random.seed(worker)"]
    if program.setup == "hook":
        order = permutation(program, "POOL").replace("self.", "corpus.")
        lines += [f"corpus = {parts}[-1]", f"corpus.order = {order}"]
    if program.split == "hook":
        lines += [block(f"for part in {parts}:", f"part.share = worker, {program.workers}")]
    if program.split == "helper":
        lines += [f"remember(worker, {program.workers})"]
    return lines and block("def hook(worker):", *lines)


def make_dataset(program):
    halves = "range(TRAINING) if training else range(TRAINING, POOL)"
    corpus = f"corpus = Corpus({halves if program.validation else 'range(POOL)'})"
    if not program.nested:
        return block("def make_dataset(training):", corpus, "return corpus")
    nest = "ConcatDataset" if program.kind == "indexed" else "ChainDataset"
    return block(
        "def make_dataset(training):",
        corpus,
        "start = POOL if training else POOL + SHARD",
        f"return {nest}([Front(range(start, start + SHARD)), corpus])",
    )
