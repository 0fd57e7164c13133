"""How whole programs end, and what they leave behind."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.helpers import environment, eventually, is_gone, run_python, write_script

pytestmark = pytest.mark.processes

# The limit is the promised one. It is a deadline for ending, not a measure of speed.
DEADLINE = 2

PROGRAM = """
import ctypes, os, subprocess, sys, threading, time
import numpy as np
import dataloader as dl

class Data:
    def __init__(self, stuck_from):
        self.stuck_from = stuck_from
    def __len__(self):
        return 1000
    def __getitem__(self, index):
        if index >= self.stuck_from:
            self.tool = subprocess.Popen(["sleep", "60"])
            ctypes.PyDLL(None).sleep(60)  # holds the GIL
        return np.zeros(10_000)

def make(stuck_from=1000):
    options = dict(num_workers=2, persistent_workers=True, multiprocessing_context=sys.argv[1])
    return dl.DataLoader(Data(stuck_from), **options)

def ready():
    print("ready", flush=True)
    sys.stdin.readline()

if __name__ == "__main__":
"""


@contextlib.contextmanager
def program(tmp_path, method, *lines):
    """Gives the process, and its descendants at the time that it called `ready`."""
    script = write_script(tmp_path, PROGRAM + "".join(f"    {line}\n" for line in lines))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-W", "error", script, method]
    with subprocess.Popen(
        command, env=environment(), text=True, process_group=0, **pipes
    ) as process:
        try:
            assert process.stdout.readline() == "ready\n", process.stderr.read()
            yield process, [child.pid for child in psutil.Process(process.pid).children(True)]
        finally:
            process.kill()


def seconds_queued(pids):
    found = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            found[pid] = int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9
    return found


def ends(process, family):
    """The clock stops while one of them could run, but other programs have all the CPUs."""
    deadline, before = time.monotonic() + DEADLINE, seconds_queued([process.pid, *family])
    while True:
        now, queued = time.monotonic(), seconds_queued(before)
        deadline += max((queued[pid] - before[pid] for pid in queued), default=0)
        if process.poll() is not None and all(map(is_gone, family)):
            return process.returncode, process.stderr.read()
        assert now < deadline, f"still there after {DEADLINE} s"
        before = queued
        time.sleep(0.01)


MID_EPOCH = "loader = make(stuck_from=2); batches = iter(loader); next(batches), next(batches)"


def test_ctrl_c_gives_one_traceback(tmp_path, start_method):
    wait = "print('ready', flush=True); next(batches)"
    with program(tmp_path, start_method, MID_EPOCH, wait) as (process, family):
        os.killpg(process.pid, signal.SIGINT)
        code, errors = ends(process, family)
    assert code == -signal.SIGINT and errors.count("Traceback") == 1


def test_the_loader_works_again_after_an_interrupt(tmp_path):
    lines = (
        MID_EPOCH,
        "try: print('ready', flush=True); next(batches)",
        "except KeyboardInterrupt: loader.close(); loader.dataset.stuck_from = 1000",
        "print(len(list(loader)))",
    )
    with program(tmp_path, "fork", *lines) as (process, _):
        process.send_signal(signal.SIGINT)
        assert process.communicate() == ("1000\n", "")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_workers_end_with_a_parent_that_is_killed(tmp_path, start_method, number):
    with program(tmp_path, start_method, MID_EPOCH, "ready()") as (process, _):

        def family():
            return psutil.Process(process.pid).children(True)

        eventually(lambda: [child.name() for child in family()].count("sleep") == 2, 30)
        pids = [child.pid for child in family()]
        process.send_signal(number)
        assert ends(process, pids) == (-number, "")


@pytest.mark.parametrize(
    "state",
    [
        "loader = make(); kept = list(loader)",
        "loader = make(); batches = iter(loader); next(batches), next(batches)",
        f"{MID_EPOCH}; other = iter(make(stuck_from=2)); next(other), next(other)",
        f"{MID_EPOCH}; threading.Thread(target=next, args=[batches], daemon=True).start()",
    ],
    ids=["idle", "mid-epoch", "busy", "waited for"],
)
def test_exit_is_silent_with_the_programs_own_code(tmp_path, start_method, state):
    with program(tmp_path, start_method, state, "ready(); sys.exit(7)") as (process, family):
        process.stdin.close()
        assert ends(process, family) == (7, "")


def test_a_training_thread_may_outlive_the_main_one(tmp_path):
    train = "lambda: threading.main_thread().join() or print(len(list(loader)))"
    lines = "loader = make(); list(loader)", f"threading.Thread(target={train}).start(); ready()"
    with program(tmp_path, "fork", *lines) as (process, _):
        assert process.communicate() == ("1000\n", "")


def test_a_forked_child_leaves_the_parents_workers_and_batches_alone(tmp_path):
    lines = (
        "loader = make(); batches = iter(loader); batch = next(batches); batch += 1",
        "if not os.fork(): own = len(list(loader)); loader.close(); del batch; sys.exit(own % 999)",
        "status = os.wait()[1]; rest = len(list(batches)); ready()",
        "print(status >> 8, rest, batch.min(), loader.stats().restarts)",
    )
    with program(tmp_path, "fork", *lines) as (process, _):
        assert process.communicate() == ("1 999 1.0 0\n", "")


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_script_without_a_main_guard_is_told_so(tmp_path, method):
    script = f"""
        import dataloader as dl
        data = [str(n) for n in range(100_000)]  # more than a pipe holds
        list(dl.DataLoader(data, num_workers=1, multiprocessing_context={method!r}))
    """
    done = run_python(write_script(tmp_path, script), check=False)
    assert done.returncode == 1 and "WorkerError" in done.stderr.splitlines()[-1]
    assert 'if __name__ == "__main__":' in done.stderr.splitlines()[-1]


def test_descriptors_run_out_while_workers_start(tmp_path, start_method):
    script = f"""
        import resource, psutil, dataloader as dl
        if __name__ == "__main__":
            method = {start_method!r}
            loader = dl.DataLoader(range(9), num_workers=1, multiprocessing_context=method)
            list(loader)
            me, loader.num_workers = psutil.Process(), 3
            family = me.children(True)
            for spare in range(1, 14, 3):
                resource.setrlimit(resource.RLIMIT_NOFILE, (me.num_fds() + spare, 1024))
                try:
                    iter(loader)
                except dl.WorkerError as error:
                    print(error)
                resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
                assert len(me.children(True)) <= len(family)
            assert len(list(loader)) == 9
    """
    assert run_python(write_script(tmp_path, script)).stdout.count("out of descriptors") == 5


def test_memory_runs_out_while_workers_start(tmp_path):
    script = """
        import errno, os, psutil, dataloader as dl
        def second_fails(forks=[os.fork]):
            if not forks:
                raise OSError(errno.ENOMEM, "Cannot allocate memory")
            return forks.pop()()
        os.fork = second_fails
        try:
            iter(dl.DataLoader(range(9), num_workers=2, multiprocessing_context="fork"))
        except dl.WorkerError as error:
            print(error, psutil.Process().children())
    """
    said = run_python(write_script(tmp_path, script)).stdout
    assert said.startswith("cannot start the workers: out of memory") and said.endswith("[]\n")


@pytest.mark.parametrize("size", ["4k", "3m"])
def test_a_tiny_or_full_dev_shm_is_no_obstacle(tmp_path, start_method, size):
    mount = f'mount -t tmpfs -o size={size} none /dev/shm && exec "$@"'
    prefix = "unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    script = f"""
        import numpy as np, shm, dataloader as dl
        if __name__ == "__main__":
            table = np.arange(2_000_000).reshape(40, -1)
            small = [shm.tensor(row).share_memory_() for row in table]
            data = dl.TensorDataset(table, shm.tensor(table))
            method = {start_method!r}
            kept = list(dl.DataLoader(data, 2, num_workers=2, multiprocessing_context=method))
            print([(np.concatenate(field) == table).all().item() for field in zip(*kept)])
    """
    assert run_python(write_script(tmp_path, script), prefix=prefix).stdout == "[True, True]\n"
