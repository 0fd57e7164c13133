"""Train a byte-level bigram model on shards of text, on one rank or on many.

    python examples/language_model.py FOLDER checkpoint.npz
    torchrun --nproc-per-node 2 examples/language_model.py FOLDER checkpoint.npz

Each folder of shards within FOLDER is a source. A shard is a .txt file with a document to a line,
a .jsonl file with a "text" on each line, either of them with .gz, or a .parquet file with a "text"
column.

Kill it at any moment and run it again, with any number of ranks and workers. It ends with the very
same model, since it learns from each document once.
"""

import argparse
import gzip
import itertools
import json
import os
import signal
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dataloader import DataLoader
from dataloader.pipes import IterableWrapper, IterDataPipe

SAVE_EVERY = 10
KINDS = ".txt", ".txt.gz", ".jsonl", ".jsonl.gz", ".parquet"
RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

if WORLD_SIZE > 1:
    import torch
    from torch import distributed


def read(path: Path) -> Iterator[str]:
    name = path.name.lower()
    if name.endswith(".parquet"):
        from pyarrow import parquet

        with parquet.ParquetFile(path) as table:
            for rows in table.iter_batches(columns=["text"]):
                yield from filter(None, rows["text"].to_pylist())
        return
    with (gzip.open if name.endswith(".gz") else open)(path, "rt", encoding="utf-8-sig") as file:
        lines = filter(None, map(str.strip, file))
        is_json = name.removesuffix(".gz").endswith(".jsonl")
        yield from filter(None, (json.loads(line)["text"] for line in lines) if is_json else lines)


def tokenize(texts: list[str]) -> list[dict[str, np.ndarray]]:
    sequences = (np.frombuffer(text.encode(), np.uint8) for text in texts)
    return [{"tokens": tokens[:-1], "labels": tokens[1:]} for tokens in sequences]


def make_pipe(shards: list[Path]) -> IterDataPipe:
    sources = [list(files) for _, files in itertools.groupby(shards, lambda path: path.parent)]
    first, *others = (
        IterableWrapper(files, size=os.path.getsize).shuffle().flat_map(read) for files in sources
    )
    weights = [sum(map(os.path.getsize, files)) + 1 for files in sources]  # so they end together
    documents = first.mix(*others, weights=weights).batch(1000).map(tokenize).unbatch()
    return documents.shuffle(buffer_size=10_000).pack(128, overflow="split")


def count_pairs(batch: dict[str, np.ndarray], is_repeated: bool) -> np.ndarray:
    """The step's update, summed over the ranks as gradients would be."""
    update = np.zeros((256, 256), np.int64)
    if not is_repeated:
        real = batch["segment_ids"] > 0
        np.add.at(update, (batch["tokens"][real], batch["labels"][real]), 1)
    if WORLD_SIZE > 1:
        distributed.all_reduce(torch.from_numpy(update))
    return update


def save(path: Path, counts: np.ndarray, step: int, loader: DataLoader) -> None:
    states = [loader.state_dict()] * WORLD_SIZE
    if WORLD_SIZE > 1:
        distributed.all_gather_object(states, states[RANK])
    if RANK == 0:
        draft = path.with_name(f"{path.name}.draft.npz")
        np.savez(draft, counts=counts, step=step, loader=json.dumps(states))
        draft.replace(path)  # a kill leaves the old checkpoint or the new one, never half of one


def train(shards: list[Path], checkpoint: Path, workers: int, kill_at: int | None) -> None:
    loader = DataLoader(make_pipe(shards), 8, num_workers=workers, seed=0, even_ranks=True)
    counts, step, padded = np.zeros((256, 256), np.int64), 0, 0
    if checkpoint.exists():
        with np.load(checkpoint) as saved:
            counts, step = saved["counts"], int(saved["step"])
            loader.load_state_dict(json.loads(str(saved["loader"])))
        print(f"resuming after step {step}\n", end="")

    loader.set_epoch(0)
    for batch in loader:
        padded, before = loader.stats().padded, padded
        counts += count_pairs(batch, is_repeated=padded > before)
        step += 1
        if step % SAVE_EVERY == 0:
            save(checkpoint, counts, step, loader)
        if step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
    model = f"{counts.sum():,} pairs of bytes, checksum {zlib.crc32(counts):08x}"
    print(f"{step} steps, {padded} of them padded, {model}\n", end="")  # one write for each rank


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a bigram model on shards of text.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--workers", type=int, default=2, help="for each rank")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="die at this step, to try it")
    args = parser.parse_args()
    found = (path for path in args.folder.rglob("[!.]*") if path.name.lower().endswith(KINDS))
    if not (shards := sorted(found, key=lambda path: (path.parent, path.name))):
        parser.error(f"there are no files in {args.folder} that end in {', '.join(KINDS)}")
    if WORLD_SIZE > 1:
        distributed.init_process_group("gloo")
    train(shards, args.checkpoint, args.workers, args.kill_at)
    if WORLD_SIZE > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
