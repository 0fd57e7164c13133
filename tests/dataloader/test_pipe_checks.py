"""What a pipe checks while it runs, and code in it that draws where no search can see."""

import dataclasses
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import dataloader as dl
from dataloader.pipes import IterableWrapper
from tests.helpers import Stream, flat
from tests.resuming import check_resuming


def load(pipe, workers=2, **options):
    return list(dl.DataLoader(pipe, None, num_workers=workers, **options))


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    number: int


class Plain:
    def __init__(self, number):
        self.names = {"a", f"{number}"}


def unseeded_order(length=100):
    return np.random.default_rng().permutation(length).tolist()


@pytest.mark.parametrize(
    "wrap", [Record, Plain, lambda n: Path(str(n)), lambda n: {"a": {"b": [[0] * 99 + [n]]}}]
)
def test_workers_that_disagree_are_caught_whatever_the_items(wrap):
    assert len(load(IterableWrapper(Stream(lambda _: map(wrap, range(100)))))) == 100
    with pytest.raises(RuntimeError, match="different items"):
        load(IterableWrapper(Stream(lambda _: map(wrap, unseeded_order()))))


@pytest.mark.parametrize(
    "pipe",
    [
        IterableWrapper(Stream(lambda _: enumerate(unseeded_order()))),
        IterableWrapper(Stream(lambda _: [*range(70), *unseeded_order(20), *range(38)])),
        IterableWrapper(range(99)).filter(lambda _: os.urandom(1) < b"\x80").sharding_filter(),
        IterableWrapper([99]).flat_map(unseeded_order).sharding_filter(),
    ],
)
def test_workers_that_disagree_anywhere_before_the_split_are_caught(pipe):
    with pytest.raises(RuntimeError, match="different items"):
        load(pipe)


def test_a_list_that_the_hook_cuts_up_is_not_split_again_in_silence():
    def hook(worker):
        source.iterable = source.iterable[worker::2]

    with pytest.raises(RuntimeError, match="splits_itself"):
        load(source := IterableWrapper(list(range(10))), worker_init_fn=hook)


def test_noise_from_the_system_is_no_disagreement():
    noisy = Stream(
        lambda _: (
            (n, np.random.default_rng().random(3), os.getpid(), time.time_ns()) for n in range(50)
        )
    )
    assert sorted(n for n, *_ in load(IterableWrapper(noisy))) == list(range(50))


def names_it(self):
    return unseeded_order() if self else dl.get_worker_info()


def asks_in_vain(self):
    self.worker = dl.get_worker_info().id
    return range(100)


@pytest.mark.parametrize("produce", [names_it, asks_in_vain])
def test_a_source_that_only_seems_to_split_itself_is_refused(produce):
    with pytest.raises(RuntimeError, match="splits_itself to False"):
        load(IterableWrapper(Stream(produce)))


def test_a_source_that_splits_itself_has_to_say_that_it_splits_by_rank(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    stream = Stream(lambda _: range(2 + dl.get_worker_info().id, 8, 4))
    with pytest.raises(ValueError, match="not be split among ranks"):
        load(IterableWrapper(stream))
    assert load(IterableWrapper(stream, splits_itself=True)) == [2, 3, 6, 7]


def hidden_draw():
    return vars(sys.modules["rand" + "om"[:]])["rand" + "om"[:]]()


def thin_out_late(number):
    return number < 150 or hidden_draw() < 0.5


def shuffle_late(some):
    return sorted(some, key=lambda _: hidden_draw()) if some[0] >= 90 else some


def read_with_late_shuffle(_):
    yield from range(150)
    yield from shuffle_late(list(range(150, 200)))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "pipe",
    [
        IterableWrapper(range(200)).filter(thin_out_late).sharding_filter(),
        IterableWrapper(range(200)).batch(5).map(shuffle_late).unbatch().shuffle(buffer_size=9),
        IterableWrapper([0]).flat_map(read_with_late_shuffle).sharding_filter(),
    ],
)
def test_a_step_that_draws_late_and_unseen_agrees_and_resumes(pipe):
    alone = sorted(load(pipe, 0, seed=0))
    assert sorted(load(pipe, 3, seed=0)) == alone == sorted(set(alone)) and len(alone) > 160
    for workers in (0, 2):
        options = {"num_workers": workers, "seed": 0}
        check_resuming(lambda options=options: dl.DataLoader(pipe, 23, **options), epochs=1)


def test_a_source_whose_generator_only_shuffles_has_a_new_order_in_each_epoch():
    source = Stream(lambda self: self.rng.sample(range(50), 50), rng=random.Random(0))
    for workers in (0, 2):
        loader = dl.DataLoader(IterableWrapper(source), 5, num_workers=workers)
        first, second = flat(loader), flat(loader)
        assert first != second and sorted(first) == sorted(second) == list(range(50))


def test_noise_without_workers_or_seed_differs_from_batch_to_batch():
    assert len(set(load(IterableWrapper(range(9)).map(lambda _: random.random()), 0))) == 9


@pytest.mark.parametrize("workers", [0, 2])
def test_no_step_reads_past_a_reused_buffer(workers):
    def reuse(_):
        buffer = np.zeros(2, int)
        for buffer[:] in range(6):
            random.random()
            yield buffer

    for pipe in (IterableWrapper([0]).flat_map(reuse), IterableWrapper(Stream(reuse))):
        assert load(pipe.map(lambda buffer: int(buffer[0])), workers) == list(range(6))
    (row,) = load(IterableWrapper([0]).flat_map(reuse).pack(12), workers)
    assert row["tokens"].tolist() == np.arange(6).repeat(2).tolist()


def test_a_source_that_cannot_start_afresh_is_not_read_again_for_a_late_draw():
    class Cursor(Stream):
        def __len__(self):
            return 200

    source = Cursor(lambda self: self.rest, rest=iter(range(200)))
    pipe = IterableWrapper(source).map(lambda n: thin_out_late(n) * 0 + n).shuffle(buffer_size=190)
    assert sorted(load(pipe, 0)) == list(range(200))


@pytest.mark.parametrize("workers", [0, 2])
def test_two_sources_that_split_one_pool_by_label_agree_in_every_epoch(workers):
    def produce(self):
        for label in range(2):
            yield from ((n + label / 2, label) for n in self.rng.permutation(50)[self.part])

    parts = [Stream(produce, part=p, rng=np.random.default_rng(0)) for p in np.s_[:40, 40:]]
    loaders = [dl.DataLoader(IterableWrapper(part), None, num_workers=workers) for part in parts]
    for _ in range(3):
        assert len({*loaders[0], *loaders[1]}) == 100


class InPart:
    def __init__(self, training):
        self.training, self.rng, self.validation = training, np.random.default_rng(0), None

    def __call__(self, number):
        self.validation = self.validation or set(self.rng.permutation(100)[:20].tolist())
        return (number in self.validation) != self.training


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 0, "seed": 1}, {"workers": 2}])
@pytest.mark.parametrize("training", [False, True])
def test_a_function_makes_its_split_as_in_a_plain_loop(options, training):
    got = load(IterableWrapper(range(100)).filter(InPart(training)), **options)
    assert sorted(got) == list(filter(InPart(training), range(100)))
