"""A pipe gives what was asked for, or says why not."""

import itertools

import numpy as np
import pytest

import dataloader as dl
from dataloader.pipes import IterableWrapper
from tests.dataloader.test_pipe_layouts import as_rank
from tests.helpers import Stream, flat
from tests.resuming import check_resuming


def parts(*counts):
    stream = Stream(lambda _: range(counts[dl.get_worker_info().id]))
    return IterableWrapper(stream, splits_itself=True)


def load(pipe, size=None, workers=2, **options):
    return list(dl.DataLoader(pipe, size, num_workers=workers, **options))


def test_take_from_a_source_that_splits_itself_gives_its_count_or_raises():
    assert len(load(parts(30, 10).take(20))) == 20
    assert len(load(parts(3, 5).take(20))) == 8  # all that there is
    with pytest.raises(RuntimeError, match="take cannot give its count"):
        load(parts(30, 5).take(20))
    with as_rank(0, 2), pytest.raises(RuntimeError, match="take cannot give its count"):
        load(parts(3, 4).take(20))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("rank", "ranks", "workers"), [(0, 1, 0), (0, 1, 3), (0, 3, 2), (2, 3, 2)])
def test_take_after_an_endless_repeat_gives_a_length(rank, ranks, workers, drop_last):
    pipe = IterableWrapper(range(7)).repeat().take(100).map(abs).shuffle()
    with as_rank(rank, ranks):
        loader = dl.DataLoader(pipe, 8, num_workers=workers, drop_last=drop_last)
        assert len(pipe) == 100 and len(loader) == sum(1 for _ in loader)


@pytest.mark.parametrize(("workers", "size"), [(3, 8), (4, 8), (2, 16)])
def test_the_length_covers_an_epoch_that_goes_on_with_another_layout(workers, size):
    pipe = IterableWrapper(range(7)).repeat().take(240).shuffle(buffer_size=9)
    first, second = (
        dl.DataLoader(pipe, 8, num_workers=2),
        dl.DataLoader(pipe, size, num_workers=workers),
    )
    list(itertools.islice(first, 5))
    whole = len(second)
    second.load_state_dict(first.state_dict())
    length, rest = len(second), sum(1 for _ in second)
    assert length == max(5 + rest, whole) and len(second) == whole


def test_take_after_a_zip_of_endless_pipes_gives_a_length():
    endless = IterableWrapper(range(7)).repeat()
    loader = dl.DataLoader(endless.zip(endless).map(sum).take(50), 8, num_workers=2)
    assert len(loader) == sum(1 for _ in loader) == 8


def test_other_pipes_have_no_length_and_are_true():
    for pipe in (IterableWrapper(range(7)).take(3), IterableWrapper([0]).repeat().map(abs)):
        assert pipe
        with pytest.raises(TypeError, match="endless repeat"):
            len(dl.DataLoader(pipe))


@pytest.mark.parametrize("workers", [0, 3])
def test_an_epoch_that_drop_last_empties_raises(workers):
    source = IterableWrapper(range(9))
    with pytest.raises(RuntimeError, match="drop_last has left out all 9 items"):
        load(source, 10, workers, drop_last=True)
    with pytest.raises(RuntimeError, match="drop_last has left out all 9 items"):
        load(source.batch(10, drop_last=True), None, workers)
    assert load(source, 2, workers, drop_last=True)
    assert not load(IterableWrapper([]), 2, workers, drop_last=True)


def read(shard):
    for number in range(6):
        if (shard, number) == ("data/b.jsonl", 4):
            raise EOFError("cut off")
        yield "abc".index(shard[5]) * 10 + number


SHARDS = IterableWrapper([f"data/{name}.jsonl" for name in "abc"])


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_in_flat_map_names_the_shard_and_the_record(workers):
    with pytest.raises(EOFError, match=r"flat_map\(read\), at record 4 of 'data/b.jsonl'"):
        load(SHARDS.flat_map(read), workers=workers)


@pytest.mark.parametrize("pipe", [SHARDS.flat_map(read), SHARDS.flat_map(read).sharding_filter()])
def test_skip_errors_leaves_out_the_rest_of_a_shard(pipe, caplog):
    def make():
        return dl.DataLoader(pipe.shuffle(buffer_size=3), 3, num_workers=2, skip_errors=EOFError)

    assert sorted(flat(loader := make())) == [*range(6), *range(10, 14), *range(20, 26)]
    assert loader.stats().skipped == 1
    (message,) = caplog.messages
    assert "record 4 of 'data/b.jsonl'" in message and "cut off" in message
    check_resuming(make, epochs=1)


def test_an_error_that_only_some_readers_get_is_not_skipped_before_the_split():
    def fails_in_one(shard):
        yield from range(5)
        if dl.get_worker_info().id and shard == "data/c.jsonl":
            raise EOFError

        yield 5

    pipe = SHARDS.flat_map(fails_in_one).sharding_filter()
    loader = dl.DataLoader(pipe, num_workers=2, prefetch_factor=1, skip_errors=EOFError)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="different items"):
        list(loader)
    with as_rank(0, 2), pytest.raises(EOFError, match="other ranks may not get this error"):
        load(SHARDS.flat_map(read).sharding_filter(), skip_errors=EOFError)


def test_a_shard_that_has_become_shorter_is_noticed_on_resuming():
    lengths = {"a": 9}
    loader = dl.DataLoader(IterableWrapper(["a"]).flat_map(lambda name: range(lengths[name])), 5)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    lengths["a"] = 3
    with pytest.raises(dl.CheckpointError, match="'a' has fewer records"):
        list(loader)


def pack(*items, **options):
    rows = IterableWrapper(items).pack(4, overflow="split", **options)
    return [{name: array.tolist() for name, array in row.items()} for row in rows]


def test_pack_keeps_fields_together():
    first, second = pack(
        {"ids": [1, 2, 3], "labels": [2, 3, 4], "mask": [True, False, True]},
        {"labels": [6, 7], "ids": np.array([5, 6]), "mask": [True, True]},
        pad_value={"labels": -100, "ids": 9},
    )
    assert first["ids"] == [1, 2, 3, 5] and first["labels"] == [2, 3, 4, 6]
    assert second == {
        "ids": [6, 9, 9, 9],
        "labels": [7, -100, -100, -100],
        "mask": [True, False, False, False],
        "segment_ids": [1, 0, 0, 0],
        "positions": [0, 0, 0, 0],
    }


@pytest.mark.parametrize(
    ("items", "pad_value", "complaint"),
    [
        ([{"a": [1], "b": [1, 2]}], 0, "equally long.*'a': 1, 'b': 2"),
        ([{"a": [1], "id": 7}], 0, "field 'id' is of type int"),
        ([{"a": [1]}, {"b": [1]}], 0, "same fields"),
        ([{"positions": [1]}], 0, "adds the field 'positions'"),
        ([{"a": [1]}], {"b": 0}, r"pad_value names \['b'\]"),
        ([{"mask": [True]}], -100, "cannot pad mask of bool"),
    ],
)
def test_pack_says_what_is_wrong_with_a_dict(items, pad_value, complaint):
    with pytest.raises(ValueError, match=complaint):
        pack(*items, pad_value=pad_value)


def test_even_ranks_does_nothing_on_one_rank_and_needs_torch_on_several():
    pipe = IterableWrapper(range(4))
    assert load(pipe, even_ranks=True) == [0, 1, 2, 3]
    with as_rank(0, 2), pytest.raises(RuntimeError, match="init_process_group"):
        load(pipe, even_ranks=True)
    with pytest.raises(ValueError, match="DistributedSampler"):
        dl.DataLoader(range(4), even_ranks=True)
