"""Checking, while a pipe runs, that its items are shared out rightly.

Before the split all workers must see the same items, and a source that splits itself must give
each worker others. Workers send checksums, which `engine.vetting` compares.
"""

from collections.abc import Callable
from typing import Any

from dataloader.errors import not_split_error
from dataloader.inspection.trail import Trail
from dataloader.pipes.run import Pair, Pairs, Run

_EVERY = 1024  # items between two reports, after the first few


def _is_shared(run: Run) -> bool:
    return bool(run.setting and run.shared and run.setting.job.num_workers > 1)


def _report_shared(run: Run, what: str, trail: Trail, when: object) -> None:
    assert run.setting is not None
    run.setting.notes().shared[f"{what} {run.path} {run.laps} {when}"] = trail.mark()


def _following(
    pairs: Pairs, trail: Trail, pick: Callable[[Pair], Any], report: Callable[[object], object]
) -> Pairs:
    due = 1
    for pair in pairs:
        trail.add(pick(pair))
        if trail.length == due:
            report(due)
            due += min(due, _EVERY)
        yield pair
    report("end")


def follow(run: Run, pairs: Pairs, what: str, pick: Callable[[Pair], Any]) -> Pairs:
    """After resuming, each worker takes up such a step at another item, so there is no check."""
    if run.resumed or not _is_shared(run):
        return pairs
    trail = Trail()
    return _following(pairs, trail, pick, lambda when: _report_shared(run, what, trail, when))


def follow_source(run: Run, pairs: Pairs, trail: Trail, seems_to_split: bool) -> Pairs:
    def report(when: object) -> None:
        if _is_shared(run):
            _report_shared(run, "items", trail, when)
        elif seems_to_split and run.setting and run.setting.job.num_workers > 1:
            setting = run.setting
            could_know = setting.has_asked() or setting.job.worker_init_fn is not None
            if when in ("end", _EVERY) and trail.length and not could_know:
                raise not_split_error()
            if when == "end" or trail.length == 64:
                setting.notes().parts[f"{run.path} {run.laps} {when}"] = trail.mark()

    return _following(pairs, trail, lambda pair: pair[1], report)


def check_list(run: Run, items: Any) -> None:
    """Only a hook can have made a list differ between workers."""
    if _is_shared(run) and run.setting and run.setting.job.worker_init_fn and not any(run.laps):
        _report_shared(run, "items", Trail([items if type(items) is range else list(items)]), "end")


def check_count(run: Run, shard: object, records: int) -> None:
    """With `skip_errors`, an error in one worker alone would cut the shard short there."""
    if run.setting and run.setting.job.skip_errors and _is_shared(run):
        _report_shared(run, "records", Trail([records]), hash(shard))
