"""The part of the profiler that travels to workers. Its findings come back with the batches."""

import cProfile
import heapq
import os
import sys
import threading
from collections import defaultdict
from time import perf_counter, process_time
from typing import Any, NamedTuple

from dataloader.bottleneck.work import Work, seconds_by_kind
from shm import forks, system

Function = tuple[str, int, str]
"""A file, a line and a name."""

Drained = tuple[dict[Function, tuple[float, float]], dict[Work, float]]
"""Each function's own and cumulative time, and the time in each known kind of work."""

Profiles = defaultdict[int, cProfile.Profile]

SLOWEST = 5

_ONE_FOR_ALL_THREADS = sys.version_info >= (3, 12)
_running: defaultdict[int, list[cProfile.Profile]] = defaultdict(list)
_lock = forks.new_lock()


def _stack() -> list[cProfile.Profile]:
    return _running[0 if _ONE_FOR_ALL_THREADS else threading.get_ident()]


def push(profile: cProfile.Profile) -> None:
    """Only one profile can run at a time, so an inner one suspends the outer."""
    with _lock:
        if stack := _stack():
            stack[-1].disable()
        stack.append(profile)
        profile.enable()


def pop() -> None:
    with _lock:
        if stack := _stack():
            stack.pop().disable()
        if stack:
            stack[-1].enable()


def _forget_the_parents() -> None:
    while _stack():
        pop()


os.register_at_fork(after_in_child=_forget_the_parents)


def drain(profile: cProfile.Profile) -> Drained:
    """Time in a C function counts for its caller, which has a file and a line."""
    times: dict[Function, tuple[float, float]] = {}
    entries = profile.getstats()
    for entry in entries:
        if not isinstance(code := entry.code, str):
            in_c = sum(call.inlinetime for call in entry.calls or () if isinstance(call.code, str))
            function = code.co_filename, code.co_firstlineno, code.co_qualname
            times[function] = entry.inlinetime + in_c, entry.totaltime
    profile.clear()  # type: ignore[attr-defined, unused-ignore]
    return times, seconds_by_kind(entries)


class WorkerReport(NamedTuple):
    functions: list[Drained]
    """For each thread."""
    slowest: list[tuple[float, str]]
    busy: float
    blocked: float
    """The part of `busy` in which the worker neither ran nor queued for a CPU."""


class WorkerProbe:
    def __init__(self) -> None:
        self._profiles: Profiles = defaultdict(cProfile.Profile)  # by thread
        self._slowest: list[tuple[float, str]] = []
        self._busy = self._blocked = self._due = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerProbe, ()

    def watch(self, dataset: Any) -> Any:
        return _Timed(dataset, self._slowest, self._profiles)

    def enter(self) -> None:
        self._began, self._wanted_cpu = perf_counter(), process_time() + system.seconds_queued()
        push(self._profiles[0])

    def leave(self) -> None:
        pop()
        wanted_cpu = process_time() + system.seconds_queued() - self._wanted_cpu
        busy = perf_counter() - self._began
        self._busy += busy
        self._blocked += max(busy - wanted_cpu, 0)

    def report(self) -> WorkerReport | None:
        if (now := perf_counter()) < self._due:
            return None
        findings = WorkerReport(
            list(map(drain, self._profiles.values())),
            self._slowest.copy(),
            self._busy,
            self._blocked,
        )
        self._slowest.clear()
        self._busy = self._blocked = 0.0
        self._due = now + 50 * (perf_counter() - now)  # reporting takes 2% of the time at most
        return findings


class _Timed:
    def __init__(self, dataset: Any, slowest: list[tuple[float, str]], profiles: Profiles) -> None:
        self._dataset, self._slowest, self._profiles = dataset, slowest, profiles

    def __getitem__(self, index: Any) -> Any:
        if on_unseen_thread := not _stack():
            push(self._profiles[threading.get_ident()])
        began = perf_counter()
        try:
            sample = self._dataset[index]
        finally:
            if on_unseen_thread:
                pop()
        seconds, slowest = perf_counter() - began, self._slowest
        if len(slowest) < SLOWEST:
            heapq.heappush(slowest, (seconds, repr(index)))
        elif seconds > slowest[0][0]:
            heapq.heapreplace(slowest, (seconds, repr(index)))
        return sample
