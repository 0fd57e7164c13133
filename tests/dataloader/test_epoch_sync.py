"""What `set_epoch` changes in the parent reaches persistent workers, whatever it is."""

import multiprocessing
import os
import random
import threading
import types

import numpy as np
import pytest

import dataloader as dl
import shm
from tests.helpers import Indexed, Stream, run_python, write_script

SIZE = 0


class Growing:
    of_class = 0

    def __init__(self):
        self.config = {"crop": {"steps": [{"size": 0}]}}
        self.transform = types.SimpleNamespace(config=self.config["crop"], cache=[])
        self.long, self.large = [0] * 60_000, np.zeros(20_000_000, np.uint8)
        self.records = [types.SimpleNamespace(weight=0) for _ in range(1000)]
        self.moved, self.temporary = shm.zeros(1, dtype=int), 0

    def set_epoch(self, epoch):
        global SIZE
        SIZE = type(self).of_class = self.config["crop"]["steps"][0]["size"] = epoch
        self.long[54_321] = self.large[12_345_677] = self.records[777].weight = epoch
        self.moved[0] = epoch
        vars(self).pop("temporary", None)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.transform.cache.append(index)
        self.moved += 0  # after a write, its page is the worker's own
        assert self.transform.config is self.config["crop"]
        small = SIZE, self.of_class, self.transform.config["steps"][0]["size"], self.moved.item()
        large = self.long[54_321], int(self.large[12_345_677]), self.records[777].weight
        return {*small, *large}, hasattr(self, "temporary"), len(self.transform.cache), os.getpid()


def test_changes_arrive_at_any_depth_and_size_and_the_workers_keep_their_caches(start_method):
    global SIZE
    dataset, SIZE, Growing.of_class = Growing(), 0, 0
    options = {"multiprocessing_context": start_method, "persistent_workers": True}
    with dl.DataLoader(dataset, None, num_workers=1, **options) as loader:
        ((*_, pid),) = loader
        for epoch in (1, 2):
            dataset.set_epoch(epoch)
            assert list(loader) == [({epoch}, False, epoch + 1, pid)]


@pytest.mark.parametrize("through_loader", [False, True])
def test_set_epoch_may_be_an_attribute_of_the_instance(through_loader):
    dataset = Indexed(1, lambda self, i: self.epoch, epoch=0)
    dataset.set_epoch = lambda epoch: setattr(dataset, "epoch", epoch)
    with dl.DataLoader(dataset, None, num_workers=1, persistent_workers=True) as loader:
        for epoch in range(3):
            (loader if through_loader else dataset).set_epoch(epoch)
            assert list(loader) == [epoch]


class Locking(Indexed):
    def set_epoch(self, epoch):
        self.config["epoch"] = epoch


def test_a_change_that_cannot_be_sent_brings_new_workers_and_no_change_does_not():
    dataset = Locking(1, lambda self, i: (self.config["epoch"], os.getpid()))
    dataset.config = {"epoch": 0, "lock": threading.Lock()}
    options = {"multiprocessing_context": "fork", "persistent_workers": True}
    with dl.DataLoader(dataset, None, num_workers=1, **options) as loader:
        assert list(loader) == list(loader)
        dataset.set_epoch(5)
        assert next(iter(loader))[0] == 5


class Scheduled(Indexed):
    def set_epoch(self, epoch):
        self.change(self, epoch)


def run(dataset, **options):
    options |= {"multiprocessing_context": "fork", "persistent_workers": True, "num_workers": 2}
    with dl.DataLoader(dataset, None, **options) as loader:
        return [dataset.set_epoch(epoch) or sorted(loader) for epoch in range(3)]


def test_memory_that_the_user_has_shared_stays_shared(tmp_path):
    def count(self, index):
        for counts in self.counts:
            counts[index] += 1
        return index

    raw, viewed = (multiprocessing.RawArray("b", 2) for _ in range(2))
    counts = [raw, np.frombuffer(viewed, np.int8), np.memmap(tmp_path / "a", mode="w+", shape=2)]
    run(Scheduled(2, count, counts=counts, change=lambda *_: None))
    assert [list(one) for one in counts] == [[3, 3]] * 3


def test_one_lambda_may_take_the_place_of_another():
    def change(self, epoch):
        self.transform = (lambda x: x + 100) if epoch else (lambda x: x)

    dataset = Scheduled(1, lambda self, i: self.transform(i), change=change)
    assert run(dataset) == [[0], [100], [100]]


def test_what_the_hook_has_cut_up_is_cut_up_again():
    class Files(Stream):
        def set_epoch(self, epoch):
            self.files = random.Random(epoch).sample(range(9), 9)

    def hook(worker):
        stream.files = stream.files[worker::2]

    stream = Files(lambda self: self.files)
    assert run(stream, worker_init_fn=hook) == [list(range(9))] * 3


def test_the_scripts_classes_stay_themselves(tmp_path):
    script = """
        import enum, dataloader as dl
        Phase = enum.Enum("Phase", "EASY HARD")
        class Curriculum(list):
            phase = None
            def set_epoch(self, epoch):
                self.phase = list(Phase)[epoch]
            def __getitem__(self, index):
                return self.phase == Phase.HARD
        if __name__ == "__main__":
            data = Curriculum("a")
            loader = dl.DataLoader(data, None, num_workers=1, persistent_workers=True)
            print([data.set_epoch(epoch) or list(loader) for epoch in range(2)])
    """
    assert run_python(write_script(tmp_path, script)).stdout == "[[False], [True]]\n"


@pytest.mark.parametrize(
    "clear", [lambda s: vars(s).pop("table", 0), lambda s: setattr(s, "table", None)]
)
def test_what_only_workers_fill_in_is_cleared_there(clear):
    def read(self, _):
        self.table = getattr(self, "table", None) or [self.epoch]
        return self.table[0]

    dataset = Scheduled(2, read, change=lambda self, e: (setattr(self, "epoch", e), clear(self)))
    assert run(dataset) == [[0, 0], [1, 1], [2, 2]]
