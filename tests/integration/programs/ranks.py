"""What each rank does under torchrun. The first argument names the function."""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

import psutil
import torch
from torch import distributed

import dataloader
import dataloader.torch
from dataloader.pipes import IterableWrapper
from tests.integration.programs.common import Noisy, report

SIZE, BATCH_SIZE, KILLED_AFTER, STEPS = 96, 4, 3, 7
MODULES = {"plain": dataloader, "torch": dataloader.torch}


def make_loader(module):
    dataset = Noisy(SIZE)
    sampler = module.DistributedSampler(dataset)
    return module.DataLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=2)


def train(folder):
    """Two loaders side by side. The first run is killed in epoch 1, and the second goes on."""
    loaders = {name: make_loader(module) for name, module in MODULES.items()}
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    checkpoint = folder / "checkpoint.json"
    if resumed := checkpoint.exists():
        for name, state in json.loads(checkpoint.read_text()).items():
            loaders[name].load_state_dict(state)
    seen = {name: [[], [], []] for name in loaders}
    for epoch in range(1 if resumed else 0, 3):
        for loader in loaders.values():
            loader.set_epoch(epoch)
        for step, batches in enumerate(zip(*loaders.values(), strict=True), 1):
            optimizer.zero_grad()
            model(batches[1]["noise"].float()[:, None]).square().mean().backward()
            optimizer.step()
            for name, batch in zip(loaders, batches, strict=True):
                seen[name][epoch] += batch["index"].tolist()
            if not resumed and (epoch, step) == (1, KILLED_AFTER):
                if distributed.get_rank() == 0:
                    states = {name: loader.state_dict() for name, loader in loaders.items()}
                    checkpoint.write_text(json.dumps(states))
                report(folder, "killed", seen)
                report(folder, "workers", [child.pid for child in psutil.Process().children()])
                distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    report(folder, "resumed", seen)


def noisy_pipe(size=SIZE):
    return IterableWrapper(range(size)).shuffle().sharding_filter().map(Noisy().__getitem__)


def share(folder):
    """Rank 0 alone peeks before training. Then pipes of unequal shares run to a fixed step."""
    makers = {
        "plain": lambda: make_loader(dataloader),
        "torch": lambda: make_loader(dataloader.torch),
        "pipe": lambda: dataloader.DataLoader(noisy_pipe(), BATCH_SIZE, num_workers=2),
        "torch pipe": lambda: dataloader.torch.DataLoader(noisy_pipe(), BATCH_SIZE, num_workers=2),
    }
    runs = {}
    for (name, make), peek in itertools.product(makers.items(), (False, True)):
        loader, epochs = make(), []
        if peek and distributed.get_rank() == 0:
            next(iter(loader))
        for epoch in range(2):
            if epoch:  # the first epoch has no set_epoch that could repair a peek
                loader.set_epoch(epoch)
            rows = [zip(b["index"].tolist(), b["noise"].tolist(), strict=True) for b in loader]
            epochs.append(list(itertools.chain(*rows)))
        runs[f"{name}, peek" if peek else name] = epochs
    report(folder, "shared", runs)

    steps = {}
    for workers in 0, 2, 3:
        files = IterableWrapper(range(7)).flat_map(lambda file: [file] * (1 + 5 * file))
        pipe = files.repeat().batch(BATCH_SIZE).take(STEPS * distributed.get_world_size())
        steps[workers] = []
        for batch in dataloader.DataLoader(pipe, None, num_workers=workers):
            count = torch.tensor(len(batch))
            distributed.all_reduce(count)  # hangs, or fails, if a rank has ended
            steps[workers].append(int(count))
    report(folder, "steps", steps)

    dataset = range(SIZE + 1)
    sampler = dataloader.DistributedSampler(dataset, pad=False)
    loader = dataloader.DataLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=2)
    report(folder, "evaluated", [int(index) for batch in loader for index in batch])


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    {"train": train, "share": share}[sys.argv[1]](Path(sys.argv[2]))
    distributed.destroy_process_group()
