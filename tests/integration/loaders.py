"""The loaders and worker options that each kind of stream is tried with."""

import pytest

import dataloader
import dataloader.torch

LOADERS = {"plain": dataloader.DataLoader, "torch": dataloader.torch.DataLoader}
WORKERS = {
    "inline": {},
    "seeded inline": {"seed": 1},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
any_loader = pytest.mark.parametrize("kind", LOADERS.values(), ids=LOADERS)
any_workers = pytest.mark.parametrize("options", WORKERS.values(), ids=WORKERS)
