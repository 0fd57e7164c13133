"""Ranks under torchrun. Stop it in mid-epoch, and go on with any number of ranks:

torchrun --standalone --nproc-per-node 2 examples/frameworks/torchrun.py run.pt --stop-after 10
torchrun --standalone --nproc-per-node 3 examples/frameworks/torchrun.py run.pt
"""

import argparse
from pathlib import Path

import torch
from torch import distributed

from dataloader.torch import DataLoader, DistributedSampler, TensorDataset

EPOCHS = 2


def train(checkpoint, stop_after):
    """Returns how many samples this rank trained on."""
    rows = torch.randn(240, 4, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(rows, rows.sum(1, keepdim=True))
    loader = DataLoader(dataset, batch_size=6, sampler=DistributedSampler(dataset), num_workers=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    first_epoch = 0
    if checkpoint.exists():  # rank 0 wrote it, and it serves every rank
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
        first_epoch = saved["epoch"]

    for epoch in range(first_epoch, EPOCHS):
        loader.set_epoch(epoch)  # the saved epoch's number keeps the saved place
        for inputs, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            if loader.stats().batches == stop_after:
                if distributed.get_rank() == 0:
                    saved = {"model": model.state_dict(), "loader": loader.state_dict()}
                    torch.save(saved | {"epoch": epoch}, checkpoint)
                return loader.stats().samples
    return loader.stats().samples


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--stop-after", type=int, metavar="STEPS")
    distributed.init_process_group("gloo")
    samples = torch.tensor(train(**vars(parser.parse_args())))
    distributed.all_reduce(samples)
    if distributed.get_rank() == 0:
        print(f"{distributed.get_world_size()} ranks trained on {samples} samples")
    distributed.destroy_process_group()
