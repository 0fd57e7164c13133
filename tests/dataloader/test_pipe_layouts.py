"""Pipes on many workers and ranks: even shares, and resuming on another layout."""

import collections
import itertools
import json
import os
import random
from unittest import mock

import numpy as np
import pytest

import dataloader as dl
from dataloader.pipes import IterableWrapper
from tests.dataloader import released
from tests.dataloader.test_pipes import Doubling, SplitsItself, random_pipe
from tests.dataloader.test_released import SAVED
from tests.helpers import Stream
from tests.resuming import through_json


def as_rank(rank, ranks):
    return mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(ranks))


def run(pipe, ranks=1, workers=0, states=None, steps=None, size=1, **options):
    """What each rank gets in `steps` batches, and the states after those."""
    parts, saved = [], []
    for rank in range(ranks):
        dataset = pipe(rank) if callable(pipe) else pipe
        count = workers[rank] if isinstance(workers, list) else workers
        make = {"num_workers": count, "collate_fn": list} | options
        with as_rank(rank, ranks), dl.DataLoader(dataset, size, **make) as loader:
            if states:
                loader.load_state_dict(states)
            loader.set_epoch(0)
            limit = steps[rank] if isinstance(steps, list) else steps
            batches = () if limit == 0 else itertools.islice(loader, limit)
            parts.append([item for batch in batches for item in batch])
            saved.append(through_json(loader.state_dict()))
    return parts, saved


def through_layouts(pipe, layouts, **options):
    """Each layout is (ranks, workers, steps, batch size). The last has to run to the end."""
    got, states = [], None
    for ranks, workers, steps, size in layouts:
        parts, states = run(pipe, ranks, workers, states, steps, size, **options)
        got += itertools.chain(*parts)
    return got


def documents(shard):
    name, count = shard
    return (name * 100_000 + n for n in range(count))


def shuffled_documents(shard):
    return random.sample(list(documents(shard)), shard[1])


def corpus(counts, first=0, read=documents, sized=True):
    shards = list(enumerate(counts, first))
    source = IterableWrapper(shards, size=(lambda shard: shard[1]) if sized else None)
    return source.flat_map(read)


def all_documents(counts, first=0):
    return [n for shard in enumerate(counts, first) for n in documents(shard)]


def random_corpus(rng):
    counts = [int(rng.paretovariate(1) * 3) % 60 for _ in range(rng.randrange(1, 9))]
    source = IterableWrapper(list(enumerate(counts)), size=rng.choice([None, lambda s: s[1]]))
    source = rng.choice([source, source.shuffle(), source.shuffle().sharding_filter()])
    times = rng.choice([1, 1, 3])
    read, early = rng.choice([documents, shuffled_documents]), rng.random() < 0.5
    pipe = source.repeat(times).flat_map(read) if early else source.flat_map(read).repeat(times)
    pipe = pipe.shuffle(buffer_size=7).batch(20).map(list).unbatch().shuffle(buffer_size=9)
    return pipe, all_documents(counts) * times


def random_layouts(rng, length):
    layouts = []
    for _ in range(rng.randrange(2, 5)):
        ranks, size = rng.randrange(1, 4), rng.randrange(1, 4)
        workers = [rng.choice([0, 0, 0, 2, 3]) for _ in range(ranks)]
        steps = [rng.randrange(length // (2 * ranks * size) + 2) for _ in range(ranks)]
        layouts.append((ranks, workers, steps, size))
    return [*layouts[:-1], (*layouts[-1][:2], None, 2)]


@pytest.mark.sweep
@pytest.mark.parametrize("seed", [*range(58), 114, 123])
def test_random_pipes_give_each_item_once_through_random_layouts(seed):
    rng = random.Random(seed)
    pipe, items = random_corpus(rng) if seed % 2 else random_pipe(rng, rng.randrange(1, 5))
    if seed % 4 == 1:
        other, others = random_pipe(rng, 2)
        pipe, items = pipe.mix(other), items + others
    layouts = random_layouts(rng, len(items))
    try:
        got = through_layouts(pipe, layouts, seed=rng.choice([None, 0]))
    except dl.CheckpointError as error:  # a step of the user's own, after the split
        assert "the step Doubling picks its own part" in str(error)
    else:
        assert sorted(got) == sorted(items)


@pytest.mark.parametrize("seed", range(6))
def test_with_true_sizes_and_ten_shards_for_each_worker_ranks_are_within_2_percent(seed):
    rng = np.random.default_rng(seed)
    counts = (rng.lognormal(0, 0.8, 60) * 150).astype(int).tolist()
    pipe = corpus(counts).shuffle(buffer_size=50)
    before, states = run(pipe, 2, 0, steps=12, size=100)
    for parts in (run(pipe, 3, 2, size=100)[0], run(pipe, 3, 2, states, size=100)[0]):
        assert max(map(len, parts)) <= 1.02 * min(map(len, parts))
    assert sorted(itertools.chain(*before, *parts)) == all_documents(counts)


def test_a_ranks_share_does_not_depend_on_any_number_of_workers():
    for pipe in (corpus([9, 1, 4, 4, 2]).repeat(3), corpus([2] * 5, sized=False).repeat(3)):
        shares = [list(map(sorted, run(pipe, 2, workers)[0])) for workers in ([0, 3], [2, 0])]
        assert shares[0] == shares[1]


@pytest.mark.parametrize("shards", [200, 1100, 2000])
def test_ranks_with_different_numbers_of_workers_agree_on_what_is_left(shards):
    layouts = [(3, 0, 2, 3), (2, [0, 3], None, 500)]
    got = through_layouts(corpus([2] * shards, sized=False), layouts)
    assert sorted(got) == all_documents([2] * shards)


def share_of_second(items):
    return sum(item >= 100 * 100_000 for item in items) / len(items)


@pytest.mark.parametrize("sized", [False, True])
def test_mix_keeps_its_weights_on_every_rank_also_on_a_new_layout(sized):
    many, few = corpus([50] * 20, sized=sized), corpus([900, 30], 100, sized=sized)
    pipe = many.repeat().mix(few.repeat(), weights=[1, 3]).take(7200)
    before, states = run(pipe, 6, 0, steps=6, size=100, seed=0)
    after, _ = run(pipe, 3, 2, states, size=100, seed=0)
    assert list(map(len, after)) == [1200] * 3
    assert all(0.69 < share_of_second(part) < 0.81 for part in before + after)


@pytest.mark.parametrize("source", [list, lambda shards: Stream(lambda _: shards)])
def test_repeat_shows_all_documents_equally_often(source):
    pipe = IterableWrapper(source([(n, 20) for n in range(5)])).flat_map(documents).repeat()
    seen = collections.Counter(itertools.chain(*run(pipe.take(600), 3, 2, size=10)[0]))
    assert len(seen) == 100 and set(seen.values()) == {6}


@pytest.mark.parametrize("sized", [False, True])
def test_repeat_shows_the_documents_of_unequal_shards_about_equally_often(sized):
    pipe = corpus([100, 5, 20, 0], sized=sized).repeat().take(125 * 200)
    seen = collections.Counter(itertools.chain(*run(pipe, 2, 2, size=500)[0]))
    assert len(seen) == 125 and min(seen.values()) >= 190 and max(seen.values()) <= 210


@pytest.mark.parametrize("sized", [False, True])
@pytest.mark.parametrize("source", [list, collections.deque])
def test_mix_keeps_a_source_most_of_whose_shards_give_nothing(source, sized):
    shards = IterableWrapper(source((n, 20) for n in range(100, 109)), size=len if sized else None)
    sparse = shards.filter(lambda shard: shard[0] == 104).flat_map(documents).repeat()
    pipe = corpus([50] * 8).repeat().mix(sparse).take(8000)
    head, states = run(pipe, 4, steps=9, size=100, seed=0)
    tail, _ = run(pipe, 4, 0, states, size=100, seed=0)
    whole, _ = run(pipe, 4, size=100, seed=0)
    assert [first + second for first, second in zip(head, tail, strict=True)] == whole
    assert all(0.45 < share_of_second(part) < 0.55 for part in whole)


def test_an_endless_pipe_of_nothing_ends():
    for pipe in (IterableWrapper([]), corpus([0, 0, 0]), corpus([3]).filter(lambda _: False)):
        assert run(pipe.repeat(), 2, 2)[0] == [[], []]


def test_a_shard_that_is_too_large_is_named(caplog):
    run(corpus([5, 5, 5, 5]), 2)
    run(corpus([5, 50, 5]).repeat().take(9), 2)
    assert not caplog.messages
    run(corpus([5, 50, 5]), 2)
    assert "(1, 50) is too large" in caplog.text and "sharding_filter()" in caplog.text


def test_sizes_are_checked_and_belong_to_the_state():
    with pytest.raises(ValueError, match="size gave None for 'a'"):
        IterableWrapper(["a"], size=lambda _: None)
    shards = [(0, 3), (1, 4)]
    pipes = [IterableWrapper(shards, size=size) for size in (sum, len)]
    with pytest.raises(dl.CheckpointError, match="sizes with checksum"):
        run(pipes[1], states=run(pipes[0], steps=1)[1])


def test_half_packed_rows_go_on_with_their_labels():
    def tokenise(number):
        tokens = number * 100 + np.arange(number % 23)
        return {"tokens": tokens, "labels": -tokens}

    pipe = corpus([30, 5, 12], 1).map(tokenise).pack(8, overflow="split").shuffle(buffer_size=4)
    rows = through_layouts(pipe, [(2, 2, 3, 2), (3, 0, 2, 3), (1, 3, None, 1)])
    assert all((row["tokens"] == -row["labels"]).all() for row in rows)
    tokens = [token for row in rows for token in row["tokens"][row["segment_ids"] > 0]]
    expected = [token for n in all_documents([30, 5, 12], 1) for token in tokenise(n)["tokens"]]
    assert sorted(tokens) == expected


class ReadsInItsOwnOrder:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __call__(self, shard):
        return self.rng.permutation(list(documents(shard))).tolist()


def test_ranks_may_have_seeded_their_readers_differently():
    def pipe(_):
        return corpus([40, 30, 20], read=ReadsInItsOwnOrder()).shuffle(buffer_size=5)

    layouts = [(1, 2, 4, 2), (1, 0, 1, 1), (3, 0, 3, 2), (2, 2, None, 2)]
    assert sorted(through_layouts(pipe, layouts)) == all_documents([40, 30, 20])


def test_a_list_on_the_same_layout_is_bit_identical_also_after_a_change():
    pipe = corpus([30, 9, 20, 14]).shuffle(buffer_size=6).map(lambda n: n + random.random())
    _, states = run(pipe, 3, 0, steps=4)
    whole, _ = run(pipe, 2, 2, states)
    head, later = run(pipe, 2, 2, states, steps=9)
    tail, _ = run(pipe, 2, 2, later[::-1])
    assert [first + second for first, second in zip(head, tail, strict=True)] == whole


def test_a_ranks_own_state_is_enough_unless_the_number_of_ranks_changes():
    pipe = corpus([30, 9, 20, 14]).shuffle(buffer_size=6)
    head, states = run(pipe, 2, 2, steps=4)
    for rank, rest in enumerate(run(pipe, 2, 2, states)[0]):
        with as_rank(rank, 2):
            loader = dl.DataLoader(pipe, 5, num_workers=3, collate_fn=list)
            loader.load_state_dict(states[rank])
            assert sorted(itertools.chain(*loader)) == sorted(rest)
    with pytest.raises(dl.CheckpointError, match="list of all ranks' states"):
        run(pipe, 3, 2, states[0])
    head, (alone,) = run(pipe, 1, 2, steps=4)
    assert sorted(itertools.chain(*head, *run(pipe, 3, 0, alone)[0])) == sorted(pipe)


def test_the_state_of_rank_0_does_not_serve_another_rank_after_a_change():
    pipe = corpus([30, 9, 20, 14])
    _, states = run(pipe, 2, 0, run(pipe, 3, steps=2)[1], steps=2)
    with pytest.raises(dl.CheckpointError, match="layout has changed"):
        run(pipe, 2, 0, states[0])


def test_a_rank_with_nothing_left_does_not_start_the_next_epoch_alone():
    _, states = run(pipe := corpus([30, 2]), 2, steps=9)
    for ranks in (2, 3):
        lengths = []
        for rank in range(ranks):
            with as_rank(rank, ranks):
                loader = dl.DataLoader(pipe)
                loader.load_state_dict(states)
                lengths.append([len(list(loader)) for _ in range(2)])
        assert list(map(sum, zip(*lengths, strict=True))) == [21, 32]


@pytest.mark.parametrize(
    ("pick", "complaint"),
    [
        (lambda s: s[:1], "rank 0 of 2$"),
        (lambda s: s[:1] * 2, "one from each"),
        (lambda s: [], "none"),
    ],
)
def test_a_list_has_to_be_complete(pick, complaint):
    states = pick(run(corpus([5, 5]), 2, steps=1)[1])
    with pytest.raises(dl.CheckpointError, match=complaint):
        dl.DataLoader(corpus([5, 5])).load_state_dict(states)


def test_a_list_serves_an_indexed_dataset_too():
    def make(rank, ranks):
        return dl.DataLoader(range(24), 2, sampler=dl.DistributedSampler(range(24), ranks, rank))

    def save(rank, steps):
        seen.extend(itertools.islice(loader := make(rank, 2), steps))
        return loader.state_dict()

    seen = []
    states = [save(0, 3), save(1, 3)]
    for rank in range(3):
        (loader := make(rank, 3)).load_state_dict(states)
        seen += loader
    assert sorted(np.concatenate(seen)) == list(range(24))
    with pytest.raises(dl.CheckpointError, match="same step"):
        make(0, 3).load_state_dict([states[0], save(1, 2)])


@pytest.mark.parametrize(
    ("pipe", "name"),
    [
        (IterableWrapper(SplitsItself(), splits_itself=True), r"the source \(SplitsItself\)"),
        (Doubling(IterableWrapper(range(9)).sharding_filter()), "the step Doubling"),
        (IterableWrapper(range(9)).repeat().take(20).repeat(2), r"take\(20\)"),
        (IterableWrapper(range(9)).sharding_filter(ranks=False), r"sharding_filter\(ranks=False"),
    ],
)
def test_a_step_that_cannot_be_dealt_out_again_is_named(pipe, name):
    _, states = run(pipe, 2, 2, steps=1)
    with pytest.raises(dl.CheckpointError, match=f"other workers or ranks: {name}"):
        run(pipe, 3, 2, states)
    rests = [run(pipe, 2, 2, states, size=size)[0] for size in (1, 3)]  # which needs no new deal
    assert list(map(sorted, rests[0])) == list(map(sorted, rests[1]))


def test_skip_errors_may_be_added_unless_it_moves_the_split():
    pipe = IterableWrapper(range(9)).map(abs)
    assert run(pipe, states=run(pipe, steps=4)[1], skip_errors=OSError)[0] == [[4, 5, 6, 7, 8]]
    with pytest.raises(dl.CheckpointError, match="skip_errors"):
        run(pipe.take(8), states=run(pipe.take(8), steps=4)[1], skip_errors=OSError)


MOVABLE = "drawing reader,noisy map,reader and map,shuffling source,own step,packed,restored"


@pytest.mark.parametrize("name", MOVABLE.split(","))
@pytest.mark.parametrize("epoch", ["in the first epoch", "in the second"])
def test_a_released_state_resumes_on_other_layouts_with_the_same_items(name, epoch):
    saved = SAVED[f"{name}, {epoch}"]
    got, states = [], saved["state"]
    for ranks, workers, steps in [(1, 3, 1), (2, 0, 1), (3, 0, None)]:
        loaded, states = states, []
        for rank in range(ranks):
            with as_rank(rank, ranks):
                loader = dl.DataLoader(released.PROGRAMS[name]()[0], None, num_workers=workers)
                loader.load_state_dict(loaded)
                got += itertools.islice(loader, steps)
                states.append(through_json(loader.state_dict()))
    expected = [int(item) for batch in saved["rest"] for item in batch]
    assert sorted(filter(None, map(int, got))) == sorted(filter(None, expected))  # 0 may be padding


@pytest.mark.parametrize("before", [lambda p: p, lambda p: p.shuffle(buffer_size=2000)])
def test_a_batch_before_a_shuffle_is_saved_once_and_made_again_once(before):
    calls = []

    def tokenise(batch):
        calls.append(batch[0])
        return batch

    pipe = before(corpus([3000] * 8)).batch(500).map(tokenise).unbatch().shuffle(buffer_size=2000)
    (head,), states = run(pipe, steps=150, size=100, seed=0)
    assert len(json.dumps(states)) < 150_000
    calls.clear()
    (tail,), _ = run(pipe, states=states, size=100, seed=0)
    assert sorted(head + tail) == all_documents([3000] * 8) and len(calls) <= 48 + 1
