"""Scripts that use a library's own loader, under `python -m dataloader.torch` and under Python."""

import subprocess
import sys
from functools import partial

from benchmarks.suite import Suite

COMMANDS = {"command": ["-m", "dataloader.torch", "--quiet"], "python": []}

suite = Suite("benchmarks.libraries", __doc__, tuple(COMMANDS))


def rate(name: str, variant: str) -> float:
    command = [sys.executable, *COMMANDS[variant], "-m", f"benchmarks.programs.{name}"]
    return float(subprocess.run(command, check=True, capture_output=True).stdout)


for library in ("timm", "monai", "geometric", "opacus"):
    suite.add(library, partial(rate, f"with_{library}"), "samples/s")

if __name__ == "__main__":
    suite.run(suite.parse())
