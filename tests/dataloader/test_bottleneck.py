import json
import signal
import subprocess
import sys

import pytest

from dataloader import DataLoader
from dataloader.bottleneck.analysis import analyse
from dataloader.bottleneck.recorder import LoaderRecord, Times
from dataloader.engine.counters import Counters
from tests.helpers import environment, run_python, write_script

COMMAND = "-m", "dataloader.bottleneck"


def profile(tmp_path, source, *args, **options):
    script, report = write_script(tmp_path, source), tmp_path / "report.json"
    done = run_python(
        *COMMAND, "--json", report, "--trace", tmp_path / "trace", script, *args, **options
    )
    return done, json.loads(report.read_text())


@pytest.mark.parametrize("workers", [0, 1, 4])
def test_any_worker_count_and_start_method_gives_a_report(tmp_path, start_method, workers):
    script = """
        import argparse, multiprocessing, numpy as np, dataloader as dl
        if __name__ == "__main__":
            parser = argparse.ArgumentParser()
            parser.add_argument("--num-workers", type=int), parser.add_argument("--json")
            args = parser.parse_args()
            multiprocessing.set_start_method(args.json)
            dataset = dl.TensorDataset(np.ones(40))
            print(len(list(dl.DataLoader(dataset, 2, num_workers=args.num_workers))))
    """
    done, report = profile(tmp_path, script, "--num-workers", workers, "--json", start_method)
    assert done.stdout.startswith("20\n") and f"num_workers={workers}" in done.stdout
    assert report["loaders"][0]["stats"]["batches"] == 20 and done.stdout.count("\n") < 25
    assert report["loaders"][0]["place"] == "script.py:9"
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if event["ph"] == "X"}) == workers + 1


def test_trivial_work_gets_no_more_workers_or_threads():
    counters, loader = Counters(), DataLoader(range(9), 3)
    record = LoaderRecord(loader._loader_core.config(loader), counters)
    vars(counters).update(epochs=1, batches=3, elapsed=0.002, waited=0.002, fetch=0.001)
    record.busy = record.blocked = 0.001
    assert analyse([record], Times())["loaders"][0]["suggestion"].startswith("nothing")


PLANTED = """
    import sys, time, dataloader as dl
    cause = sys.argv[1]
    def planted(name, seconds):
        if name == cause == "wait":
            time.sleep(seconds)
        elif name == cause:
            until = time.process_time() + seconds
            while time.process_time() < until:
                pass
    class Data(list):
        def __getitem__(self, index):
            planted("getitem", 0.1 if index == 13 else 0.004), planted("wait", 0.008)
            return index
    def collate(samples):
        planted("collate", 0.04)
    def hook(worker):
        planted("start", 0.02)
    options = dict(collate_fn=collate, worker_init_fn=hook, multiprocessing_context="fork")
    loader = dl.DataLoader(Data(range(96)), 8, num_workers=1, **options)
    for _ in range(10 if cause == "start" else 1):
        for batch in loader:
            planted("step", 0.08)
"""


@pytest.mark.parametrize(
    ("cause", "verdict", "suggestion"),
    [
        ("step", "the training step", "nothing in the loader"),
        ("getitem", "the dataset", ("num_workers=", "make planted faster")),
        ("collate", "collation", ("num_workers=", "make planted faster")),
        ("wait", "the dataset", "threads_per_worker=8"),
        ("start", "starting workers", "persistent_workers=True"),
    ],
)
def test_a_planted_cause_is_found(tmp_path, cause, verdict, suggestion):
    done, report = profile(tmp_path, PLANTED, cause)
    (loader,) = report["loaders"]
    assert loader["verdict"] == verdict and loader["suggestion"].startswith(suggestion)
    hottest = (report["script"] if cause == "step" else loader["own"])[0]
    assert (hottest["function"], hottest["line"]) == ("planted", 4)
    assert "script.py:4" in done.stdout
    assert cause != "getitem" or loader["slowest_samples"][0]["index"] == "13"


@pytest.mark.parametrize(
    ("dataset", "epochs", "is_suggested"),
    [
        ("Photos()", 2, True),
        ("Photos()", 1, False),
        ("dl.CachedDataset(Photos(), max_bytes=0)", 2, False),
    ],
)
def test_decoding_that_repeats_leads_to_the_cache(tmp_path, dataset, epochs, is_suggested):
    script = f"""
        import io, numpy as np, dataloader as dl
        from PIL import Image
        Image.effect_noise((1000, 800), 30).save(file := io.BytesIO(), "JPEG")
        class Photos:
            def __len__(self):
                return 32
            def __getitem__(self, index):
                return np.array(Image.open(io.BytesIO(file.getvalue())).crop((0, 0, 9, 9)))
        loader = dl.DataLoader({dataset}, 4, num_workers=1, multiprocessing_context="fork")
        for _ in range({epochs}):
            list(loader)
    """
    (loader,) = profile(tmp_path, script)[1]["loaders"]
    assert loader["suggestion"].startswith("CachedDataset") == is_suggested


def test_a_killed_worker_a_raising_script_and_odd_text_do_not_cost_the_report(tmp_path):
    script = r"""
        import os, pathlib, sys, dataloader as dl
        class Key:
            def __repr__(self):
                return "\x1b[2J\n"
        class Data:
            def __getitem__(self, index):
                if not (marker := pathlib.Path(sys.argv[1])).exists():
                    marker.touch()
                    os.kill(os.getpid(), 9)
                return 0
        list(dl.DataLoader(Data(), sampler=[Key()], num_workers=1, multiprocessing_context="fork"))
        raise KeyError("the script's own")
    """
    done, report = profile(tmp_path, script, tmp_path / "marker", check=False)
    assert done.returncode == 1 and "the script's own" in done.stderr and "runpy" not in done.stderr
    assert report["loaders"][0]["stats"]["restarts"] == 1
    assert r"\x1b[2J\n" in done.stdout and "\x1b" not in done.stdout


def test_threads_are_seen_and_a_redirected_stdout_is_no_obstacle(tmp_path):
    script = """
        import os, sys, threading, time, dataloader as dl
        class Data(list):
            def __getitem__(self, index):
                return time.sleep(0.02) or 0
        loader = dl.DataLoader(Data(range(16)), 4, threads_per_worker=2)
        sys.stdout = open(os.devnull, "w")
        threading.Thread(target=list, args=[loader]).start()
    """
    done, report = profile(tmp_path, script)
    assert report["loaders"][0]["own"][0]["function"] == "Data.__getitem__"
    assert "4 batches" in done.stdout


def test_a_module_runs_with_its_own_name_arguments_and_exit_code(tmp_path):
    write_script(tmp_path, "import sys; print(__name__, sys.argv[1:]); sys.exit(5)", "train.py")
    for how in (["-m", "train"], ["--", "train.py"]):
        done = run_python(*COMMAND, *how, "-m", "--", "x", cwd=tmp_path, check=False)
        assert done.returncode == 5 and done.stdout.startswith("__main__ ['-m', '--', 'x']\n")


def test_an_endless_run_reports_on_ctrl_c(tmp_path):
    script = """
        import itertools, dataloader as dl
        loader = dl.DataLoader(itertools.count(), num_workers=1, multiprocessing_context="fork")
        for step, _ in enumerate(loader):
            if step == 5:
                print("running", flush=True)
    """
    command = [sys.executable, *COMMAND, write_script(tmp_path, script)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        out, errors = process.communicate()
    assert process.returncode == 130 and "Verdict" in out and "KeyboardInterrupt" in errors


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing.py"], "no script 'missing.py'"),
        (["-m", "missing.module"], "no module"),
        (["--json", "no/folder.json", "script.py"], "cannot write to no/folder.json"),
        (["--trace", ".", "script.py"], "cannot write"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(tmp_path, args, message):
    write_script(tmp_path, "print('ran')")
    done = run_python(*COMMAND, *args, cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr
