"""Load a folder of your own images: python examples/image_folder.py FOLDER

Each image's class is the name of the folder that it lies in.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import shm
from dataloader import DataLoader, sample_rng


class ImageFolder:
    def __init__(self, root: Path, side: int = 224) -> None:
        readable = {
            end for end, kind in Image.registered_extensions().items() if kind in Image.OPEN
        }
        paths = sorted(path for path in root.rglob("*") if path.suffix.lower() in readable)
        self.classes = sorted({path.parent.name for path in paths})
        labels = {name: label for label, name in enumerate(self.classes)}
        # A list would slowly be copied into every worker.
        self.samples = shm.SharedList((str(path), labels[path.parent.name]) for path in paths)
        self.side = side

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        path, label = self.samples[index]
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image).convert("RGB")
        centre = tuple(sample_rng().random(2))
        crop = ImageOps.fit(upright, (self.side, self.side), centering=centre)
        return np.asarray(crop).transpose(2, 0, 1), label


def main() -> None:
    parser = argparse.ArgumentParser(description="Load a folder of images.")
    parser.add_argument("folder", type=Path)
    dataset = ImageFolder(folder := parser.parse_args().folder)
    if not len(dataset):
        parser.error(f"there are no images in {folder}")
    # Pillow raises OSError for a damaged file. Each is logged and counted.
    loader = DataLoader(dataset, 32, shuffle=True, num_workers="auto", skip_errors=OSError)
    shapes = {images.shape[1:] for images, _ in loader}
    print(f"{len(dataset.classes)} classes, images of shape {shapes.pop()}\n{loader.stats()}")


if __name__ == "__main__":
    main()
