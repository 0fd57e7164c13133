import collections
import random

import numpy as np
import pytest

import dataloader as dl
import shm
from dataloader.collate.leaves import NUMPY
from dataloader.data import orders
from dataloader.worker.gather import Gatherer
from tests.helpers import assert_same, flat


def random_dataset(rng, length, width, depth=0):
    kind = rng.randrange(3) if depth < 2 else 0
    if kind == 1:
        indices = [rng.randrange(-9, 9) for _ in range(length)]
        return dl.Subset(
            random_dataset(rng, 9, width, depth + 1), rng.choice([list, np.array])(indices)
        )
    if kind == 2 and length > 1:
        cut = rng.randrange(1, length)
        return dl.ConcatDataset(
            random_dataset(rng, n, width, depth + 1) for n in (cut, length - cut)
        )
    values = np.random.default_rng(rng.randrange(99)).random((length, width))
    table = dl.TensorDataset(values, values[:, ::-2], shm.tensor(values[:, 0]))
    return dl.StackDataset(table=table, ids=np.arange(length))


@pytest.mark.parametrize("seed", range(30))
def test_nested_datasets_are_gathered_in_one_call(seed, monkeypatch):
    rng = random.Random(seed)
    dataset = random_dataset(rng, 12, rng.choice([3, 3000]))
    indices = rng.choices(range(12), k=7)
    expected = dl.default_collate([dataset[index] for index in indices])

    def visit(self, index):
        pytest.fail(f"sample {index} of a {type(self).__name__} was read on its own")

    for stock in (dl.TensorDataset, dl.StackDataset, dl.Subset, dl.ConcatDataset):
        # A function each, since that is how a stock dataset is recognised.
        monkeypatch.setattr(stock, "__getitem__", lambda self, index: visit(self, index))
    assert_same(next(iter(dl.DataLoader(dataset, batch_sampler=[indices]))), expected)
    assert_same(next(iter(dl.DataLoader(dl.Subset(dataset, indices), 7))), expected)
    plain = dl.ConcatDataset([dl.Subset(dl.StackDataset(np.arange(12)), indices)] * 2)
    assert_same(Gatherer(NUMPY).gather(plain, np.arange(14)), (np.array(indices * 2),))


@pytest.mark.parametrize("base", [dl.TensorDataset, dl.StackDataset, dl.Subset, dl.ConcatDataset])
def test_an_overridden_getitem_is_never_bypassed(base):
    class Overriding(base):
        def __getitem__(self, index):
            return -1

    array = np.arange(3)
    args = {dl.Subset: (array, [0, 1, 2]), dl.ConcatDataset: ([array],)}.get(base, (array,))
    assert flat(dl.DataLoader(dl.Subset(Overriding(*args), [0, 1]), 2)) == [-1, -1]


@pytest.mark.parametrize("width", [1, 10_000])
def test_an_index_out_of_range_raises_on_the_fast_path(width):
    with pytest.raises(IndexError, match="sample 4"):
        list(dl.DataLoader(dl.TensorDataset(np.ones((4, width))), batch_sampler=[[0, 4]]))


def test_getitems_is_reached_through_wrappers():
    class Bulk(list):
        def __getitems__(self, indices):
            return [(self[index], len(indices)) for index in indices]

    dataset = dl.StackDataset(dl.ConcatDataset([Bulk("ab"), Bulk("c")]), range(3))
    (letters, counts), numbers = next(iter(dl.DataLoader(dataset, batch_sampler=[[0, 2, 1]])))
    assert (letters, counts.tolist(), numbers.tolist()) == (["a", "c", "b"], [2, 1, 2], [0, 2, 1])


def test_combinators_check_their_parts():
    with pytest.raises(ValueError, match=r"differ in length: \{'a': 1, 'b': 2\}"):
        dl.StackDataset(a=[0], b=[0, 1])
    with pytest.raises(TypeError, match="flatnonzero"):
        dl.Subset([0], np.ones(1, bool))
    with pytest.raises(ValueError, match="not both"):
        dl.StackDataset([0], b=[0])
    with pytest.raises(TypeError, match="ChainDataset"):
        dl.ConcatDataset([iter([0])])
    assert flat(dl.DataLoader(dl.ChainDataset([{1}, {2}]))) == [1, 2]


def test_random_split_deals_out_the_remainder():
    parts = dl.random_split(range(11), [0.3, 0.3, 0.4], np.random.default_rng(0))
    again = dl.random_split(range(11), [4, 3, 4], np.random.default_rng(0))
    assert [list(part) for part in parts] == [list(part) for part in again]
    assert sorted(sample for part in parts for sample in part) == list(range(11))
    for lengths in ([5, 5], [0.5, 0.6], [12, -1], [5.5, 5.5]):
        with pytest.raises(ValueError, match="sum to 11"):
            dl.random_split(range(11), lengths)


def test_samplers_give_python_ints_in_the_right_numbers():
    counts = collections.Counter(dl.RandomSampler(range(5), num_samples=13))
    assert sorted(counts.values()) == [2, 2, 3, 3, 3] and set(map(type, counts)) == {int}
    assert set(dl.RandomSampler(range(3), replacement=True, num_samples=200)) == {0, 1, 2}
    assert sorted(dl.SubsetRandomSampler([9, 4, 7])) == [4, 7, 9]
    assert list(dl.BatchSampler(range(5), 2, True)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("replacement", [True, False])
def test_weighted_draws_follow_the_weights(replacement):
    sampler = dl.WeightedRandomSampler([0, 1, 3, 0], 2, replacement, np.random.default_rng(0))
    firsts = collections.Counter(next(iter(sampler)) for _ in range(2000))
    assert set(firsts) == {1, 2} and 1400 < firsts[2] < 1600


def test_weighted_sampler_goes_beyond_2_to_the_24():
    weights = np.zeros(2**24 + 5)
    weights[-1] = 1
    assert list(dl.WeightedRandomSampler(weights, 2)) == [2**24 + 4] * 2
    with pytest.raises(ValueError, match="only 1 weights are above 0"):
        dl.WeightedRandomSampler([0, 1], 2, replacement=False)
    with pytest.raises(ValueError, match="finite numbers"):
        dl.WeightedRandomSampler([1, np.nan], 2)


@pytest.mark.parametrize("length", [2**21 + 1, 3_000_001, 2**22 + 7])
def test_a_long_permutation_is_one_and_is_well_mixed(length):
    order = orders.permutation(length, 0)
    values = order.read(0, length)
    assert (np.bincount(values) == 1).all() and values.max() == length - 1
    assert abs(np.corrcoef(values[:-1], values[1:])[0, 1]) < 0.005
    assert abs(np.corrcoef(values, np.arange(length))[0, 1]) < 0.005
    assert (order.read(777, 900) == values[777:900]).all()


@pytest.mark.parametrize("length", [1, 10, 12])
def test_distributed_sampler_shares_out_the_dataset(length):
    def shares(**options):
        return [list(dl.DistributedSampler(range(length), 3, r, **options)) for r in range(3)]

    padded, exact, dropped = shares(), shares(pad=False), shares(drop_last=True)
    assert {len(share) for share in padded} == {-(-length // 3)}
    assert {index for share in padded for index in share} == set(range(length))
    assert sorted(index for share in exact for index in share) == list(range(length))
    assert {len(share) for share in dropped} == {length // 3}


def test_distributed_sampler_finds_its_rank_and_warns_of_a_repeated_order(monkeypatch):
    with pytest.raises(RuntimeError, match="RANK and WORLD_SIZE"):
        dl.DistributedSampler(range(9))
    with pytest.raises(ValueError, match="rank 2 is outside a world of size 2"):
        dl.DistributedSampler(range(9), 2, 2)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert list(dl.DistributedSampler(range(9), shuffle=False)) == [1, 4, 7]
    loader = dl.DataLoader(range(90), 4, sampler=dl.DistributedSampler(range(90)))
    next(iter(loader))
    first = flat(loader)
    loader.set_epoch(1)
    second = flat(loader)
    with pytest.warns(UserWarning, match="same shuffled order"):
        assert flat(loader) == second != first
    assert flat(loader) == second


def test_a_subsets_keys_may_be_anything():
    table = np.arange(12).reshape(3, 4)
    ((picked,),) = dl.DataLoader(dl.Subset(dl.TensorDataset(table), [(0, 1), (2, 0)]), 2)
    assert picked.tolist() == [1, 8]
    assert flat(dl.DataLoader(dl.Subset(table[0], {0: 3, 1: 2}), 2)) == [3, 2]
    assert flat(dl.DataLoader(dl.Subset({(1,): 5, "a": 6}, [(1,), "a"]), 2)) == [5, 6]


def test_a_batch_sampler_may_reuse_its_array():
    def batches():
        indices = np.arange(2)
        for _ in range(4):
            yield indices
            indices += 2

    assert flat(dl.DataLoader(range(8), batch_sampler=batches(), num_workers=1)) == list(range(8))
