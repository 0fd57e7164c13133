"""One PyTorch program with each of three loader classes, and torch's loader in its best form."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, TensorDataset
from torch.utils.data.datapipes.iter import IterableWrapper

from benchmarks.corpus import SHUFFLE_BUFFER, Corpus, pack, tokenise
from benchmarks.datasets import Rows
from benchmarks.fetching import Fetcher, index_batches
from benchmarks.timing import Batches, passes
from benchmarks.workloads import Workload

_SMALL = 1 << 20  # bytes


def stock(work: Workload, epochs: int | None) -> Batches:
    from torch.utils.data import DataLoader

    return _program(DataLoader, work, epochs)


def whole_batches(work: Workload, epochs: int | None) -> Batches:
    """A sample is a whole batch. Small ones stay NumPy arrays, which go faster than tensors."""
    from torch.utils.data import DataLoader

    fetch = Fetcher(work, work.dataset())
    warnings.filterwarnings("ignore", "This DataLoader will create")
    loader = DataLoader(
        _Batches(fetch),
        batch_size=None,
        sampler=_Epochs(work),
        collate_fn=None if fetch.batch_bytes() > _SMALL else _as_it_is,
        num_workers=work.workers,
        persistent_workers=work.persistent,
        prefetch_factor=work.depth,
    )
    return passes(loader, epochs)


@dataclass
class _Batches:
    fetch: Fetcher

    def __getitem__(self, indices: np.ndarray) -> Any:
        return self.fetch(indices)


@dataclass
class _Epochs:
    work: Workload
    seed: int = 0

    def __iter__(self) -> Iterator[np.ndarray]:
        self.seed += 1
        return index_batches(self.work, 1, self.seed)


def _as_it_is(batch: Any) -> Any:
    return batch


def stateful(work: Workload, epochs: int | None) -> Batches:
    from torchdata.stateful_dataloader import StatefulDataLoader

    warnings.filterwarnings("ignore", "'set_vital' is deprecated")
    return _program(StatefulDataLoader, work, epochs)


def drop_in(work: Workload, epochs: int | None) -> Batches:
    from dataloader.torch import DataLoader

    return _program(DataLoader, work, epochs)


def _program(loader_class: type, work: Workload, epochs: int | None) -> Batches:
    options: dict[str, Any] = {}
    if work.workers:
        options["persistent_workers"] = work.persistent
        if work.depth != 2:  # torch's default
            options["prefetch_factor"] = work.depth
    if work.threads > 1:  # only the drop-in has threads: the one change beyond the import
        options["threads_per_worker"] = work.threads
    warnings.filterwarnings("ignore", "This DataLoader will create")
    loader = loader_class(
        native(work.dataset()),
        batch_size=work.batch_size,
        shuffle=work.shuffle,
        collate_fn=work.collate,
        num_workers=work.workers,
        **options,
    )
    return passes(loader, epochs)


def native(dataset: Any) -> Any:
    if isinstance(dataset, Rows):
        return TensorDataset(*map(torch.from_numpy, dataset.columns))
    if isinstance(dataset, Corpus):
        documents = IterableWrapper(dataset.shards).sharding_filter().map(dataset.read).unbatch()
        return Packer(documents.shuffle(buffer_size=SHUFFLE_BUFFER).map(tokenise), dataset.row)
    return dataset


class Packer(IterDataPipe):
    def __init__(self, source: IterDataPipe, row: int) -> None:
        self.source = source
        self.row = row

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        return pack(self.source, self.row)
