"""`install`: our engine under torch's own class."""

import copy
import functools
import gc
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
import torch.utils.data as stock
from torch.utils.data.datapipes.iter import IterableWrapper as TorchsWrapper
from torchdata.stateful_dataloader import StatefulDataLoader

import dataloader
import dataloader.torch as ours
from dataloader.pipes import IterableWrapper
from tests.helpers import Indexed, assert_same, flat, is_gone
from tests.integration.programs.common import Noisy
from tests.integration.test_torch_loader import Nested, observe

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")  # torchdata calls it

PERSISTENT = {"num_workers": 2, "persistent_workers": True}


@pytest.fixture
def installed():
    with ours.install():
        yield


def is_ours(loader):
    (answer,) = set(flat(batch["ours"] for batch in loader))
    return answer


def fail_on_3(_, index):
    if index == 3:
        raise OSError("unreadable")
    return index


def test_batches_and_draws_are_torchs():
    for seed in range(40):
        rng = random.Random(seed)
        dataset, stop = range(rng.randrange(4, 20)), rng.choice([None, None, 0, 2])
        extra = rng.choice([{}, {"num_workers": 1}, PERSISTENT])
        dataset = dataset if extra else Nested(seed, len(dataset))
        expected = observe(stock, dataset, seed, stop, **extra)
        with ours.install(quiet=True):
            assert_same(observe(stock, dataset, seed, stop, **extra), expected)


@pytest.mark.parametrize("persistent", [False, True])
def test_it_reaches_earlier_loaders_and_undoes_itself(persistent):
    classes = stock.DataLoader, stock.IterableDataset, stock.dataloader._BaseDataLoaderIter
    before = [dict(vars(cls)) for cls in classes]
    loader = stock.DataLoader(Noisy(), 4, num_workers=2, persistent_workers=persistent)
    with ours.install():
        with ours.install():
            assert is_ours(loader)
        assert not hasattr(loader, "state_dict")
        batches = iter(loader)
    assert is_ours(batches) and not is_ours(loader)
    assert [dict(vars(cls)) for cls in classes] == before


def test_each_loader_says_once_what_runs_it_and_what_is_reseeded(installed, capfd):
    class Table(Noisy):
        order = np.random.default_rng(1)

        @functools.cached_property
        def shuffled(self):
            return self.order.permutation(48)

        def __getitem__(self, index):
            return super().__getitem__(self.shuffled[index])

    loaders = stock.DataLoader(Table(), num_workers=2), stock.DataLoader(range(2))
    iter(loaders[0])
    for loader in [*loaders, StatefulDataLoader(range(2))] * 2:
        list(loader)
    first, second, third = capfd.readouterr().err.splitlines()
    assert first.startswith(
        "dataloader: DataLoader(Table, num_workers=2) runs on shm-dataloader. "
        "Re-seeded: the global generators, dataset.rng"
    )
    assert "order" not in first and "no generator is re-seeded" in second
    assert third.startswith("dataloader: StatefulDataLoader(range") and "torch's engine" in third


@pytest.mark.parametrize("module", [stock, ours])
def test_options_reach_every_loader(module, capfd):
    def noise():
        return flat(batch["noise"] for batch in module.DataLoader(Noisy(), 4, num_workers=2))

    with ours.install(skip_errors=OSError, quiet=True):
        assert len(set(noise())) == 48 and not capfd.readouterr().err
        with ours.install(reseed=False):
            assert len(set(noise())) == 24
            assert "with reseed=False, skip_errors=" in capfd.readouterr().err
            assert flat(module.DataLoader(Indexed(5, fail_on_3), 2)) == [0, 1, 2, 4]
        with pytest.raises(OSError, match="unreadable"):
            list(ours.DataLoader(Indexed(5, fail_on_3), skip_errors=KeyError))


def test_a_depth_that_is_given_is_kept_to():
    def read(self, index):
        self.seen[index] = 1
        return index

    dataset = Indexed(999, read, seen=torch.zeros(999).share_memory_())
    with ours.install(prefetch_factor=2):
        for step, _ in zip(range(500), stock.DataLoader(dataset, num_workers=1), strict=False):
            assert dataset.seen.sum() <= step + 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seed": 0}, "torch.manual_seed"),
        ({"shuffle": True}, "not shuffle"),
        ({"threads_per_worker": 0}, "threads_per_worker"),
        ({"skip_errors": "NoSuchError"}, "cannot find 'NoSuchError'"),
        ({"device": "toaster"}, "device"),
    ],
)
def test_a_bad_option_is_refused_and_installs_nothing(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        ours.install(**options)
    assert not is_ours(stock.DataLoader(Noisy(), 48, num_workers=1))


@pytest.mark.parametrize("module", [stock, ours])
@pytest.mark.parametrize("end", ["drop", "assign", "delete", "shut down"])
def test_persistent_workers_last_until_torchs_would_end(installed, module, end):
    loader = module.DataLoader(range(8), 2, **PERSISTENT)
    assert flat(loader) == list(range(8))
    workers = loader._iterator._workers
    next(iter(loader))
    assert flat(loader) == list(range(8)) and all(worker.is_alive() for worker in workers)
    assert [w.pid for w in loader._iterator._workers] == [w.pid for w in workers] != []
    gc.disable()
    try:
        match end:
            case "drop":
                del loader
            case "assign":
                loader._iterator = None
            case "delete":
                del loader._iterator
            case "shut down":
                loader._iterator._shutdown_workers()
        assert all(is_gone(worker.pid) and not worker.is_alive() for worker in workers)
    finally:
        gc.enable()


@pytest.mark.parametrize("module", [stock, ours])
def test_an_endless_loader_that_manages_its_own_iterator(installed, module):
    class Again:
        def __init__(self, batches):
            self.batches = batches

        def __iter__(self):
            return itertools.chain.from_iterable(itertools.repeat(self.batches))

    dataset = Indexed(6, lambda self, index: index + self.shift, shift=0)
    loader = module.DataLoader(dataset, 2, num_workers=2)
    object.__setattr__(loader, "batch_sampler", Again(loader.batch_sampler))
    for dataset.shift in (0, 10):
        batches = loader._get_iterator()
        assert flat(itertools.islice(batches, 6)) == [dataset.shift + n for n in range(6)] * 2
        for worker in (workers := batches._workers):
            worker.terminate()
            worker.join()
        batches._shutdown_workers()
        assert len(workers) == 2 and all(is_gone(worker.pid) for worker in workers)


@pytest.mark.parametrize("module", [stock, ours])
def test_reset_begins_a_new_epoch(installed, module, workers):
    loader = module.DataLoader(range(6), 2, num_workers=workers)
    batches = iter(loader)
    next(batches)
    for _ in range(2):
        batches._reset(loader)
        assert len(batches) == 3 and flat(batches) == list(range(6)) and batches._num_yielded == 3


def test_a_new_iterator_has_new_persistent_workers_and_the_old_one_goes_on():
    def run():
        torch.manual_seed(0)
        dataset = Indexed(4, lambda self, index: index + self.shift, shift=0)
        loader = stock.DataLoader(dataset, **PERSISTENT)
        old, dataset.shift = iter(loader), 10
        loader._iterator = loader._get_iterator()
        new = iter(loader)
        loader._iterator = None
        return flat(old), flat(new), torch.rand(1).item()

    expected = run()
    with ours.install():
        assert run() == expected


def test_a_loader_inside_a_worker_stays_on_the_host():
    dataset = Indexed(1, lambda *_: next(iter(stock.DataLoader(range(2)))).device.type)
    with ours.install(device="meta"):
        assert list(stock.DataLoader(dataset, None, num_workers=1)) == ["cpu"]


def test_copies_and_pickles_of_a_loader_carry_nothing_of_ours(installed):
    loader = stock.DataLoader(range(4), 2, num_workers=1)
    public = {name for name in vars(loader) if name[0] != "_"}
    assert flat(loader) == [0, 1, 2, 3] and b"dataloader.torch" not in pickle.dumps(loader)
    assert {name for name in vars(loader) if name[0] != "_"} == public
    for clone in copy.copy(loader), copy.deepcopy(loader):
        assert flat(itertools.chain(*zip(loader, clone, strict=True))) == [0, 1, 0, 1, 2, 3, 2, 3]


class CollatesItself(stock.DataLoader):
    def __init__(self, **options):
        super().__init__(range(4), 2, collate_fn=self.double, **options)

    def double(self, indices):
        return 2 * torch.tensor(indices)


def test_a_loader_that_holds_its_iterator_is_sent_to_workers(installed):
    loader = CollatesItself(num_workers=1, multiprocessing_context="forkserver")
    loader.iterator = iter(loader)
    assert flat(loader.iterator) == flat(loader) == [0, 2, 4, 6]


def test_torchs_datapipes_are_shuffled_and_split_as_before(workers):
    def run():
        torch.manual_seed(0)
        pipe = TorchsWrapper(range(30)).shuffle().sharding_filter()
        loader = stock.DataLoader(pipe, 4, True, num_workers=workers)
        return [flat(loader), flat(loader), torch.rand(1).item()]

    expected = run()
    with ours.install():
        assert run() == expected


def test_our_streams_are_torchs_only_where_they_will_be_split():
    pipe = IterableWrapper(range(20))
    with ours.install():
        assert sorted(flat(stock.DataLoader(pipe, 4, num_workers=2))) == list(range(20))
        assert not isinstance(pipe, stock.ChainDataset)
        assert not isinstance(dataloader.Dataset(), stock.IterableDataset)
        with pytest.raises(TypeError, match="would not split a pipe"):
            list(StatefulDataLoader(pipe))
    assert not isinstance(pipe, stock.IterableDataset)


def test_a_loader_with_its_own_iterator_keeps_it(installed):
    assert not is_ours(StatefulDataLoader(Noisy(), 4, **PERSISTENT))


def test_a_pipe_does_not_repeat_a_torch_datapipe_in_every_worker():
    source = TorchsWrapper(range(6)).sharding_filter()
    with pytest.raises(RuntimeError, match="splits_itself to False"):
        list(dataloader.DataLoader(IterableWrapper(source), num_workers=2))
    split = IterableWrapper(source, splits_itself=False)
    assert flat(dataloader.DataLoader(split, num_workers=2)) == list(range(6))
