import collections
import dataclasses
import gc
import os
import pickle
import random
import threading
import time

import numpy as np
import pytest
import threadpoolctl

import dataloader as dl
import shm
from tests.helpers import assert_same, eventually, flat, is_gone

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    left: object
    right: object


def random_sample(layout, index, depth=0):
    """`layout` decides the structure, so the same seed gives the same one for every index."""
    kind = layout.randrange(11 if depth < 2 else 6)
    if kind < 3:
        shape = layout.choice([(), (0,), (3,), (40, 30), (100, 100)])
        array = (np.arange(np.prod(shape)).reshape(shape) + index).astype(layout.choice("Bfd?"))
        return [np.asarray, np.transpose, shm.tensor][kind](array)
    if kind < 6:
        return [index, index / 2, f"#{index}"][kind - 3]
    a, b = (random_sample(layout, index, depth + 1) for _ in range(2))
    return [(a, b), [a, b], {"a": a, "b": b}, Point(a, b), Record(a, b)][kind - 6]


def plain_stack(samples):
    first = samples[0]
    if isinstance(first, dict):
        return {key: plain_stack([sample[key] for sample in samples]) for key in first}
    if isinstance(first, Record):
        return Record(**plain_stack([vars(sample) for sample in samples]))
    if isinstance(first, list | tuple):
        fields = [plain_stack(column) for column in zip(*samples, strict=True)]
        return Point(*fields) if isinstance(first, Point) else type(first)(fields)
    if isinstance(first, str):
        return list(samples)
    stacked = np.stack([np.array(sample) for sample in samples])
    return shm.tensor(stacked) if isinstance(first, shm.Tensor) else stacked


@dataclasses.dataclass
class Nested:
    layout: int
    length: int

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        assert type(index) is int
        return random_sample(random.Random(self.layout), index)


@pytest.mark.sweep
@pytest.mark.parametrize(("method", "cases"), [("fork", 150), ("spawn", 10), ("forkserver", 30)])
def test_batches_equal_those_of_a_plain_loop(method, cases):
    rng = random.Random(method)
    for _ in range(cases):
        dataset = Nested(rng.randrange(10**6), rng.randrange(1, 30))
        size, workers = rng.choice([None, 1, 3, 8]), rng.randrange(4)
        options = {"drop_last": bool(size) and rng.random() < 0.3, "num_workers": workers}
        options["threads_per_worker"] = rng.choice([1, 1, 3])
        order = list(range(len(dataset)))
        if rng.random() < 0.5:
            order = options["sampler"] = rng.choices(order, k=20)
        if workers:
            options["multiprocessing_context"] = method
            options["prefetch_factor"] = rng.choice([None, 1, 4])
            options["persistent_workers"] = rng.random() < 0.5
        samples = [dataset[index] for index in order]
        expected = samples
        if size:
            stop = len(samples) - (len(samples) % size if options["drop_last"] else 0)
            expected = [plain_stack(samples[at : at + size]) for at in range(0, stop, size)]
        with dl.DataLoader(dataset, size, **options) as loader:
            assert len(loader) == len(expected)
            for _ in range(2 if options.get("persistent_workers") else 1):
                assert_same(list(loader), expected)


class Pids:
    def __init__(self, length=8):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return os.getpid()


class Split(dl.IterableDataset):
    def __iter__(self):
        info = dl.get_worker_info()
        return iter(range(info.id, 11, info.num_workers) if info else range(11))

    def __len__(self):
        return 11


def test_streams_are_read_in_rotation(start_method):
    loader = dl.DataLoader(Split(), 2, num_workers=2, multiprocessing_context=start_method)
    assert [b.tolist() for b in loader] == [[0, 2], [1, 3], [4, 6], [5, 7], [8, 10], [9]]
    assert len(loader) == 6
    assert flat(dl.DataLoader(Split(), 4, num_workers=2, drop_last=True)) == [
        0,
        2,
        4,
        6,
        1,
        3,
        5,
        7,
    ]
    assert sorted(dl.DataLoader(Split(), None, num_workers=3, in_order=False)) == list(range(11))


@pytest.mark.parametrize("workers", [0, 2])
def test_batch_samplers_keys_and_getitems(workers):
    class Bulk:
        def __getitem__(self, key):
            raise AssertionError("read one by one")

        def __getitems__(self, keys):
            return [len(keys)] * len(keys)

    def make(dataset, **options):
        return dl.DataLoader(dataset, num_workers=workers, **options)

    assert flat(make({"a": 1, "b": 2}, batch_sampler=[["b", "a"], ("a",)])) == [2, 1, 1]
    assert flat(make(dl.Subset(Bulk(), range(5)), batch_size=3)) == [3, 3, 3, 2, 2]
    slices = dl.BatchSampler(dl.SequentialSampler(range(5)), 3, False)
    assert flat(make(np.arange(5) * 2, sampler=slices, batch_size=None)) == [0, 2, 4, 6, 8]
    assert list(make([])) == []


def test_out_of_order_delivery_does_not_wait_for_a_straggler(tmp_path):
    class Gated(Pids):
        def __getitem__(self, index):
            eventually(lambda: index or (tmp_path / "open").exists())
            return index

    batches = iter(dl.DataLoader(Gated(), None, num_workers=2, in_order=False))
    first = next(batches)
    (tmp_path / "open").touch()
    assert first == 1 and sorted(batches) == [0, 2, 3, 4, 5, 6, 7]


def test_a_finished_batch_does_not_wait_for_a_later_one():
    class StuckLater(Pids):
        def __getitem__(self, index):
            time.sleep(60 * (index == 300))
            return index

    batches = iter(dl.DataLoader(StuckLater(400), None, num_workers=1, timeout=10))
    assert [next(batches) for _ in range(300)] == list(range(300))


@pytest.mark.parametrize(("prefetch_factor", "ahead"), [(None, 4), (3, 6)])
def test_a_users_sampler_is_read_as_far_ahead_as_torch_reads_it(prefetch_factor, ahead):
    asked = []
    sampler = (asked.append(index) or index for index in range(100))
    loader = dl.DataLoader(
        range(100), sampler=sampler, num_workers=2, prefetch_factor=prefetch_factor
    )
    for delivered, _ in zip(range(1, 50), loader, strict=False):
        assert len(asked) == delivered + ahead


def test_fresh_workers_see_the_dataset_as_it_is_and_persistent_ones_stay(start_method):
    data = [1, 2]
    loader = dl.DataLoader(data, num_workers=1, multiprocessing_context=start_method)
    assert flat(loader) == [1, 2]
    data.append(3)
    assert flat(loader) == [1, 2, 3]
    options = {"multiprocessing_context": start_method, "persistent_workers": True}
    with dl.DataLoader(Pids(), num_workers=2, **options) as loader:
        abandoned = iter(loader)
        pids = {next(abandoned).item(), next(abandoned).item()}
        assert set(flat(loader)) == set(flat(loader)) == pids and len(pids) == 2


@pytest.mark.parametrize("dataset", [range(11), Split()])
@pytest.mark.parametrize("persistent", [False, True])
def test_early_breaks_and_two_live_iterators(dataset, persistent):
    with dl.DataLoader(dataset, None, num_workers=2, persistent_workers=persistent) as loader:
        for _ in range(2):
            assert next(iter(loader)) == 0
            assert list(zip(loader, loader, strict=True)) == [(n, n) for n in range(11)]


@pytest.mark.parametrize("how", ["close", "drop", "cycle", "end"])
def test_every_way_out_stops_the_workers(how):
    dataset = Pids(100)
    loader = dl.DataLoader(dataset, num_workers=2, persistent_workers=how != "end")
    batches = iter(loader)
    pids = [next(batches).item() for _ in range(2)]
    if how == "close":
        loader.close(), loader.close()
        with pytest.raises(RuntimeError, match="closed in mid-epoch"):
            next(batches)
    elif how == "end":
        list(batches)
    else:
        dataset.loader = loader if how == "cycle" else None
        del loader, batches, dataset
        if how == "cycle":
            gc.collect()
    assert all(map(is_gone, pids))


def test_close_from_another_thread_wakes_a_waiting_loop():
    loader = dl.DataLoader(range(4), num_workers=1, collate_fn=lambda _: time.sleep(60))
    batches, closer = iter(loader), threading.Timer(0.1, loader.close)
    closer.start()
    with pytest.raises(RuntimeError, match="closed in mid-epoch"):
        next(batches)
    closer.join()


def describe_worker(_):
    info, pools = dl.get_worker_info(), threadpoolctl.threadpool_info()
    return info.id, info.num_workers, info.dataset.hooked, {pool["num_threads"] for pool in pools}


def mark(worker):
    dl.get_worker_info().dataset.hooked = worker


def test_workers_have_their_info_their_hook_and_one_blas_thread(start_method, monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    before = threadpoolctl.threadpool_info()
    options = {"collate_fn": describe_worker, "worker_init_fn": mark}
    loader = dl.DataLoader(Pids(6), num_workers=2, multiprocessing_context=start_method, **options)
    assert list(loader) == [(n % 2, 2, n % 2, {1}) for n in range(6)]
    assert dl.get_worker_info() is None and threadpoolctl.threadpool_info() == before


@pytest.mark.forks
def test_a_thread_count_that_the_user_has_set_stays(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    options = {"collate_fn": describe_worker, "worker_init_fn": mark}
    with threadpoolctl.threadpool_limits(2):
        assert 2 in next(iter(dl.DataLoader(Pids(), num_workers=1, **options)))[-1]


@pytest.mark.forks
@pytest.mark.parametrize("workers", [0, 1])
def test_threads_read_a_batch_together_and_report_the_first_error(workers):
    class Meeting(Pids):
        barrier = threading.Barrier(4)

        def __getitem__(self, index):
            self.barrier.wait(10)
            if index in (5, 6):
                raise KeyError(index)
            return index

    batches = iter(dl.DataLoader(Meeting(12), 4, num_workers=workers, threads_per_worker=4))
    assert next(batches).tolist() == [0, 1, 2, 3]
    with pytest.raises(KeyError, match="sample 5"):
        next(batches)
    assert flat(batches) == [8, 9, 10, 11]
    assert not [thread for thread in threading.enumerate() if "dataloader" in thread.name]


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": [0], "shuffle": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_sampler": [[0]], "sampler": [0]},
        {"batch_sampler": [[0]], "drop_last": True},
        {"batch_size": None, "drop_last": True},
        {"seed": 0, "generator": np.random.default_rng()},
        {"num_workers": 0, "persistent_workers": True},
        {"num_workers": 0, "prefetch_factor": 2},
        {"num_workers": 0, "timeout": 1},
        {"num_workers": 0, "multiprocessing_context": "spawn"},
        {"dataset": Split(), "shuffle": True},
        {"dataset": Split(), "sampler": [0]},
        {"dataset": Split(), "threads_per_worker": 2},
    ],
)
def test_contradictions_name_both_options(options):
    with pytest.raises(ValueError, match="cannot be combined") as caught:
        dl.DataLoader(**{"dataset": [0]} | options)
    assert all(name in str(caught.value) for name in options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dataset", 5),
        ("batch_size", 0),
        ("batch_size", 2.0),
        ("num_workers", -1),
        ("num_workers", "all"),
        ("timeout", -1),
        ("prefetch_factor", 0),
        ("seed", "a"),
        ("generator", 3),
        ("collate_fn", 3),
        ("skip_errors", True),
        ("max_restarts", -1),
        ("backend", "dask"),
        ("multiprocessing_context", "thread"),
    ],
)
def test_bad_values_name_their_option(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        dl.DataLoader(**{"dataset": [0], "num_workers": 1, name: value})


def test_auto_divides_the_cpus_among_local_ranks(monkeypatch):
    cpus = shm.system.usable_cpus()
    assert dl.DataLoader([0], num_workers="auto").num_workers == cpus
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(cpus + 1))
    loader = dl.DataLoader([7], num_workers="auto", persistent_workers=True, timeout=5)
    assert loader.num_workers == 0 and flat(loader) == [7]


def test_a_loader_pickles_without_its_workers():
    with dl.DataLoader(range(6), 2, True, num_workers=1, persistent_workers=True) as loader:
        list(loader)
        with pickle.loads(pickle.dumps(loader)) as clone:
            assert flat(clone) == flat(loader)


def test_stats_count_and_print():
    dataset = dl.TensorDataset(np.zeros((10, 10_000)))
    loader = dl.DataLoader(dataset, 4, num_workers=2)
    kept, stats = list(loader), loader.stats()
    assert (stats.epochs, stats.batches, stats.samples, stats.restarts) == (1, 3, 10, 0)
    assert 0 < stats.starting <= stats.waited <= stats.elapsed and stats.fetch > 0
    assert stats.shared_bytes >= 800_000 and stats.as_dict()["samples"] == 10
    assert "3 batches, 10 samples" in str(stats)
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.batches = 0
    kept.clear()
    assert loader.stats().shared_bytes == 0
