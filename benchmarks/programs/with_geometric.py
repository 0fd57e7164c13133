"""Graphs the size of molecules, 32 in a batch."""

import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from benchmarks.programs import print_rate

graphs = [
    Data(torch.rand(30, 9), torch.randint(30, (2, 60)), torch.rand(60, 3), torch.rand(1))
    for _ in range(10_000)
]
print_rate(DataLoader(graphs, 32, shuffle=True, num_workers=2), lambda batch: batch.y)
