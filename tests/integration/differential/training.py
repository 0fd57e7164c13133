"""The loop that every program runs. It is copied next to the script, and prints one JSON record."""

import itertools
import json
import math
import random
import traceback
from types import SimpleNamespace

import numpy as np
import torch

import dataloader
import dataloader.torch

LOADERS = {
    "torch": torch.utils.data.DataLoader,
    "plain": dataloader.DataLoader,
    "drop-in": dataloader.torch.DataLoader,
}
MOST_BATCHES = 200  # ends a stream that a loader keeps rewinding


class Training:
    def __init__(self, loader_name, program, make_dataset, number_of, hook):
        self.loader_name, self.program = loader_name, program
        self.make_dataset, self.number_of, self.hook = make_dataset, number_of, hook
        self.collate = list if program.sample in ("path", "dataclass") else None
        self.roles = ["train", "validation"][: 1 + program.validation]
        self.loaders = {role: self.make_loader(role) for role in self.roles}
        self.numbers = {role: [] for role in self.roles}
        self.noise = {role: [] for role in self.roles}
        self.resumed = False

    def make_loader(self, role):
        program = self.program
        seeded = program.seeded and self.loader_name != "torch"
        return LOADERS[self.loader_name](
            self.make_dataset(training=role == "train"),
            program.batch_size,
            shuffle=program.shuffle and role == "train",
            num_workers=program.workers,
            collate_fn=self.collate if program.batch_size else None,
            worker_init_fn=self.hook,
            multiprocessing_context=program.start_method if program.workers else None,
            persistent_workers=program.persistent,
            **({"seed": program.seed} if seeded else {}),
        )

    def run(self):
        program = self.program
        resumes = program.resume != "never" and self.loader_name != "torch"
        for epoch in range(program.epochs):
            cut = resumes and epoch == program.cut_epoch
            for role in self.roles:
                self.numbers[role].append([])
                self.noise[role].append([])
            if cut and program.cut_batch:
                unfinished = iter(self.loaders["train"])
                self.read("train", unfinished, program.cut_batch)
                self.resume()
            for role in self.roles:
                self.read(role, self.loaders[role], MOST_BATCHES)
            if cut and not program.cut_batch:
                self.resume()

    def resume(self):
        self.resumed = True
        for role, loader in self.loaders.items():
            saved = json.dumps(loader.state_dict())
            loader.close()
            self.loaders[role] = self.make_loader(role)
            self.loaders[role].load_state_dict(json.loads(saved))

    def read(self, role, batches, count):
        for batch in itertools.islice(batches, count):
            for sample, noise in self.pairs(batch):
                self.numbers[role][-1].append(self.number_of(sample))
                if not math.isnan(noise):
                    self.noise[role][-1].append(float(noise))

    def pairs(self, batch):
        samples = batch if self.program.batch_size else [batch]
        if self.program.noise == "none":
            return [(sample, math.nan) for sample in samples]
        is_stacked = self.program.batch_size and not self.collate
        return zip(*batch, strict=True) if is_stacked else samples


def main(loader_name, settings, make_dataset, number_of, hook):
    program = SimpleNamespace(**settings)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(program.seed)
    training = Training(loader_name, program, make_dataset, number_of, hook)
    record = {"numbers": training.numbers, "noise": training.noise}
    try:
        training.run()
    except Exception as error:
        traceback.print_exc()
        record["error"] = " ".join(f"{type(error).__name__}: {error}".split())
        record["refused"] = training.resumed and isinstance(error, dataloader.CheckpointError)
    print(json.dumps(record), flush=True)
