"""torchvision's `ImageFolder` of JPEGs, with its v2 transforms for training."""

from pathlib import Path
from typing import Any

import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.real.images import MEAN, STD, loader_of
from benchmarks.real.images import write as write

transform = v2.Compose(
    [
        v2.RandomResizedCrop(224),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
    ]
)


def augment(sample: tuple[Any, int]) -> tuple[Any, int]:
    return transform(sample[0]), sample[1]


def make(form: str, folder: Path, **cache: Any) -> Any:
    return loader_of(form, ImageFolder(folder, v2.ToImage()), augment, **cache)
