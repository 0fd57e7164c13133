"""Run seeded programs under torch's loader and both of ours, and print those that we get wrong."""

import argparse
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.integration.differential import programs, runner, source

ROOT = Path(__file__).parents[3]  # not that of the helpers, which would import this `shm`


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=2000, help="how many programs")
    parser.add_argument("--jobs", type=int, default=2, help="how many run at a time")
    parser.add_argument("--checkout", type=Path, default=ROOT, help="whose loader is tested")
    parser.add_argument("--show", type=int, metavar="SEED", help="write out and print one program")
    arguments = parser.parse_args()
    if not (arguments.checkout / "dataloader").is_dir():
        parser.error(f"there is no dataloader package in {arguments.checkout}")
    return arguments


def show(seed, checkout):
    program = programs.build(seed)
    print(f"# seed {seed}: {program}")
    files = source.write(program, Path(tempfile.mkdtemp(prefix=f"differential-{seed}-")))
    for file in files:
        print(f"\n# {file}\n{file.read_text()}")
    print("# Run it with torch, plain or drop-in:")
    print(f"# PYTHONPATH={checkout} {sys.executable} {files[-1]} plain")


def report(verdict):
    reasons = "; ".join(f"{name}: {fault[:140]}" for name, fault in verdict.faults.items())
    print(f"seed {verdict.program.seed} ({verdict.program}) -> {reasons}", flush=True)


def check_all(seeds, jobs, checkout):
    started, totals = time.monotonic(), Counter()
    print(f"testing {runner.prepare(checkout)}", flush=True)
    with ProcessPoolExecutor(jobs, runner.FORK) as pool:
        for verdict in pool.map(runner.check, seeds):
            totals.update(
                right=int(verdict.torch_is_right),
                sampling=int(verdict.program.kind == "sampling stream"),
                failures=int(bool(verdict.faults)),
                refusals=int(verdict.refused),
            )
            if verdict.faults:
                report(verdict)
    print(
        f"{len(seeds)} programs in {time.monotonic() - started:.0f} s: "
        f"torch is right in {totals['right']}, {totals['sampling']} only sample at random; "
        f"{totals['failures']} failures, {totals['refusals']} allowed refusals"
    )
    return totals["failures"]


def main():
    arguments = parse_arguments()
    checkout = arguments.checkout.resolve()
    if arguments.show is not None:
        show(arguments.show, checkout)
        return
    seeds = range(arguments.first, arguments.first + arguments.count)
    sys.exit(1 if check_all(seeds, arguments.jobs, checkout) else 0)


if __name__ == "__main__":
    main()
