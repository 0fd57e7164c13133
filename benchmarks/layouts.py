"""Pipes at scale: the ranks of a large job, run one after another on this machine."""

import argparse
import itertools
import json
import os
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.output import figure, markdown, positive
from dataloader import DataLoader
from dataloader.pipes import IterableWrapper, IterDataPipe
from dataloader.pipes.shares import to_ranks, to_workers
from dataloader.worker.managed import Seat

WORKERS, BUFFER = 8, 10_000
Figures = dict[str, float]


def read(shard: tuple[int, int]) -> range:
    return range(shard[0] << 20, (shard[0] << 20) + shard[1])


def as_rank(rank: int, ranks: int) -> Any:
    return mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(ranks))


def spread(loads: Any) -> float:
    """How far the largest lies above the smallest, in percent."""
    return float((max(loads) / min(loads) - 1) * 100)


def balance(sizes: np.ndarray, ranks: int) -> Figures:
    by_rank = next(to_ranks(sizes.tolist(), ranks))
    seats = (Seat(rank, ranks, 0, WORKERS) for rank in range(ranks))
    hands = [hand for seat in seats for hand in next(to_workers(sizes.tolist(), [by_rank], seat))]
    return {
        "ranks differ by (%)": spread([sizes[hand].sum() for hand in by_rank]),
        "workers differ by (%)": spread([sizes[hand].sum() for hand in hands]),
        "ranks without size= (%)": spread([sizes[rank::ranks].sum() for rank in range(ranks)]),
    }


def run_all_ranks(pipe: IterDataPipe, ranks: int) -> Iterator[str]:
    """Each rank's state, once all its workers have full buffers."""
    for rank in range(ranks):
        with as_rank(rank, ranks), DataLoader(pipe, 512, num_workers=WORKERS, seed=0) as loader:
            list(itertools.islice(loader, 4 * WORKERS))
            yield json.dumps(loader.state_dict())


def change_layout(pipe: IterDataPipe, states: list[Any], ranks: int) -> Figures:
    with as_rank(ranks // 2, ranks), DataLoader(pipe, 512, num_workers=WORKERS, seed=0) as loader:
        start = time.perf_counter()
        loader.load_state_dict(states)
        loaded = time.perf_counter()
        next(iter(loader))
        return {
            f"load on {ranks} ranks (s)": loaded - start,
            f"then the first batch on {ranks} (s)": time.perf_counter() - loaded,
        }


def tokenising_in_batches() -> Figures:
    documents = IterableWrapper([(n, 50_000) for n in range(8)]).flat_map(read)
    pipe = documents.batch(1000).map(list).unbatch().shuffle(buffer_size=BUFFER)
    list(itertools.islice(loader := DataLoader(pipe, 100, seed=0), 1500))
    saved = json.dumps(loader.state_dict())
    start = time.perf_counter()
    loader.load_state_dict(json.loads(saved))
    next(iter(loader))
    return {
        "batch(1000) before the shuffle: state (MB)": len(saved) / 1e6,
        "batch(1000) before the shuffle: resuming (s)": time.perf_counter() - start,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layouts", description=__doc__)
    parser.add_argument("--ranks", type=positive, default=128, help="each has 8 workers (128)")
    parser.add_argument("--shards", type=positive, default=10_000)
    args = parser.parse_args()
    sizes = (np.random.default_rng(0).lognormal(0, 0.7, args.shards) * 5000).astype(int)
    shards = IterableWrapper(enumerate(sizes.tolist()), size=lambda shard: shard[1])
    pipe = shards.shuffle().flat_map(read).shuffle(buffer_size=BUFFER)
    saved = list(run_all_ranks(pipe, args.ranks))
    figures = balance(sizes, args.ranks)
    figures["state of a rank (MB)"] = max(map(len, saved)) / 1e6
    figures["state of all ranks (MB)"] = sum(map(len, saved)) / 1e6
    states = list(map(json.loads, saved))
    for ranks in (args.ranks, args.ranks * 3 // 4 or 1, args.ranks // 8 or 1):
        figures |= change_layout(pipe, states, ranks)
    figures |= tokenising_in_batches()
    print(markdown(["Figure", "Value"], [(name, figure(v)) for name, v in figures.items()]))


if __name__ == "__main__":
    main()
