"""A command made of named cases, each one function that returns one figure."""

import argparse
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from benchmarks.isolation import isolated
from benchmarks.output import figure, machine, markdown, output_file, positive, save_json, times

F = TypeVar("F", bound=Callable[[str], float])

TOLERANCE = 1.1
SCORES = "% hits", "labels"
TORCH_VARIANTS = {"torch", "torchdata", "drop-in", "install"}


@dataclass(frozen=True)
class Case:
    run: Callable[[str], float]  # takes a variant's name, in a fresh process
    unit: str  # more is better where it ends in "/s" or is a score, and less everywhere else
    variants: tuple[str, ...]  # the last is the baseline
    cold: bool = False  # needs a process that is not forked from the template with torch
    once: bool = False  # too slow to repeat in every round


class Suite:
    def __init__(self, command: str, description: str | None, variants: tuple[str, ...]) -> None:
        self.command = command
        self.description = description
        self.variants = variants
        self.cases: dict[str, Case] = {}

    def add(
        self, name: str, run: Callable[[str], float], unit: str, *variants: str, **flags: bool
    ) -> None:
        self.cases[name] = Case(run, unit, variants or self.variants, **flags)

    def case(self, unit: str, *variants: str, **flags: bool) -> Callable[[F], F]:
        """Register a function under its own name."""

        def register(run: F) -> F:
            self.add(run.__name__.replace("_", "-"), run, unit, *variants, **flags)
            return run

        return register

    def parse(self) -> argparse.Namespace:
        parser = argparse.ArgumentParser(f"python -m {self.command}", description=self.description)
        add = parser.add_argument
        add("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(self.cases)}")
        variants = sorted({name for case in self.cases.values() for name in case.variants})
        add("--variants", nargs="+", choices=variants, default=variants, help="run only these")
        add("--rounds", type=positive, default=3, help="figures are medians of this many (3)")
        add("--json", type=output_file, metavar="FILE", help="save every measurement")
        args = parser.parse_args()
        if unknown := [name for name in args.cases if name not in self.cases]:
            parser.error(f"no case named {unknown[0]!r}; choose from {', '.join(self.cases)}")
        return args

    def run(self, args: argparse.Namespace) -> None:
        results: dict[str, dict[str, list[float]]] = {
            name: {variant: [] for variant in self.cases[name].variants if variant in args.variants}
            for name in args.cases or self.cases
        }
        failures = self._measure(results, args.rounds)
        print(machine(), self._table(results), sep="\n\n")
        if args.json:
            units = {name: self.cases[name].unit for name in results}
            save_json(args.json, {name: {"unit": units[name], **results[name]} for name in results})
        if failures:
            sys.exit("\n".join(["Failed:", *failures]))

    def _measure(self, results: dict[str, dict[str, list[float]]], rounds: int) -> list[str]:
        failures = []
        for number in range(rounds):
            for name, variants in results.items():
                case = self.cases[name]
                for variant, values in variants.items():
                    if number and (case.once or len(values) < number):  # or it has failed
                        continue
                    preload = variant in TORCH_VARIANTS and not case.cold
                    try:
                        values.append(isolated(case.run, variant, preload_torch=preload))
                        outcome = f"{name}: {variant}: {figure(values[-1])} {case.unit}"
                    except Exception as error:
                        outcome = f"{name}: {variant}: {error!r}"
                        failures.append(outcome)
                    print(f"[{number + 1}/{rounds}] {outcome}", file=sys.stderr, flush=True)
        return failures

    def _table(self, results: dict[str, dict[str, list[float]]]) -> str:
        lines = []
        for name, variants in results.items():
            case = self.cases[name]
            medians = {key: statistics.median(values) for key, values in variants.items() if values}
            *contenders, baseline = case.variants
            base = medians.get(baseline)
            for variant in contenders:
                value = medians.get(variant)
                gain = _gain(value, base, case.unit)
                flag = "**worse**" if gain is not None and gain * TOLERANCE < 1 else ""
                figures = [figure(value), baseline, figure(base), times(gain), flag]
                lines.append([name, case.unit, variant, *figures])
        header = ["case", "unit", "variant", "figure", "baseline", "figure", "gain", "by over 10%"]
        return markdown(header, lines)


def _gain(value: float | None, base: float | None, unit: str) -> float | None:
    """How many times better than the baseline."""
    if value is None or base is None or min(value, base) <= 0:
        return None
    return value / base if unit.endswith("/s") or unit in SCORES else base / value
