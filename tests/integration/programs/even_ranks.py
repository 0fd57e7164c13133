"""Streams of unequal lengths under torchrun, with a collective in each step."""

import itertools
import sys
import time
from pathlib import Path

import datasets
import torch
import webdataset as wds
from datasets.distributed import split_dataset_by_node
from torch import distributed

import dataloader
import dataloader.torch
from dataloader.pipes import IterableWrapper
from tests.integration.programs.common import report

COUNTS = 22, 6, 0


def documents(shard):
    return range(shard * 100, shard * 100 + COUNTS[shard])


def rows(shards):
    yield from ({"id": n} for shard in shards for n in documents(shard))


def pipe():
    return IterableWrapper([0, 1]).flat_map(documents)


def streams(folder):
    hub = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [0, 1, 2]})
    tars = [str(folder / f"{shard}.tar") for shard in range(2)]
    web = wds.WebDataset(
        tars, shardshuffle=False, nodesplitter=wds.split_by_node, empty_check=False
    )
    return {
        "pipe": pipe(),
        "hugging face": split_dataset_by_node(hub, distributed.get_rank(), 3),
        "webdataset": web.map(lambda sample: int(sample["cls"])),
    }


def train(batches):
    steps = []
    for batch in batches:
        ids = batch["id"] if isinstance(batch, dict) else batch
        steps.append(ids.tolist())
        ids += 1000  # a repeated batch must not show this
        distributed.all_reduce(count := torch.tensor(1))
        assert count == distributed.get_world_size()
    return steps


def run_epochs(loader):
    if distributed.get_rank() == 0:
        next(iter(loader))
    return {"epochs": [train(loader), train(loader)], "padded": loader.stats().padded}


def resume_at(step, pick):
    def make():
        return dataloader.DataLoader(pipe(), 4, even_ranks=True)

    head = train(itertools.islice(loader := make(), step))
    distributed.all_gather_object(states := [None] * 3, loader.state_dict())
    (loader := make()).load_state_dict(pick(states))
    return [len(head), len(train(loader)), len(train(loader))]


def roll_back():
    """With no collective in a step, and a late rank whose last pass went further."""
    loader = dataloader.DataLoader(pipe(), 4, even_ranks=True)
    list(itertools.islice(batches := iter(loader), 4))
    state = loader.state_dict()
    next(batches)
    loader.load_state_dict(state)
    distributed.barrier()
    time.sleep(distributed.get_rank() == 0)
    return len(list(loader))


def look_and_begin_again():
    loader = dataloader.DataLoader(pipe(), 4, even_ranks=True)
    time.sleep(distributed.get_rank() > 0)
    next(iter(loader))
    batches = iter(loader)
    distributed.barrier()
    return len(train(batches))


def wait_in_vain():
    loader = dataloader.DataLoader(pipe(), 4, num_workers=1, timeout=3, even_ranks=True)
    try:
        return distributed.get_rank() == 2 or len(list(loader))
    except TimeoutError as error:
        return str(error)


def borrow_a_large_batch():
    large = IterableWrapper([0]).map(lambda _: torch.arange(3_000_000))
    return [int(b.sum()) for b in dataloader.torch.DataLoader(large, None, even_ranks=True)]


def main(folder):
    results = {}
    for kind, workers in (dataloader, 0), (dataloader.torch, 2):
        for name, stream in streams(folder).items():
            loader = kind.DataLoader(stream, 4, num_workers=workers, even_ranks=True)
            results[f"{name}, {workers}"] = run_epochs(loader)
    with dataloader.torch.install(even_ranks=True, quiet=True):
        results["installed"] = train(torch.utils.data.DataLoader(pipe(), 4))
    picks = [list, lambda states: states[distributed.get_rank()], lambda states: states[0]]
    results["resumed"] = [resume_at(step, pick) for step in (1, 4) for pick in picks]
    results["again"] = [roll_back(), look_and_begin_again()]
    results["large"] = borrow_a_large_batch()
    results["alone"] = wait_in_vain()
    distributed.barrier()
    report(folder, "even", results)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    main(Path(sys.argv[1]))
    distributed.destroy_process_group()
