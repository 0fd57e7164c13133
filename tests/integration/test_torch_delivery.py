"""Pinning and `device=`. Without a GPU, only torch's allocator is stood in for."""

import collections
import threading

import pytest
import torch

import dataloader
import dataloader.torch as ours
from tests.helpers import flat, run_python, write_script
from tests.resuming import check_resuming

Pair = collections.namedtuple("Pair", "values name")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

FAKE_ACCELERATOR = """
import torch
torch.accelerator.is_available = lambda: True
torch.accelerator.current_accelerator = lambda: torch.device("cpu")
"""


@pytest.fixture
def pinned_on(monkeypatch):
    """The thread of each call to pin a tensor."""
    threads = []

    def pin(tensor):
        threads.append(threading.current_thread())
        return tensor.clone()

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cpu"))
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    return threads


class Custom:
    def pin_memory(self):
        return "pinned by itself"


@pytest.mark.parametrize("module", [ours, dataloader])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_thread_pins_in_order_and_keeps_the_structure(pinned_on, module, workers):
    def collate(indices):
        return {"pair": Pair(torch.tensor(indices), "a"), "rest": (Custom(), None)}

    batches = list(
        module.DataLoader(range(20), 2, num_workers=workers, collate_fn=collate, pin_memory=True)
    )
    assert flat(batch["pair"].values for batch in batches) == list(range(20))
    assert all(batch["rest"] == ("pinned by itself", None) for batch in batches)
    (thread,) = set(pinned_on)
    assert len(pinned_on) == 10 and thread is not threading.current_thread()
    assert not thread.is_alive()


def test_batches_pinned_ahead_do_not_count_as_delivered(pinned_on):
    check_resuming(
        lambda: ours.DataLoader(range(9), 2, True, num_workers=2, pin_memory=True, seed=0), epochs=1
    )


def test_an_error_while_pinning_comes_at_its_turn(pinned_on):
    class Refuses:
        def pin_memory(self):
            raise MemoryError

    batches = iter(ours.DataLoader([0, Refuses(), 2], None, num_workers=1, pin_memory=True))
    assert next(batches) == 0
    with pytest.raises(MemoryError, match="while pinning"):
        next(batches)
    assert list(batches) == [2]


def test_at_exit_the_thread_stops_before_persistent_workers(tmp_path):
    script = """
import os, threading, dataloader.torch as ours
from dataloader.executors.processes.process import WorkerProcess
torch.Tensor.pin_memory = torch.Tensor.clone
def dismiss(self, original=WorkerProcess.dismiss):
    os.write(1, f"{threading.active_count()}\\n".encode())
    original(self)
WorkerProcess.dismiss = dismiss
batches = iter(ours.DataLoader(range(99), num_workers=1, persistent_workers=True, pin_memory=True))
next(batches)
print(threading.active_count(), flush=True)
"""
    done = run_python(write_script(tmp_path, FAKE_ACCELERATOR + script))
    assert done.stdout.split()[:2] == ["2", "1"] and not done.stderr


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without one")
def test_without_an_accelerator_pinning_warns_once_and_a_gpu_is_refused():
    loader = ours.DataLoader(range(2), pin_memory=True)
    with pytest.warns(UserWarning, match="no accelerator") as caught:
        assert flat(loader) == flat(loader) == [0, 1]
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="no accelerator"):
        iter(ours.DataLoader(range(2), device="cuda"))
    with pytest.raises(ValueError, match="device must name"):
        ours.DataLoader(range(2), device="toaster")


def test_device_moves_torch_leaves():
    ((tensor, array),) = dataloader.DataLoader([(torch.ones(2), 1)], num_workers=1, device="meta")
    assert tensor.device.type == "meta" and array.tolist() == [1]


@needs_cuda
@pytest.mark.parametrize("pin_memory", [False, True])
def test_batches_arrive_intact_on_a_gpu(pin_memory):
    data = torch.arange(400.0)[:, None].expand(400, 100_000)
    loader = ours.DataLoader(data, 4, num_workers=2, pin_memory=pin_memory, device="cuda")
    extremes = [torch.stack(batch.aminmax(dim=1)) for batch in loader]
    assert torch.cat(extremes, 1).tolist() == [list(range(400))] * 2


@needs_cuda
def test_batches_are_really_pinned():
    assert all(
        batch.is_pinned() for batch in ours.DataLoader(range(4), num_workers=1, pin_memory=True)
    )
