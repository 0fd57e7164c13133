"""Faults inside a running program: each kind, in each phase of a worker's life."""

import asyncio
import ctypes
import dataclasses
import faulthandler
import logging
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import threading
import time
import traceback
import warnings

import numpy as np
import psutil
import pytest

import dataloader as dl
from dataloader.engine import dispatcher
from dataloader.executors.processes.channel import Channel
from dataloader.pipes import IterableWrapper
from shm import system
from tests.helpers import assert_same, eventually, flat, is_gone

pytestmark = pytest.mark.processes


class Faulty:
    """Calls `fault` at sample 5: every time, or the first time only if there is a `marker`."""

    def __init__(self, fault, marker=None, length=12):
        self.fault, self.marker, self.length = fault, marker, length

    def __len__(self):
        return self.length

    def strike(self, *args):
        if self.marker is None or not self.marker.exists():
            if self.marker:
                self.marker.touch()
            return self.fault()

    def __getitem__(self, index):
        return (self.strike() or index) if index == 5 else index


class FaultyStream:
    def __init__(self, fault):
        self.fault = fault

    def __iter__(self):
        yield from range(4)
        self.fault()
        yield 4


class PickyError(Exception):
    __slots__ = ("slot",)

    def __init__(self, *, path, code):
        super().__init__(f"{path} failed")
        self.path, self.slot = path, code


def raise_picky():
    raise PickyError(path="a.jpg", code=7)


def make(dataset, method=None, batch_size=2, **options):
    options = {"num_workers": 2, "multiprocessing_context": method} | options
    return dl.DataLoader(dataset, batch_size, **options)


def test_an_error_comes_whole_at_its_turn_and_the_epoch_goes_on(start_method):
    batches = iter(make(Faulty(raise_picky), start_method))
    assert flat([next(batches), next(batches)]) == [0, 1, 2, 3]
    with pytest.raises(PickyError) as caught:
        next(batches)
    error, text = caught.value, "".join(traceback.format_exception(caught.value))
    assert (error.args, error.path, error.slot) == (("a.jpg failed",), "a.jpg", 7)
    assert "in raise_picky" in text and "sample 5" in text
    assert flat(batches) == list(range(6, 12))


@pytest.mark.parametrize(
    "fault",
    [
        lambda: open("/no/such/file"),  # noqa: SIM115
        lambda: b"\xff".decode(),
        lambda: {}["key"],
        lambda: compile("(", "name", "exec"),
        lambda: subprocess.run(["false"], check=True),
        lambda: np.ones(2).sum(axis=3),
    ],
)
def test_well_known_errors_keep_their_type_and_text(fault):
    with pytest.raises(Exception) as original:
        fault()
    with pytest.raises(original.type) as caught:
        list(make(Faulty(fault)))
    assert (str(caught.value), caught.value.args) == (str(original.value), original.value.args)


def test_errors_of_collate_go_on_and_those_of_a_hook_or_stream_end_the_iterator(start_method):
    strike = Faulty(raise_picky).strike
    batches = iter(make(range(4), start_method, collate_fn=strike))
    for samples in (r"\[0, 1\]", r"\[2, 3\]"):
        with pytest.raises(PickyError, match=f"collating samples {samples}"):
            next(batches)
    hooked = make(range(4), start_method, worker_init_fn=strike)
    streamed = make(FaultyStream(raise_picky), start_method, skip_errors=PickyError)
    for loader in (hooked, streamed):
        batches = iter(loader)
        with pytest.raises(PickyError):
            list(batches)
        assert list(batches) == []


def test_a_samplers_error_comes_after_the_batches_before_it():
    batches = iter(make(range(4), sampler=FaultyStream(raise_picky)))
    assert flat([next(batches), next(batches)]) == [0, 1, 2, 3]
    with pytest.raises(PickyError):
        next(batches)


def test_a_state_saved_after_an_error_loads_that_batch_again(tmp_path):
    loader = make(Faulty(raise_picky, tmp_path / "once"))
    with pytest.raises(PickyError):
        list(loader)
    loader.load_state_dict(loader.state_dict())
    assert flat(loader) == list(range(4, 12))


@pytest.mark.parametrize("workers", [0, 2])
def test_stop_iteration_is_an_error_not_a_short_epoch(workers):
    with pytest.raises(RuntimeError, match=r"(?s)StopIteration escaped.*sample 5"):
        list(make(Faulty(lambda: next(iter(()))), num_workers=workers))


def unpicklable_sample():
    return {"meta": [0, threading.Lock()]}


def raise_unpicklable():
    error = ValueError("bad")
    error.guard = threading.Lock()
    raise error


class RefusesToLoad:
    def __reduce__(self):
        return raise_picky, ()


def test_what_cannot_be_pickled_is_named_with_its_place(start_method):
    with pytest.raises(pickle.PicklingError, match=r"batch\['meta'\]\[1\], a _thread.lock"):
        list(make(Faulty(unpicklable_sample), start_method, None))
    with pytest.raises(ValueError, match=r"attribute 'guard', a _thread\.lock"):
        list(make(Faulty(raise_unpicklable), start_method))
    with pytest.raises(PickyError, match="unpickling a batch"):
        list(make(Faulty(RefusesToLoad), start_method, None))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_dataset_that_cannot_travel_is_named(method):
    with pytest.raises(pickle.PicklingError, match=r"dataset\.fault\['meta'\]\[1\], a _thread"):
        list(make(Faulty(unpicklable_sample()), method))
    with pytest.raises(PickyError, match="unpickling the dataset"):
        list(make(Faulty(RefusesToLoad()), method))


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def crash():
    faulthandler.disable()
    ctypes.string_at(0)


def exit_quietly():
    os._exit(0)


def die_while_sending():
    def send_half(self, message, descriptor=None):
        self.socket.sendall((1000).to_bytes(8, "little") + b"half a message")
        kill()

    Channel.send = send_half


def restarts_in(warned):
    return sum(one.category is dl.WorkerRestartWarning for one in warned)


def note_start(log, worker):
    with log.open("a") as file:
        print(worker, file=file)


@pytest.mark.parametrize("death", [kill, crash, exit_quietly, die_while_sending])
def test_a_dead_worker_is_replaced_and_nothing_is_lost(start_method, death, tmp_path):
    log = tmp_path / "log"
    options = {"worker_init_fn": lambda worker: note_start(log, worker)}
    loader = make(Faulty(death, tmp_path / "once"), start_method, **options)
    with pytest.warns(dl.WorkerRestartWarning, match="worker 0") as caught:
        assert flat(loader) == list(range(12))
    assert restarts_in(caught) == loader.stats().restarts == 1
    assert sorted(log.read_text().split()) == ["0", "0", "1"]


def test_a_kill_while_starting(start_method, tmp_path):
    loader = make(
        range(9), start_method, num_workers=1, worker_init_fn=Faulty(kill, tmp_path / "a").strike
    )
    with pytest.warns(dl.WorkerRestartWarning):
        assert flat(loader) == list(range(9))


def workers_of(loader):
    """Found without waiting for a batch."""
    workers = loader._loader_core.planner._kept.executor._workers
    return [workers[number].pid for number in sorted(workers)]


def test_kills_right_after_launch_while_idle_and_while_shutting_down(start_method):
    with make(range(9), start_method, persistent_workers=True, prefetch_factor=1) as loader:
        with pytest.warns(dl.WorkerRestartWarning):
            batches = iter(loader)
            os.kill(workers_of(loader)[0], signal.SIGKILL)
            assert flat(batches) == list(range(9))
        os.kill(idle := workers_of(loader)[1], signal.SIGKILL)
        eventually(lambda: is_gone(idle))
        with pytest.warns(dl.WorkerRestartWarning, match="worker 1 was killed by SIGKILL"):
            assert flat(loader) == list(range(9))
        dying, frozen = workers_of(loader)
        os.kill(frozen, signal.SIGSTOP)
        killer = threading.Timer(0.05, os.kill, (frozen, signal.SIGKILL))
        killer.start()
        os.kill(dying, signal.SIGKILL)
    killer.join()
    assert is_gone(dying) and is_gone(frozen)


class Rolling(Faulty):
    def set_epoch(self, epoch):
        self.table[:] = epoch

    def __getitem__(self, index):
        return self.table[super().__getitem__(index)]


def test_a_replacement_gets_the_dataset_of_the_current_epoch(start_method, tmp_path):
    dataset = Rolling(kill, tmp_path / "once")
    dataset.table = np.zeros(10_000)
    dataset.marker.touch()
    with make(dataset, start_method, num_workers=1, persistent_workers=True) as loader:
        assert set(flat(loader)) == {0}
        dataset.marker.unlink(), loader.set_epoch(1)
        with pytest.warns(dl.WorkerRestartWarning):
            assert set(flat(loader)) == {1}


def test_a_worker_that_ignores_sigterm_is_killed():
    def stubborn(_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return os.getpid()

    batches = iter(make(Faulty(lambda: time.sleep(60)), num_workers=1, collate_fn=stubborn))
    pid, _ = next(batches), next(batches)
    del batches
    assert is_gone(pid)


class Noisy:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return np.full(5000, self.rng.random()), index, random.random()


@pytest.mark.parametrize("as_pipe", [False, True])
def test_an_epoch_with_20_random_kills_is_bit_identical(as_pipe):
    pipe = IterableWrapper(range(40)).flat_map(lambda n: [(np.full(5000, n), m) for m in range(10)])
    pipe = pipe.shuffle(buffer_size=30).map(lambda item: (*item, dl.sample_rng().random()))
    options = {"seed": 0, "shuffle": True, "persistent_workers": True, "prefetch_factor": 2}
    with make(pipe if as_pipe else Noisy(), **options) as loader:
        calm, stormy, rng = list(loader), [], random.Random(0)
        loader.set_epoch(0)
        moments = {9 * n + rng.randrange(3) for n in range(20)}
        with pytest.warns(dl.WorkerRestartWarning):
            for step, batch in enumerate(loader):
                stormy.append(batch)
                if step in moments:
                    os.kill(rng.choice(workers_of(loader)), signal.SIGKILL)
        assert loader.stats().restarts == 20
    assert_same(stormy, calm)


@pytest.mark.parametrize("max_restarts", [0, 2])
def test_workers_that_keep_dying_raise(start_method, max_restarts):
    loader = make(Faulty(kill), start_method, max_restarts=max_restarts)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(dl.WorkerError, match=r"SIGKILL while reading sample 5.*out of memory"):
            list(loader)
    assert restarts_in(caught) == max_restarts


def test_a_streams_death_raises(start_method):
    with pytest.raises(dl.WorkerError, match=r"SIGSEGV.*hand-written stream"):
        list(make(FaultyStream(crash), start_method))


def hold_the_gil():
    ctypes.PyDLL(None).sleep(60)


def test_a_timeout_shows_the_sample_and_the_stack(start_method, tmp_path):
    def stuck():
        (tmp_path / "stuck").touch()
        while True:
            hold_the_gil()

    batches = iter(make(Faulty(stuck), start_method, sampler=[5], num_workers=1, timeout=0.1))
    eventually((tmp_path / "stuck").exists, 30)
    with pytest.raises(dl.WorkerTimeoutError, match=r"(?s)reading sample 5.*in stuck") as caught:
        next(batches)
    assert isinstance(caught.value, RuntimeError)


def test_a_long_stall_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(dispatcher, "STALL_SECONDS", 0.1)
    gate = multiprocessing.Event()
    opener = logging.Handler()
    opener.emit = lambda record: "sample 5" in record.getMessage() and gate.set()
    monkeypatch.setattr(logging.getLogger("dataloader"), "handlers", [opener])
    batches = iter(
        make(Faulty(lambda: time.sleep(0) or (gate.wait() and None)), "fork", sampler=[5, 5])
    )
    assert flat(batches) == [5, 5]
    assert len(caplog.messages) == 1 and "in wait" in caplog.text


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("threads", [1, 2])
def test_skip_errors(workers, batch_size, threads, caplog):
    options = {"num_workers": workers, "skip_errors": (PickyError,), "threads_per_worker": threads}
    loader = make(Faulty(raise_picky), None, batch_size, **options)
    assert np.hstack(list(loader)).tolist() == [0, 1, 2, 3, 4, *range(6, 12)]
    assert caplog.messages == ["skipped sample 5: PickyError: a.jpg failed"]
    assert loader.stats().skipped == 1
    with pytest.raises(RuntimeError, match="all 3 samples of the epoch failed"):
        list(make(Faulty(raise_picky), None, batch_size, sampler=[5] * 3, **options))


def test_skip_errors_finds_the_sample_inside_getitems():
    class Bulk(Faulty):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    assert flat(make(Bulk(raise_picky, length=8), skip_errors=PickyError)) == [0, 1, 2, 3, 4, 6, 7]


def test_each_worker_reads_an_inherited_file_at_its_own_offset(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(100)))
    with (tmp_path / "data").open("rb", buffering=0) as file:
        file.seek(10)
        loader = make(range(6), "fork", 1, collate_fn=lambda _: file.read(1)[0], worker_init_fn=abs)
        assert list(loader) == [10, 10, 11, 11, 12, 12] and file.tell() == 10


class StartsProcesses:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.tool = subprocess.Popen(["sleep", "60"])
        self.inner = make(
            range(3), "fork", 1, collate_fn=lambda _: os.getpid(), persistent_workers=True
        )
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.map(abs, [-1]) == [1]
        return [self.tool.pid, *self.inner]


def test_a_dataset_may_start_processes_and_they_end_too(start_method):
    (pids,) = make(StartsProcesses(), start_method, None, num_workers=1)
    assert len(set(pids)) == 3
    eventually(lambda: all(map(is_gone, pids)))


def test_a_loader_outlives_the_thread_that_started_its_workers(start_method):
    with make(range(6), start_method, persistent_workers=True) as loader:
        thread = threading.Thread(target=list, args=(loader,))
        thread.start(), thread.join()
        assert flat(loader) == list(range(6)) and loader.stats().restarts == 0


def use_and_leave(connection):
    global _kept
    _kept = make(range(4), "fork", collate_fn=lambda _: os.getpid(), persistent_workers=True)
    connection.send(list(_kept))


@pytest.mark.parametrize("daemon", [False, True])
def test_a_loader_works_in_a_multiprocessing_child(start_method, daemon):
    context = multiprocessing.get_context(start_method)
    ours, theirs = context.Pipe()
    with ours, theirs:
        process = context.Process(target=use_and_leave, args=(theirs,), daemon=daemon)
        process.start()
        pids = ours.recv()
        process.join()
    assert process.exitcode == 0 and not any(map(psutil.pid_exists, pids))


def test_without_dev_shm_loading_goes_on(monkeypatch):
    monkeypatch.setattr(system, "SHM_DIRECTORY", "/no/such/folder")
    table = np.arange(400_000).reshape(8, -1)
    assert_same(np.concatenate(list(make(table, "fork"))), table)


def test_no_signal_handler_or_mask_changes_in_the_caller(start_method):
    def handlers():
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        return mask, [signal.getsignal(number) for number in signal.valid_signals()]

    before = handlers()
    assert all(handlers() == before for _ in make(range(4), start_method))


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


def test_unusual_exceptions_arrive_too():
    def caught(error):
        def fault():
            raise error

        try:
            list(make(Faulty(fault), "fork"))
        except type(error) as arrived:
            return arrived

    late = OSError("late")
    late.errno, late.filename = 5, "a.jpg"
    assert (caught(late).errno, caught(late).filename, caught(FrozenError(3)).code) == (
        5,
        "a.jpg",
        3,
    )
    group = ExceptionGroup("both", [PickyError(path="b", code=1), KeyError(2)])
    assert caught(group).exceptions[0].path == "b"
    assert caught(asyncio.CancelledError("stop")).args == ("stop",)


def test_a_stream_goes_on_after_an_error_of_collate():
    batches = iter(make(FaultyStream(int), None, 1, num_workers=1, collate_fn=lambda n: 12 // n[0]))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [12, 6, 4, 3]
