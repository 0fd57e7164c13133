"""The user's side of each workload: plain NumPy code that every loader runs unchanged.

The data is synthetic and in memory, so that no figure depends on a disk. Augmentation is a function
of the index, so that every loader does the very same work.
"""

import io
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MEAN = np.array([123.7, 116.3, 103.5], np.float32).reshape(3, 1, 1)
STD = np.array([58.4, 57.1, 57.4], np.float32).reshape(3, 1, 1)
SIDE = 224


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def normalise(pixels: np.ndarray) -> np.ndarray:
    return (pixels.astype(np.float32, order="C") - MEAN) / STD


@dataclass
class Indexed:
    length: int

    def __len__(self) -> int:
        return self.length


class Rows(Indexed):
    """A table and its labels. A library that has a TensorDataset gets `columns` in that."""

    def __init__(self, length: int, width: int) -> None:
        super().__init__(length)
        features = np.random.default_rng(0).random((length, width), np.float32)
        self.columns = (features, np.arange(length) % 10)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        features, labels = self.columns
        return features[index], labels[index]


class Records(Indexed):
    """Dicts of some small arrays and two numbers."""

    def __init__(self, length: int, arrays: int = 2, width: int = 32) -> None:
        super().__init__(length)
        rng = np.random.default_rng(0)
        self.fields = {f"field{n}": rng.random((1024, width), np.float32) for n in range(arrays)}

    def __getitem__(self, index: int) -> dict[str, Any]:
        record: dict[str, Any] = {name: rows[index % 1024] for name, rows in self.fields.items()}
        record["label"] = index % 10
        record["weight"] = 1 / (1 + index % 7)
        return record


class Tokens(Indexed):
    """Ragged slices of a tokenised corpus."""

    def __init__(self, length: int, shortest: int, longest: int) -> None:
        super().__init__(length)
        rng = np.random.default_rng(0)
        self.corpus = rng.integers(1, 50_000, 2**20)
        self.starts = rng.integers(0, len(self.corpus) - longest, length)
        self.stops = self.starts + rng.integers(shortest, longest + 1, length)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.corpus[self.starts[index] : self.stops[index]]


def pad(sequences: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    tokens = np.zeros((len(sequences), max(map(len, sequences))), np.int64)
    for row, sequence in zip(tokens, sequences, strict=True):
        row[: len(sequence)] = sequence
    return {"tokens": tokens, "mask": tokens != 0}


class Images(Indexed):
    """Decoded pictures, cropped and normalised to 602 KB of float32."""

    def __init__(self, length: int) -> None:
        super().__init__(length)
        self.pictures = noise(128, 3, 256, 256)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        top, left = index % 31, index % 29
        crop = self.pictures[index % 128, :, top : top + SIDE, left : left + SIDE]
        return normalise(crop), index % 1000


class Clips(Indexed):
    """Windows of a decoded video: megabytes to move and nothing to compute."""

    def __init__(self, length: int, frames: int) -> None:
        super().__init__(length)
        self.frames = frames
        self.video = noise(256 + frames, SIDE, SIDE, 3)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        start = index % 256
        return self.video[start : start + self.frames], index % 400


class Jpegs(Indexed):
    """JPEG files held as bytes: decode, resize, normalise."""

    def __init__(self, length: int, size: tuple[int, int]) -> None:
        from PIL import Image

        super().__init__(length)
        self.files = []
        # Enlarged noise compresses about as well as a photograph does; raw noise does not.
        for coarse in noise(8, size[1] // 6, size[0] // 6, 3):
            file = io.BytesIO()
            picture = Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)
            picture.save(file, "JPEG", quality=85)
            self.files.append(file.getvalue())

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        from PIL import Image

        picture = Image.open(io.BytesIO(self.files[index % len(self.files)]))
        pixels = np.asarray(picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
        return normalise(pixels.transpose(2, 0, 1)), index % 1000


class Waiting(Indexed):
    """Reads that wait `seconds`. One in `slow_every`, if that is given, waits 100 times longer."""

    def __init__(self, length: int, seconds: float, nbytes: int, slow_every: int = 0) -> None:
        super().__init__(length)
        self.seconds = seconds
        self.payload = noise(nbytes)
        self.slow = np.zeros(length, bool)
        if slow_every:
            # One at a random place in each run, so that any timed span meets the same share.
            runs = np.arange(0, length - slow_every + 1, slow_every)
            self.slow[runs + np.random.default_rng(0).integers(0, slow_every, len(runs))] = True

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        time.sleep(self.seconds * (100 if self.slow[index] else 1))
        return self.payload.copy(), index


def stack(samples: Sequence[Any]) -> Any:
    """Collate for the libraries that bring no fast one of their own."""
    first = samples[0]
    if isinstance(first, dict):
        return {key: np.array([sample[key] for sample in samples]) for key in first}
    return tuple(np.array(field) for field in zip(*samples, strict=True))
