"""The analysis as one screen of text."""

import os
from typing import Any

_IN_FULL = 3  # loaders; the rest get a line each
_FUNCTIONS = 3


def render(analysis: dict[str, Any]) -> str:
    loaders = list(enumerate(analysis["loaders"], 1))
    loaders.sort(key=lambda entry: -entry[1]["stats"]["elapsed"])
    lines = []
    for number, loader in loaders[:_IN_FULL]:
        lines += [*_describe(number, loader), ""]
    for number, loader in loaders[_IN_FULL : 2 * _IN_FULL]:
        lines.append(f"Loader {number} ({loader['dataset']}): {_verdict(loader)}")
    if (unlisted := len(loaders) - 2 * _IN_FULL) > 0:
        lines.append(f"{unlisted} more loaders ran for less time. --json has them all.")
    if (seconds := analysis["stock_torch_loader_seconds"]) is not None:
        lines += [
            f"The script spent {seconds:.2f} s in torch's own DataLoader, whose workers and stages",
            "are not seen. To see them, put `-m dataloader.torch` before the script.",
        ]
    elif not loaders:
        lines.append("The script took no batch from a DataLoader in its main process.")
    lines += _functions("Hottest in the script, by own time", analysis["script"])
    return "\n".join(map(_printable, lines))


def _verdict(loader: dict[str, Any]) -> str:
    return (
        f"bound by {loader['verdict']}. The loop waited {loader['waited_share']:.0%} of its time."
    )


def _describe(number: int, loader: dict[str, Any]) -> list[str]:
    stats = loader["stats"]
    stages = ", ".join(
        f"{name} {stats[name]:.2f} s" for name in ("fetch", "collate", "transfer", "starting")
    )
    lines = [
        f"Loader {number}: {loader['dataset']} at {loader['place']}, "
        f"batch_size={loader['batch_size']}, num_workers={loader['num_workers']}",
        f"  Verdict:  {_verdict(loader)}",
        f"  Try:      {loader['suggestion']}",
        f"  Loaded:   {stats['batches']:,} batches in {stats['epochs']} epochs and "
        f"{stats['elapsed']:.2f} s, {stats['samples_per_second']:,.0f} samples/s",
        f"  Stages:   {stages}",
    ]
    if shares := loader["busy_shares"]:
        lines.append("  Busy:     " + " ".join(f"{share:.0%}" for share in shares))
    if stats["restarts"] or stats["skipped"]:
        lines.append(
            f"  Trouble:  {stats['restarts']} restarts, {stats['skipped']} skipped samples"
        )
    if slowest := loader["slowest_samples"]:
        samples = (f"{one['index'][:20]} ({one['seconds'] * 1e3:.1f} ms)" for one in slowest[:4])
        lines.append("  Slowest:  samples " + ", ".join(samples))
    lines += _functions("  Hottest in loading, by own time", loader["own"])
    return lines + _functions("  By cumulative time", loader["cumulative"])


def _functions(title: str, functions: list[dict[str, Any]]) -> list[str]:
    rows = [
        f"  {one['seconds']:8.2f} s  {one['function']}  {_short(one['file'])}:{one['line']}"
        for one in functions[:_FUNCTIONS]
        if one["seconds"] >= functions[0]["seconds"] / 20
    ]
    return [f"{title}:", *rows] if rows else []


def _short(path: str) -> str:
    return min(path, os.path.relpath(path), path.rpartition("site-packages/")[2], key=len)


def _printable(line: str) -> str:
    """Names and indices come from the user, and must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
