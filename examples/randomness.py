"""A generator that the dataset holds, with and without re-seeding."""

import numpy as np

from dataloader import DataLoader


class Dice:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def __len__(self) -> int:
        return 6

    def __getitem__(self, index: int) -> int:
        return int(self.rng.integers(1000))


def show(title: str, **options) -> None:
    loader = DataLoader(Dice(), batch_size=None, seed=0, **options)
    print(f"{title:28} epoch 0: {list(loader)}  epoch 1: {list(loader)}")


if __name__ == "__main__":
    show("as under torch, 2 workers:", num_workers=2, reseed=False)
    for workers in (0, 2, 3):
        show(f"re-seeded, {workers} workers:", num_workers=workers)
