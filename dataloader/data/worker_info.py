"""What a dataset can learn about the worker that it runs in."""

from collections.abc import Callable
from typing import Any


class WorkerInfo:
    """A worker's `id`, its loader's `num_workers`, its `seed` and its copy of the `dataset`."""

    def __init__(
        self, id: int, num_workers: int, seed: int, dataset: Any, on_use: Callable[[], None]
    ) -> None:
        self._id, self._seed, self._on_use = id, seed, on_use
        self.num_workers, self.dataset = num_workers, dataset

    @property
    def id(self) -> int:
        """From 0 to `num_workers - 1`."""
        self._on_use()  # whoever asks can tell the workers apart
        return self._id

    @property
    def seed(self) -> int:
        """Another in each worker and epoch."""
        self._on_use()
        return self._seed

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self._id}, num_workers={self.num_workers}, seed={self._seed})"


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """The current worker's `WorkerInfo`, or None outside workers."""
    return _info


def set_worker_info(info: WorkerInfo) -> None:
    global _info
    _info = info
