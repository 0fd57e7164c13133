"""What all the benchmarks print and save in the same way."""

import argparse
import json
import os
import platform
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

PACKAGES = ("numpy", "torch", "torchdata", "spdl", "grain", "ray")


def machine() -> str:
    installed = {package.name: package.version for package in metadata.distributions()}
    versions = [f"{name} {installed[name]}" for name in PACKAGES if name in installed]
    hardware = f"{len(os.sched_getaffinity(0))} cores, {platform.system()} {platform.machine()}"
    return ", ".join([hardware, f"Python {platform.python_version()}", *versions])


def figure(value: float | None) -> str:
    """Three significant digits: more would be noise."""
    if value is None:
        return "-"
    return f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.{1 if ratio >= 10 else 2}f}\N{MULTIPLICATION SIGN}"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table that also lines up in a terminal."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return "\n".join(
        "| " + " | ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) + " |"
        for line in lines
    )


def save_json(path: Path, results: Any) -> None:
    path.write_text(json.dumps({"machine": machine(), "results": results}, indent=2) + "\n")


def output_file(text: str) -> Path:
    """An argument type that refuses a bad path before the run, not after it."""
    path = Path(text)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {path}")
    return path


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
