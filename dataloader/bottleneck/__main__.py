"""The command: run a script as Python would, then report."""

import argparse
import atexit
import cProfile
import importlib.util
import json
import os
import runpy
import sys
import traceback
from pathlib import Path
from time import perf_counter

from dataloader.bottleneck import probe
from dataloader.bottleneck.analysis import analyse
from dataloader.bottleneck.recorder import Recorder, Times
from dataloader.bottleneck.report import render
from dataloader.bottleneck.trace import timeline
from dataloader.engine.counters import profilers


def _output(text: str) -> Path:
    path = Path(text).absolute()  # the script may change directory
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write to {text}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write to {text}: its folder is a file")
    return path


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m dataloader.bottleneck",
        usage="%(prog)s [--trace FILE] [--json FILE] [--] (script.py | -m module) [args]",
        description="Run a script once, and say whether and why its loop waits for data.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--trace", type=_output, metavar="FILE", help="write a timeline for Perfetto"
    )
    parser.add_argument("--json", type=_output, metavar="FILE", help="write the report as JSON")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, not a file")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    args = parser.parse_args()
    args.command = args.command[args.command[:1] == ["--"] :]
    if not args.command:
        parser.error("name a script to run")
    target = args.command[0]
    if not (_module_exists(target) if args.module else os.path.isfile(target)):
        parser.error(f"there is no {'module' if args.module else 'script'} {target!r}")
    return args


def _module_exists(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def _run(args: argparse.Namespace) -> int | str | None:
    """The script's exit status."""
    target, sys.argv = args.command[0], args.command
    try:
        if args.module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(target))
            runpy.run_path(os.path.abspath(target), run_name="__main__")
    except SystemExit as stop:
        return stop.code
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _finish(
    args: argparse.Namespace, recorder: Recorder, script: Times, origin: float, pid: int
) -> None:
    if pid != os.getpid():  # a child that the script has forked
        return
    analysis = analyse(recorder.records, script)
    if args.json:
        args.json.write_text(json.dumps(analysis, indent=2))
    if args.trace:
        args.trace.write_text(json.dumps(timeline(recorder.records, origin)))
    print(f"\n{render(analysis)}", file=sys.__stdout__, flush=True)  # the script may have its own


def main() -> None:
    args, recorder, profile, script = _parse(), Recorder(), cProfile.Profile(), Times()
    profilers.append(recorder)
    # At exit, since training may go on in a thread.
    atexit.register(_finish, args, recorder, script, perf_counter(), os.getpid())
    probe.push(profile)
    status = _run(args)
    probe.pop()
    script.add(probe.drain(profile))
    sys.exit(status)


if __name__ == "__main__":
    main()
