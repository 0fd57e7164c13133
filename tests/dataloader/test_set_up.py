"""Generators of an indexed dataset that make splits, orders and tables, beside or without noise."""

import copy
import functools
import itertools
import mmap
import multiprocessing
import os
import random
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dataloader as dl
from dataloader.inspection import throwaway
from tests.helpers import Indexed, flat
from tests.resuming import through_json

FORK = {"multiprocessing_context": "fork"}
WORKERS = [{"seed": 0}, {"num_workers": 1}, {"num_workers": 3}]
any_workers = pytest.mark.parametrize("options", WORKERS, ids=str)


def two_epochs(dataset, batch_size=4, **options):
    with dl.DataLoader(dataset, batch_size, collate_fn=list, **options) as loader:
        return [[sample for batch in loader for sample in batch] for _ in range(2)]


class Split:
    def __init__(self, part, noisy=False):
        self.part, self.noisy, self.rng = part, noisy, np.random.default_rng(42)

    @functools.cached_property
    def numbers(self):
        return self.rng.permutation(60)[self.part].tolist()

    def __len__(self):
        return len(range(60)[self.part])

    def __getitem__(self, index):
        return self.numbers[index], self.rng.random() if self.noisy else 0


@any_workers
@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("part", [slice(40), slice(40, None)])
def test_a_split_made_on_first_use_is_that_of_a_plain_loop(options, noisy, part):
    first, second = two_epochs(Split(part, noisy), **options)
    assert [n for n, _ in first] == [n for n, _ in second] == Split(part).numbers
    assert not noisy or len({noise for _, noise in first + second}) == 2 * len(first)


def test_set_up_is_found_in_each_of_hundreds_of_parts():
    parts = dl.ConcatDataset(Split(slice(n % 7, n % 7 + 2)) for n in range(300))
    expected = [sample for part in copy.deepcopy(parts.datasets) for sample in part]
    assert two_epochs(parts, 1, num_workers=2)[1] == expected


def read_shard(self, index):
    if index // 20 != self.shard:
        self.shard, self.order = index // 20, self.rng.permutation(20)
    time.sleep(random.random() / 2000)
    return self.shard * 20 + int(self.order[index % 20])


def by_shard():
    return Indexed(120, read_shard, shard=None, rng=np.random.default_rng(0))


@any_workers
def test_an_order_for_each_shard_agrees_in_all_workers(options):
    assert two_epochs(by_shard(), 2, **options)[0] == list(map(by_shard().__getitem__, range(120)))


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_the_hook_makes_one_order_and_noise_from_its_generator_still_differs(make):
    def hook(_):
        mine = dl.get_worker_info().dataset
        mine.order = sorted(range(24), key=lambda _: mine.rng.random())

    dataset = Indexed(24, lambda self, i: (self.order[i], self.rng.random()), rng=make(0))
    first, second = two_epochs(dataset, num_workers=2, worker_init_fn=hook)
    assert sorted(n for n, _ in first) == list(range(24))
    assert len({noise for _, noise in first + second}) == 48


@pytest.mark.parametrize("make", [np.random.RandomState, random.Random])
def test_a_hook_may_seed_a_generator_with_the_seed_that_it_had(make):
    dataset = Indexed(4, lambda self, i: self.rng.random(), rng=make(0))
    expected = make(0)
    options = {"num_workers": 1, "worker_init_fn": dataset.rng.seed} | FORK
    assert two_epochs(dataset, 1, **options) == [[expected.random() for _ in range(4)]] * 2


@pytest.mark.forks  # before NumPy 2, a pickled generator loses its seed sequence
@any_workers
@pytest.mark.parametrize(
    "look",
    [
        lambda rng: copy.deepcopy(rng).random(),
        lambda rng: np.random.default_rng(rng.bit_generator.seed_seq).random(),
    ],
)
def test_a_generator_that_is_only_looked_at_is_left_alone_but_rare_noise_is_not(options, look):
    def read(self, index):
        self.table = self.table or look(self.fixed)
        return self.table, self.rare.random() if index % 8 == 5 else None, os.getpid()

    rngs = {"fixed": np.random.default_rng(0), "rare": np.random.default_rng(1)}
    samples = [*itertools.chain(*two_epochs(Indexed(32, read, table=None, **rngs), **options))]
    assert {table for table, _, _ in samples} == {look(np.random.default_rng(0))}
    assert len({noise for _, noise, _ in samples}) == 1 + 8


def read_with_late_order(self, index):
    if not 8 <= index < 16:
        return index
    if self.order is None:
        self.order = 8 + self.find().permutation(8)
    return int(self.order[index - 8])


def test_set_up_that_the_trial_has_missed_starts_the_workers_again():
    rng = np.random.default_rng(0)
    dataset = Indexed(64, read_with_late_order, order=None, find=lambda: rng)
    expected = [*range(8), *(8 + np.random.default_rng(0).permutation(8)), *range(16, 64)]
    assert two_epochs(dataset, 2, num_workers=2) == [expected] * 2
    with pytest.raises(RuntimeError, match=r"dataset\.find\.rng was re-seeded.*keep_state"):
        two_epochs(dataset, 2, seed=0)


def test_set_up_from_a_generator_that_no_search_reaches_is_left_alone(monkeypatch):
    hidden = types.ModuleType("somewhere")
    hidden.rng = np.random.default_rng(0)
    monkeypatch.setitem(sys.modules, "somewhere", hidden)
    dataset = Indexed(
        64, read_with_late_order, order=None, find=lambda: sys.modules["somewhere"].rng
    )
    assert sorted(two_epochs(dataset, 2, num_workers=2, **FORK)[0]) == list(range(64))


def read_next(self, _):
    self.at += 1
    return self.at - 1, self.rng.random() if self.at % 3 == 0 else None


@pytest.mark.parametrize("options", WORKERS[:2], ids=str)
def test_the_trial_costs_a_cursor_no_sample(options):
    first, _ = two_epochs(Indexed(24, read_next, at=0, rng=random.Random(0)), **options)
    assert [n for n, _ in first] == list(range(24))
    assert random.Random(0).random() not in {noise for _, noise in first}


def test_the_trial_takes_nothing_from_a_queue_and_counts_nowhere(tmp_path):
    context = multiprocessing.get_context("fork")
    queue, count = context.SimpleQueue(), context.Value("i")
    for number in range(8):
        queue.put(number)

    def read(self, _):
        with count.get_lock():
            count.value += 1
        print("read", file=log, flush=True)
        return queue.get() + self.rng.random()

    with (tmp_path / "log").open("w") as log:
        got = flat(dl.DataLoader(Indexed(8, read, rng=random.Random(0)), 2, num_workers=2, **FORK))
    assert sorted(map(int, got)) == list(range(8)) and len({x % 1 for x in got}) == 8
    assert count.value == 8 and (tmp_path / "log").read_text() == "read\n" * 8


def test_noise_is_reseeded_although_the_trial_hangs(monkeypatch):
    def hook(_):
        dl.get_worker_info().dataset.pool = pool = ThreadPoolExecutor(1)
        pool.submit(int).result()

    monkeypatch.setattr(throwaway, "IDLE_SECONDS", 0.3)
    dataset = Indexed(8, lambda self, i: self.pool.submit(self.rng.random).result())
    dataset.rng = random.Random(0)
    options = {"num_workers": 2, "worker_init_fn": hook} | FORK
    assert len(set(itertools.chain(*two_epochs(dataset, 2, **options)))) == 16


def test_the_trial_does_not_count_towards_the_timeout():
    dataset = Indexed(3, lambda self, i: time.sleep(0.3) or self.rng.random(), rng=random.Random(0))
    assert len(set(flat(dl.DataLoader(dataset, num_workers=1, timeout=1.2, **FORK)))) == 3


@pytest.mark.parametrize("home", ["attribute", "dict", "thread"])
@pytest.mark.parametrize("make", [np.random.default_rng, random.Random])
def test_a_generator_made_in_mid_epoch_is_taken_on(home, make):
    def read(self, index):
        scope = {"attribute": vars(self), "dict": self.by_name, "thread": vars(self.local)}[home]
        if index >= 45 and "rng" not in scope:
            scope["rng"] = make(0)
        return scope["rng"].random() if index >= 45 else None

    dataset = Indexed(400, read, by_name={}, local=threading.local())
    noise = [x for epoch in two_epochs(dataset, 1, num_workers=2, **FORK) for x in epoch[45:]]
    assert len(noise) - len(set(noise)) == 3  # each worker's first number, in each epoch


@pytest.mark.parametrize("persistent", [False, True])
def test_a_state_that_the_user_sets_between_epochs_counts(persistent):
    def second_epoch(seed):
        dataset = Indexed(4, lambda self, i: self.rng.random(), rng=random.Random(0))
        with dl.DataLoader(dataset, num_workers=2, seed=0, persistent_workers=persistent) as loader:
            list(loader), dataset.rng.seed(seed)
            return flat(loader)

    assert second_epoch(1) == second_epoch(1) != second_epoch(2)


def test_without_workers_another_threads_generator_is_not_touched():
    mine, drawn = np.random.default_rng(7), []
    draw = functools.partial(threading.Thread, target=lambda: drawn.append(mine.random()))
    threads = [draw() for _ in range(3)]
    dataset = Indexed(3, lambda self, i: self.threads[i].start() or self.threads[i].join() or i)
    dataset.threads = threads
    list(dl.DataLoader(dataset, seed=0))
    assert drawn == np.random.default_rng(7).random(3).tolist()


def with_cursor():
    return Indexed(40, lambda self, _: next(self.numbers), numbers=itertools.cycle(range(40)))


@pytest.mark.parametrize(
    ("make", "workers"), [(with_cursor, 0), (with_cursor, 1), (by_shard, 0), (by_shard, 2)]
)
@pytest.mark.parametrize("listed", [False, True])
def test_a_dataset_that_depends_on_its_earlier_reads_is_replayed_or_refused(make, workers, listed):
    def loader():
        dataset = make()
        options = {"num_workers": workers, "persistent_workers": True} | FORK if workers else {}
        return dl.DataLoader(
            dataset, 2, sampler=[*range(len(dataset))] if listed else None, **options
        )

    for epoch in range(2):
        with loader() as first, loader() as second:
            for _ in range(epoch):
                list(first)
            batches = iter(first)
            list(itertools.islice(batches, 13))
            second.load_state_dict(through_json(first.state_dict()))
            if epoch:
                with pytest.raises(dl.CheckpointError, match="as with a cursor"):
                    list(second)
            else:
                assert flat(second) == flat(batches)


@pytest.mark.processes
@pytest.mark.filterwarnings("ignore::dataloader.WorkerRestartWarning")
@pytest.mark.parametrize("has_cursor", [False, True])
def test_a_dead_worker_is_replaced_unless_its_cursor_has_died_with_it(has_cursor, tmp_path):
    def read(self, index):
        if index == 13 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        self.reads += 1
        return self.reads - 1 if has_cursor else index

    loader = dl.DataLoader(Indexed(40, read, reads=0), 2, num_workers=1)
    if has_cursor:
        with pytest.raises(dl.WorkerError, match="cannot go on from where that was"):
            list(loader)
    else:
        assert flat(loader) == list(range(40))


@pytest.mark.parametrize("sampler", [None, list(range(64))[::-1]])
def test_persistent_workers_get_the_batches_that_they_have_cached(sampler):
    def read(self, index):
        if not (hit := index in self.cache):
            time.sleep(random.random() / 200), self.cache.add(index)
        return hit

    options = {"num_workers": 3, "persistent_workers": True, "sampler": sampler}
    assert two_epochs(Indexed(64, read, cache=set()), 2, **options) == [[False] * 64, [True] * 64]


def test_a_hook_that_raises_is_not_lost_in_the_trial():
    dataset = Indexed(4, lambda self, i: self.rng.random(), rng=random.Random(0))
    with pytest.raises(ZeroDivisionError, match="worker_init_fn"):
        list(dl.DataLoader(dataset, num_workers=1, worker_init_fn=lambda worker: 1 / worker))


def test_set_up_in_a_first_batch_is_found_although_its_generator_was_taken_for_noise():
    def read(self, index):
        if index % 10 == 2 and self.table is None:
            self.table = self.rng.random(1)
        return self.table[0] if index % 10 == 2 else None, self.rng.random()

    dataset = Indexed(40, read, table=None, rng=np.random.default_rng(0))
    assert len({table for table, _ in two_epochs(dataset, 10, num_workers=2)[0]}) == 1 + 1


def test_the_trial_does_not_move_a_cursor_in_anonymous_shared_memory():
    def read(self, _):
        self.cursor[0] += 1
        return self.cursor[0] + self.rng.random()

    with mmap.mmap(-1, 8) as cursor:
        dataset = Indexed(3, read, cursor=cursor, rng=random.Random(0))
        assert [int(x) for x in flat(dl.DataLoader(dataset, num_workers=1, **FORK))] == [1, 2, 3]


def test_a_dataset_that_remembers_bad_samples_keeps_its_noise():
    def read(self, index):
        noise = None if index in self.bad else self.rng.random()
        if index % 10 == 4:
            self.bad.add(index)
            return read(self, index + 1)
        return noise

    dataset = Indexed(60, read, bad={-1}, rng=random.Random(0))
    assert len(set(itertools.chain(*two_epochs(dataset, 2, num_workers=2)))) == 120
