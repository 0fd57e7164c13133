"""Ten kinds of work beside the peers in their best forms, and five programs on real libraries."""

import argparse
import sys
from dataclasses import asdict

from benchmarks import real
from benchmarks.loaders import LOADERS
from benchmarks.output import output_file, positive, save_json
from benchmarks.report import report
from benchmarks.rounds import LIMIT, Row, run_checks, run_real, run_rounds
from benchmarks.workloads import KINDS, SIZES


def main() -> None:
    args = _parse()
    rows = [Row(kind, size) for kind in args.kinds if kind in KINDS for size in args.sizes]
    programs = [Row(kind, real.SIZE) for kind in args.kinds if kind in real.PROGRAMS]
    if args.check:
        run_checks(rows, args.loaders)
    else:
        run_rounds(rows, args.loaders, args.rounds, args.seconds)
        run_real(programs, args.rounds, args.seconds)
        print(report(rows, args.loaders, programs))
        rows = programs + rows
        if args.json:
            save_json(args.json, [asdict(row) for row in rows])
        if args.chart:
            from benchmarks.chart import draw

            draw(rows, args.chart)
    failures = [f"{row.name}: {name}: {why}" for row in rows for name, why in row.errors.items()]
    if failures:
        sys.exit("\n".join(["Failed:", *failures]))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    lists = {"kinds": KINDS | real.PROGRAMS, "sizes": SIZES, "loaders": [*LOADERS, LIMIT]}
    for option, choices in lists.items():
        names = list(choices)
        listing = f"any of: {', '.join(names)}"
        add(f"--{option}", nargs="+", choices=names, default=names, metavar="NAME", help=listing)
    add("--rounds", type=positive, default=3, help="figures are medians of this many (3)")
    add("--seconds", type=float, default=0.5, help="the shortest timed span (0.5)")
    add("--json", type=output_file, metavar="FILE", help="save every measurement")
    add("--chart", type=output_file, metavar="FILE", help="draw the ratios, as .svg or .png")
    add("--check", action="store_true", help="time nothing; count what each loader delivers")
    args = parser.parse_args()
    if args.chart and args.chart.suffix not in {".svg", ".png"}:
        parser.error("--chart must end in .svg or .png")
    return args


if __name__ == "__main__":
    main()
