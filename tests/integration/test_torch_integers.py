"""The plain loader never rounds torch's integers, and the drop-in promotes as torch does."""

import numpy as np
import pytest
import torch
import torch.utils.data as stock

import dataloader as dl
import dataloader.torch as ours
import shm
from tests.dataloader.test_integers import HUGE, KEYS, ODD, Echo, load_ids
from tests.helpers import assert_same

SIZES = [2, 50_000]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("numbers", "dtypes", "expected"),
    [
        ([3, 0.5], [torch.int64, torch.float32], torch.float32),
        ([2**24 + 1, 0.5], [torch.int64, torch.float32], torch.float64),
        ([0.5, 257], [torch.bfloat16, torch.int16], torch.float64),
        ([0.5, 70_000], [torch.float16, torch.int32], torch.float64),
        ([1j, 2**24 + 1], [torch.complex64, torch.int32], torch.complex128),
        ([HUGE, 5], [torch.uint64, torch.int64], torch.uint64),
    ],
)
def test_the_plain_loader_keeps_the_integers_of_tensors(size, numbers, dtypes, expected):
    pairs = zip(numbers, dtypes, strict=True)
    batch = load_ids([torch.tensor([number] * size, dtype=dtype) for number, dtype in pairs])
    assert batch.dtype == expected and batch[:, -1].tolist() == numbers


@pytest.mark.parametrize("size", SIZES)
def test_the_plain_loader_names_an_integer_that_it_cannot_keep(size):
    with pytest.raises(dl.CollateError, match=f"field 'id': sample 1 has the integer {ODD},"):
        load_ids([torch.ones(size), torch.full((size,), ODD)])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, shm.tensor])
def test_the_drop_in_promotes_as_torch_does(size, workers, wrap):
    for dtypes in (["i4", "f8"], ["f4", "f4", "i8"], ["u1", "i1", "u1"]):
        arrays = [np.full(size, ODD).astype(dtype) for dtype in dtypes]
        (batch,) = ours.DataLoader([{"x": wrap(a)} for a in arrays], 3, num_workers=workers)
        assert_same(batch, stock.default_collate([{"x": array} for array in arrays]))


def test_the_drop_in_takes_a_tensor_after_a_large_array():
    samples = [np.ones(50_000, "f4"), torch.zeros(50_000)]
    assert_same(next(iter(ours.DataLoader(samples, 2))), stock.default_collate(samples))


@pytest.mark.parametrize("keys", [*KEYS, [1, 2.5], [1, (2, 3)]])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_the_keys_of_torchs_subset_sampler_reach_the_dataset_unchanged(keys, batch_size):
    def read(loader):
        sampler = stock.SubsetRandomSampler(keys, torch.Generator().manual_seed(0))
        return np.hstack(list(loader(Echo(), batch_size, sampler=sampler))).tolist()

    assert read(ours.DataLoader) == read(dl.DataLoader) == read(stock.DataLoader)
