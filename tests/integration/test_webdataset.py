import random

import numpy as np
import pytest
import torch
import webdataset as wds

import dataloader
import dataloader.torch
from dataloader.pipes import IterableWrapper
from tests.helpers import flat
from tests.integration.loaders import WORKERS, any_loader, any_workers
from tests.resuming import check_resuming, through_json

# It leaves each shard's file to the garbage collector, under torch's loader too.
pytestmark = pytest.mark.filterwarnings(r"ignore:unclosed file .*\.tar':ResourceWarning")

SIZE = 48
ALL = list(range(SIZE))
CUTS = {"epochs": 2, "first_cut": 3, "every": 4}  # in both epochs, and between them


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    with wds.ShardWriter(f"{folder}/%02d.tar", maxcount=6, verbose=0) as writer:
        for index in ALL:
            writer.write({"__key__": str(index), "cls": index, "npy": np.full((4, 4), index)})
    return sorted(map(str, folder.iterdir()))


def label(sample):
    return int(sample["cls"])


def in_order(shards):
    return wds.WebDataset(shards, shardshuffle=False).map(label)


def shuffled_before_the_split(shards):
    return wds.DataPipeline(
        wds.SimpleShardList(shards),
        wds.shuffle(8, initial=8, rng=random.Random(0)),
        wds.split_by_worker,
        wds.tarfile_to_samples(),
        wds.map(label),
    )


def shuffled_by_epoch(shards):
    return wds.DataPipeline(
        wds.SimpleShardList(shards),
        wds.detshuffle(8, initial=8, seed=3),
        wds.split_by_worker,
        wds.tarfile_to_samples(),
        wds.detshuffle(10, initial=10, seed=3),
        wds.map(label),
    )


def shuffled_as_usual(shards):
    """As webdataset's own examples do it, with no seed."""
    return wds.WebDataset(shards, shardshuffle=8).shuffle(10).map(label)


def shuffled_with_seeds(shards):
    return wds.WebDataset(shards, shardshuffle=8, seed=1).shuffle(10, seed=2).map(label)


REPEATABLE = [in_order, shuffled_before_the_split, shuffled_by_epoch, shuffled_with_seeds]


@any_loader
def test_decoded_samples_are_collated(shards, kind):
    dataset = wds.WebDataset(shards, shardshuffle=False).decode().to_tuple("npy", "cls")
    batches = list(kind(dataset, 8, num_workers=2))
    assert sorted(flat(labels for _, labels in batches)) == ALL
    assert all((arrays == labels[:, None, None]).all() for arrays, labels in batches)


@any_loader
def test_its_own_batches_pass_through(shards, kind):
    dataset = wds.WebDataset(shards, shardshuffle=False).decode().to_tuple("npy", "cls").batched(8)
    assert sorted(flat(labels for _, labels in kind(dataset, None, num_workers=2))) == ALL


@any_workers
@pytest.mark.parametrize("make", REPEATABLE)
def test_the_order_is_the_one_that_torch_gives(shards, options, make):
    shared = {name: value for name, value in options.items() if name != "seed"}
    stock = torch.utils.data.DataLoader(make(shards), 8, **shared)
    with dataloader.torch.DataLoader(make(shards), 8, **options) as loader:
        for _ in range(2):
            order = flat(loader)
            assert sorted(order) == ALL
            assert order == flat(stock)


@any_workers
def test_an_unseeded_shuffle_loses_nothing(shards, options):
    with dataloader.DataLoader(shuffled_as_usual(shards), 8, **options) as loader:
        assert sorted(flat(loader)) == sorted(flat(loader)) == ALL


@any_workers
@pytest.mark.parametrize("make", REPEATABLE)
def test_it_resumes_exactly(shards, options, make):
    check_resuming(lambda: dataloader.DataLoader(make(shards), 8, **options), **CUTS)


@pytest.mark.parametrize("wrap", [lambda stream: stream, IterableWrapper], ids=["bare", "pipe"])
def test_an_unseeded_shuffle_resumes_without_loss_or_says_why_not(shards, workers, wrap):
    with dataloader.DataLoader(wrap(shuffled_as_usual(shards)), 8, num_workers=workers) as loader:
        batches = iter(loader)
        head = flat(next(batches) for _ in range(3))
        state = through_json(loader.state_dict())
    with dataloader.DataLoader(wrap(shuffled_as_usual(shards)), 8, num_workers=workers) as loader:
        try:
            loader.load_state_dict(state)
            rest = flat(loader)
        except dataloader.CheckpointError:
            return
    assert sorted(head + rest) == ALL


@pytest.mark.timeout(120)
def test_spawned_persistent_workers_resume(shards):
    def make(**options):
        dataset = shuffled_before_the_split(shards)
        return dataloader.torch.DataLoader(dataset, 8, **WORKERS["persistent"], **options)

    with make() as loader:
        batches = iter(loader)
        next(batches)
        state = through_json(loader.state_dict())
        expected = [flat(batches), flat(loader)]
    with make(multiprocessing_context="spawn") as loader:
        loader.load_state_dict(state)
        assert [flat(loader), flat(loader)] == expected


@any_workers
@pytest.mark.parametrize("make", [in_order, shuffled_before_the_split])
def test_as_the_source_of_a_pipe_it_loses_nothing_and_resumes(shards, options, make):
    def make_loader():
        pipe = IterableWrapper(make(shards)).shuffle(buffer_size=6)
        return dataloader.DataLoader(pipe, 8, **options)

    run = check_resuming(make_loader, set_epoch=True, **CUTS)
    for epoch in range(2):
        assert sorted(flat(batch for number, batch in run if number == epoch)) == ALL


@pytest.mark.parametrize("wrap", [lambda stream: stream, IterableWrapper], ids=["bare", "pipe"])
def test_ranks_share_its_shards(shards, workers, wrap, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    seen = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        dataset = wds.WebDataset(shards, shardshuffle=8, nodesplitter=wds.split_by_node).map(label)
        seen += flat(dataloader.DataLoader(wrap(dataset), 8, num_workers=workers))
    assert sorted(seen) == ALL


def test_a_pipe_refuses_a_pipeline_that_every_rank_would_read_whole(shards, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(ValueError, match=r"same items.*split_by_node"):
        list(dataloader.DataLoader(IterableWrapper(shuffled_by_epoch(shards))))
    unsplit = wds.WebDataset(shards, shardshuffle=False, nodesplitter=None)
    with pytest.raises(ValueError, match=r"same items.*split_by_node"):
        list(dataloader.DataLoader(IterableWrapper(unsplit)))
    own = wds.WebDataset(shards, shardshuffle=False, nodesplitter=lambda urls: list(urls)[1::2])
    assert len(list(dataloader.DataLoader(IterableWrapper(own.map(label))))) == SIZE // 2
    pipeline = shuffled_by_epoch(shards)
    pipeline.pipeline.insert(2, wds.split_by_node)
    assert len(list(dataloader.DataLoader(IterableWrapper(pipeline)))) == SIZE // 2
