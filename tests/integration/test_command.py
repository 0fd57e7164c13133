"""`python -m dataloader.torch`."""

import json

import pytest

from tests.helpers import ROOT, run_python, write_script
from tests.integration.launching import torchrun

COMMAND = "-m", "dataloader.torch"
OURS = "runs on shm-dataloader"
TRAIN = """
    import torch
    class Damaged(Exception): pass
    class Data:
        def __len__(self): return 4
        def __getitem__(self, index):
            if index == 2:
                raise Damaged
            return index
    def train(*_):
        print(*torch.utils.data.DataLoader(Data(), None, num_workers=1), flush=True)
"""
SKIP = "--skip-errors", "KeyError,__main__.Damaged"


@pytest.mark.parametrize("target", [["script.py"], ["-m", "script"]], ids=["file", "module"])
def test_the_script_runs_as_under_python(tmp_path, target):
    script = """
        import sys
        print(__name__, __file__, __spec__ and __spec__.name, sys.argv, sys.path, sys.flags)
        print(sys.stdout.write_through, {"torch", "numpy"} & sys.modules.keys(), sys.customised)
        sys.exit(7)
    """
    write_script(tmp_path, script)
    (tmp_path / "site").mkdir()
    write_script(tmp_path / "site", "import sys; sys.customised = True", "sitecustomize.py")
    options = {"cwd": tmp_path, "check": False, "PYTHONPATH": f"{ROOT}:{tmp_path / 'site'}"}
    arguments = *target, "--quiet", "-m", "a b"
    plain = run_python("-W", "ignore", "-Bu", *arguments, **options)
    ours = run_python("-W", "ignore", "-Bum", "dataloader.torch", *arguments, **options)
    assert (ours.stdout, ours.stderr, ours.returncode) == (plain.stdout, "", 7)


def test_flags_reach_the_script_and_the_processes_that_it_starts(tmp_path):
    main = """
    if __name__ == "__main__":
        import dataloader.torch
        train()
        torch.multiprocessing.spawn(train)
    """
    flags = *SKIP, "--no-reseed", "--threads-per-worker=2", "--max-restarts=0", "--device=cpu"
    done = run_python(*COMMAND, *flags, write_script(tmp_path, TRAIN + main))
    assert done.stdout == "0 1 3\n" * 2
    assert done.stderr.count(f"{OURS} with reseed=False, threads_per_worker=2, skip_errors=") == 2
    assert "max_restarts=0, device='cpu'" in done.stderr


@pytest.mark.timeout(180)
def test_it_works_under_torchrun(tmp_path):
    script = write_script(tmp_path, TRAIN + "    train()")
    assert torchrun(2, *COMMAND, *SKIP, script).stdout.count(OURS) == 2


@pytest.mark.parametrize("profiler_first", [False, True])
def test_the_profiler_sees_such_a_script(tmp_path, profiler_first):
    script, saved = write_script(tmp_path, TRAIN + "    train()"), tmp_path / "report.json"
    profiler, command = ("-m", "dataloader.bottleneck", "--json", saved), (*COMMAND, *SKIP)
    both = (*profiler, *command) if profiler_first else (*command, *profiler)
    said = run_python(*both, script).stdout
    assert "Loader 1: Data at script.py:11" in said and "are not seen" not in said
    assert len(json.loads(saved.read_text())["loaders"]) == 1


@pytest.mark.parametrize("name", ["dataloader", "shm"])
def test_a_module_of_our_name_beside_the_script_is_named_and_left_alone(tmp_path, name):
    write_script(tmp_path, "import torch; mine = True", f"{name}.py")
    done = run_python(*COMMAND, write_script(tmp_path, f"import {name}; print({name}.mine)"))
    assert done.stdout == "True\n" and f"{tmp_path}/{name}.py here: rename" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"), [([], "name a script"), (["--seed=1", "a.py"], "manual_seed")]
)
def test_bad_arguments_are_named(arguments, cause):
    done = run_python(*COMMAND, *arguments, check=False)
    assert done.returncode == 2 and cause in done.stderr
