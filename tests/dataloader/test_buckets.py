"""`BucketBatchSampler`."""

import itertools
import os
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataloader import (
    BucketBatchSampler,
    CheckpointError,
    DataLoader,
    WorkerRestartWarning,
    sample_rng,
)
from tests.helpers import Indexed, flat
from tests.resuming import check_resuming, through_json

LENGTHS = np.random.default_rng(0).lognormal(2, 0.6, 60).astype(int)


def load(sampler, length=None, **options):
    return DataLoader(range(length or len(LENGTHS)), batch_sampler=sampler, **options)


def lists(loader):
    return [batch.tolist() for batch in loader]


def on_ranks(world_size, lengths=LENGTHS, max_tokens=64):
    return [
        BucketBatchSampler(lengths, max_tokens, num_replicas=world_size, rank=rank)
        for rank in range(world_size)
    ]


@settings(max_examples=150)
@given(st.lists(st.integers(0, 300), max_size=200), st.integers(300, 3000), st.integers(1, 9))
def test_all_ranks_get_as_many_batches_within_the_budget(lengths, max_tokens, world_size):
    samplers = on_ranks(world_size, lengths, max_tokens)
    shares = [list(sampler) for sampler in samplers]
    assert {len(share) for share in shares} == {len(sampler) for sampler in samplers}
    assert len({len(share) for share in shares}) == 1
    batches = list(itertools.chain(*shares))
    for batch in batches:
        assert 0 < len(batch) * max(max(lengths[i] for i in batch), 1) <= max_tokens
    seen = sorted(itertools.chain(*batches))
    assert sorted(set(seen)) == list(range(len(lengths)))
    assert len(seen) == max(len(lengths), len(batches))  # repeats only if there are too few


@pytest.mark.parametrize("count", [300, 100_000])
def test_long_tailed_lengths_give_little_padding_and_full_batches(count):
    lengths = np.random.default_rng(1).lognormal(5, 1, count).clip(1, 4096).astype(int)
    batches = [lengths[batch] for batch in BucketBatchSampler(lengths, 8192)]
    assert all(batch.sum() > 0.9 * batch.max() * len(batch) for batch in batches)
    assert len(batches) < 1.15 * lengths.sum() / 8192 + 40


def test_each_pass_has_a_new_order_and_new_batches():
    lengths = np.arange(400) % 4 + 10
    sampler = BucketBatchSampler(lengths, 100)
    first, second = list(sampler), list(sampler)
    assert len(first) == len(second) and not set(map(frozenset, first)) & set(
        map(frozenset, second)
    )
    loader = load(BucketBatchSampler(lengths, 100), 400, num_workers=2)
    assert [lists(loader), lists(loader)] == [first, second]
    loader.set_epoch(0)
    assert lists(loader) == first
    assert list(BucketBatchSampler(lengths, 100, seed=1)) != first


def test_a_lone_rank_counts_a_pass_that_is_left_early():
    loader = load(BucketBatchSampler(LENGTHS, 64))
    assert len({tuple(next(iter(loader))) for _ in range(5)}) > 2


def test_without_shuffling_the_longest_come_first():
    sampler = BucketBatchSampler([3, 9, 3, 9, 3], 18, shuffle=False)
    assert list(sampler) == list(sampler) == [[1, 3], [0, 2, 4]]


def test_ranks_still_agree_after_one_has_looked_at_a_batch():
    loaders = [load(sampler, num_workers=1) for sampler in on_ranks(2)]
    next(iter(loaders[0]))
    epochs = [[flat(loader) for loader in loaders] for _ in range(2)]
    assert all(sorted(one + other) == list(range(60)) for one, other in epochs)
    assert epochs[0] != epochs[1]


def test_ranks_are_found_when_they_are_needed(monkeypatch):
    sampler = BucketBatchSampler(LENGTHS, 64)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert list(sampler) == list(on_ranks(3)[1])
    assert len(BucketBatchSampler(LENGTHS, 64, num_replicas=1)) == len(on_ranks(1)[0])


@pytest.mark.parametrize("set_epoch", [False, True])
@pytest.mark.parametrize(("world_size", "workers"), [(1, 0), (3, 0), (2, 2)])
def test_resuming(world_size, workers, set_epoch):
    dataset = Indexed(60, lambda _, index: np.array([index, sample_rng().random()]))
    check_resuming(
        lambda: DataLoader(dataset, batch_sampler=on_ranks(world_size)[-1], num_workers=workers),
        set_epoch=set_epoch,
        every=7 if workers else 1,
    )


@pytest.mark.processes
def test_a_killed_worker_costs_no_batch(tmp_path):
    def read(_, index, marker=tmp_path / "died"):
        if index == 17 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    loader = DataLoader(Indexed(60, read), batch_sampler=on_ranks(1)[0], num_workers=2)
    with pytest.warns(WorkerRestartWarning):
        assert lists(loader) == list(on_ranks(1)[0])


def test_resuming_reads_nothing_twice():
    loader, read = load(on_ranks(1)[0]), []
    seen = flat(itertools.islice(loader, 5))
    dataset = Indexed(60, lambda _, index, note=read.append: note(index) or index)
    resumed = DataLoader(dataset, batch_sampler=on_ranks(1)[0])
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == read and sorted(seen + read) == list(range(60))


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 3)), max_size=3), st.integers(1, 5))
@settings(max_examples=40)
def test_resuming_on_other_world_sizes(legs, last):
    lengths, seen, state = np.random.default_rng(2).integers(1, 20, 300), [], None
    for world_size, steps in [*legs, (last, None)]:
        loaders = [load(sampler, 300) for sampler in on_ranks(world_size, lengths)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        shares = [
            lists(itertools.islice(loader, steps)) if steps != 0 else [] for loader in loaders
        ]
        assert len(set(map(len, shares))) == 1
        seen += itertools.chain(*itertools.chain(*shares))
        state = through_json(loaders[-1].state_dict())
    assert sorted(seen) == list(range(300))


@pytest.mark.parametrize("other", [{"max_tokens": 65}, {"seed": 1}, {"lengths": LENGTHS[::-1]}])
def test_a_state_of_other_batches_is_refused(other):
    loader = load(BucketBatchSampler(LENGTHS, 64))
    next(iter(loader))
    resumed = load(BucketBatchSampler(**{"lengths": LENGTHS, "max_tokens": 64} | other))
    with pytest.raises(CheckpointError, match="sampler"):
        resumed.load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": [5, 99, 200]}, "sample 1 has length 99, which is over max_tokens=64"),
        ({"lengths": [5, -1]}, "sample 1 has a negative length"),
        ({"lengths": [1.5]}, "flat sequence of integers"),
        ({"lengths": [[1, 2]]}, "flat sequence of integers"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"num_replicas": 2}, "found no ranks"),
        ({"num_replicas": 2, "rank": 2}, "outside a world"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        BucketBatchSampler(**{"lengths": [1], "max_tokens": 64} | arguments)


def test_lengths_of_another_dataset_are_refused():
    with pytest.raises(ValueError, match="60 lengths, but the dataset has 70"):
        iter(load(BucketBatchSampler(LENGTHS, 64), 70))
