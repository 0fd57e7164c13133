"""A worker that can never go on is an error, and one that merely waits is left alone."""

import multiprocessing
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import dataloader as dl
from shm import system
from tests.helpers import Indexed, Stream, flat, run_python, write_script


def forked(dataset, **options):
    return dl.DataLoader(dataset, **{"num_workers": 1, "multiprocessing_context": "fork"} | options)


@pytest.mark.linux
@pytest.mark.parametrize("where", ["sample", "stream", "hook"])
def test_a_lock_that_was_held_at_the_fork_is_an_error_with_the_stack_and_the_cure(where):
    def take_the_lock(*_):
        return [lock.acquire()]

    (lock := threading.Lock()).acquire()
    loader = {
        "sample": lambda: forked(Indexed(4, take_the_lock)),
        "stream": lambda: forked(Stream(take_the_lock)),
        "hook": lambda: forked(range(4), worker_init_fn=take_the_lock),
    }[where]()
    message = r'(?s)worker 0 is deadlocked.*context="forkserver".*in take_the_lock'
    with pytest.raises(dl.WorkerError, match=message):
        list(loader)


@pytest.mark.linux
def test_a_deadlock_is_found_while_other_workers_keep_delivering():
    def produce(_):
        if dl.get_worker_info().id:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(lambda: pool.submit(int).result()).result()
        return iter(lambda: time.sleep(0.01) or 0, 1)

    with pytest.raises(dl.WorkerError, match="worker 1 is deadlocked"):
        list(forked(Stream(produce), num_workers=2, in_order=False, prefetch_factor=2000))


def test_workers_that_wait_for_ten_seconds_are_left_alone():
    def busy_pool():
        deadline = time.monotonic() + 10
        with ThreadPoolExecutor(2) as pool:
            while time.monotonic() < deadline:
                list(pool.map(time.sleep, [0.001] * 4))

    def wake_them():
        lock.release(), ours.send(b"x")

    lock, (ours, theirs) = multiprocessing.get_context("fork").Lock(), socket.socketpair()
    lock.acquire()
    waits = [lock.acquire, lambda: theirs.recv(1), lambda: time.sleep(10), busy_pool]
    waits.append(lambda: threading.Event().wait(10))
    loader = forked(Indexed(5, lambda _, i: [waits[i](), i][1]), num_workers=5, worker_init_fn=abs)
    with ours, theirs:
        batches = iter(loader)
        (timer := threading.Timer(10, wake_them)).start()
        assert flat(batches) == list(range(5)) and loader.stats().restarts == 0
        timer.join()


@pytest.mark.processes
@pytest.mark.filterwarnings("ignore::dataloader.WorkerRestartWarning")
def test_forked_workers_that_keep_dying_on_their_first_batch_are_told_the_cure():
    def die_at(first):
        return forked(Indexed(4, lambda _, i: os._exit(3) if i >= first else i), max_restarts=0)

    with pytest.raises(dl.WorkerError, match='context="forkserver"'):
        list(die_at(0))
    with pytest.raises(dl.WorkerError) as caught:
        list(die_at(2))
    assert "forkserver" not in str(caught.value)


@pytest.mark.processes
def test_time_spent_suspended_does_not_count_towards_the_timeout(tmp_path):
    script = """
        import os, subprocess, time, dataloader as dl
        def suspend_the_job(samples):
            job = f"{os.getppid()} {os.getpid()}"
            subprocess.run(f"sleep 0.1; kill -STOP {job}; sleep 3; kill -CONT {job}", shell=True)
            return time.sleep(0.3) or samples
        options = dict(collate_fn=suspend_the_job, timeout=2.5, multiprocessing_context="fork")
        print(list(dl.DataLoader([7], num_workers=1, **options)))
    """
    assert run_python(write_script(tmp_path, script)).stdout == "[[7]]\n"


@pytest.mark.linux
def test_a_stopped_worker_is_not_stuck():
    if not (pid := os.fork()):
        threading.Event().wait()
    try:
        while not system.stuck_threads(pid):
            time.sleep(0.01)
        os.kill(pid, signal.SIGSTOP), os.waitpid(pid, os.WUNTRACED)
        assert system.stuck_threads(pid) is None
    finally:
        os.kill(pid, signal.SIGKILL), os.waitpid(pid, 0)
