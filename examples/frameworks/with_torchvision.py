"""torchvision: an ImageFolder with v2 transforms. A seed fixes them, with any workers."""

import tempfile
from pathlib import Path

import torch
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from dataloader.torch import DataLoader

TRANSFORM = v2.Compose(
    [
        v2.ToImage(),
        v2.RandomResizedCrop(64),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
    ]
)


def all_images(folder, workers):
    dataset = ImageFolder(folder, TRANSFORM)
    loader = DataLoader(dataset, batch_size=8, shuffle=True, num_workers=workers, seed=0)
    return torch.cat([images for images, _ in loader])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for label in "cat", "dog":
            Path(folder, label).mkdir()
            for number in range(16):
                Image.effect_noise((96, 96), 50).save(Path(folder, label, f"{number}.jpg"))
        one, two = all_images(folder, workers=1), all_images(folder, workers=2)
    print(f"{tuple(one.shape)}, the same with 1 and 2 workers: {torch.equal(one, two)}")
