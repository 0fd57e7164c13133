"""Fills the main table, a round at a time."""

import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks import real
from benchmarks.isolation import isolated
from benchmarks.limit import limit
from benchmarks.loaders import LOADERS
from benchmarks.measure import Measurement, check, measure
from benchmarks.workloads import Workload, workload

LIMIT = "limit"

# A library's form that reaches less than this share of its best form is not measured again.
OUTCLASSED = 0.8


@dataclass
class Row:
    kind: str
    size: str
    measurements: dict[str, list[Measurement]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.kind}, {self.size}"

    @property
    def work(self) -> Workload:
        return workload(self.kind, self.size)

    def rate(self, column: str | None) -> float | None:
        found = self.measurements.get(column or "")
        return statistics.median(each.rate for each in found) if found else None

    def pss(self, column: str) -> float | None:
        found = [each.pss for each in self.measurements.get(column, []) if each.pss]
        return statistics.median(found) if found else None

    def ratio(self, column: str, baseline: str | None) -> float | None:
        rate, base = self.rate(column), self.rate(baseline)
        return rate / base if rate and base else None

    def fastest_peer(self) -> str | None:
        peers = [name for name in self.measurements if _is_peer(name)]
        return max(peers, key=lambda name: self.rate(name) or 0, default=None)


def _is_peer(column: str) -> bool:
    return LOADERS[column].peer if column in LOADERS else column in (real.PEER, real.MONAI)


def run_real(rows: list[Row], rounds: int, seconds: float) -> None:
    for row in rows:
        with tempfile.TemporaryDirectory() as folder:
            isolated(real.write, row.kind, Path(folder), preload_torch=True)
            forms = real.PROGRAMS[row.kind]
            for number in range(rounds):
                for form in forms[number % len(forms) :] + forms[: number % len(forms)]:
                    run = partial(_measure_real, row.kind, form, Path(folder), 4 * seconds)
                    _record(row, form, run, f"{number + 1}/{rounds}")


def _measure_real(*arguments: object) -> Measurement:
    return Measurement(isolated(real.rate, *arguments, preload_torch=True))


def run_rounds(rows: list[Row], columns: list[str], rounds: int, seconds: float) -> None:
    for number in range(rounds):
        # Interleaved and rotated, so that a drift in the machine's speed favours nobody.
        turn = number % len(columns)
        for row in rows:
            for column in columns[turn:] + columns[:turn]:
                if _applies(row, column) and not (number and _outclassed(row, column)):
                    run = partial(_measure, row.work, column, seconds * row.work.patience)
                    _record(row, column, run, f"{number + 1}/{rounds}")


def run_checks(rows: list[Row], columns: list[str]) -> None:
    for row in rows:
        for column in columns:
            if column != LIMIT and _applies(row, column):
                loader = LOADERS[column]
                try:
                    isolated(check, loader, row.work, preload_torch=loader.torch)
                except Exception as error:
                    row.errors[column] = repr(error)
                print(f"{row.name}: {column}: {row.errors.get(column, 'ok')}", flush=True)


def _applies(row: Row, column: str) -> bool:
    if column in row.errors:
        return False
    return column == LIMIT or LOADERS[column].streams or not row.work.stream


def _outclassed(row: Row, column: str) -> bool:
    if column == LIMIT:
        return False
    forms = [name for name, form in LOADERS.items() if form.library == LOADERS[column].library]
    return any((row.ratio(column, form) or 1) < OUTCLASSED for form in forms)


def _measure(work: Workload, column: str, seconds: float) -> Measurement:
    if column == LIMIT:
        return Measurement(isolated(limit, work, seconds))
    return isolated(measure, LOADERS[column], work, seconds, preload_torch=LOADERS[column].torch)


def _record(row: Row, column: str, run: Callable[[], Measurement], round_name: str) -> None:
    try:
        result = run()
    except Exception as error:  # one broken loader must not cost the rest of a long run
        outcome = row.errors[column] = repr(error)
    else:
        row.measurements.setdefault(column, []).append(result)
        outcome = f"{result.rate:,.0f} samples/s"
    print(f"[{round_name}] {row.name}: {column}: {outcome}", file=sys.stderr, flush=True)
