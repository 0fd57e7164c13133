"""Hand-written streams: their generators, their iterators and their files."""

import functools
import itertools
import multiprocessing
import random
import time

import numpy as np
import pytest

import dataloader as dl
from dataloader.pipes import IterableWrapper
from tests.helpers import Indexed, Stream, flat
from tests.resuming import through_json

FORK = {"multiprocessing_context": "fork"}


def toss_for_each(self):
    return (n for n in range(100) if (self.rng.random() < 0.8) == self.training)


@pytest.mark.parametrize(
    ("wrap", "workers"), [(lambda s: s, 1), (IterableWrapper, 1), (IterableWrapper, 3)]
)
def test_a_split_by_a_held_generator_holds_in_every_epoch(wrap, workers, caplog):
    for training in (True, False):
        stream = Stream(toss_for_each, training=training, rng=random.Random(42))
        loader = dl.DataLoader(wrap(stream), 2, num_workers=workers)
        assert [sorted(flat(loader)) for _ in range(3)] == [list(stream)] * 3
    assert caplog.text.count("sample_rng()") == 2


PART = 0


def set_part(worker):
    global PART
    PART = worker


@pytest.mark.parametrize("batch_size", [1, 8])
def test_a_stream_that_a_hook_splits_stays_in_step_although_it_begins_alike(batch_size):
    def produce(self):
        return [-1, -2, *self.rng.permutation(80)[PART::2]]

    stream = Stream(produce, rng=np.random.default_rng(0))
    loader = dl.DataLoader(stream, batch_size, num_workers=2, worker_init_fn=set_part, **FORK)
    assert sorted(flat(loader)) == [-2, -2, -1, -1, *range(80)]


def pick(self):
    return (self.rng.randrange(10**9) for _ in range(40))


def picked(items):
    return [int(np.ravel(item)[0]) for item in items]


def pick_and_augment(self):
    return ((n, np.random.random()) for n in pick(self))


def pick_with_noise_on_it(self):
    return (np.full(20, n) + np.random.random(20) / 2 for n in pick(self))


def pick_and_stamp(self):
    return ((n, time.time()) for n in pick(self))


def pick_in_bulk(self):
    return self.rng.sample(range(10**9), 40)


def pick_and_log(self):
    self.worker = dl.get_worker_info().id
    return pick(self)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "produce",
    [pick, pick_and_augment, pick_with_noise_on_it, pick_and_stamp, pick_in_bulk, pick_and_log],
)
@pytest.mark.parametrize("hook", [None, lambda _: np.random.seed(dl.get_worker_info().seed % 99)])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_stream_that_only_samples_differs_in_each_worker(produce, hook, persistent):
    def make():
        options = {"worker_init_fn": hook, "persistent_workers": persistent, "num_workers": 3}
        return dl.DataLoader(Stream(produce, rng=random.Random(0)), None, seed=0, **options)

    with make() as loader, make() as resumed:
        batches = iter(loader)
        head = list(itertools.islice(batches, 7))
        resumed.load_state_dict(through_json(loader.state_dict()))
        rest = list(batches)
        assert picked(resumed) == picked(rest)
        picks = picked([*head, *rest, *loader])
    assert len(set(picks)) == 2 * 3 * 40


def test_only_the_generator_that_keeps_drawing_is_reseeded():
    def produce(self):
        training = self.splitter.sample(range(1000), 500)
        return (self.picker.choice(training) for _ in range(100))

    stream = Stream(produce, splitter=random.Random(0), picker=random.Random(1))
    picks = flat(dl.DataLoader(stream, num_workers=2))
    assert picks[::2] != picks[1::2] and set(picks) <= set(
        random.Random(0).sample(range(1000), 500)
    )


def test_a_stream_that_is_fed_by_a_queue_is_never_started_again():
    queue = multiprocessing.get_context("fork").SimpleQueue()
    for item in (*range(64), None, None):
        queue.put(item)

    def produce(self):
        return ((n, self.rng.random(), random.random()) for n in iter(queue.get, None))

    loader = dl.DataLoader(Stream(produce, rng=random.Random(0)), None, num_workers=2, **FORK)
    assert sorted(n for n, _, _ in loader) == list(range(64))


def test_a_reseeded_stream_that_splits_itself_after_all_is_refused():
    def produce(self):
        yield from pick(self)
        yield from self.rng.sample(range(50), 50)[dl.get_worker_info().id :: 2]

    with pytest.raises(RuntimeError, match=r"dataset\.rng.*keep_state"):
        list(dl.DataLoader(Stream(produce, rng=random.Random(0)), 4, num_workers=2))


class LazySplit:
    def __init__(self):
        self.rng = random.Random(0)

    @functools.cached_property
    def numbers(self):
        return self.rng.sample(range(100), 20)

    def __iter__(self):
        return iter(self.numbers)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("wrap", [lambda stream: stream, IterableWrapper])
@pytest.mark.parametrize("cut", [2, 99])
def test_a_split_from_the_first_epoch_is_made_again_on_resuming_a_later_one(options, wrap, cut):
    first, second = (dl.DataLoader(wrap(LazySplit()), 3, **options) for _ in range(2))
    with first, second:
        list(first)
        head = flat(itertools.islice(iter(first), cut))
        second.load_state_dict(through_json(first.state_dict()))
        assert (head + flat(second))[-20:] == LazySplit().numbers == flat(second)


class Rewinding:
    """Its own iterator, which starts again at `iter()` and after its end."""

    def __init__(self, wrap=int):
        self.wrap = wrap

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        self.at = (self.at + 1) % 11
        if not self.at:
            raise StopIteration
        return self.wrap(self.at - 1)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"dataset": Rewinding(), "batch_size": 2},
        {"dataset": dl.ChainDataset([Rewinding()]), "batch_size": 3},
        {"dataset": IterableWrapper(Rewinding()), "batch_size": 2},
        {"dataset": IterableWrapper([int]).flat_map(Rewinding), "batch_size": 2},
        {"dataset": range(10), "sampler": Rewinding(), "batch_size": 2},
        {"dataset": range(10), "batch_sampler": Rewinding(lambda n: [n])},
    ],
)
def test_iter_is_called_once_in_each_epoch(options, workers):
    loader = dl.DataLoader(num_workers=workers, **options)
    assert [flat(itertools.islice(loader, 30)) for _ in range(2)] == [list(range(10))] * 2


def test_a_replay_that_differs_in_one_sample_is_caught():
    def make(odd):
        return dl.DataLoader(
            Stream(lambda _: ((odd if n == 10 else n, n / 7) for n in range(40))), 4
        )

    first, second = make(10), make(39)
    list(itertools.islice(iter(first), 5))
    second.load_state_dict(through_json(first.state_dict()))
    with pytest.raises(dl.CheckpointError, match="other samples"):
        list(second)


ROW = 16_000


@pytest.fixture
def rows(tmp_path):
    np.arange(120).repeat(ROW // 8).tofile(tmp_path / "rows")
    return tmp_path / "rows"


def read_row(self, index=None):
    if index is not None:
        self.file.seek(index * ROW), time.sleep(0.0005)
    return int.from_bytes(data[:8], "little") if (data := self.file.read(ROW)) else None


def read_on(self):
    return iter(functools.partial(read_row, self), None)


def my_share(items):
    return itertools.islice(items, vars(dl)["get_worker" + "_info"]().id, None, 3)


@pytest.mark.parametrize("mode", ["rb", "r+b", "a+b"])
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(Indexed, 120, read_row),
        functools.partial(Stream, lambda self: (read_row(self, n) for n in my_share(range(120)))),
        functools.partial(Stream, lambda self: my_share(read_on(self))),
    ],
)
def test_an_open_file_reads_right_in_every_worker(rows, mode, make):
    with rows.open(mode) as file:
        file.seek(0)
        loader = dl.DataLoader(make(file=file), 4, num_workers=3, **FORK)
        assert sorted(flat(loader)) == sorted(flat(loader)) == list(range(120))


@pytest.mark.parametrize("hook", [None, np.random.seed])
def test_workers_may_share_a_files_offset_to_share_out_its_records(rows, hook):
    with rows.open("rb", buffering=0) as file:
        loader = dl.DataLoader(
            Stream(read_on, file=file), 4, num_workers=3, worker_init_fn=hook, **FORK
        )
        assert sorted(flat(loader)) == list(range(120))


def test_workers_that_only_write_to_a_file_do_not_overwrite_one_another(tmp_path):
    with (tmp_path / "log").open("w+") as log:
        dataset = Indexed(
            60, lambda self, i: (self.log.write(f"{i}\n") and self.log.flush()) or i, log=log
        )
        list(dl.DataLoader(dataset, 2, num_workers=3, **FORK))
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(60))


def test_a_stream_that_samples_only_after_a_header_differs_in_each_worker():
    stream = Stream(lambda self: itertools.chain([-1], pick(self)), rng=random.Random(0))
    assert len(set(dl.DataLoader(stream, None, num_workers=2))) == 81


def test_a_generator_that_splits_and_then_picks_keeps_its_split():
    def produce(self):
        training = self.rng.permutation(1000)[:500]
        return (self.rng.choice(training) for _ in range(100))

    loader = dl.DataLoader(Stream(produce, rng=np.random.default_rng(0)), num_workers=2)
    first, second = flat(loader), flat(loader)
    assert first[::2] != first[1::2] and first != second
    assert {*first, *second} <= set(np.random.default_rng(0).permutation(1000)[:500])
