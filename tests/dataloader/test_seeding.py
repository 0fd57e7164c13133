import functools
import gc
import logging
import random
import tempfile
import threading
import time
import weakref

import numpy as np
import pytest

import dataloader as dl
from dataloader.seeding.generators import narrow_seed
from dataloader.seeding.heap import scan_heap
from dataloader.seeding.seeds import epoch_step
from tests.helpers import assert_same, flat, run_python, write_script

KINDS = {
    "pcg": np.random.default_rng,
    "philox": lambda seed: np.random.Generator(np.random.Philox(seed)),
    "mt": lambda seed: np.random.Generator(np.random.MT19937(seed)),
    "legacy": np.random.RandomState,
    "legacy pcg": lambda seed: np.random.RandomState(np.random.PCG64(seed)),
    "python": random.Random,
}
GLOBALS = [make(1) for make in KINDS.values()]


class Slotted:
    __slots__ = ("rng",)

    def __init__(self, rng):
        self.rng = rng

    def __call__(self):
        return self.rng.random()


def draw_from(rng):
    return rng.random()


class Everywhere:
    """Each kind of generator in each place to hold one, and the global ones."""

    of_class = tuple(make(2) for make in KINDS.values())

    def __init__(self):
        seeds = iter(range(3, 1000))
        self.attributes = [make(next(seeds)) for make in KINDS.values()]
        self.draws = []
        for make in KINDS.values():
            a, b, c, d, e = (make(next(seeds)) for _ in range(5))
            closure = (lambda rng: lambda: rng.random())(a)
            self.draws += [closure, lambda rng=b: rng.random(), functools.partial(draw_from, c)]
            self.draws += [d.random, Slotted(e)]

    def __len__(self):
        return 6

    def __getitem__(self, index):
        held = [rng.random() for rng in (*self.attributes, *self.of_class, *GLOBALS)]
        children = [child.random() for child in self.attributes[0].spawn(2)]
        shared = [random.random(), np.random.random(), dl.sample_rng().random()]
        return np.array(held + children + shared + [draw() for draw in self.draws])


def epochs(dataset, count=2, batch_size=2, **options):
    with dl.DataLoader(dataset, batch_size, **options) as loader:
        return np.array([flat(loader) for _ in range(count)])


@pytest.mark.parametrize("persistent", [False, True])
def test_nothing_repeats_and_a_second_run_is_the_same(start_method, persistent):
    options = {"multiprocessing_context": start_method, "persistent_workers": persistent}
    values = epochs(Everywhere(), seed=1, shuffle=True, num_workers=2, **options)
    assert len(np.unique(values)) == values.size == 2 * 6 * 53
    assert_same(epochs(Everywhere(), seed=1, shuffle=True), values)


def test_the_seed_fixes_everything_for_any_number_of_workers():
    runs = [epochs(Everywhere(), seed=5, num_workers=n) for n in (0, 1, 8)]
    assert_same(runs[1:], runs[:2])
    assert not np.isin(epochs(Everywhere(), seed=6), runs[0]).any()


def test_without_a_seed_numpys_global_or_the_generator_decides():
    def run(seed, **options):
        np.random.seed(seed)
        return epochs(Everywhere(), shuffle=True, num_workers=1, **options).tolist()

    assert run(0) == run(0) != run(1)
    assert run(0, generator=np.random.default_rng(3)) == run(1, generator=np.random.default_rng(3))


class Noisy:
    def __init__(self, *rngs, length=8):
        self.rngs, self.length = rngs, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.array([rng.random() for rng in self.rngs])


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"seed": 0}, {"num_workers": "auto"}])
def test_the_callers_generators_are_untouched(options):
    def next_numbers(use_loader):
        dataset = Everywhere()
        random.seed(0), np.random.seed(0), np.random.randn(), dataset.attributes[3].randn()
        if use_loader:
            epochs(
                dataset,
                **({"generator": random.Random(0)} if "seed" not in options else {}),
                **options,
            )
        numbers = [random.random(), np.random.randn(), dataset.attributes[3].randn()]
        return [*numbers, dataset.attributes[0].spawn(1)[0].random(), *(d() for d in dataset.draws)]

    assert next_numbers(True) == next_numbers(False)


def test_without_workers_or_seed_nothing_is_reseeded():
    assert epochs(Noisy(random.Random(0)), 1).ravel().tolist()[0] == random.Random(0).random()


def test_twins_stay_twins_and_the_users_seed_matters(start_method):
    dataset = Noisy(*(np.random.default_rng(seed) for seed in (1, 1, 2)))
    values = epochs(dataset, num_workers=2, multiprocessing_context=start_method).reshape(-1, 3)
    assert (values[:, 0] == values[:, 1]).all() and len(np.unique(values)) == 32


def test_opting_out(start_method):
    options = {"num_workers": 2, "multiprocessing_context": start_method}
    dataset = Noisy(dl.keep_state(random.Random(0)), random.Random(1), length=2)
    (kept, reseeded), (other_kept, other_reseeded) = epochs(dataset, 1, 1, **options)[0]
    assert kept == other_kept == random.Random(0).random() and reseeded != other_reseeded
    assert len(np.unique(epochs(dataset, 1, 1, reseed=False, **options))) == 2


@pytest.mark.forks
def test_the_search_runs_no_user_code_and_survives_any_heap():
    def trip(*args):
        tripped.append(args[1:])
        raise RuntimeError

    class Meta(type):
        __getattr__ = __eq__ = __hash__ = __repr__ = trip

    class Hostile(metaclass=Meta):
        __getattribute__ = __len__ = __iter__ = __eq__ = __hash__ = __bool__ = __repr__ = trip
        __dict__ = __class__ = property(trip)

    class HostileDict(dict):
        items = values = __iter__ = __len__ = trip

    tripped, dataset = [], Noisy(np.random.default_rng(0))
    blank = np.random.RandomState.__new__(np.random.RandomState)
    dead = weakref.proxy(Noisy())
    dataset.junk = [dead, Hostile(), Hostile, HostileDict(a=1), blank, random.SystemRandom()]
    dataset.crowd = dataset.junk * 100
    gc.freeze()
    try:
        assert len(np.unique(epochs(dataset, num_workers=2))) == 16 and not tripped
    finally:
        gc.unfreeze()
        dataset.junk.clear(), dataset.crowd.clear()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_generator_that_only_the_heap_scan_finds(tmp_path, method):
    write_script(tmp_path, "import numpy\nrng = numpy.random.default_rng(0)", "noise.py")
    script = f"""
        import sys, noise, dataloader as dl
        def draw(_):
            return sys.modules["noise"].rng.random()
        if __name__ == "__main__":
            options = dict(num_workers=2, collate_fn=draw, multiprocessing_context={method!r})
            print(len(set(dl.DataLoader(range(6), **options))))
    """
    assert run_python(write_script(tmp_path, script)).stdout == "6\n"


@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_the_heap_scan_finds_generators_that_no_module_names(make, count):
    hidden = [make(seed) for seed in range(count)]
    assert set(map(id, hidden)) <= set(map(id, scan_heap([])))


def test_a_later_heap_scan_finds_what_is_new_and_keeps_no_dataset_alive():
    class Owned(random.Random):
        pass

    bits, owned = np.random.PCG64(0), Owned()
    scan_heap([])
    dead, owned = weakref.ref(owned), Owned()
    assert dead() is None and any(one is owned for one in scan_heap([]))
    wrapped = np.random.Generator(bits)
    assert any(one is wrapped for one in scan_heap([]))


@pytest.mark.linux
def test_a_new_loader_copies_no_pages_that_live_workers_share(tmp_path):
    script = """
        import threading, numpy as np, psutil, dataloader as dl
        locks = [make() for make in (threading.RLock, threading.Condition) * 100]
        records, stray = [{"id": [n]} for n in range(500_000)], [np.random.default_rng(0)]
        options = dict(num_workers=1, multiprocessing_context="fork", persistent_workers=True)
        list(first := dl.DataLoader(range(4), **options))
        before = psutil.Process().memory_full_info().uss
        list(dl.DataLoader(range(4), **options))
        print(psutil.Process().memory_full_info().uss - before)
    """
    assert int(run_python(write_script(tmp_path, script)).stdout) < 15e6  # of 150 MB


def test_the_heap_scan_does_not_disturb_a_thread_that_builds_a_tuple():
    def build():
        while not done.is_set():
            tuple(time.sleep(0) for _ in range(50))

    done, builder = threading.Event(), threading.Thread(target=build)
    builder.start()
    try:
        assert all(flat(dl.DataLoader([1], seed=0)) == [1] for _ in range(5)) and builder.is_alive()
    finally:
        done.set(), builder.join()


def test_thousands_of_generators():
    dataset = Noisy(*(np.random.default_rng(n) for n in range(2000)))
    values = epochs(dataset, seed=0, num_workers=2)
    assert len(np.unique(values)) == values.size
    assert_same(epochs(dataset, seed=0, num_workers=2), values)


def test_libraries_keep_their_own_generators_and_the_log_names_ours(caplog):
    dataset = Noisy(random.Random(0))
    dataset.names = tempfile._RandomNameSequence()
    next(dataset.names)
    with caplog.at_level(logging.INFO, "dataloader"):
        epochs(dataset, num_workers=1)
    assert caplog.messages == ["re-seeding 1 held generators: dataset.rngs[0]"]


def test_what_the_hook_seeds_or_makes_is_the_users():
    def hook(worker):
        dataset = dl.get_worker_info().dataset
        random.seed(worker), dataset.rngs[1].seed(worker)
        dataset.rngs += (random.Random(worker),)

    values = epochs(Noisy(random, random.Random()), 1, 1, num_workers=2, worker_init_fn=hook)[0]
    streams = [random.Random(0), random.Random(1)]
    assert values.tolist() == [[streams[n % 2].random()] * 3 for n in range(8)]


def test_generators_made_on_first_use_are_adopted():
    class Lazy(Noisy):
        def __getitem__(self, index):
            self.rngs = self.rngs or (np.random.default_rng(0), np.random.default_rng(0))
            return super().__getitem__(index)

    two, three = (epochs(Lazy(length=12), 1, 1, seed=0, num_workers=n)[0] for n in (2, 3))
    assert (two[:, 0] == two[:, 1]).all() and len(np.unique(two[2:])) == 10
    assert_same(two[3:], three[3:])


def test_sample_rng_follows_the_position_alone():
    class Twice(Noisy):
        def __getitem__(self, index):
            return np.array([dl.sample_rng().random(), dl.sample_rng().random()])

    values = epochs(Twice(), seed=0)
    assert len(np.unique(values)) == values.size
    assert_same(epochs(Twice(), batch_size=3, seed=0, num_workers=2, threads_per_worker=3), values)
    assert_same(epochs(Twice(), batch_size=5, seed=0, sampler=list(range(8))), values)


def test_32_bit_seeds_do_not_collide_within_a_run():
    steps = [epoch_step(epoch) ^ batch for epoch in range(100) for batch in range(4000)]
    assert len({narrow_seed(12345, step) for step in steps}) == len(steps)


def test_ranks_draw_different_augmentations():
    def rank(number):
        sampler = dl.DistributedSampler(range(6), 2, number)
        return epochs(Everywhere(), 1, sampler=sampler, seed=0)

    assert not np.isin(rank(0), rank(1)).any()


class PermuteThenSplit:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def order(self):
        return self.rng.permutation(160).tolist()

    def part(self):
        info = dl.get_worker_info()
        return info.id, info.num_workers

    def __iter__(self):
        for position, sample in enumerate(self.order()):
            start, step = self.part()
            if position % step == start:
                yield sample


class ShuffleChunksThenSplit(PermuteThenSplit):
    def order(self):
        for start in range(0, 160, 20):
            yield from (start + self.rng.permutation(20)).tolist()


class SplitByHook:
    __init__, order = PermuteThenSplit.__init__, PermuteThenSplit.order

    def __iter__(self):
        return iter(self.order()[self.start :: 2])

    def hook(self, worker):
        self.start = worker


@pytest.mark.parametrize("kind", [PermuteThenSplit, ShuffleChunksThenSplit, SplitByHook])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_stream_that_splits_itself_gives_each_sample_once(kind, persistent, start_method, caplog):
    stream = kind()
    options = {"worker_init_fn": getattr(stream, "hook", None), "persistent_workers": persistent}
    values = epochs(stream, 2, 8, num_workers=2, multiprocessing_context=start_method, **options)
    assert np.sort(values).tolist() == [list(range(160))] * 2
    assert len(caplog.messages) == 1 and "sample_rng()" in caplog.text


class Hidden:
    """Asks for worker info in a way that no search can see."""

    def __init__(self, draws_first):
        self.rng, self.draws_first = np.random.default_rng(0), draws_first

    def __iter__(self):
        order = self.rng.permutation(160) if self.draws_first else None
        worker = vars(dl)["get_worker" + "_info".lower()]().id
        return iter((self.rng.permutation(160) if order is None else order)[worker::2])


@pytest.mark.parametrize("draws_first", [False, True])
def test_a_stream_that_splits_itself_unseen_is_kept_in_step(draws_first):
    assert sorted(epochs(Hidden(draws_first), 1, num_workers=2)[0]) == list(range(160))


class Synthetic:
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        for _ in range(4):
            yield np.array([self.rng.random(), np.random.random(), dl.sample_rng().random()])


def test_any_other_stream_differs_by_worker_and_epoch_and_agrees_across_ranks(monkeypatch):
    values = epochs(Synthetic(), num_workers=2, seed=0)
    assert len(np.unique(values)) == values.size
    assert_same(epochs(Synthetic(), 1, seed=0), epochs(Synthetic(), 1, seed=0, num_workers=1))
    monkeypatch.setenv("WORLD_SIZE", "2")
    ranks = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        ranks.append(epochs(Synthetic(), rank + 1, num_workers=2, seed=0)[-1])
    assert (ranks[0][:, 0] == ranks[1][:, 0]).all() and (ranks[0][:, 1:] != ranks[1][:, 1:]).all()


class OrderOnFirstUse(Noisy):
    order = None

    def __getitem__(self, index):
        if self.order is None:
            self.order = self.rngs[0].permutation(len(self))
        return self.order[index]


def test_an_order_made_on_first_use_from_a_global_generator_raises_unless_switched_off():
    with pytest.raises(RuntimeError, match=r"dataset\.order.*keep_state.*reseed=False"):
        epochs(
            OrderOnFirstUse(np.random, length=160), num_workers=2, multiprocessing_context="fork"
        )
    options = {"num_workers": 2, "multiprocessing_context": "fork", "reseed": False}
    assert len(set(epochs(OrderOnFirstUse(np.random, length=160), 1, **options)[0])) < 160
    kept = OrderOnFirstUse(dl.keep_state(np.random.default_rng(0)), length=160)
    assert sorted(epochs(kept, 1, num_workers=2)[0]) == list(range(160))


class Curriculum:
    def __init__(self):
        self.epoch, self.order, self.hidden = 0, np.arange(4), Slotted(0)

    def set_epoch(self, epoch):
        self.epoch, self.hidden.rng = epoch, epoch
        self.order[:] = np.roll(self.order, 1)
        self.noise = np.random.default_rng(epoch)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.epoch, self.order[index], self.hidden.rng, self.noise.random()


@pytest.mark.parametrize("through_loader", [True, False])
def test_set_epoch_reaches_persistent_workers(start_method, through_loader):
    dataset = Curriculum()
    options = {"multiprocessing_context": start_method, "persistent_workers": True}
    with dl.DataLoader(dl.Subset(dataset, range(4)), None, num_workers=2, **options) as loader:
        for epoch in (3, 5, 9):
            (loader if through_loader else dataset).set_epoch(epoch)
            seen, order, hidden, noise = zip(*loader, strict=True)
            assert set(seen) == {epoch} and list(order) == dataset.order.tolist()
            assert len(set(noise)) == 4 and (set(hidden) == {epoch} or not through_loader)


def test_set_epoch_picks_an_epoch():
    values = epochs(Everywhere(), 3, seed=0, shuffle=True)
    loader = dl.DataLoader(Everywhere(), 2, True, seed=0)
    loader.set_epoch(1)
    assert [flat(loader), flat(loader)] == values[1:].tolist()


def test_an_order_made_on_first_use_is_also_checked_as_a_subset_and_on_resuming():
    class Picks(OrderOnFirstUse):
        def __getitem__(self, index):
            self.order = self.order or self.rngs[0].sample(range(200), len(self))
            return self.order[index]

    def make(workers):
        return dl.DataLoader(Picks(random, length=160), 8, num_workers=workers, seed=0)

    loader, resumed = make(0), make(0)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    for wrong in (resumed, make(2)):
        with pytest.raises(RuntimeError, match="keep_state"):
            list(wrong)


def test_set_epoch_in_the_parent_reaches_transforms_sets_and_kept_generators():
    class Scheduled(Noisy):
        def set_epoch(self, epoch):
            self.transform.rng, self.banned, self.weights[777] = epoch, {epoch}, epoch
            self.rngs[0].seed(epoch)

        def __getitem__(self, index):
            return self.transform.rng, *self.banned, self.weights.sum(), self.rngs[0].random()

    dataset = Scheduled(dl.keep_state(random.Random()), length=1)
    dataset.transform, dataset.weights = Slotted(0), np.zeros(5000)
    with dl.DataLoader(dataset, None, num_workers=1, persistent_workers=True) as loader:
        for epoch in (1, 2):
            dataset.set_epoch(epoch)
            assert list(loader) == [(epoch, epoch, epoch, random.Random(epoch).random())]
