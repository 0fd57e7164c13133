"""JPEGs that OpenCV decodes and albumentations augments."""

import os
from pathlib import Path
from typing import Any

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # its import would ask the network for its version

import albumentations
import cv2
from albumentations.pytorch import ToTensorV2

from benchmarks.real.images import loader_of
from benchmarks.real.images import write as write

cv2.setNumThreads(0)  # as albumentations advises for torch's workers
transform = albumentations.Compose(
    [
        albumentations.RandomResizedCrop((224, 224)),
        albumentations.HorizontalFlip(),
        albumentations.Normalize(),
        ToTensorV2(),
    ]
)


class Pictures:
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(map(str, folder.rglob("*.jpg")))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return cv2.imread(self.paths[index], cv2.IMREAD_COLOR_RGB), index % 8


def augment(sample: tuple[Any, int]) -> tuple[Any, int]:
    return transform(image=sample[0])["image"], sample[1]


def make(form: str, folder: Path) -> Any:
    return loader_of(form, Pictures(folder), augment)
