"""What the programs on images share: the files, and the caches that torch's users have."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.real import CLASS, MONAI, PEER, make_loader

WIDTH, HEIGHT, COUNT = 500, 375, 1024
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def write(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for number in range(COUNT):
        (folder / f"class{number % 8}").mkdir(exist_ok=True)
        # Enlarged noise compresses about as well as a photograph does.
        coarse = Image.fromarray(rng.integers(0, 256, (HEIGHT // 6, WIDTH // 6, 3), np.uint8))
        picture = coarse.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
        picture.save(folder / f"class{number % 8}" / f"{number}.jpg", quality=85)


class Augmented:
    def __init__(self, decoded: Any, augment: Callable[[Any], Any]) -> None:
        self.decoded, self.augment = decoded, augment

    def __len__(self) -> int:
        return len(self.decoded)

    def __getitem__(self, index: int) -> Any:
        return self.augment(self.decoded[index])


class SharedArray:
    """A cache by hand, for pictures of one size. It gives views, and so copies nothing."""

    def __init__(self, decoded: Any) -> None:
        self.decoded = decoded
        self.is_tensor = isinstance(decoded[0][0], torch.Tensor)
        self.pixels = torch.zeros(COUNT, HEIGHT, WIDTH, 3, dtype=torch.uint8).share_memory_()
        self.labels = torch.full((COUNT,), -1).share_memory_()

    def __len__(self) -> int:
        return COUNT

    def __getitem__(self, index: int) -> tuple[Any, int]:
        pixels = self.pixels[index]
        pixels = pixels.permute(2, 0, 1) if self.is_tensor else pixels.numpy()
        if self.labels[index] < 0:
            pixels[:], self.labels[index] = self.decoded[index]
        return pixels, int(self.labels[index])


def loader_of(form: str, decoded: Any, augment: Callable[[Any], Any], **cache: Any) -> Any:
    if form == CLASS:
        from dataloader import CachedDataset

        dataset: Any = CachedDataset(decoded, augment, **cache)
    elif form == MONAI:
        from monai.data import CacheDataset

        kept = CacheDataset(range(COUNT), decoded.__getitem__, progress=False, copy_cache=False)
        dataset = Augmented(kept, augment)
    else:
        dataset = Augmented(SharedArray(decoded) if form == PEER else decoded, augment)
    return make_loader(form, dataset, batch_size=32, shuffle=True)
