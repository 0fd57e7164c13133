"""JAX: the plain loader gives NumPy arrays, which `device_put` takes without a copy on CPU."""

import jax
import numpy as np

from dataloader import DataLoader, TensorDataset


@jax.jit
def step(weights, inputs, targets):
    loss, slope = jax.value_and_grad(lambda w: ((inputs @ w - targets) ** 2).mean())(weights)
    return weights - 0.1 * slope, loss


if __name__ == "__main__":
    rows = np.random.default_rng(0).standard_normal((4096, 64), np.float32)
    loader = DataLoader(
        TensorDataset(rows, rows.sum(1)),
        batch_size=256,
        shuffle=True,
        drop_last=True,  # one shape, so one compilation
        num_workers=2,
        multiprocessing_context="forkserver",  # JAX has threads, so it must not be forked
        persistent_workers=True,
    )
    weights = jax.numpy.zeros(64)
    with loader:
        for _ in range(4):
            for batch in loader:
                inputs, targets = jax.device_put(batch)
                weights, loss = step(weights, inputs, targets)
    copied = inputs.unsafe_buffer_pointer() != batch[0].ctypes.data
    print(f"loss {loss:.3f}, inputs copied: {copied}")
