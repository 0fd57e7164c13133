"""`ChunkedDataset`."""

import itertools
import os
import signal
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shm
from dataloader import (
    CheckpointError,
    ChunkedDataset,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    WorkerRestartWarning,
    random_split,
    sample_rng,
)
from tests.helpers import assert_same
from tests.resuming import check_resuming, through_json


class Slow:
    """Counts, across processes, how often each row is read, and the slices."""

    def __init__(self, values, chunk, on_read=None):
        self.values, self.on_read = values, on_read
        self.shape, self.dtype, self.chunks = values.shape, values.dtype, (chunk,)
        self.counts = shm.zeros(len(values), dtype=int).share_memory_().numpy()
        self.starts = shm.zeros(len(values), dtype=int).share_memory_().numpy()

    def __getitem__(self, rows):
        if self.on_read:
            self.on_read(rows)
        self.counts[rows] += 1
        self.starts[rows.start] += 1
        return self.values[rows]


def table(rows=1000, chunk=10, window=4, first=0, on_read=None, **options):
    ids = np.arange(first, first + rows)
    features = Slow(np.stack([ids, -ids], axis=1).astype(np.float32), chunk, on_read)
    return ChunkedDataset(features, ids, window=window, **options)


def ids_of(batches):
    found = []
    for features, ids, *_ in batches:
        np.testing.assert_array_equal(features, np.stack([ids, -ids], axis=1))
        found += ids.tolist()
    return found


def reads(dataset):
    return set(dataset.arrays[0].counts), sum(dataset.arrays[0].starts)


def add_noise(sample):
    return *sample, sample_rng().random()


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 7},
        {"batch_size": 7, "num_workers": 3},
        {"batch_size": 150, "num_workers": 2, "persistent_workers": True},
        {"batch_size": 16, "num_workers": 2, "threads_per_worker": 3, "transform": add_noise},
    ],
)
def test_each_chunk_is_read_whole_once_in_an_epoch(shuffle, options):
    options = dict(options)
    dataset = table(transform=options.pop("transform", None))
    with DataLoader(dataset, shuffle=shuffle, **options) as loader:
        epochs = [ids_of(loader) for _ in range(2)]
    assert [sorted(ids) for ids in epochs] == [list(range(1000))] * 2
    assert (epochs[0] != epochs[1]) == shuffle
    assert reads(dataset) == ({2}, 200)


def test_the_order_does_not_depend_on_the_workers(start_method):
    expected = ids_of(DataLoader(table(), 32, shuffle=True, seed=3))
    options = {"num_workers": 2, "multiprocessing_context": start_method}
    assert ids_of(DataLoader(dataset := table(), 20, shuffle=True, seed=3, **options)) == expected
    assert reads(dataset) == ({1}, 100)


def test_rows_are_mixed_within_a_window():
    ids = np.array(ids_of(DataLoader(table(), 50, shuffle=True, seed=0)))
    for window in ids.reshape(-1, 40) // 10:
        assert len(set(window)) == 4 and np.count_nonzero(np.diff(window)) > 15


@pytest.mark.parametrize("shuffle", [False, True])
def test_splits_and_joins_read_whole_chunks(shuffle):
    parts = [table(500), table(300, chunk=25, first=500)]
    train, valid = random_split(ConcatDataset(parts), [0.9, 0.1], np.random.default_rng(0))
    found = ids_of(DataLoader(train, 16, shuffle=shuffle, num_workers=2))
    assert [reads(part) for part in parts] == [({1}, 50), ({1}, 12)]
    assert sorted(found + ids_of(DataLoader(valid, 16, shuffle=shuffle))) == list(range(800))
    assert max(reads(parts[0])[0]) == 2


def test_subsets_in_any_order():
    indices = np.random.default_rng(0).integers(-1000, 1000, 900).tolist()
    wanted = [index % 1000 for index in indices]
    for make in (
        lambda data: DataLoader(Subset(data, indices), 16, shuffle=True),
        lambda data: DataLoader(Subset(Subset(data, indices), range(900)), 16, shuffle=True),
        lambda data: DataLoader(data, 16, sampler=SubsetRandomSampler(indices)),
    ):
        assert sorted(ids_of(make(dataset := table()))) == sorted(wanted)
        assert reads(dataset) == ({1}, 100)
    assert ids_of(DataLoader(Subset(table(), indices), 16)) == wanted


def test_other_samplers_read_by_the_row():
    sampler = WeightedRandomSampler(np.ones(1000), 50)
    assert len(ids_of(DataLoader(dataset := table(), 16, sampler=sampler))) == 50
    assert sum(dataset.arrays[0].counts) == 50


def ranked(dataset, world_size, batch_size=8, **options):
    samplers = [DistributedSampler(dataset, world_size, n, **options) for n in range(world_size)]
    return [DataLoader(dataset, batch_size, sampler=sampler) for sampler in samplers]


def test_ranks_read_only_their_own_chunks():
    shares = list(map(ids_of, ranked(dataset := table(), 4)))
    assert sorted(itertools.chain(*shares)) == list(range(1000))
    assert reads(dataset) == ({1}, 100)
    assert shares[2] == list(DistributedSampler(dataset, 4, 2))


@settings(max_examples=60)
@given(
    st.integers(1, 120),
    st.integers(1, 13),
    st.integers(1, 5),
    st.integers(1, 7),
    st.booleans(),
    st.sampled_from([{}, {"pad": False}, {"drop_last": True}]),
)
def test_any_ranks_get_what_their_sampler_promises(rows, chunk, window, ranks, shuffle, options):
    loaders = ranked(table(rows, chunk, window), ranks, shuffle=shuffle, **options)
    shares = [ids_of(loader) for loader in loaders]
    assert [len(share) for share in shares] == [len(loader.sampler) for loader in loaders]
    seen = list(itertools.chain(*shares))
    assert len(set(seen)) == min(len(seen), rows)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4)), max_size=3), st.integers(1, 5))
def test_resuming_on_other_world_sizes(legs, last):
    dataset, seen, state = table(703), [], None
    for world_size, steps in [*legs, (last, None)]:
        loaders = ranked(dataset, world_size, pad=False)
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
            seen += ids_of(itertools.islice(loader, steps))
        state = through_json(loaders[0].state_dict())
    assert sorted(seen) == list(range(703))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("transform", [None, add_noise])
def test_resuming(workers, transform):
    def make():
        part, _ = random_split(table(100, transform=transform), [90, 10], np.random.default_rng(0))
        return DataLoader(part, 16, shuffle=True, num_workers=workers)

    check_resuming(make, every=4 if workers else 1)


def test_resuming_reads_only_the_chunks_that_are_left():
    loader = DataLoader(table(), 40, shuffle=True)
    list(itertools.islice(loader, 20))
    resumed = DataLoader(dataset := table(), 40, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert len(ids_of(resumed)) == 200 and reads(dataset) == ({0, 1}, 20)
    with pytest.raises(CheckpointError, match=r"window 4.*window 5"):
        DataLoader(table(window=5), 40, shuffle=True).load_state_dict(loader.state_dict())


@pytest.mark.processes
@pytest.mark.forks
def test_a_worker_that_is_killed_inside_a_chunk_costs_nothing(tmp_path):
    def die_once(rows):
        if rows.start == 500 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            time.sleep(0.1)  # the other worker comes to wait for this chunk
            os.kill(os.getpid(), signal.SIGKILL)

    loader = DataLoader(dataset := table(on_read=die_once), 8, shuffle=True, seed=1, num_workers=2)
    with pytest.warns(WorkerRestartWarning):
        assert ids_of(loader) == ids_of(DataLoader(table(), 8, shuffle=True, seed=1))
    assert reads(dataset) == ({1}, 100)


@pytest.mark.forks
@pytest.mark.parametrize("in_order", [True, False])
def test_slow_workers_of_a_pass_that_was_left_spoil_nothing(in_order):
    def dawdle(sample):
        time.sleep(0.03 * (sample[1] % 50 == 0))
        return sample

    dataset = table(400, transform=dawdle, on_read=lambda rows: time.sleep(0.001))
    options = {"num_workers": 3, "persistent_workers": True, "in_order": in_order}
    with DataLoader(dataset, 8, shuffle=True, **options) as loader:
        for _ in range(3):
            ids_of(itertools.islice(loader, 3))
        assert sorted(ids_of(loader)) == list(range(400))


def test_a_damaged_chunk_raises_at_its_samples():
    def fail(rows):
        if 20 <= rows.start < 30:
            raise OSError("bad checksum")

    with pytest.raises(OSError, match="bad checksum") as caught:
        list(DataLoader(table(100, on_read=fail), 8))
    assert "sample 20" in caught.value.__notes__[0]
    loader = DataLoader(table(100, on_read=fail), 8, shuffle=True, skip_errors=OSError)
    assert sorted(ids_of(loader)) == [*range(20), *range(30, 100)]


def test_arrays_that_change_between_epochs_are_read_anew(tmp_path):
    values = np.memmap(tmp_path / "values", np.int64, "w+", shape=50)
    dataset = ChunkedDataset(values, chunk_rows=10)
    with DataLoader(dataset, 50, num_workers=1, persistent_workers=True) as loader:
        for epoch in range(3):
            values[:] = epoch
            assert [set(batch.tolist()) for (batch,) in loader] == [{epoch}]


def test_a_transform_that_works_in_place_gets_a_copy():
    def spoil(sample):
        sample[0][:] += 1
        return sample

    dataset = ChunkedDataset(values := np.zeros((20, 2)), transform=spoil, chunk_rows=5)
    twice = Subset(dataset, [*range(20)] * 2)
    assert all((batch == 1).all() for (batch,) in DataLoader(twice, 4, shuffle=True))
    assert dataset[0][0].tolist() == [1, 1] and not values.any()


@pytest.mark.parametrize(
    "values",
    [
        np.array([f"text {n}" * n for n in range(30)], object),
        np.array([f"{n}" for n in range(30)]),
        np.arange(30).astype(">i4"),
        np.arange(30).astype("datetime64[D]"),
        np.array([(n, n / 2) for n in range(30)], "i2,f8"),
        np.ma.masked_less(np.arange(60).reshape(30, 2), 7),
        np.asfortranarray(np.arange(180).reshape(30, 2, 3)),
        np.zeros((30, 0)),
    ],
    ids=lambda values: f"{type(values).__name__}-{values.dtype}",
)
def test_any_kind_of_array(values):
    dataset = ChunkedDataset(slow := Slow(values, 4), np.arange(30), chunk_rows=4, window=2)
    samples = list(itertools.chain(*DataLoader(dataset, 5, True, num_workers=2, collate_fn=list)))
    assert sorted(index for _, index in samples) == list(range(30)) and set(slow.counts) == {1}
    for row, index in samples:
        assert_same(row, values[index])


def test_parts_of_other_types_and_chunks_of_other_lengths():
    wide = ChunkedDataset(np.arange(10.0), chunk_rows=[3, 0, 7])
    joined = ConcatDataset([ChunkedDataset(np.arange(10, dtype=np.int8), chunk_rows=4), wide])
    samples = list(DataLoader(joined, None, shuffle=True))
    assert sorted((value.dtype.char, value) for (value,) in samples) == [
        (char, n) for char in "bd" for n in range(10)
    ]


def test_labels_in_long_chunks_are_not_read_again_for_each_chunk_of_the_data():
    labels = Slow(np.arange(1000), 500)
    dataset = ChunkedDataset(labels, Slow(np.zeros((1000, 8)), 10), window=4)
    found = [ids for ids, _ in DataLoader(dataset, 16, shuffle=True)]
    assert sorted(np.concatenate(found)) == list(range(1000)) and sum(labels.starts) == 2


def test_a_subclass_may_read_other_rows_and_have_another_length():
    class Pairs(ChunkedDataset):
        def __len__(self):
            return super().__len__() - 15

        def __getitem__(self, index):
            return super().__getitem__(index)[0], super().__getitem__(index + 15)[0]

    pairs = list(DataLoader(Pairs(np.arange(100), chunk_rows=10, window=2), None, shuffle=True))
    assert sorted(map(tuple, pairs)) == [(n, n + 15) for n in range(85)]


def shared_bytes():
    statuses = (os.stat(f"/proc/self/fd/{fd}") for fd in range(1024) if is_open(fd))
    return sum(status.st_blocks * 512 for status in statuses if not status.st_nlink)


def is_open(fd):
    return os.path.exists(f"/proc/self/fd/{fd}")


@pytest.mark.parametrize("step", [1, 50])
def test_memory_is_bounded_by_the_window(step):
    dataset = ChunkedDataset(np.broadcast_to(np.uint8(1), (20_000, 1024)), chunk_rows=64, window=8)
    before = shared_bytes()
    batches = DataLoader(Subset(dataset, range(0, 20_000, step)), 32, shuffle=True, num_workers=2)
    most = max(shared_bytes() for _ in itertools.islice(batches, 0, None, 50 // step))
    assert 512 << 10 <= most - before < 4 << 20


def test_windows_that_do_not_fit_are_refused():
    huge = np.broadcast_to(np.uint8(1), (1 << 20, 1 << 25))
    with pytest.raises(MemoryError, match="lower window"):
        iter(DataLoader(ChunkedDataset(huge, chunk_rows=1000)))


def test_integers_beside_a_missing_value_are_not_rounded():
    class Nullable:
        shape, values = (8,), [2**55 + n if n != 5 else np.nan for n in range(8)]

        def __getitem__(self, rows):
            return np.array(self.values[rows])

    found = [value for (value,) in DataLoader(ChunkedDataset(Nullable(), chunk_rows=4), None)]
    assert [int(value) - 2**55 for value in found if value == value] == [0, 1, 2, 3, 4, 6, 7]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ChunkedDataset(), "arrays of one length"),
        (lambda: ChunkedDataset(np.ones(3), np.ones(4)), r"one length, but they have \[3, 4\]"),
        (lambda: ChunkedDataset({"x": np.ones(3)}), "array 0 .* needs a shape and slices"),
        (lambda: ChunkedDataset(np.ones(3), window=0), "window must be"),
        (lambda: ChunkedDataset(np.ones(3), chunk_rows=0), "chunk_rows must be"),
        (lambda: ChunkedDataset(np.ones(3), chunk_rows=[1, 1]), "sum to 3"),
        (lambda: ChunkedDataset(np.ones(3), transform=1), "transform must be"),
        (lambda: ChunkedDataset(np.ones(3))[3], "out of range"),
        (lambda: list(DataLoader(Subset(ChunkedDataset(np.ones(3)), [0, 3]), 2)), "out of range"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        make()


def test_no_rows():
    assert list(DataLoader(ChunkedDataset(np.ones(0)))) == []
    assert list(DataLoader(Subset(table(), []))) == []
