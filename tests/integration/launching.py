"""Starting programs with several ranks, and reading what each rank saw."""

import json
import subprocess
import sys

from tests.helpers import environment


def torchrun(ranks, *args, check=True, cwd=None, timeout=150):
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *map(str, args),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment(), cwd=cwd, **pipes) as launcher:
        try:
            output, _ = launcher.communicate(timeout=timeout)
        finally:
            launcher.terminate()  # a kill would leave its ranks running
    assert launcher.returncode == 0 or not check, output
    return subprocess.CompletedProcess(command, launcher.returncode, output)


def reports(folder, name):
    """What the ranks wrote to `<name>-<rank>.json`, by rank."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}-*.json"))]


def joined(lists):
    return [item for part in lists for item in part]
