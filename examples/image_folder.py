"""Load a folder of your own images: python examples/image_folder.py FOLDER

Each image's class is the name of the folder that it lies in.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import shm
from dataloader import CachedDataset, DataLoader, sample_rng

SIDE = 224


class ImageFolder:
    """Decodes and shrinks. That is the same in every epoch, so it can be cached."""

    def __init__(self, root: Path) -> None:
        readable = {
            end for end, kind in Image.registered_extensions().items() if kind in Image.OPEN
        }
        paths = sorted(path for path in root.rglob("*") if path.suffix.lower() in readable)
        self.classes = sorted({path.parent.name for path in paths})
        labels = {name: label for label, name in enumerate(self.classes)}
        # A list would slowly be copied into every worker.
        self.samples = shm.SharedList((str(path), labels[path.parent.name]) for path in paths)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        path, label = self.samples[index]
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image).convert("RGB")
        return np.asarray(ImageOps.cover(upright, (256, 256))), label


def random_crop(sample: tuple[np.ndarray, int]) -> tuple[np.ndarray, int]:
    pixels, label = sample
    top, left = sample_rng().integers(np.array(pixels.shape[:2]) - SIDE + 1)
    return pixels[top : top + SIDE, left : left + SIDE].transpose(2, 0, 1), label


def main() -> None:
    parser = argparse.ArgumentParser(description="Load a folder of images.")
    parser.add_argument("folder", type=Path)
    dataset = ImageFolder(folder := parser.parse_args().folder)
    if not len(dataset):
        parser.error(f"there are no images in {folder}")
    cached = CachedDataset(dataset, random_crop)
    # Pillow raises OSError for a damaged file. Each is logged and counted.
    loader = DataLoader(cached, 32, shuffle=True, num_workers="auto", skip_errors=OSError)
    for epoch in range(2):
        start = time.perf_counter()
        shapes = {images.shape[1:] for images, _ in loader}
        print(f"epoch {epoch} took {time.perf_counter() - start:.2f} s")
    print(f"{len(dataset.classes)} classes, images of shape {shapes.pop()}")
    print(loader.stats(), cached.stats(), sep="\n")


if __name__ == "__main__":
    main()
