import functools

import datasets
import numpy as np
import pytest
import torch
from datasets.distributed import split_dataset_by_node

import dataloader
import dataloader.torch
from dataloader.pipes import IterableWrapper
from tests.helpers import assert_same
from tests.integration.launching import joined
from tests.integration.loaders import LOADERS, WORKERS, any_loader, any_workers
from tests.resuming import check_resuming, through_json

IS_OLD = int(datasets.__version__.partition(".")[0]) < 5
SIZE = 160
ALL = list(range(SIZE))
each_way_to_resume = pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param(LOADERS[kind], WORKERS[workers], id=f"{kind}-{workers}")
        for kind, workers in [
            ("torch", "seeded inline"),
            ("plain", "workers"),
            ("torch", "persistent"),
        ]
    ],
)
CUTS = {"epochs": 2, "first_cut": 3, "every": 3}  # in both epochs, and between them


def table(size=SIZE):
    return datasets.Dataset.from_dict(
        {
            "id": range(size),
            "text": [f"row {row}" for row in range(size)],
            "tokens": [[row, 1, 2] for row in range(size)],
        }
    )


def stream(shards=8, size=SIZE):
    return table(size).select_columns("id").to_iterable_dataset(num_shards=shards)


def shuffled(shards=8, size=SIZE):
    # By default it merges shards, and leaves too few for two workers.
    options = {} if IS_OLD else {"max_buffer_input_shards": 1}
    return stream(shards, size).shuffle(seed=7, buffer_size=10, **options)


def ids(batches):
    return joined(batch["id"].tolist() for batch in batches)


def epochs(loader, count=2, set_epoch=None):
    orders = []
    with loader:
        for epoch in range(count):
            (set_epoch or loader.set_epoch)(epoch)
            orders.append(ids(loader))
    return orders


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_an_indexed_dataset_gives_what_torch_gives(form, workers):
    def batches(kind):
        generator = torch.Generator().manual_seed(0)
        dataset = table().with_format(form, ["id", "tokens"], output_all_columns=True)
        return list(kind(dataset, 16, True, num_workers=workers, generator=generator))

    assert_same(batches(dataloader.torch.DataLoader), batches(torch.utils.data.DataLoader))


def test_a_dataset_on_disk_loads_under_each_start_method(tmp_path, start_method):
    table().save_to_disk(tmp_path)
    dataset = datasets.load_from_disk(tmp_path).with_format("numpy").shuffle(seed=0)
    loader = dataloader.DataLoader(dataset, 16, num_workers=1, multiprocessing_context=start_method)
    batches = list(loader)
    assert ids(batches) == [row["id"] for row in dataset]
    assert batches[0]["tokens"].shape == (16, 3)


def test_a_transforms_generator_is_reseeded():
    rng = np.random.default_rng(0)
    dataset = table().with_transform(lambda rows: {"noise": rng.random(len(rows["id"]))})
    loader = dataloader.DataLoader(dataset, 16, num_workers=2)
    assert len({noise for _ in range(2) for batch in loader for noise in batch["noise"]}) == 320


def test_an_indexed_dataset_resumes():
    dataset = table(24).with_format("numpy", ["id", "tokens"])
    check_resuming(lambda: dataloader.DataLoader(dataset, 8, True, num_workers=2, seed=0), epochs=2)


@any_loader
@any_workers
@pytest.mark.parametrize("make", [stream, shuffled])
def test_a_stream_comes_in_the_order_that_torch_gives(kind, options, make):
    dataset = make()
    stock = torch.utils.data.DataLoader(dataset, 8, num_workers=options.get("num_workers", 0))
    expected = []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        expected.append(ids(stock))
    assert [sorted(order) for order in expected] == [ALL] * 2
    assert (expected[0] != expected[1]) or make is stream
    assert epochs(kind(make(), 8, **options)) == expected
    dataset = make()
    assert epochs(kind(dataset, 8, **options), set_epoch=dataset.set_epoch) == expected


@any_loader
def test_the_default_shuffle_loses_nothing(kind):
    loader = kind(stream(40).shuffle(seed=7, buffer_size=10), 8, num_workers=2)
    assert [sorted(order) for order in epochs(loader)] == [ALL] * 2


@any_workers
@pytest.mark.parametrize("shards", [8, 5], ids=["by shard", "by stride"])
def test_a_shuffle_that_is_split_by_rank_loses_nothing(options, shards, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    ranks = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        dataset = split_dataset_by_node(shuffled(shards), rank, 2)
        ranks.append(epochs(dataloader.DataLoader(dataset, 8, **options)))
    assert [sorted(joined(parts)) for parts in zip(*ranks, strict=True)] == [ALL] * 2


@any_workers
def test_take_and_skip_after_a_shuffle_split_it_between_two_loaders(options):
    dataset, kind = shuffled(), dataloader.DataLoader
    with kind(dataset.take(40), 8, **options) as head, kind(dataset.skip(40), 8, **options) as tail:
        for _ in range(2):
            assert sorted(ids(head) + ids(tail)) == ALL


@each_way_to_resume
@pytest.mark.parametrize("make", [stream, shuffled])
def test_a_stream_resumes_exactly(kind, options, make):
    run = check_resuming(lambda: kind(make(4, 40), 8, **options), set_epoch=True, **CUTS)
    assert sorted(ids(batch for _, batch in run)) == sorted(list(range(40)) * 2)


@pytest.mark.parametrize("make", [stream, shuffled])
def test_a_stream_resumes_without_set_epoch(make):
    options = WORKERS["persistent"]
    check_resuming(lambda: dataloader.DataLoader(make(4, 40), 8, **options), **CUTS)


def test_a_stream_resumes_exactly_after_steps_that_work_on_batches():
    def make():
        rows = stream(4, 40).filter(lambda row: row["id"] % 7).map(dict, batched=True, batch_size=6)
        return dataloader.DataLoader(rows.batch(3), None, num_workers=2)

    check_resuming(make, **CUTS)


@pytest.mark.skipif(IS_OLD, reason="its own state is not used, so the next test applies")
def test_a_stream_that_is_in_another_epoch_than_its_state_is_refused():
    dataset = stream()
    dataset.set_epoch(1)
    with dataloader.DataLoader(dataset, 8, num_workers=2) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with dataloader.DataLoader(stream(), 8, num_workers=2) as loader:
        loader.load_state_dict(state)
        with pytest.raises(ValueError, match=r"set_epoch\(1\)"):
            list(loader)


def test_a_shuffled_stream_in_another_epoch_than_its_state_is_refused():
    dataset = shuffled()
    dataset.set_epoch(1)
    with dataloader.DataLoader(dataset, 8, num_workers=2) as loader:
        batches = iter(loader)
        for _ in range(5):
            next(batches)
        state = loader.state_dict()
    with dataloader.DataLoader(shuffled(), 8, num_workers=2) as loader:
        loader.load_state_dict(state)
        with pytest.raises(dataloader.CheckpointError, match="set its epoch as it was"):
            list(loader)


@pytest.mark.timeout(120)
def test_spawned_persistent_workers_follow_the_epoch_and_resume():
    make = functools.partial(dataloader.torch.DataLoader, batch_size=8, **WORKERS["persistent"])
    expected = epochs(make(shuffled()), 3)
    with make(shuffled()) as loader:
        loader.set_epoch(0)
        batches = iter(loader)
        head = ids(next(batches) for _ in range(7))
        state = through_json(loader.state_dict())
    dataset = shuffled()
    loader = make(dataset, multiprocessing_context="spawn")
    loader.load_state_dict(state)
    rest, *later = epochs(loader, 3, dataset.set_epoch)
    assert [head + rest, *later] == expected


def piped(source):
    return IterableWrapper(source).map(lambda row: {"id": row["id"]}).shuffle(buffer_size=6)


@any_workers
@pytest.mark.parametrize("make", [table, stream, shuffled])
def test_as_the_source_of_a_pipe_it_loses_nothing(options, make):
    first, second = epochs(dataloader.DataLoader(piped(make()), 8, **options))
    assert sorted(first) == sorted(second) == ALL
    assert first != second


@each_way_to_resume
def test_as_the_source_of_a_pipe_it_resumes_exactly(kind, options):
    check_resuming(lambda: kind(piped(shuffled(4, 40)), 8, **options), set_epoch=True, **CUTS)


def test_without_a_seed_the_drop_in_completes_the_saved_epoch_of_a_pipe_on_it(workers):
    with dataloader.torch.DataLoader(piped(shuffled()), 8, num_workers=workers) as loader:
        batches = iter(loader)
        next(batches)
        state = through_json(loader.state_dict())
        rest = ids(batches)
    with dataloader.torch.DataLoader(piped(shuffled()), 8, num_workers=workers) as loader:
        loader.load_state_dict(state)
        assert ids(loader) == rest


def test_a_pipe_on_it_is_shared_out_by_its_own_split_between_ranks(workers, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    seen = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        source = split_dataset_by_node(shuffled(), rank, 2)
        seen += ids(dataloader.DataLoader(piped(source), 8, num_workers=workers))
    assert sorted(seen) == ALL


def test_a_pipe_refuses_it_unless_it_is_split_between_ranks(workers, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(ValueError, match=r"same items.*split_dataset_by_node"):
        ids(dataloader.DataLoader(piped(shuffled()), 8, num_workers=workers))
