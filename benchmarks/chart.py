"""Draws the main table's ratios."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from benchmarks.output import machine, times
from benchmarks.real import CLASS
from benchmarks.rounds import Row

SERIES = {
    "ours": ("dataloader.DataLoader", "#1f6fb2", -0.2),
    "drop-in": ("dataloader.torch.DataLoader", "#e8913a", 0.2),
    CLASS: ("the drop-in with a cache, chunks or buckets", "#3a9e5f", -0.2),
}


def draw(rows: list[Row], path: Path) -> None:
    chart = Figure(figsize=(10, 1.7 + 0.36 * len(rows)), layout="constrained")
    left, right = chart.subplots(1, 2, sharex=True, sharey=True)
    _panel(left, "Speed against torch", rows, ["torch"] * len(rows))
    _panel(right, "Speed against the fastest peer", rows, [row.fastest_peer() for row in rows])
    left.set_yticks(range(len(rows)), [row.name for row in rows])
    left.set_ylim(len(rows) - 0.4, -0.6)
    chart.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=3).set(
        frame_on=False
    )
    chart.supxlabel(machine(), fontsize=8, color="dimgray")
    # Text stays text and ids stay fixed, so that a redrawn SVG gives a small diff.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "benchmarks"}):
        chart.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)


def _panel(axes: Axes, title: str, rows: list[Row], baselines: list[str | None]) -> None:
    axes.set_xscale("log")
    for column, (label, colour, offset) in SERIES.items():
        ratios = {
            place + offset: ratio
            for place, (row, baseline) in enumerate(zip(rows, baselines, strict=True))
            if (ratio := row.ratio(column, baseline))
        }
        if ratios:
            # Bars grow from 1, so a loss points left.
            widths = [ratio - 1 for ratio in ratios.values()]
            bars = axes.barh(list(ratios), widths, 0.38, left=1, color=colour, label=label)
            for bar in bars:
                bar.sticky_edges.x.clear()
            axes.bar_label(bars, [times(ratio) for ratio in ratios.values()], padding=3, size=7.5)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.15)
    axes.set_title(title, loc="left", fontsize=11)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{value:g}\N{MULTIPLICATION SIGN}")
    )
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)
    axes.tick_params(length=0, labelsize=9)
    axes.spines[:].set_visible(False)
