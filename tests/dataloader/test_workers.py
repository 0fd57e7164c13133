"""What a worker finds when it starts, and which signals it survives."""

import ctypes.util
import gc
import os
import pty
import signal
import subprocess
import sys

import pytest

import dataloader as dl
from tests.helpers import Indexed, environment, flat, run_python, write_script


@pytest.mark.processes
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGUSR2"])
def test_workers_outlive_a_signal_that_the_trainer_handles(tmp_path, start_method, name):
    script = f"""
        import signal, time, psutil, dataloader as dl
        class Stream:
            def __iter__(self):
                return (time.sleep(0.7 * (n == 2)) or n for n in range(6))
        if __name__ == "__main__":
            method = {start_method!r}
            loader = dl.DataLoader(Stream(), None, num_workers=1, multiprocessing_context=method)
            got = [next(batches := iter(loader))]
            signal.signal(signal.{name}, lambda *_: print("saved"))
            for process in (me := psutil.Process(), *me.children(recursive=True)):
                process.send_signal(signal.{name})
            print([*got, *batches], len(list(loader)), loader.stats().restarts)
    """
    done = run_python("-W", "error", write_script(tmp_path, script))
    assert (done.stdout, done.stderr) == ("saved\n[0, 1, 2, 3, 4, 5] 6 0\n", "")


@pytest.mark.linux
@pytest.mark.processes
def test_a_signal_that_the_trainer_does_not_handle_ends_a_worker():
    dataset = Indexed(1, lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(dl.WorkerError, match="killed by SIGTERM"):
        list(dl.DataLoader(dataset, num_workers=1, max_restarts=0))


def test_a_workers_own_processes_can_still_be_terminated():
    def terminate_a_tool(*_):
        with subprocess.Popen(["sleep", "60"]) as tool:
            tool.terminate()
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        if not (pid := os.fork()):
            os._exit(signal.getsignal(signal.SIGTERM))
        return tool.returncode + os.waitpid(pid, 0)[1]

    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        assert flat(dl.DataLoader(Indexed(1, terminate_a_tool), num_workers=1)) == [-signal.SIGTERM]
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_a_worker_collects_garbage_although_the_trainer_does_not():
    dataset = Indexed(1, lambda *_: gc.isenabled() and gc.get_threshold()[0] > 0)
    threshold = gc.get_threshold()
    gc.disable(), gc.set_threshold(0)
    try:
        assert flat(dl.DataLoader(dataset, num_workers=1, multiprocessing_context="fork")) == [True]
        assert not gc.isenabled()
    finally:
        gc.enable(), gc.set_threshold(*threshold)


def test_a_worker_leaves_the_trainers_garbage_alone(tmp_path):
    script = """
        import gc, dataloader as dl
        class Garbage:
            def __del__(self):
                print("finalized", flush=True)
        gc.disable()
        cycles = [[Garbage()] for _ in range(2000)]
        for cycle in cycles:
            cycle.append(cycle)
        del cycles, cycle
        options = dict(num_workers=1, collate_fn=lambda _: gc.collect())
        list(dl.DataLoader([0], multiprocessing_context="fork", **options))
        __import__("os")._exit(0)
    """
    assert run_python(write_script(tmp_path, script)).stdout == ""


@pytest.mark.processes
def test_a_signal_while_the_fork_server_starts_does_not_end_it(tmp_path):
    script = """
        import multiprocessing, signal, dataloader as dl
        if __name__ == "__main__":
            signal.signal(signal.SIGTERM, print)
            multiprocessing.set_forkserver_preload(["preempted"])
            multiprocessing.set_start_method("forkserver")
            print(list(dl.DataLoader([7], None, num_workers=1)))
    """
    write_script(tmp_path, "import os; os.kill(os.getpid(), 15)", "preempted.py")
    assert run_python(write_script(tmp_path, script)).stdout == "[7]\n"


def test_a_file_that_the_fork_server_has_opened_reads_right_in_each_worker(tmp_path):
    script = """
        import multiprocessing, dataloader as dl, opened
        def read(_):
            return opened.file.read(1)
        if __name__ == "__main__":
            multiprocessing.set_forkserver_preload(["opened"])
            multiprocessing.set_start_method("forkserver")
            print(*dl.DataLoader(range(4), num_workers=2, collate_fn=read, worker_init_fn=abs))
    """
    write_script(tmp_path, "file = open(__file__, 'rb', buffering=0)", "opened.py")
    assert run_python(write_script(tmp_path, script)).stdout == "b'f' b'f' b'i' b'i'\n"


@pytest.mark.skipif(not ctypes.util.find_library("omp"), reason="needs LLVM's OpenMP")
def test_llvms_openmp_leaves_no_name_behind(tmp_path, start_method):
    script = f"""
        import ctypes, ctypes.util, os, dataloader as dl
        omp = ctypes.CDLL(ctypes.util.find_library("omp"))
        omp.omp_get_max_threads()
        def use(_):
            return omp.omp_get_num_procs() and os.getpid()
        if __name__ == "__main__":
            options = dict(collate_fn=use, multiprocessing_context={start_method!r})
            (pid,) = dl.DataLoader([0], num_workers=1, **options)
            print([name for name in os.listdir("/dev/shm") if f"LIB_{{pid}}" in name])
    """
    assert run_python(write_script(tmp_path, script)).stdout == "[]\n"


@pytest.mark.processes
def test_a_debugger_in_a_worker_reads_the_terminal(tmp_path, start_method):
    script = f"""
        import fcntl, pdb, random, sys, termios, dataloader as dl
        class Debugged:
            rng = random.Random(0)  # so that a throwaway process reads first
            def __len__(self):
                return 1
            def __getitem__(self, index):
                answer = [0]
                with open("/dev/stdin") as terminal:
                    debugger = pdb.Pdb(stdin=terminal, stdout=sys.stdout)
                    debugger.use_rawinput = False
                    debugger.set_trace()
                    return answer[0]
        if __name__ == "__main__":
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            options = dict(num_workers=1, multiprocessing_context={start_method!r})
            print(list(dl.DataLoader(Debugged(), None, **options)))
    """
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"answer[0] = 42\ncontinue\n")
    command = [sys.executable, write_script(tmp_path, script)]
    options = {"stdin": terminal, "env": environment(), "start_new_session": True, "timeout": 50}
    said = subprocess.run(command, capture_output=True, text=True, **options)
    os.close(keyboard), os.close(terminal)
    assert said.stdout.endswith("[42]\n"), said.stderr


@pytest.fixture
def installed(tmp_path):
    """Writes modules to the user's site-packages. Each notes which processes import it."""
    folder = tmp_path / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
    folder.mkdir(parents=True)
    note = "import os; importer = os.getpid()\n"
    generators = "import random; fresh, fixed = random.Random(), random.Random(1)"
    write_script(folder, note + generators, "heavy.py")
    write_script(folder, f"{note}file = open(__file__)", "opens.py")
    write_script(folder, note, "chosen.py")
    pool = (
        "from concurrent.futures import *\npool = ThreadPoolExecutor(1); pool.submit(int).result()"
    )
    write_script(folder, note + pool, "pooled.py")
    write_script(folder, f"{note}import pooled", "uses_pooled.py")
    write_script(tmp_path, note + "import pooled, uses_pooled, opens, heavy, chosen", "own.py")
    return {
        "PYTHONUSERBASE": str(tmp_path),
        "PYTHONPATH": f"{environment()['PYTHONPATH']}:{folder}",
    }


def test_the_fork_server_preloads_the_libraries_that_are_safe_to_share(tmp_path, installed):
    script = """
        import multiprocessing, os, sys, numpy as np, own, dataloader as dl
        def draw():
            return np.random.rand(), own.heavy.fresh.random(), own.heavy.fixed.random()
        def look(_):
            names = "heavy", "chosen", "own", "pooled", "uses_pooled", "opens"
            assert own.pooled.pool.submit(abs, -1).result() == 1
            preloaded = [name for name in names if sys.modules[name].importer != os.getpid()]
            return preloaded, dict(os.environ)
        if __name__ == "__main__":
            context, before = multiprocessing.get_context("forkserver"), dict(os.environ)
            context.set_forkserver_preload(["chosen"])
            options = dict(collate_fn=look, num_workers=1, multiprocessing_context=context)
            ((preloaded, variables),) = dl.DataLoader([0], **options)
            assert before == dict(os.environ) and before.items() <= variables.items()
            assert not {"PYTHONSAFEPATH", "DATALOADER_PRELOAD"} & variables.keys()
            with context.Pool(1, maxtasksperchild=1) as pool:
                assert np.equal(pool.apply(draw), pool.apply(draw)).tolist() == [0, 0, 1]
            print(preloaded)
    """
    assert run_python(write_script(tmp_path, script), **installed).stdout == "['heavy', 'chosen']\n"
