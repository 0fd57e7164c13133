"""JPEG photographs of 500 x 375, with timm's training augmentation to 224 x 224."""

import io

import numpy as np
import torch
from PIL import Image
from timm.data import create_loader

from benchmarks.programs import print_rate


class Photographs(torch.utils.data.Dataset):
    def __init__(self) -> None:
        coarse = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((500, 375)).save(file := io.BytesIO(), "JPEG")
        self.encoded = file.getvalue()

    def __len__(self) -> int:
        return 1280

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.open(io.BytesIO(self.encoded))), index


options = {"batch_size": 64, "is_training": True, "num_workers": 2, "use_prefetcher": False}
print_rate(create_loader(Photographs(), (3, 224, 224), **options), lambda batch: batch[0])
