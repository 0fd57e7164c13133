"""Datasets of the shapes that the main table leaves out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.datasets import Indexed, noise, pad


class Numbers(Indexed):
    def __getitem__(self, index: int) -> int:
        return index


class Unread(Numbers):
    """Hands a batch's indices back as its samples, so that only the sampler costs anything."""

    def __getitems__(self, indices: list[int]) -> list[int]:
        return indices


class Strings(Indexed):
    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"path": f"train/{index:09}.jpg", "caption": "a word " * (5 + index % 40)}


class Volumes(Indexed):
    """Samples of 100 MB."""

    def __init__(self, length: int) -> None:
        super().__init__(length)
        self.volume = noise(100 * 10**6)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.volume


class Buckets(Indexed):
    """Each run of `run` samples has a size of its own, from 1 KB to 2 MB."""

    def __init__(self, length: int, run: int) -> None:
        super().__init__(length)
        self.run = run
        self.sizes = np.random.default_rng(0).integers(2**10, 2**21, 1024)
        self.data = noise(2**21)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.data[: self.sizes[index // self.run % 1024]]


class TorchSamples(Indexed):
    def __init__(self, length: int, shape: tuple[int, ...]) -> None:
        import torch

        super().__init__(length)
        self.pool = torch.from_numpy(noise(64, *shape).astype(np.float32))

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.pool[index % 64] * 0.5, index % 10


def pad_to_tensors(sequences: Sequence[np.ndarray]) -> dict[str, Any]:
    import torch

    return {name: torch.from_numpy(array) for name, array in pad(sequences).items()}


@dataclass
class Stream:
    """A hand-written stream that splits an indexed dataset among the workers."""

    dataset: Any
    get_worker_info: Callable[[], Any]

    def __iter__(self) -> Iterator[Any]:
        worker = self.get_worker_info()
        for index in range(worker.id, len(self.dataset), worker.num_workers):
            yield self.dataset[index]


class Noisy:
    """It holds a generator, so the loader first tries a few samples in a throwaway process."""

    def __init__(self, length: int) -> None:
        self.length, self.rng = length, np.random.default_rng(0)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> np.ndarray:
        return self.rng.random(16)
