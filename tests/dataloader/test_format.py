"""The saved state: its keys, its checksum, and what it gives to another rank."""

import itertools
import json
import random
import re

import numpy as np
import pytest

import dataloader as dl
from dataloader.pipes import IterableWrapper
from tests.dataloader import released
from tests.helpers import Stream, flat
from tests.resuming import through_json


def keys_of(value):
    """As far as `torch.distributed.checkpoint` looks: into dicts and lists, but not tuples."""
    if isinstance(value, dict):
        return {key: keys_of(item) for key, item in value.items()}
    return list(filter(None, map(keys_of, value))) or None if isinstance(value, list) else None


@pytest.mark.parametrize("name", ["noise", "stateful sampler", "sampling on two", "packed"])
def test_the_keys_do_not_depend_on_progress(name):
    with released.make(name, seed=0) as loader:
        fresh = keys_of(loader.state_dict())
        assert all(keys_of(loader.state_dict()) == fresh for _ in loader)
        assert keys_of(loader.state_dict()) == fresh


@pytest.mark.parametrize("name", ["noise", "keys", "stateful stream", "drawing reader"])
def test_any_damage_is_refused_and_changes_nothing(name):
    with released.make(name, seed=0) as loader:
        batches = iter(loader)
        next(batches)
        text = json.dumps(loader.state_dict())
        for found in re.finditer(r"\d(?=[,\]}])|true|false|null", text):
            other = "8" if found[0] == "7" else "7"
            damaged = json.loads(text[: found.start()] + other + text[found.end() :])
            with pytest.raises(dl.CheckpointError):
                loader.load_state_dict(damaged)
        assert json.dumps(loader.state_dict()) == text and flat(batches)


def test_the_position_may_be_dropped_and_keys_may_be_sorted_or_added():
    first, second = (dl.DataLoader(range(8), 2, True, seed=seed) for seed in range(2))
    next(iter(first))
    state = json.loads(json.dumps(first.state_dict(), sort_keys=True))
    second.load_state_dict(state | {"position": None, "_iterator_finished": False})
    assert flat(second) == flat(first)


@pytest.mark.parametrize("name", released.PROGRAMS)
def test_saving_right_after_loading_gives_the_same_state(name):
    with released.ranks_of(name), released.make(name, 0) as first, released.make(name, 1) as second:
        for _ in itertools.chain([None], itertools.islice(iter(first), 2)):
            second.load_state_dict(state := through_json(first.state_dict()))
            assert through_json(second.state_dict()) == state


class OwnOrder:
    def __init__(self, seed, part=slice(None)):
        self.rng, self.part = random.Random(seed), part

    def __iter__(self):
        return iter(self.rng.sample(range(24), 24)[self.part])


def weighted(rank):
    return dl.WeightedRandomSampler(np.ones(1000), 24, generator=np.random.default_rng(rank))


ON_RANK = {
    "seed": lambda rank: {"dataset": range(24), "shuffle": True, "seed": rank},
    "stock generator": lambda rank: {"dataset": range(1000), "sampler": weighted(rank)},
    "own generator": lambda rank: {"dataset": range(24), "sampler": OwnOrder(rank)},
    "common generator": lambda rank: {"dataset": range(24), "sampler": OwnOrder(0, np.s_[rank::2])},
    "own stream": lambda rank: {"dataset": OwnOrder(rank)},
    "common stream": lambda rank: {"dataset": OwnOrder(0, np.s_[rank::2])},
    "sampling workers": lambda rank: {
        "dataset": Stream(lambda s: (s.rng.random() for _ in range(12)), rng=random.Random(rank)),
        "num_workers": 2,
    },
    "unseeded pipe": lambda rank: {"dataset": IterableWrapper(range(24)).shuffle(buffer_size=5)},
}


@pytest.mark.parametrize(
    ("name", "epoch"),
    [*((name, 0) for name in ON_RANK), *((name, 2) for name in ON_RANK if "own" not in name)],
)
def test_with_rank_0s_state_each_rank_goes_on_with_its_own_samples(name, epoch, monkeypatch):
    def make(rank):
        monkeypatch.setenv("RANK", str(rank))
        return dl.DataLoader(batch_size=2, **ON_RANK[name](rank))

    def run(rank):
        loader = make(rank)
        for _ in range(epoch):
            list(loader)
        list(itertools.islice(batches := iter(loader), 3))
        return through_json(loader.state_dict()), flat(batches)

    monkeypatch.setenv("WORLD_SIZE", "2")
    (state, of_rank_0), (_, of_rank_1) = run(0), run(1)
    for _ in range(2):  # also after it was saved again at once
        (loader := make(1)).load_state_dict(state)
        state = through_json(loader.state_dict())
        assert flat(loader) == of_rank_1 != of_rank_0


def test_shards_of_one_name_in_another_order_are_refused_but_their_folder_may_move():
    def make(folder, languages):
        return dl.DataLoader(IterableWrapper([f"{folder}/{one}/part-0" for one in languages]), None)

    next(iter(loader := make("/data", "abc")))
    (moved := make("/mnt", "abc")).load_state_dict(loader.state_dict())
    assert list(moved) == ["/mnt/b/part-0", "/mnt/c/part-0"]
    with pytest.raises(dl.CheckpointError, match="source that is sorted"):
        make("/data", "cba").load_state_dict(loader.state_dict())


class SavesItsOrder:
    def __init__(self, order, key="at"):
        self.order, self.at, self.key = list(order), 0, key

    def __iter__(self):
        while self.at < len(self.order):
            self.at += 1
            yield self.order[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"order": self.order, self.key: self.at}

    def load_state_dict(self, state):
        self.order, self.at = state["order"], state[self.key]


def state_after(batches, loader):
    list(itertools.islice(iter(loader), batches))
    return loader.state_dict()


def on_rank(rank, sampler, monkeypatch):
    monkeypatch.setenv("RANK", str(rank)), monkeypatch.setenv("WORLD_SIZE", "2")
    return dl.DataLoader(range(24), 2, sampler=sampler)


def test_a_samplers_own_state_is_not_given_to_another_rank(monkeypatch):
    state = state_after(2, on_rank(0, SavesItsOrder(range(0, 12, 2)), monkeypatch))
    (loader := on_rank(1, SavesItsOrder(range(1, 12, 2)), monkeypatch)).load_state_dict(state)
    assert flat(loader) == [9, 11]


def test_a_ranks_own_later_state_is_checked_again(monkeypatch):
    state = state_after(1, on_rank(0, [*range(8)], monkeypatch))
    (loader := on_rank(1, [*range(8, 16)], monkeypatch)).load_state_dict(state)
    own = state_after(1, loader)
    (loader := on_rank(1, [*range(16, 24)], monkeypatch)).load_state_dict(own)
    with pytest.raises(dl.CheckpointError, match="other indices"):
        list(loader)


@pytest.mark.parametrize("restarts", [False, True])
def test_ranks_keep_a_common_order_after_a_rollback_or_with_a_restored_generator(
    restarts, monkeypatch
):
    def run(rank):
        np.random.seed(0)
        sampler = Stream(lambda _: np.random.permutation(24)[rank::2].tolist())
        list(loader := on_rank(rank, sampler, monkeypatch))
        next(batches := iter(loader))
        return sampler, loader, loader.state_dict(), flat(batches)

    state, (sampler, loader, _, rest) = run(0)[2], run(1)
    loader = on_rank(1, sampler, monkeypatch) if restarts else loader
    loader.load_state_dict(state)
    assert flat(loader) == rest


def test_damage_under_a_key_that_json_lacks_is_refused():
    loader = dl.DataLoader(SavesItsOrder(range(8), key=("shard", 0)), 2)
    state = state_after(1, loader)
    state["own"][1]["position"]["readers"][0]["state"][0]["shard", 0] += 2
    with pytest.raises(dl.CheckpointError, match="damaged"):
        loader.load_state_dict(state)


def test_a_state_from_before_the_first_batch_keeps_the_samplers_generator():
    first, second = (dl.DataLoader(range(1000), 2, sampler=weighted(0)) for _ in range(2))
    list(first)
    batches = iter(first)
    second.load_state_dict(through_json(first.state_dict()))
    assert flat(second) == flat(batches)


def test_loading_again_closes_an_iterator_that_has_not_begun():
    loader = dl.DataLoader(range(8), 2)
    early, late = state_after(1, loader), state_after(3, loader)
    loader.load_state_dict(early)
    stale = iter(loader)
    loader.load_state_dict(late)
    with pytest.raises(RuntimeError, match="was closed"):
        next(stale)
    assert flat(loader) == [6, 7]


def test_a_state_that_a_sampler_carries_over_epochs_is_refused_on_another_rank(monkeypatch):
    list(loader := on_rank(0, SavesItsOrder(range(8)), monkeypatch))
    state = state_after(1, loader)
    with pytest.raises(dl.CheckpointError, match="each rank load its own"):
        on_rank(1, SavesItsOrder(range(8)), monkeypatch).load_state_dict(state)


class SavesItsGenerator:
    def __init__(self):
        self.rng, self.left = random.Random(0), 8

    def __iter__(self):
        while self.left:
            self.left -= 1
            yield self.rng.randrange(1000)
        self.left = 8

    def state_dict(self):
        return {"left": self.left, "rng": self.rng.getstate()}

    def load_state_dict(self, state):
        self.left = state["left"]
        self.rng.setstate(state["rng"])


def test_a_generator_that_the_sampler_saves_is_not_wound_back():
    first, second = (dl.DataLoader(range(1000), 2, sampler=SavesItsGenerator()) for _ in range(2))
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    assert flat(second) + flat(second) == flat(batches) + flat(first)


def test_a_stream_with_a_cursor_that_is_interrupted_in_its_first_batch_loses_nothing():
    def interrupt_once(samples):
        if not interrupted:
            interrupted.append(True)
            raise KeyboardInterrupt
        return np.array(samples)

    loader = dl.DataLoader(SavesItsOrder(range(6)), 2, collate_fn=interrupt_once)
    interrupted = []
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    loader.load_state_dict(loader.state_dict())
    assert flat(loader) == list(range(6))
