"""Fills the main table, a round at a time."""

import statistics
import sys
from dataclasses import dataclass, field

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
        peers = [name for name in self.measurements if name != LIMIT and LOADERS[name].peer]
        return max(peers, key=lambda name: self.rate(name) or 0, default=None)


def run_rounds(rows: list[Row], columns: list[str], rounds: int, seconds: float) -> None:
    for number in range(rounds):
        # Interleaved and rotated, so that a drift in the machine's speed favours nobody.
        turn = number % len(columns)
        for row in rows:
            for column in columns[turn:] + columns[:turn]:
                if _applies(row, column) and not (number and _outclassed(row, column)):
                    _record(row, column, seconds * row.work.patience, f"{number + 1}/{rounds}")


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


def _record(row: Row, column: str, seconds: float, round_name: str) -> None:
    try:
        if column == LIMIT:
            result = Measurement(isolated(limit, row.work, seconds))
        else:
            loader = LOADERS[column]
            result = isolated(measure, loader, row.work, seconds, preload_torch=loader.torch)
    except Exception as error:  # one broken loader must not cost the rest of a long run
        outcome = row.errors[column] = repr(error)
    else:
        row.measurements.setdefault(column, []).append(result)
        outcome = f"{result.rate:,.0f} samples/s"
    print(f"[{round_name}] {row.name}: {column}: {outcome}", file=sys.stderr, flush=True)
