import copy
import itertools
import json
import logging
import random
from pathlib import Path

import numpy as np
import pytest

import dataloader as dl
from dataloader.pipes import IterableWrapper
from dataloader.resume.position import IndexPosition
from tests.helpers import flat, run_python, write_script
from tests.resuming import check_resuming, through_json


class Augmented:
    def __init__(self, length=7):
        self.rng, self.length = np.random.default_rng(), length  # unseeded: the state must hold it

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index + (self.rng.random() + np.random.random() + dl.sample_rng().random()) / 3


class OwnGenerator:
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return iter(self.rng.sample(range(7), 7))


class ByEpoch:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from np.array_split(np.random.default_rng(self.epoch).permutation(7), 3)


class Stateful:
    """Works as a sampler and as a stream."""

    def __init__(self):
        self.laps = self.at = 0

    def __iter__(self):
        while self.at < 7:
            self.at += 1
            yield (self.at + self.laps) % 7
        self.laps, self.at = self.laps + 1, 0

    def state_dict(self):
        return {"laps": self.laps, "at": self.at}

    def load_state_dict(self, state):
        vars(self).update(state)


SAMPLERS = {
    "sequential": dict,
    "shuffled": lambda: {"shuffle": True, "drop_last": True},
    "unbatched": lambda: {"shuffle": True, "batch_size": None},
    "weighted": lambda: {"sampler": dl.WeightedRandomSampler(range(7), 6)},
    "generator": lambda: {"sampler": dl.RandomSampler(range(7), generator=random.Random(1))},
    "replayed": lambda: {"sampler": OwnGenerator()},
    "stateful": lambda: {"sampler": Stateful()},
    "by epoch": lambda: {"batch_sampler": ByEpoch(), "batch_size": 1},
    "distributed": lambda: {"sampler": dl.DistributedSampler(range(7), 2, 1), "batch_size": 2},
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize(
    ("workers", "later", "set_epoch"), [(0, 0, False), (2, 0, True), (0, 2, True)]
)
def test_indexed_datasets_resume_at_every_batch(name, workers, later, set_epoch):
    def make(workers, seed):
        options = {"batch_size": 3} | SAMPLERS[name]()
        return dl.DataLoader(Augmented(), num_workers=workers, seed=seed, **options)

    set_epoch |= name == "distributed"
    check_resuming(
        lambda: make(workers, 1), lambda: make(later, 2), set_epoch=set_epoch, first_cut=1
    )


class SplitsItself:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        info = dl.get_worker_info()
        order = self.rng.permutation(9) + np.random.random(9)
        return iter(order[info.id :: info.num_workers] if info else order)


class Noise:
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return (self.rng.random() + dl.sample_rng().random() for _ in range(4))


class CountsItsPasses:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(5))


@pytest.mark.sweep
@pytest.mark.parametrize("stream", [SplitsItself, Noise, Stateful, CountsItsPasses])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_streams_resume_at_every_batch(stream, workers, persistent):
    options = {"num_workers": workers, "persistent_workers": persistent, "seed": 0}
    check_resuming(lambda: dl.DataLoader(stream(), 2, **options))


def test_resuming_across_a_process_restart(tmp_path):
    script = """
        import json, os, pathlib, sys, dataloader as dl
        from tests.dataloader.test_resuming import Augmented
        dataset, saved, stop = Augmented(20), pathlib.Path(sys.argv[1]), int(sys.argv[2])
        dataset.rng = __import__("numpy").random.default_rng(1)
        options = dict(num_workers=2, seed=4, multiprocessing_context="fork")
        loader, first = dl.DataLoader(dataset, 3, True, **options), 0
        if saved.exists():
            first, state = json.loads(saved.read_text())
            loader.load_state_dict(state)
        for epoch in range(first, 3):
            loader.set_epoch(epoch)
            for batch in loader:
                print(epoch, batch.tolist(), flush=True)
                if not (stop := stop - 1):
                    saved.write_text(json.dumps([epoch, loader.state_dict()]))
                    os.kill(os.getpid(), 9)
    """
    path = write_script(tmp_path, script)
    parts = [run_python(path, tmp_path / "state", stop, check=False).stdout for stop in (9, 5, 0)]
    assert "".join(parts) == run_python(path, tmp_path / "none", 0).stdout
    assert [part.count("\n") for part in parts] == [9, 5, 7]


def state_after(loader, batches):
    iterator = iter(loader)
    seen = flat(next(iterator) for _ in range(batches))
    return seen, through_json(loader.state_dict())


def test_skipped_samples_are_not_loaded_even_near_the_end_of_a_huge_epoch():
    loader = dl.DataLoader(range(10**9), 1000, True, seed=0)
    next(iter(loader))
    loader._loader_core.planner.history.latest.position = IndexPosition(10**6 - 2)
    loader.load_state_dict(state := through_json(loader.state_dict()))
    assert len(set(flat(loader))) == 2000
    assert len(json.dumps(state)) < 600


@pytest.mark.parametrize("sampler", [None, list(range(40))])
def test_out_of_order_resumes_with_nothing_lost_or_repeated(sampler, tmp_path):
    class SlowFirst(list):
        def __getitem__(self, index):
            while index == 0 and not (tmp_path / "go").exists():
                pass
            return index

    def make():
        return dl.DataLoader(
            SlowFirst(range(40)), 2, sampler=sampler, num_workers=2, in_order=False
        )

    with make() as loader:
        iterator = iter(loader)
        seen = flat(next(iterator) for _ in range(3))
        state = through_json(loader.state_dict())
        (tmp_path / "go").touch()
    assert state["position"]["ahead"]
    loader = make()
    loader.load_state_dict(state)
    more, state = state_after(loader, 2)
    loader.load_state_dict(state)
    assert sorted(seen + more + flat(loader)) == list(range(40))


def test_a_state_after_the_last_batch_fits_any_batch_size():
    for sampler in (None, list(range(6))):
        _, state = state_after(dl.DataLoader(range(6), 3, sampler=sampler), 2)
        loader = dl.DataLoader(range(6), 4, sampler=sampler)
        loader.load_state_dict(state)
        assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5]]


class DrawsForEachBatch:
    def __iter__(self):
        return (np.random.randint(1000, size=2).tolist() for _ in range(9))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("cut", "restores"), [(0, True), (1, True), (1, False), (8, True), (8, False)]
)
def test_a_sampler_that_goes_on_drawing_from_a_global_generator_resumes(workers, cut, restores):
    def make():
        np.random.seed(0)
        return dl.DataLoader(range(1000), batch_sampler=DrawsForEachBatch(), num_workers=workers)

    batches = iter(first := make())
    list(itertools.islice(batches, cut))
    state, numpys = first.state_dict(), np.random.get_state()
    rest, later = flat(batches), flat(first)
    second = make()
    if restores:
        np.random.set_state(numpys)
    second.load_state_dict(state)
    assert flat(second) == rest
    assert flat(second) == later or not restores


def test_a_sampler_that_draws_from_a_global_generator_is_replayed(caplog):
    class Global:
        def __iter__(self):
            return iter(np.random.permutation(30).tolist())

    seen, state = state_after(dl.DataLoader(range(30), 4, sampler=Global()), 3)
    loader = dl.DataLoader(range(30), 4, sampler=Global())
    loader.load_state_dict(state)
    np.random.seed(1)
    with caplog.at_level(logging.INFO, "dataloader"):
        assert sorted(seen + flat(loader)) == list(range(30))
    assert np.random.random() == np.random.RandomState(1).random() and "replaying 3" in caplog.text


def test_a_sampler_that_changed_its_mind_is_caught():
    _, state = state_after(dl.DataLoader(range(6), 2, sampler=[0, 1, 2, 3]), 1)
    loader = dl.DataLoader(range(6), 2, sampler=[1, 0, 2, 3])
    loader.load_state_dict(state)
    with pytest.raises(dl.CheckpointError, match="other indices"):
        list(loader)


@pytest.mark.parametrize("wrap", [lambda stream: stream, IterableWrapper])
def test_a_stream_that_replays_in_another_order_is_caught_but_noise_is_fine(wrap):
    class Unseeded:
        def __init__(self, shuffled):
            self.shuffled = shuffled

        def __iter__(self):
            rng = np.random.default_rng()
            return (
                (n, rng.random(), "") for n in (rng.permutation if self.shuffled else range)(99)
            )

    def resume(shuffled):
        loader = dl.DataLoader(
            wrap(Unseeded(shuffled)), 9, collate_fn=lambda b: np.array(len(b))[None]
        )
        loader.load_state_dict(state_after(loader, 2)[1])
        return sum(flat(loader))

    assert resume(shuffled=False) == 81
    with pytest.raises(dl.CheckpointError, match="other samples"):
        resume(shuffled=True)


@pytest.mark.parametrize("worlds", [(2, 3, 1), (3, 2, 4), (2, 2, 2)])
@pytest.mark.parametrize("pad", [True, False])
def test_rank_0s_state_resumes_any_world_size(worlds, pad):
    seen, state = [], None
    for stage, world in enumerate(worlds):
        states = []
        for rank in range(world):
            sampler = dl.DistributedSampler(range(50), world, rank, pad=pad)
            loader = dl.DataLoader(range(50), 3, sampler=sampler)
            if state:
                loader.load_state_dict(state)
            else:
                loader.set_epoch(4)
            part, saved = state_after(loader, 2) if stage < 2 else (flat(loader), None)
            seen += part
            states.append(saved)
        state = states[0]
    assert set(seen) == set(range(50)) and len(seen) < 50 + (worlds[-1] if pad else 1)


def test_rank_0s_state_serves_another_ranks_pipe(monkeypatch):
    def make(rank):
        monkeypatch.setenv("RANK", str(rank))
        pipe = IterableWrapper(range(40)).shuffle(buffer_size=5)
        return dl.DataLoader(pipe, 2, num_workers=2, seed=0)

    monkeypatch.setenv("WORLD_SIZE", "2")
    _, state = state_after(make(0), 3)
    whole, loader = flat(make(1)), make(1)
    loader.load_state_dict(state)
    assert flat(loader) == whole[6:]


@pytest.mark.parametrize(
    ("options", "damage", "message"),
    [
        ({"dataset": range(13)}, {}, "dataset length 12, but this loader has 13"),
        ({"batch_size": 3}, {}, "mid-epoch with batch_size 2, but this loader has 3"),
        ({"shuffle": True}, {}, "sampler 'SequentialSampler'"),
        ({"dataset": dl.Subset(range(20), range(12))}, {}, "subset None.*random_split"),
        ({"dataset": Noise()}, {}, "stream False"),
        ({}, {"version": 99}, "version 99"),
        ({}, {"position": {}}, "damaged: 'epoch' is missing"),
        ({}, {"next_epoch": "1"}, "damaged"),
        ({}, {"layout": None}, "damaged"),
    ],
)
def test_a_state_that_does_not_fit_raises_and_changes_nothing(options, damage, message):
    _, state = state_after(dl.DataLoader(range(12), 2), 1)
    loader = dl.DataLoader(**{"dataset": range(12), "batch_size": 2} | options)
    before = loader.state_dict()
    with pytest.raises(dl.CheckpointError, match=message):
        loader.load_state_dict(state | damage)
    assert loader.state_dict() == before


def test_a_streams_worker_count_must_match():
    _, state = state_after(dl.DataLoader(Noise(), num_workers=2), 1)
    with pytest.raises(dl.CheckpointError, match="num_workers 2, but this loader has 3"):
        dl.DataLoader(Noise(), num_workers=3).load_state_dict(state)


def test_a_state_is_a_snapshot():
    loader = dl.DataLoader(IterableWrapper(range(20)).shuffle(buffer_size=4), 2)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    frozen = copy.deepcopy(state)
    rest = flat(batches)
    loader.load_state_dict(state)
    assert flat(loader) == rest and state == frozen


RELEASED = {
    "indexed": lambda: dl.DataLoader(Augmented(), 2, True, num_workers=2),
    "sampler": lambda: dl.DataLoader(range(7), 2, sampler=OwnGenerator()),
    "stream": lambda: dl.DataLoader(Stateful(), 2, num_workers=2),
    "pipe": lambda: dl.DataLoader(
        IterableWrapper(["abc", "defg", "hi"]).flat_map(str.encode).shuffle(buffer_size=3), 2
    ),
}


@pytest.mark.parametrize("name", RELEASED)
def test_states_of_version_1_still_load(name):
    """The file is never regenerated: a later format has to migrate it."""
    saved = json.loads((Path(__file__).parent / "states_v1.json").read_text())[name]
    loader = RELEASED[name]()
    loader.load_state_dict(saved["state"])
    assert flat(loader) == saved["rest"]


def test_a_replay_that_strays_after_its_last_mark_is_caught():
    class Growing:
        def __init__(self, tail):
            self.tail = tail

        def __iter__(self):
            return iter([*range(17), *range(self.tail, self.tail + 9)])

    _, state = state_after(dl.DataLoader(Growing(100), 5), 4)
    loader = dl.DataLoader(Growing(200), 5)
    loader.load_state_dict(state)
    with pytest.raises(dl.CheckpointError, match="other samples"):
        list(loader)


def test_the_next_epoch_may_be_set_on_the_sampler_after_a_state_from_the_last_batch():
    class Sized(ByEpoch):
        def __len__(self):
            return 3

    loader = dl.DataLoader(range(7), batch_sampler=(sampler := Sized()))
    loader.load_state_dict(state_after(loader, 3)[1])
    sampler.set_epoch(1)
    assert flat(loader) == flat(sampler)
