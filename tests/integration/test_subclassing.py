"""The drop-in where libraries expect torch's class: as a base, rebuilt, and in its warnings."""

import abc
import os
import warnings

import pytest
import torch
import torch.utils.data as stock

import dataloader.torch as ours
from tests.helpers import Indexed, flat
from tests.resuming import check_resuming


class Library(stock.DataLoader):
    """It has arguments of its own, and finishes each batch in the caller."""

    def __init__(self, size, factor, **options):
        self.factor = factor
        super().__init__(range(size), **options)

    def _get_iterator(self):
        return (self.factor * batch for batch in super()._get_iterator())


class Users(ours.DataLoader):
    pass


@pytest.mark.parametrize("mine", [ours.DataLoader, Users])
@pytest.mark.parametrize("order", [1, -1])
def test_multiple_inheritance_works_in_either_order(mine, order):
    kind = abc.ABCMeta("Both", (*[mine, Library][::order], abc.ABC), {})
    loader = kind(6, 10, batch_size=2, num_workers=2, max_restarts=0)
    assert flat(loader) == list(range(0, 60, 10))
    assert (loader.stats().samples, loader.max_restarts) == (6, 0)
    check_resuming(lambda: kind(6, 10, batch_size=2, shuffle=True, seed=1), epochs=2)


def test_a_later_base_may_answer_for_missing_attributes():
    forwarding = type("Forwarding", (), {"__getattr__": lambda _, name: name.upper()})
    assert type("Both", (ours.DataLoader, forwarding), {})(range(2)).classes == "CLASSES"


def test_a_base_may_call_torchs_constructor_by_name():
    class ByName(stock.DataLoader):
        def __init__(self):
            stock.DataLoader.__init__(self, range(4), 2, num_workers=1)

    loader = type("Both", (ByName, ours.DataLoader), {})()
    assert flat(loader) == [0, 1, 2, 3] and loader.stats().samples == 4 and loader.reseed


def test_it_is_rebuilt_from_its_public_attributes():
    def rebuild(kind, loader):
        options = {name: value for name, value in vars(loader).items() if name[0] != "_"}
        for name in "batch_size", "sampler", "drop_last":
            del options[name]
        return kind(**options)

    plain = ours.DataLoader(range(8), 2, shuffle=True, num_workers=1)
    for kind in stock.DataLoader, ours.DataLoader:
        assert sorted(flat(rebuild(kind, plain))) == list(range(8))
    assert (plain.shuffle, plain.seed, plain.max_restarts) == (True, None, 3)
    failing = Indexed(4, lambda _, index: 6 // index)
    special = ours.DataLoader(failing, 2, True, seed=3, skip_errors=ZeroDivisionError)
    assert flat(rebuild(ours.DataLoader, special)) == flat(special)


def warned(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return {str(warning.message)[:25] for warning in caught}


def measure_and_read(loader):
    return len(loader), list(loader)


class Unsplit(stock.IterableDataset):
    def __len__(self):
        return 4

    def __iter__(self):
        return iter(range(4))


@pytest.mark.parametrize(
    ("run", "warns"),
    [
        (lambda kind: kind(range(4), num_workers=os.cpu_count() + 1), True),
        (lambda kind: list(kind(range(4), num_workers=1)), False),
        (lambda kind: measure_and_read(kind(Unsplit(), num_workers=2)), True),
        (lambda kind: measure_and_read(kind(Unsplit())), False),
    ],
)
def test_it_warns_where_torch_does(run, warns):
    expected = warned(lambda: run(stock.DataLoader))
    assert warned(lambda: run(ours.DataLoader)) == expected and bool(expected) == warns
    with ours.install(quiet=True):
        assert warned(lambda: run(stock.DataLoader)) == expected


@pytest.mark.parametrize("size", [2, 10])
def test_the_distributed_sampler_is_torchs_and_may_leave_out_the_padding(size):
    data = range(size)
    for rank in range(3):
        theirs = list(stock.DistributedSampler(data, 3, rank, seed=4))
        padded, exact = (ours.DistributedSampler(data, 3, rank, seed=4, pad=p) for p in (1, 0))
        assert list(padded) == flat(ours.DataLoader(data, 2, sampler=padded)) == theirs
        assert list(exact) == flat(ours.DataLoader(data, 2, sampler=exact)) == theirs[: len(exact)]
        assert len(exact) == len(data[rank::3])
    assert isinstance(stock.DistributedSampler(data, 1, 0), ours.DistributedSampler)
    with pytest.raises(ValueError, match="contradicts pad=False"):
        ours.DistributedSampler(data, 1, 0, drop_last=True, pad=False)


@pytest.mark.parametrize(("world_size", "gpus", "workers"), [(2, 0, 8), (2, 8, 8), (16, 4, 4)])
def test_auto_divides_the_cpus_once_lightning_has_started_its_ranks(
    monkeypatch, world_size, gpus, workers
):
    monkeypatch.setattr("shm.system.usable_cpus", lambda: 16)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    dataset = Indexed(1, lambda *_: stock.get_worker_info().num_workers)
    loader = ours.DataLoader(dataset, num_workers="auto")
    monkeypatch.setenv("LOCAL_RANK", "0"), monkeypatch.setenv("WORLD_SIZE", str(world_size))
    assert flat(loader) == [workers] == [loader.num_workers]
