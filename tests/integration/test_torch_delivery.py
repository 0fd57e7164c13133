"""Pinning and `device=`. Without a GPU, only torch's allocator is stood in for."""

import collections
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dataloader
import dataloader.torch as ours
from tests.helpers import Indexed, flat, run_python, write_script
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


class Slotted(collections.abc.MutableMapping):
    __slots__ = ("fields",)

    def __init__(self, **fields):
        self.fields = fields

    def __getitem__(self, key):
        return self.fields[key]

    def __setitem__(self, key, value):
        self.fields[key] = value

    def __delitem__(self, key):
        del self.fields[key]

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return len(self.fields)


class MovesInPlace:
    def __init__(self):
        self.parts, self.lock = {"x": [torch.ones(2)]}, threading.Lock()

    def __getstate__(self):
        return vars(self) | {"lock": None if dataloader.get_worker_info() else self.lock}

    def to(self, device):
        self.parts["x"][0] = self.parts["x"][0].to(device)
        return self


@pytest.fixture
def calls(monkeypatch):
    """The device "meta" stands in for an accelerator. This lists what is asked of that."""

    class Stream:
        def __init__(self, device):
            note("stream", device)

        def record_event(self):
            return "copied"

        def wait_event(self, event):
            note("wait", event)

    def note(*call):
        made.append((threading.current_thread().name, *call))

    def record(tensor, stream):
        assert tensor.is_meta and tensor.layout is torch.strided and stream is consumer
        note("record", tensor)

    made = []
    consumer = Stream(None)
    made.clear()
    monkeypatch.setattr("dataloader.torch.delivery._HOST", ["cpu"])
    monkeypatch.setattr(torch, "Stream", Stream)
    monkeypatch.setattr(torch.Tensor, "record_stream", record)
    for name, stand_in in {
        "is_available": lambda: True,
        "current_accelerator": lambda: torch.device("meta"),
        "current_stream": lambda _: consumer,
        "set_device_index": lambda index: note("device", index),
        "set_stream": lambda _: note("use stream"),
    }.items():
        monkeypatch.setattr(torch.accelerator, name, stand_in)
    return made


def test_every_tensor_on_the_device_is_recorded_and_the_dataset_stays(calls, workers):
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])
    sample = {"packed": packed, "slots": Slotted(a=torch.ones(2)), "object": MovesInPlace()}
    options = {"collate_fn": lambda sample: sample, "num_workers": workers, "device": "meta:1"}
    (batch,) = ours.DataLoader([sample], None, **options)

    def tensors(of):
        return of["packed"].data, of["slots"]["a"], of["object"].parts["x"][0]

    assert all(t.is_meta for t in tensors(batch)) and all(t.is_cpu for t in tensors(sample))
    assert batch["packed"].batch_sizes.tolist() == [2, 2, 1] and type(batch["slots"]) is Slotted
    recorded = [call[2] for call in calls if call[1] == "record"]
    assert sorted(map(id, recorded)) == sorted(map(id, tensors(batch)))
    assert calls[:4] == [
        ("dataloader-pin", "device", 1),
        ("dataloader-pin", "stream", torch.device("meta:1")),
        ("dataloader-pin", "use stream"),
        ("MainThread", "wait", "copied"),
    ]


def test_a_sparse_tensor_is_recorded_by_its_parts(calls):
    (batch,) = ours.DataLoader([torch.eye(3).to_sparse()], None, device="meta:0")
    recorded = [call[2].dtype for call in calls if call[1] == "record"]
    assert batch.is_sparse and recorded == [torch.int64, torch.float32]


def test_only_the_pinning_thread_is_limited_to_one_core(pinned_on):
    class Counts:
        def pin_memory(self):
            return torch.get_num_threads()

    before = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        assert list(ours.DataLoader([Counts()], None, pin_memory=True)) == [1]
        with ThreadPoolExecutor() as later:
            assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_num_threads(before)


WORKERS_MEMORY = torch.zeros(2)


def borrow():
    return WORKERS_MEMORY


def test_a_batch_that_a_worker_made_on_a_device_outlives_that_worker(monkeypatch):
    def synchronize():
        WORKERS_MEMORY.fill_(-1)  # from now on the worker may end

    WORKERS_MEMORY.fill_(5)
    monkeypatch.setattr(torch.multiprocessing.reductions, "reduce_tensor", lambda _: (borrow, ()))
    stream = types.SimpleNamespace(synchronize=synchronize)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: stream)
    (batch,) = ours.DataLoader([torch.empty(2, device="meta")], None, num_workers=1)
    assert (batch.tolist(), WORKERS_MEMORY.tolist()) == ([5, 5], [-1, -1])


@needs_cuda
def test_batches_from_a_workers_gpu_outlive_it():
    dataset = Indexed(4, lambda _, index: torch.full((9,), index, device="cuda"))
    batches = list(ours.DataLoader(dataset, 2, num_workers=1, multiprocessing_context="spawn"))
    assert torch.cat(batches)[:, 0].tolist() == [0, 1, 2, 3]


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
