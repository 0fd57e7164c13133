import multiprocessing
import os
import signal
import threading

import numpy as np
import pytest

import shm
from tests.helpers import run_python, write_script


def write_through_all(tensor, row, queue, connection):
    assert tensor.storage() is row.storage()
    row[0] = 1
    column = queue.get()
    assert column.storage() is tensor.storage()
    column[0] = 2
    borrowed, piped = connection.recv()
    borrowed[0] = piped[0, 0] = 3


def test_tensors_cross_arguments_queues_and_pipes_without_a_copy(start_method):
    context = multiprocessing.get_context(start_method)
    t, lender = shm.zeros(2, 2, dtype=int), np.zeros(1)
    alias, queue, (ours, theirs) = t.numpy(), context.SimpleQueue(), context.Pipe()
    if start_method == "fork":  # nothing is pickled, so nothing would move it
        t.share_memory_()
    process = context.Process(target=write_through_all, args=(t, t[1], queue, theirs))
    process.start()
    queue.put(t[:, 1])
    ours.send((shm.from_numpy(lender), t))
    process.join()
    assert process.exitcode == 0
    assert alias.tolist() == [[3, 2], [1, 0]] and lender[0] == 0
    for end in (queue, ours, theirs):
        end.close()


def test_a_forked_child_shares_its_own_copies():
    already, private = shm.ones(2000).share_memory_(), shm.ones(2000)
    alias, tiny = private.numpy(), shm.ones(1).share_memory_()
    if not (pid := os.fork()):
        private.share_memory_()[...] = 5
        shm.tensor([5.0]).share_memory_()
        del already
        os._exit(0)
    os.waitpid(pid, 0)
    assert (private.share_memory_().numpy() == 1).all() and alias[0] == 1
    assert (already.numpy() == 1).all() and tiny.item() == 1


@pytest.mark.parametrize("exported", [False, True])
def test_100_000_tiny_tensors_need_few_descriptors_and_mappings(tmp_path, exported):
    script = f"""
        import resource, shm
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        tensors = [shm.tensor([n]) for n in range(100_000)]
        aliases = [t.numpy() for t in tensors] if {exported} else tensors
        for t in tensors:
            t.share_memory_()
        assert all(t.is_shared() for t in tensors)
        assert [alias.item() for alias in aliases] == list(range(100_000))
        print(len(open("/proc/self/maps").readlines()))
    """
    assert int(run_python(write_script(tmp_path, script)).stdout) < 1000


def test_a_child_that_is_forked_during_another_threads_move_can_move_too():
    def export_until_stopped():
        while not stop.is_set():
            shm.ones(2000).numpy()

    stop, mover = threading.Event(), threading.Thread(target=export_until_stopped)
    mover.start()
    try:
        for _ in range(20):
            if not (pid := os.fork()):
                signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(10)
                os._exit(int(shm.ones(2000).share_memory_().numpy()[0]) - 1)
            assert os.waitpid(pid, 0)[1] == 0
    finally:
        stop.set(), mover.join()
