"""What `even_ranks` needs of torch: the store behind `torch.distributed`, and copies of batches."""

import io
import os
from typing import Any

import cloudpickle
import torch

from dataloader.errors import private_name
from dataloader.torch.samplers import ranks

_LONGEST_MESSAGE = 4 << 20  # the store's server takes at most 8 MiB at a time


class StoreBoard:
    def __init__(self, store: Any) -> None:
        # torchrun may keep its store when it restarts the ranks.
        prefix = f"shm-dataloader/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store = torch.distributed.PrefixStore(prefix, store)
        self.timeout: float = store.timeout.total_seconds()

    def post(self, key: str, value: bytes) -> None:
        self._store.set(key, value[:_LONGEST_MESSAGE])
        for start in range(_LONGEST_MESSAGE, len(value), _LONGEST_MESSAGE):
            self._store.append(key, value[start : start + _LONGEST_MESSAGE])

    def read(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None

    def lower(self, key: str, number: int) -> bool:
        found = b""
        while not found or int(found) > number:
            found = self._store.compare_set(key, found.decode(), str(number))
        return int(found) == number

    def remove(self, key: str) -> None:
        self._store.delete_key(key)


def open_board() -> StoreBoard | None:
    if ranks() is None:
        return None
    return StoreBoard(private_name(torch.distributed.distributed_c10d, "_get_default_store")())


def freeze(batch: Any) -> bytes:
    torch.save(batch, file := io.BytesIO(), cloudpickle, pickle_protocol=5)
    return file.getvalue()


def thaw(frozen: bytes, device: object) -> Any:
    def place(storage: Any, saved_on: str) -> Any:
        """Another rank's tensors go to this rank's accelerator."""
        kind = saved_on.partition(":")[0]
        target = kind if kind == "cpu" or device is None else str(device)
        return torch.serialization.default_restore_location(storage, target)

    return torch.load(io.BytesIO(frozen), place, weights_only=False)
