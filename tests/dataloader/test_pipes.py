import collections
import pickle
import random

import numpy as np
import pytest

import dataloader as dl
from dataloader.inspection.reach import walk_from
from dataloader.pipes import IterableWrapper, IterDataPipe, Shuffler
from dataloader.pipes.pipe import ShardingFilter, Taker
from tests.resuming import check_resuming, through_json


@pytest.fixture
def loader_class():
    """The integration tests run this module again with the drop-in."""
    return dl.DataLoader


def load(pipe, workers=2, cls=dl.DataLoader, **options):
    return list(cls(pipe, None, num_workers=workers, **options))


class Counting(IterDataPipe):
    resets = 0

    def reset(self):
        self.resets, self.at = self.resets + 1, 0

    def __iter__(self):
        while self.at < 5:
            self.at += 1
            yield self.at


class Sorting(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from sorted(self.source)


class Doubling(Sorting):
    def __iter__(self):
        for item in self.source:
            yield from (item, item)


def round_trip(pipe):
    return pickle.loads(pickle.dumps(pipe))


def test_life_cycle():
    pipe = Counting()
    assert round_trip(pipe).phase == pipe.phase == "not started"
    older = iter(pipe)
    assert (pipe.phase, pipe.resets, next(older)) == ("iterating", 1, 1)
    newer = iter(pipe)
    assert (pipe.phase, pipe.resets, next(newer), next(newer)) == ("iterating", 2, 1, 2)
    with pytest.raises(RuntimeError, match="stale"):
        next(older)
    restored = round_trip(pipe)
    assert restored.phase == "restored"
    with pytest.raises(pickle.PicklingError, match="restored pipe"):
        pickle.dumps(restored)
    rest = iter(restored)
    assert (restored.phase, restored.resets, list(rest)) == ("iterating", 2, [3, 4, 5])
    assert list(newer) == [3, 4, 5] and pipe.phase == restored.phase == "not started"
    assert list(restored) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("workers", [0, 2])
def test_life_cycle_in_a_loader(loader_class, workers):
    pipe = Counting().map(lambda n: n * 10)
    peek = iter(pipe)
    next(peek)
    assert load(pipe, workers, loader_class) == [10, 20, 30, 40, 50]
    restored = round_trip(pipe)
    loader = loader_class(restored, None, num_workers=workers)
    assert list(loader) == [20, 30, 40, 50] == list(peek) and len(list(loader)) == 5


def test_lambdas_and_peeked_pipes_run_under_spawn():
    pipe = IterableWrapper(range(6)).map(lambda n: n + 1)
    peek = iter(pipe)
    next(peek)
    assert load(pipe, multiprocessing_context="spawn") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("workers", [0, 2])
def test_shuffle_rules(loader_class, workers):
    data = list(range(60))

    def in_order(pipe, shuffle):
        items = load(pipe, workers, loader_class, shuffle=shuffle)
        assert sorted(items) == data
        return items == data

    on, off = IterableWrapper(data).shuffle(), IterableWrapper(data).shuffle().set_shuffle(False)
    assert [in_order(on, shuffle) for shuffle in (True, None, False)] == [False, False, True]
    assert [in_order(off, shuffle) for shuffle in (True, None, False)] == [False, True, True]
    assert in_order(Sorting(off), True) and not in_order(IterableWrapper(data), True)
    assert isinstance(on, Shuffler) and list(on) != data == list(off)


def spread(item):
    return [item * 10 + n for n in dl.sample_rng().permutation(item % 4).tolist()]


def spread_by_global(item):
    """It draws between its items, and only for some."""
    rest = [item * 10 + n for n in range(item % 4)]
    while rest:
        yield rest.pop(np.random.randint(len(rest)) if len(rest) > 1 else 0)


def ordered_pipe(rng):
    """A pipe of ints, and its items in their order."""
    items = rng.sample(range(100), rng.randrange(12))
    pipe = IterableWrapper(items)
    if rng.random() < 0.5:
        pipe = pipe.flat_map(lambda n: [n] * (n % 3))
        items = [n for n in items for _ in range(n % 3)]
    return (pipe.sharding_filter() if rng.random() < 0.3 else pipe), items


def random_pipe(rng, depth):
    """A pipe of ints, and its items in some order."""
    if not depth and rng.random() < 0.3:
        (pipe, items), count = ordered_pipe(rng), rng.randrange(9)
        return pipe.take(count), items[:count]
    if not depth:
        items = rng.sample(range(100), rng.randrange(7))
        return IterableWrapper(rng.choice([list, collections.deque, dict.fromkeys])(items)), items
    pipe, items = random_pipe(rng, depth - 1)
    other, others = random_pipe(rng, rng.randrange(depth))
    spreads = [item * 10 + n for item in items for n in range(item % 4)]
    sevens = pipe.map(lambda n: [n + 1] * (n % 7))
    packed = (
        sevens.pack(*rng.choice([(6,), (4,)]), overflow="split")
        if rng.random() < 0.5
        else sevens.pack(6)
    )
    is_split = any(isinstance(step, ShardingFilter) for step in pipe.walk())
    return rng.choice(
        [
            (pipe.flat_map(spread_by_global), spreads),
            (pipe.batch(3).map(lambda some: random.sample(some, len(some))).unbatch(), items),
            (pipe if is_split else pipe.sharding_filter(), items),
            (pipe.map(lambda n: n + 1), [n + 1 for n in items]),
            (pipe.filter(lambda n: n % 3), [n for n in items if n % 3]),
            (pipe.flat_map(spread), spreads),
            (pipe.shuffle(buffer_size=rng.choice([1, 3, 50])), items),
            (pipe.batch(2).shuffle(buffer_size=2).unbatch(), items),
            (
                pipe.bucket(9, buffer_size=5, length=lambda n: n % 5)
                .shuffle(buffer_size=2)
                .unbatch(),
                items,
            ),
            (
                packed.shuffle(buffer_size=2)
                .flat_map(lambda row: row["tokens"].tolist())
                .filter(bool),
                [n + 1 for n in items for _ in range(n % 7)],
            ),
            (pipe.concat(other), items + others),
            (pipe.mix(other, weights=[1, 2]), items + others),
            (
                pipe.zip(IterableWrapper(range(999))).shuffle(buffer_size=2).map(lambda p: p[0]),
                items,
            ),
            (pipe.repeat(2), items * 2),
            (pipe.take(len(items) + 1), items),
            (Doubling(pipe), items * 2),
        ]
    )


SEEDS = range(60)


def test_random_pipes_cut_with_take_choose_their_split_and_draw_from_global_generators():
    steps = []
    for rng in map(random.Random, SEEDS):
        steps += random_pipe(rng, rng.randrange(1, 5))[0].walk()
    assert any(isinstance(step, Taker) and step.count < len(list(step.source)) for step in steps)
    assert any(isinstance(step, ShardingFilter) for step in steps)
    assert any(getattr(step, "fn", None) is spread_by_global for step in steps)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
def test_random_pipes_give_each_item_once_and_resume_at_every_cut(seed):
    rng = random.Random(seed)
    pipe, items = random_pipe(rng, rng.randrange(1, 5))
    for workers in (0, 2, 3):
        assert sorted(load(pipe, workers)) == sorted(items)
    size, workers = max(len(items) // 4, 1), rng.choice([0, 0, 0, 2, 3])
    check_resuming(lambda: dl.DataLoader(pipe, size, num_workers=workers), epochs=2)
    if "random" in walk_from({"pipe": pipe}).names:
        return  # outside a loader, nothing makes a global generator repeat
    for cut in range(0, len(items), size):
        iterator = iter(pipe)
        head = [next(iterator) for _ in range(cut)]
        restored = round_trip(pipe)
        assert list(restored) == (rest := list(iterator)) and sorted(head + rest) == sorted(items)


def opener(log):
    def read(shard):
        with log.open("a") as file:
            print(shard, file=file)
        return [(shard, line) for line in range(10)]

    return read


def test_each_shard_is_opened_once_and_resuming_opens_only_those_still_needed(tmp_path):
    log = tmp_path / "log"
    pipe = IterableWrapper(range(40)).shuffle().flat_map(opener(log)).shuffle(buffer_size=15)
    loader = dl.DataLoader(pipe, None, num_workers=2)
    batches = iter(loader)
    for _ in range(200):
        next(batches)
    state = through_json(loader.state_dict())
    rest = list(batches)
    assert sorted(map(int, log.read_text().split())) == list(range(40))
    log.unlink()
    loader.load_state_dict(state)
    assert list(loader) == rest
    assert set(map(int, log.read_text().split())) == {shard for shard, _ in rest}


class Permuting(IterDataPipe):
    def __init__(self, rng):
        self.rng = rng

    def __iter__(self):
        for start in (0, 20):
            yield from (start + (self.rng or np.random).permutation(20)).tolist()


@pytest.mark.parametrize("held", [True, False])
def test_whatever_decides_before_the_split_agrees_in_all_workers(held):
    source = Permuting(np.random.default_rng(0) if held else None)
    noisy = source.map(lambda n: n + (source.rng or np.random).random())
    loader = dl.DataLoader(noisy, None, num_workers=3)
    first, second = np.array(list(loader)), np.array(list(loader))
    assert sorted(first // 1) == list(range(40)) and len({*first % 1, *second % 1}) == 80
    assert (first // 1 != second // 1).any()
    late = IterableWrapper(range(40)).shuffle().sharding_filter()
    assert sorted(load(late, 3)) == list(range(40))
    check_resuming(lambda: dl.DataLoader(source.repeat(2).shuffle(buffer_size=5), 20), epochs=2)


class SplitsItself:
    def __iter__(self):
        info = dl.get_worker_info()
        return iter(range(info.id, 10, info.num_workers))


def test_a_source_that_splits_itself_is_not_split_again():
    pipe = IterableWrapper(SplitsItself()).concat(IterableWrapper([10, 11]))
    assert sorted(load(pipe)) == list(range(12))
    with pytest.raises(ValueError, match="split already"):
        load(pipe.sharding_filter())


def test_take_gives_n_in_all():
    uneven = IterableWrapper([[0] * 50, [1]]).unbatch()
    for pipe in (
        uneven,
        uneven.map(str),
        uneven.repeat(),
        uneven.sharding_filter().filter(np.isfinite),
    ):
        assert len(load(pipe.take(21))) == 21


def test_ranks_get_their_own_items_and_can_end_on_the_same_step(monkeypatch):
    def per_rank(pipe):
        results = []
        for rank in range(3):
            monkeypatch.setenv("RANK", str(rank))
            results.append(load(pipe))
        return results

    monkeypatch.setenv("WORLD_SIZE", "3")
    source = IterableWrapper(range(20))
    for pipe in (source, source.shuffle().sharding_filter()):
        assert sorted(n for part in per_rank(pipe) for n in part) == list(range(20))
    assert per_rank(source.sharding_filter(ranks=False)) == [list(range(20))] * 3
    assert list(map(len, per_rank(source.repeat().batch(2).take(3 * 11)))) == [11] * 3


def test_too_few_source_items_are_mentioned_once(caplog):
    loader = dl.DataLoader(IterableWrapper([1]), None, num_workers=3)
    assert list(loader) == list(loader) == [1]
    assert len(caplog.messages) == 1 and "fewer items" in caplog.text


def test_pack_rows():
    def rows(**options):
        pipe = IterableWrapper([[1, 2], [], [3, 4, 5], [6]]).pack(4, pad_value=9, **options)
        return [
            [row[key].tolist() for key in ("tokens", "segment_ids", "positions")] for row in pipe
        ]

    assert rows() == [
        [[1, 2, 9, 9], [1, 1, 0, 0], [0, 1, 0, 0]],
        [[3, 4, 5, 6], [1, 1, 1, 2], [0, 1, 2, 0]],
    ]
    assert rows(overflow="split") == [
        [[1, 2, 3, 4], [1, 1, 2, 2], [0, 1, 0, 1]],
        [[5, 6, 9, 9], [1, 2, 0, 0], [0, 0, 0, 0]],
    ]
    with pytest.raises(ValueError, match=r'sequence of 3 tokens.*overflow="split"'):
        list(IterableWrapper([[1, 2, 3]]).pack(2))
    with pytest.raises(ValueError, match=r"not str\. Tokenise"):
        list(IterableWrapper(["text"]).pack(2))


def test_bucket_keeps_its_budget_and_mix_its_weights():
    texts = ["x" * n for n in np.random.default_rng(0).integers(1, 40, 500)]
    batches = list(IterableWrapper(texts).bucket(100))
    padded = [len(batch) * max(map(len, batch)) for batch in batches]
    assert max(padded) <= 100 and sum(padded) < 1.05 * sum(map(len, texts))
    with pytest.raises(ValueError, match="length 39"):
        list(IterableWrapper(texts).bucket(20))
    ones, zeros = (IterableWrapper([n]).repeat() for n in (1, 0))
    assert 680 < sum(load(ones.mix(zeros, weights=[3, 1]).take(1000), 0, seed=0)) < 820


def invert(n):
    return 6 // n


@pytest.mark.parametrize("workers", [0, 2])
def test_errors_name_the_step_and_map_can_be_skipped(workers):
    source = IterableWrapper([1, 0, 2])
    for name in ("map", "filter", "flat_map"):
        with pytest.raises(ZeroDivisionError, match=rf"step {name}\(invert\)"):
            load(getattr(IterableWrapper([0]), name)(invert), workers)
    loader = dl.DataLoader(
        source.map(invert), None, num_workers=workers, skip_errors=ArithmeticError
    )
    assert list(loader) == [6, 3] and loader.stats().skipped == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_a_one_shot_source_raises_on_its_second_epoch(workers):
    loader = dl.DataLoader(IterableWrapper(iter(range(4))).map(abs), None, num_workers=workers)
    assert list(loader) == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="read only once"):
        list(loader)


class ShufflesLate(IterDataPipe):
    def __iter__(self):
        yield 0
        yield from random.sample(range(1, 60), 59)


def shuffled_lines(shard):
    yield shard * 10
    yield from random.sample(range(shard * 10 + 1, shard * 10 + 10), 9)


@pytest.mark.sweep
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "pipe",
    [
        ShufflesLate(),
        IterableWrapper(range(6)).flat_map(shuffled_lines),
        IterableWrapper(range(6)).map(lambda n: list(shuffled_lines(n))).unbatch(),
        IterableWrapper(range(60)).map(lambda n: n + random.random()).take(60),
    ],
)
def test_steps_may_draw_from_global_generators(pipe, workers):
    noisy = pipe.shuffle(buffer_size=7).map(lambda n: np.array([n // 1, np.random.random()]))
    run = check_resuming(lambda: dl.DataLoader(noisy, 12, num_workers=workers, seed=0), epochs=1)
    items, noise = np.concatenate([batch for _, batch in run]).T
    assert sorted(items) == list(range(60)) and len(set(noise)) == 60
    random.seed(0)
    load(pipe, 0)
    assert random.random() == random.Random(0).random()


def test_sources_that_differ_between_workers_are_caught():
    class Unseeded(IterDataPipe):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(99))

    with pytest.raises(RuntimeError, match="workers read different items"):
        load(Unseeded())
    with pytest.raises(TypeError, match="sorted"):
        IterableWrapper({"a", "b"})
    with pytest.raises(TypeError, match="letter by letter"):
        IterableWrapper("shards")


def test_joined_pipes_stay_sharded_and_aligned():
    one = IterableWrapper(range(9))
    assert sorted(load(one + one)) == sorted([*range(9)] * 2)
    assert load(one.sharding_filter().zip(one)) == [(n, n) for n in range(9)]
    with pytest.raises(TypeError, match=r"pipe\.concat"):
        load(dl.ChainDataset([one]))
    with pytest.raises(ValueError, match="zip would pair the wrong items"):
        load(one.zip(IterableWrapper(SplitsItself())))


@pytest.mark.parametrize(
    "other", [*map(IterableWrapper, (range(8), range(9)[::-1])), IterableWrapper(range(9)).map(abs)]
)
def test_another_pipes_state_is_refused(other):
    loader = dl.DataLoader(IterableWrapper(range(9)))
    next(iter(loader))
    with pytest.raises(dl.CheckpointError, match="pipe '9 items"):
        dl.DataLoader(other).load_state_dict(loader.state_dict())


def test_a_subclass_may_have_a_label_and_a_restart_of_its_own():
    class Labelled(Doubling):
        label = "train"

        def restart(self):
            raise AssertionError

    assert list(Labelled(IterableWrapper([1])).repeat(2)) == [1] * 4
    pipe = Labelled(IterableWrapper(range(9)).sharding_filter())
    next(iter(loader := dl.DataLoader(pipe)))
    with pytest.raises(dl.CheckpointError, match="the step Labelled"):
        dl.DataLoader(pipe, num_workers=2).load_state_dict(loader.state_dict())
