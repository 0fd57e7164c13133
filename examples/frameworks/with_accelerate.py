"""Accelerate: one call, and `prepare` keeps this loader and its options."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

from dataloader.torch import DataLoader, TensorDataset, use_in_accelerate

if __name__ == "__main__":
    use_in_accelerate()
    set_seed(0)
    accelerator = Accelerator()

    inputs = torch.randn(256, 4)
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    loader = DataLoader(dataset, batch_size=16, shuffle=True, num_workers=2, skip_errors=OSError)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    for _ in range(3):
        for inputs, targets in loader:
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
    accelerator.print(f"loss {loss.item():.3f} after {loader.stats().samples} samples")
