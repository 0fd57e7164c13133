"""The command: become Python running the script, with `install` arranged for all its processes."""

import argparse
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from dataloader.torch import patching

_STARTUP = Path(__file__).parent / "startup"


def _parse() -> tuple[dict[str, Any], list[str]]:
    """The options of `install`, and Python's arguments from the script on."""
    parser = argparse.ArgumentParser(
        "python -m dataloader.torch",
        usage="%(prog)s [options] [--] (script.py | -m module) [args]",
        description="Run a PyTorch program unchanged, with its DataLoaders on shm-dataloader.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--no-reseed", dest="reseed", action="store_false", help="leave held generators alone")
    add("--threads-per-worker", type=int, metavar="N", help="for datasets that wait on I/O")
    add("--skip-errors", metavar="CLASSES", help="as in OSError,PIL.UnidentifiedImageError")
    add("--max-restarts", type=int, metavar="N", help="how often a worker may die on one batch")
    add("--device", help="the torch device on which batches are delivered")
    add("--backend", choices=["ray"], help="run the workers on a Ray cluster")
    add("--even-ranks", action="store_true", help="end streams on the same step on all ranks")
    add("--prefetch-factor", type=int, metavar="N", help="read exactly so far ahead by default")
    add("--quiet", action="store_true", help="print no line for each loader")
    add("--seed", help=argparse.SUPPRESS)  # so that `install` can say what to do instead
    add("-m", dest="module", action="store_true", default=False, help="run a module, not a file")
    add("command", nargs=argparse.REMAINDER, default=[], help="the script and its arguments")
    options = vars(parser.parse_args())
    is_module, command = options.pop("module"), options.pop("command")
    if not (command := command[command[:1] == ["--"] :]):
        parser.error("name a script to run")
    if sys.flags.ignore_environment:
        parser.error("it works through PYTHONPATH, which Python's -E and -I switch off")
    try:
        patching.install(**options).close()
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    return options, ["-m"] * is_module + command


def _arguments_before_ours() -> list[str]:
    """Python's own, such as `-u`, and those of a profiler that runs this module."""
    before = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    match = re.fullmatch(r"(.*?)(-\w*)m\0?dataloader\.torch", "\0".join(before), re.DOTALL)
    if match is None:
        return []
    return match[1].split("\0")[:-1] + [match[2]] * (match[2] != "-")


def main() -> None:
    options, command = _parse()
    root = str(_STARTUP.parents[2])
    only_here = [root] * (sys.path[0] == root)  # it is run from a clone
    folders = [str(_STARTUP), *only_here, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(folders)
    os.environ[patching.VARIABLE] = json.dumps(options)
    os.execv(sys.executable, [sys.executable, *_arguments_before_ours(), *command])


if __name__ == "__main__":
    main()
