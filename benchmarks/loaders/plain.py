"""`dataloader.DataLoader`, with its defaults."""

from typing import Any

from benchmarks.corpus import SHUFFLE_BUFFER, Corpus, tokenise
from benchmarks.datasets import Rows
from benchmarks.timing import Batches, passes
from benchmarks.workloads import Workload
from dataloader import DataLoader, TensorDataset


def batches(work: Workload, epochs: int | None, **options: Any) -> Batches:
    with DataLoader(
        native(work.dataset()),
        batch_size=work.batch_size,
        shuffle=work.shuffle,
        collate_fn=work.collate,
        num_workers=work.workers,
        persistent_workers=work.persistent and work.workers > 0,
        threads_per_worker=work.threads,
        **options,
    ) as loader:
        yield from passes(loader, epochs)


def native(dataset: Any) -> Any:
    if isinstance(dataset, Rows):
        return TensorDataset(*dataset.columns)
    if isinstance(dataset, Corpus):
        from dataloader.pipes import IterableWrapper

        size = getattr(dataset, "size", None)
        documents = IterableWrapper(dataset.shards, size=size).flat_map(dataset.read)
        sequences = documents.shuffle(buffer_size=SHUFFLE_BUFFER).map(tokenise)
        return sequences.pack(dataset.row, overflow="split")
    return dataset
