"""Integers are never rounded to floats, and an index is never wrapped around."""

import numpy as np
import pytest

import dataloader as dl
import shm
from dataloader.pipes import IterableWrapper
from tests.helpers import assert_same, flat

HUGE, ODD = 2**63 + 1, 2**53 + 1

JOINED = [
    ([np.uint64(HUGE), np.int64(5)], "u8"),
    ([np.int8(-5), np.uint64(ODD)], "i8"),
    ([np.uint64(3), np.int64(-5)], "f8"),
    ([np.int64(2**60), np.float32(0.5)], "f8"),
    ([np.float32(0.5), np.int32(2**24 + 1)], "f8"),
]
REFUSED = [
    ([np.int64(-1), np.uint64(HUGE)], HUGE),
    ([np.float64(0.5), np.int64(ODD)], ODD),
    ([np.float32(0.5), np.int64(-ODD)], -ODD),
    ([np.complex64(1j), np.uint64(2**64 - 1)], 2**64 - 1),
]
FORMS = {
    "scalar": lambda number: number,
    "0-d": np.array,
    "small": lambda number: np.full(2, number),
    "large": lambda number: np.full(50_000, number),
    "masked": lambda number: np.ma.array(np.full(2, number), mask=[0, 1]),
    "tensor": lambda number: shm.tensor(np.full(2, number)),
    "large tensor": lambda number: shm.tensor(np.full(50_000, number)),
}


def load_ids(ids, **options):
    return next(iter(dl.DataLoader([{"id": one} for one in ids], len(ids), **options)))["id"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("numbers", "dtype"), JOINED)
def test_mixed_dtypes_keep_their_values(form, numbers, dtype):
    batch = np.asarray(load_ids(list(map(FORMS[form], numbers))))
    assert batch.dtype == dtype
    assert batch.reshape(2, -1)[:, 0].tolist() == [number.item() for number in numbers]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("numbers", "culprit"), REFUSED)
def test_an_integer_that_no_dtype_keeps_is_named(form, numbers, culprit):
    with pytest.raises(dl.CollateError, match=f"field 'id': sample 1 has the integer {culprit},"):
        load_ids(list(map(FORMS[form], numbers)))


@pytest.mark.parametrize("workers", [0, 1])
def test_python_numbers_keep_their_values(workers):
    for numbers, dtype in [
        ([HUGE, 5, True], "u8"),
        ([2**64, -1], "O"),
        ([0.5, 2**53], "f8"),
        ([1e300, 1, np.inf], "f8"),
    ]:
        assert_same(load_ids(numbers, num_workers=workers), np.array(numbers, dtype))
    for numbers in ([-1, HUGE], [0.5, ODD], [np.nan, ODD]):
        with pytest.raises(dl.CollateError, match=f"'id': sample 1 has the integer {numbers[1]},"):
            load_ids(numbers, num_workers=workers)


def test_pad_collate_never_rounds():
    pad = {"collate_fn": dl.pad_collate()}
    expected = np.array([[0, 0], [HUGE, 5], [7, 0]], "u8")
    assert_same(load_ids([[], [HUGE, 5], [7]], **pad).values, expected)
    assert_same(load_ids([np.ones(0), expected[1], np.array([7])], **pad).values, expected)
    for ids in ([[1], [0.5, 1, ODD]], [[0.5], [ODD]], [np.ones(2), np.array([ODD])]):
        with pytest.raises(dl.CollateError, match=f"'id': sample 1 has the integer {ODD},"):
            load_ids(ids, **pad)
    for value in (-1, 2**64, 0.5):
        with pytest.raises(ValueError, match=f"field of uint64 with {value}"):
            load_ids([[HUGE]], collate_fn=dl.pad_collate(value))


def pack(sequences, **options):
    return [row["tokens"].tolist() for row in IterableWrapper(sequences).pack(4, **options)]


def test_pack_never_rounds_or_wraps():
    assert pack([[HUGE, 5], [7]]) == [[HUGE, 5, 7, 0]]
    assert pack([np.array([ODD], "u8"), np.array([-1])]) == [[ODD, -1, 0, 0]]
    for sequences in ([[HUGE, -1]], [[HUGE], [-1]], [[0.5], [HUGE]]):
        with pytest.raises(ValueError, match=f"'tokens': a sequence has the integer {HUGE},"):
            pack(sequences)
    with pytest.raises(ValueError, match="tokens of uint16 with -100"):
        pack([np.ones(1, "u2")], pad_value=-100)


@pytest.mark.parametrize("width", [1, 10_000])
@pytest.mark.parametrize("index", [2**64 - 1, 2**63, 2**64 + 1, -(2**64), -9])
def test_a_huge_index_is_not_taken_for_a_row(width, index):
    table = dl.TensorDataset(np.ones((4, width)))
    for dataset in (table, dl.ConcatDataset([table, table])):
        loaders = [
            dl.DataLoader(dataset, batch_sampler=[[index]]),
            dl.DataLoader(dataset, batch_sampler=[[0, index]]),
            dl.DataLoader(dataset, sampler=dl.SubsetRandomSampler([index])),
            dl.DataLoader(dl.Subset(dataset, [index])),
            dl.DataLoader(dl.Subset(dataset, np.array([index]))),
        ]
        for loader in loaders:
            with pytest.raises((IndexError, OverflowError), match="while reading sample"):
                list(loader)


@pytest.mark.parametrize("dtype", ["i1", "u1", "u8"])
def test_indices_of_any_dtype_reach_the_right_part(dtype):
    dataset = dl.ConcatDataset([np.arange(100), np.arange(100, 1000)])
    indices = np.array([0, 99, 127, *[-1] * (dtype == "i1")], dtype)
    expected = [index % 1000 for index in indices.tolist()]
    assert flat(dl.DataLoader(dl.Subset(dataset, indices), 3)) == expected
    assert flat(dl.DataLoader(dataset, batch_sampler=[indices])) == expected


class Echo:
    def __len__(self):
        return 1

    def __getitem__(self, key):
        return str(key)


KEYS = [[HUGE, 5, 2**64 - 1], np.array([HUGE, 5, 7], "u8"), [2**70, -1, HUGE], [np.uint64(ODD), -1]]


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize(("batch_size", "workers"), [(None, 0), (2, 0), (2, 1)])
def test_a_subset_samplers_keys_reach_the_dataset_unchanged(keys, batch_size, workers):
    sampler = dl.SubsetRandomSampler(keys)
    assert sorted(sampler) == sorted(map(int, keys))
    loader = dl.DataLoader(Echo(), batch_size, sampler=sampler, num_workers=workers)
    assert sorted(np.hstack(list(loader))) == sorted(str(key) for key in keys)


@pytest.mark.parametrize("keys", [[1, 2.5], [True], np.ones(2, bool), [[1, 2]], ["a"]])
def test_a_subset_sampler_takes_only_integers(keys):
    with pytest.raises(TypeError, match="sequence of integers"):
        dl.SubsetRandomSampler(keys)
