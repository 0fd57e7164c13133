"""What `set_epoch` changes in the parent reaches persistent workers, whatever it is."""

import os
import threading
import types

import numpy as np
import pytest

import dataloader as dl
import shm
from tests.helpers import Indexed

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
