"""The parts that programs are made of, and how a seed picks them."""

import dataclasses
import random
from types import SimpleNamespace

POOL, TRAINING, SHARD = 36, 24, 12  # a shard divides evenly among 1, 2 or 3 workers

# The options of each part, with their weights. Starting workers takes most of the time, so the
# weights lean towards few starts. An option of weight 0 is picked by a rule further down.
PARTS = {
    "kind": {"indexed": 11, "stream": 8, "sampling stream": 1},
    "generator": {"Generator": 1, "RandomState": 1, "Random": 1, "torch": 1},
    "setup": {
        "none": 2,
        "init": 1,
        "hook": 2,
        "cached_property": 2,
        "in place": 2,
        "each shard": 2,
        "each pass": 1,
        "coin": 1,
    },
    "nested": {False: 3, True: 1},
    "noise": {"none": 2, "every sample": 3, "some samples": 1},
    "noise_generator": {"same": 2, "own": 1},
    "memory": {"none": 3, "cursor": 1, "cache": 1},
    "split": {"worker info": 1, "hook": 1, "helper": 1, "none": 1},
    "iterator": {"generator": 2, "itself": 1, "rewinds": 1},
    "seeding_hook": {False: 3, True: 1},
    "sample": {"number": 2, "path": 1, "dataclass": 1, "buffer": 1, "mixed dtypes": 1},
    "home": {"script": 2, "module": 2, "installed": 2, "type()": 1, "local class": 1},
    "workers": {0: 4, 1: 4, 2: 5, 3: 2},
    "persistent": {False: 2, True: 3},
    "start_method": {"fork": 15, "forkserver": 1, "spawn": 0},
    "batch_size": {None: 1, 1: 0, 2: 3, 4: 2, 5: 1},
    "shuffle": {False: 1, True: 1},
    "seeded": {False: 1, True: 1},
    "validation": {False: 1, True: 3},
    "epochs": {2: 7, 3: 1},
    "resume": {"never": 3, "mid-epoch": 2, "epoch's end": 1},
}
STREAM_SETUPS = "each pass", "coin"


@dataclasses.dataclass(frozen=True)
class Program:
    """One option of each part. The defaults make the plainest program."""

    seed: int = 0
    kind: str = "indexed"
    generator: str = "Generator"
    setup: str = "none"
    nested: bool = False
    noise: str = "none"
    noise_generator: str = "same"
    memory: str = "none"
    split: str = "none"
    iterator: str = "generator"
    seeding_hook: bool = False
    sample: str = "number"
    home: str = "script"
    workers: int = 0
    persistent: bool = False
    start_method: str = "fork"
    batch_size: int | None = 2
    shuffle: bool = False
    seeded: bool = False
    validation: bool = True
    epochs: int = 2
    resume: str = "never"
    cut_epoch: int = 0
    cut_batch: int | None = None  # None cuts at the epoch's end

    def __str__(self):
        plainest = vars(Program())
        unusual = [
            f"{part}={value}" for part, value in vars(self).items() if value != plainest[part]
        ]
        return ", ".join([self.kind, *(x for x in unusual if not x.startswith(("seed=", "kind=")))])

    @property
    def pool(self):
        """All samples. A nested dataset has one more shard in front, for each loader."""
        return range(POOL + SHARD * self.nested * (1 + self.validation))

    @property
    def depends_on_earlier_reads(self):
        return self.memory == "cursor" or self.setup == "each shard"


def build(seed):
    rng = random.Random(seed)
    parts = SimpleNamespace(
        **{part: rng.choices([*options], options.values())[0] for part, options in PARTS.items()}
    )
    # Spawned workers import torch for seconds, so they are rare, and spread evenly.
    if seed % 100 == 50:
        parts.start_method = "spawn"
    for fit in (_fit_dataset, _fit_workers, _fit_batches):
        fit(parts, rng)
    return Program(seed, **vars(parts), **_cut(parts, rng))


def _fit_dataset(parts, rng):
    if parts.kind == "indexed":
        parts.split, parts.iterator = "none", "generator"
        if parts.setup in STREAM_SETUPS:
            parts.setup = "none"
    else:
        parts.memory, parts.shuffle = "none", False
    if parts.kind == "sampling stream":
        parts.setup = parts.split = "none"
        parts.noise, parts.noise_generator = "every sample", "same"
        parts.nested = parts.validation = False
        parts.workers, parts.seeding_hook = rng.choice([2, 3]), rng.random() < 0.5
    if parts.noise == "none" or parts.setup == "none":
        parts.noise_generator = "same"


def _fit_workers(parts, rng):
    """Most of these keep torch right, since a program that it gets wrong shows nothing."""
    if parts.kind == "stream" and parts.split == "none" and rng.random() < 0.9:
        parts.workers = min(parts.workers, 1)
    if parts.setup == "hook" or parts.split in ("hook", "helper") or parts.start_method == "spawn":
        parts.workers = max(parts.workers, 1)
    if parts.setup in STREAM_SETUPS and rng.random() < 0.9:
        parts.workers, parts.persistent = max(parts.workers, 1), False
    if parts.start_method == "spawn":
        parts.workers, parts.epochs, parts.validation = min(parts.workers, 2), 2, False
        parts.persistent |= parts.workers > 1
    if not parts.workers:
        parts.persistent, parts.seeding_hook, parts.start_method = False, False, "fork"
    if parts.home == "local class" and parts.start_method != "fork":
        parts.home = "type()"  # torch cannot pickle a local class
    if parts.generator == "torch" and parts.start_method != "fork":
        parts.generator = "Generator"  # nor can it send its own generator to a new process


def _fit_batches(parts, rng):
    """Torch must not be right by the luck of a shuffle or a race, which we could not repeat."""
    if parts.setup == "each shard" or (parts.memory == "cursor" and parts.workers > 1):
        parts.shuffle, parts.batch_size = False, rng.choice([None, 2, 2, 2, 4])
    if parts.sample == "buffer":
        parts.batch_size = 1


def _cut(parts, rng):
    if parts.resume == "never":
        return {}
    if parts.resume == "epoch's end":
        return {"cut_epoch": rng.randrange(parts.epochs - 1)}
    fewest_samples = SHARD if parts.setup == "coin" else TRAINING
    return {
        "cut_epoch": rng.randrange(parts.epochs),
        "cut_batch": rng.randrange(1, fewest_samples // (parts.batch_size or 1)),
    }
