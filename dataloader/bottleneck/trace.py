"""The timeline in Chrome's trace format, which Perfetto opens."""

import itertools
from collections.abc import Iterator
from typing import Any

from dataloader.bottleneck.recorder import LoaderRecord

_PARENT = 1


def timeline(records: list[LoaderRecord], origin: float) -> dict[str, Any]:
    """A lane for the training loop, and one for each worker. `origin` is time 0."""
    events = [_name(_PARENT, "training loop")]
    lanes = itertools.count(_PARENT + 1)
    for number, record in enumerate(records, 1):
        workers = [next(lanes) for _ in range(record.workers)]
        label = f"loader {number} ({record.dataset})"
        events += [_name(lane, f"{label}, worker {n}") for n, lane in enumerate(workers)]
        events += _slices(record, number, workers or [_PARENT], origin)
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _name(lane: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": "process_name", "pid": lane, "args": {"name": name}}


def _slices(
    record: LoaderRecord, thread: int, lanes: list[int], origin: float
) -> Iterator[dict[str, Any]]:
    for span in record.timeline:
        lane = lanes[span.worker]
        parts = [
            ("wait", _PARENT, span.asked, span.delivered - span.asked),
            ("fetch", lane, span.began, span.fetch),
            ("collate", lane, span.began + span.fetch, span.collate),
        ]
        for name, pid, start, seconds in parts:
            # Whole microseconds, rounded inwards, so that neighbours never seem to overlap.
            first, last = int((start - origin) * 1e6) + 1, int((start + seconds - origin) * 1e6)
            if last >= first:
                times = {"ts": first, "dur": last - first, "args": {"batch": span.number}}
                yield {"ph": "X", "name": name, "pid": pid, "tid": pid * 1000 + thread} | times
