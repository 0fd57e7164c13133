"""Poisson samples of about 256 pictures of 28 x 28 from a `TensorDataset`."""

import torch
from opacus.data_loader import DPDataLoader

from benchmarks.programs import print_rate

digits = torch.utils.data.TensorDataset(torch.rand(60_000, 1, 28, 28), torch.arange(60_000))
loader = DPDataLoader.from_data_loader(torch.utils.data.DataLoader(digits, 256, num_workers=2))
print_rate(loader, lambda batch: batch[0])
