"""An exception may come between any two calls inside `next()`, and a handler may save a state."""

import _thread
import contextlib
import gc
import itertools
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest

import dataloader as dl
from dataloader.pipes import IterableWrapper
from tests.helpers import Indexed, Stream, flat, run_python, write_script
from tests.resuming import through_json

ALL = list(range(12))


def share(_):
    info = dl.get_worker_info()
    return ALL[info.id :: info.num_workers] if info else ALL


DATASETS = {
    "indexed": lambda: {"dataset": Indexed(12, lambda _, i: np.full(5000, i)), "shuffle": True},
    "sampler": lambda: {"dataset": ALL, "sampler": ALL[::-1]},
    "stream": lambda: {"dataset": Stream(share)},
    "pipe": lambda: {
        "dataset": IterableWrapper([0, 4, 8])
        .flat_map(lambda n: range(n, n + 4))
        .shuffle(buffer_size=3)
    },
}


class Interrupter:
    """Sends a signal at the start of one call. Its handler saves a state and raises."""

    def __init__(self, loader, calls, kind):
        self.loader, self.calls, self.kind = loader, calls, kind
        self.state, self.pid, self.was_raised = None, os.getpid(), False

    def trace(self, frame, event, argument):
        self.calls -= os.getpid() == self.pid
        if self.calls == -1:
            sys.settrace(None)
            # Unlike a call, unpacking leaves the signal pending until the traced code sees it.
            (_,) = map(_thread.interrupt_main, [signal.SIGUSR1])

    def handle(self, number, frame):
        self.state = through_json(self.loader.state_dict())
        raise self.kind

    def next(self, batches, got):
        previous = signal.signal(signal.SIGUSR1, self.handle)
        sys.settrace(self.trace)
        try:
            got.extend(itertools.islice(batches, 1))
        except self.kind:
            self.was_raised = True
        finally:
            sys.settrace(None)
            signal.signal(signal.SIGUSR1, previous)


def numbers(batches):
    return [int(np.ravel(sample)[0]) for batch in batches for sample in batch]


@pytest.mark.sweep
@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.parametrize(("workers", "before"), [(0, 0), (0, 2), (0, 3), (1, 1), (1, 3)])
def test_an_interrupt_at_each_call_in_turn_loses_nothing(name, workers, before):
    def make(workers):
        return dl.DataLoader(batch_size=3, num_workers=workers, seed=0, **DATASETS[name]())

    expected = numbers(make(0))
    assert sorted(expected) == ALL
    gc.freeze()  # each new loader looks through the heap
    try:
        for calls in itertools.count(step=1 if before else 29):  # a first batch makes thousands
            with make(workers) as loader, make(0) as resumed:
                batches = iter(loader)
                got = list(itertools.islice(batches, before))
                kind = (KeyboardInterrupt, TimeoutError)[calls % 2]
                (interrupter := Interrupter(loader, calls, kind)).next(batches, got)
                if interrupter.state is None:
                    break
                assert interrupter.was_raised
                for state in (interrupter.state, through_json(loader.state_dict())):
                    resumed.load_state_dict(state), resumed.set_epoch(0)
                    assert numbers([*got, *resumed]) == expected, calls
                try:
                    assert numbers([*got, *batches]) == expected, calls
                except RuntimeError as error:
                    assert "was interrupted" in str(error) and name in ("sampler", "stream")
    finally:
        gc.unfreeze()
    assert calls > 10


@pytest.fixture
def alarm():
    previous = signal.getsignal(signal.SIGUSR1)
    timers = []

    def ring(handler, seconds):
        signal.signal(signal.SIGUSR1, handler)
        timers.append(
            threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
        )
        timers[-1].start()

    yield ring
    for timer in timers:
        timer.join()
    signal.signal(signal.SIGUSR1, previous)


def watchdog(number, frame):
    del number, frame
    raise TimeoutError


def slowly(items):
    return (time.sleep(0.3 * (item == 6)) or item for item in items)


@pytest.mark.processes
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Indexed(12, lambda _, i: next(slowly([i]))), {"skip_errors": OSError}),
        (Indexed(12, lambda _, i: next(slowly([i]))), {"num_workers": 2}),
        (Stream(lambda _: slowly(ALL)), {"num_workers": 1}),
    ],
)
def test_the_iterator_goes_on_after_an_exception_from_a_handler(dataset, options, alarm):
    batches = iter(dl.DataLoader(dataset, 2, **options))
    got = list(itertools.islice(batches, 3))
    alarm(watchdog, 0.05)
    with pytest.raises(TimeoutError):
        got.extend(batches), time.sleep(30)
    assert flat([*got, *batches]) == ALL


@pytest.mark.sweep
def test_a_new_epoch_after_an_interrupt_never_gets_workers_that_are_out_of_step():
    options = {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 1, "timeout": 20}
    with dl.DataLoader(ALL, 3, **options) as loader:
        for calls in range(60):
            next(batches := iter(loader))
            Interrupter(loader, calls, KeyboardInterrupt).next(batches, [])
            assert flat(loader) == ALL


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sample_may_time_itself_out_and_be_skipped(workers):
    def read(_, index):
        previous = signal.signal(signal.SIGUSR1, watchdog)
        try:
            return signal.raise_signal(signal.SIGUSR1) if index == 1 else index
        finally:
            signal.signal(signal.SIGUSR1, previous)

    loader = dl.DataLoader(Indexed(3, read), num_workers=workers, skip_errors=TimeoutError)
    assert flat(loader) == [0, 2]


def test_interrupts_inside_numpy_lose_no_batch_and_leave_its_global_generator_whole():
    def interrupt(*_):
        if is_loading:
            raise TimeoutError

    bits, is_loading, got = np.random.get_bit_generator(), False, []
    batches = iter(dl.DataLoader(range(3000), None, seed=0))
    gc.collect()  # other tests' dead threads have callbacks, in which Python swallows exceptions
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.005, 0.005)
    try:
        while len(got) < 3000:
            with contextlib.suppress(TimeoutError):
                try:
                    is_loading = True
                    got.extend(batches)
                finally:
                    is_loading = False
                break
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert got == list(range(3000)) and np.random.get_bit_generator() is bits


def test_a_handler_that_c_code_has_installed_stays(tmp_path):
    script = """
        import faulthandler, signal, dataloader
        signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
        faulthandler.register(signal.SIGUSR1, chain=True)
        list(dataloader.DataLoader(range(4), num_workers=1, multiprocessing_context="fork"))
        signal.raise_signal(signal.SIGUSR1)
    """
    done = run_python(write_script(tmp_path, script))
    assert done.stdout == "handled\n" and "most recent call first" in done.stderr


def test_no_python_code_runs_when_a_batch_dies():
    with dl.DataLoader(np.zeros((8, 10_000)), num_workers=1) as loader:
        batches, calls = iter(loader), []
        for kept in ([next(batches)], list(batches)):
            sys.settrace(lambda frame, *_: calls.append(frame.f_code))
            kept.clear()
            sys.settrace(None)
    assert calls == [] and loader.stats().shared_bytes == 0


def test_no_python_code_runs_when_a_generator_or_a_lock_dies_that_a_loader_has_seen():
    seen, calls = [random.Random(0), np.random.default_rng(0).bit_generator.lock], []
    seen += seen  # a lock with two references may be a generator's
    list(dl.DataLoader(range(4), num_workers=1))
    sys.settrace(lambda frame, *_: calls.append(frame.f_code))
    seen.clear()
    sys.settrace(None)
    assert calls == []


@pytest.mark.sweep
@pytest.mark.processes
def test_ctrl_c_is_never_swallowed_while_workers_start_run_and_end():
    rng, loader = random.Random(0), dl.DataLoader(np.zeros((6, 10_000)), num_workers=2)
    for _ in range(40):
        timer = threading.Timer(rng.uniform(0, 0.08), os.kill, (os.getpid(), signal.SIGINT))
        deadline = time.monotonic() + 20
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            while time.monotonic() < deadline:
                next(iter(loader)), list(loader)
        timer.join()


@pytest.mark.parametrize("dataset", [range(60), IterableWrapper(range(60))])
def test_threads_may_each_iterate_one_persistent_loader(dataset):
    def run():
        epochs.extend(sorted(flat(loader)) for _ in range(3))

    options = {"multiprocessing_context": "forkserver", "persistent_workers": True}
    with dl.DataLoader(dataset, 4, True, num_workers=2, **options) as loader:
        epochs, threads = [], [threading.Thread(target=run) for _ in range(3)]
        for method in (threading.Thread.start, threading.Thread.join):
            list(map(method, threads))
    assert epochs == [list(range(60))] * 9 and loader.stats().epochs == 9


def test_threads_may_share_one_iterator():
    batches, got = iter(dl.DataLoader(range(600), 2, num_workers=2)), []
    threads = [threading.Thread(target=got.extend, args=[batches]) for _ in range(3)]
    for method in (threading.Thread.start, threading.Thread.join):
        list(map(method, threads))
    assert sorted(flat(got)) == list(range(600))
