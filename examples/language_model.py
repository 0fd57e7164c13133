"""Train a byte-level bigram model on a folder of UTF-8 text shards, a document to a line.

    python examples/language_model.py FOLDER checkpoint.npz

Kill it at any moment and run it again: it ends with the very same model.
"""

import argparse
import json
import os
import signal
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dataloader import DataLoader
from dataloader.pipes import IterableWrapper

SAVE_EVERY = 10


def read_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig") as file:
        yield from filter(None, map(str.strip, file))


def tokenize(line: str) -> np.ndarray:
    return np.frombuffer(line.encode(), np.uint8)


def learn(counts: np.ndarray, batch: dict[str, np.ndarray]) -> None:
    tokens = batch["tokens"]
    follows = batch["positions"][:, 1:] > 0  # neither the start of a document nor padding
    np.add.at(counts, (tokens[:, :-1][follows], tokens[:, 1:][follows]), 1)


def save(path: Path, counts: np.ndarray, step: int, loader: DataLoader) -> None:
    draft = path.with_name(f"{path.name}.draft.npz")
    np.savez(draft, counts=counts, step=step, loader=json.dumps(loader.state_dict()))
    draft.replace(path)  # a kill leaves the old checkpoint or the new one, never half of one


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a bigram model on text shards.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="die at this step, to try it")
    args = parser.parse_args()
    if not (shards := sorted(args.folder.glob("*.txt"))):
        parser.error(f"there are no .txt files in {args.folder}")

    rows = (
        IterableWrapper(shards)
        .shuffle()
        .flat_map(read_lines)
        .shuffle(buffer_size=10_000)
        .map(tokenize)
        .pack(128, overflow="split")
    )
    loader = DataLoader(rows, batch_size=8, num_workers=2, seed=0)
    counts, step = np.zeros((256, 256), np.int64), 0
    if args.checkpoint.exists():
        with np.load(args.checkpoint) as saved:
            counts, step = saved["counts"], int(saved["step"])
            loader.load_state_dict(json.loads(str(saved["loader"])))
        print(f"resuming after step {step}")

    loader.set_epoch(0)
    for batch in loader:
        learn(counts, batch)
        step += 1
        if step % SAVE_EVERY == 0:
            save(args.checkpoint, counts, step, loader)
        if step == args.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
    print(f"{step} steps, {counts.sum():,} pairs of bytes, checksum {zlib.crc32(counts):08x}")


if __name__ == "__main__":
    main()
