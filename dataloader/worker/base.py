"""Turns tasks into results. Every executor runs this same code, in one of its two subclasses."""

import contextlib
import sys
from time import perf_counter
from typing import Any

from dataloader import native_threads
from dataloader.data.worker_info import WorkerInfo, set_worker_info
from dataloader.errors import add_note
from dataloader.inspection.reach import Reach
from dataloader.interrupts import raise_if_interrupt
from dataloader.seeding import sample
from dataloader.seeding.generators import Borrowed
from dataloader.worker import epoch_sync, files
from dataloader.worker.fetch import stock_collator
from dataloader.worker.messages import (
    QUESTION,
    Cell,
    Epoch,
    Job,
    Notes,
    Question,
    Result,
    Status,
    Task,
    torch_worker,
)
from dataloader.worker.reseeder import Reseeder
from shm import Storage

_BATCH = int(Status.BATCH)  # a plain int pickles faster


class Worker:
    _reseeder: Reseeder
    upcoming: Task | None = None
    """The task after the one that it is given to run, if that has arrived."""

    def __init__(self, job: Job, found: Reach, number: int | None, cell: Cell) -> None:
        """`number` is None for a worker that runs in the caller."""
        self._job, self._found, self._cell = job, found, cell
        self._epoch_parts = found.having("set_epoch") if job.persistent else {}
        self._id, self._in_caller = number or 0, number is None
        self._collator = stock_collator(job.collate_fn)
        self._collate = self._collator or job.collate_fn
        self._skipped: list[str] = []
        self._notes: Notes | None = None
        self._broken: Exception | None = None
        self._unfit: Exception | None = None  # it could not even begin, and never will
        self._fresh: epoch_sync.Glance = {}
        self._epochs = 0
        self._awaits_torch = self._has_asked = False
        # In the caller's process, the generators are only borrowed.
        self._borrow: Borrowed | None = None

    def begin(self, epoch: Epoch) -> None:
        """An error here is the answer to each of the epoch's tasks."""
        self._epoch, self._broken = epoch, self._unfit
        if self._unfit:
            return
        self._scope = sample.Scope((epoch.seed, epoch.step, epoch.rank), self._cell)
        self._reseeder.expect(epoch)
        if self._in_caller and self._job.seeded:
            self._borrow = Borrowed(self._reseeder.rngs(), remember=self._job.stream)
        if probe := self._job.probe:
            probe.enter()
        try:
            with self._borrow or contextlib.nullcontext():
                self._begin(epoch)
        except Exception as error:
            if self._in_caller:
                raise_if_interrupt(error)
            self._broken = self._unfit = no_stop_iteration(error)
        finally:
            if probe:
                probe.leave()
        self._epochs += 1

    def _begin(self, epoch: Epoch) -> None:
        job = self._job
        self._reseeder.put_back()
        if updates := epoch.updates:
            epoch_sync.apply(updates, job.dataset, self._epoch_parts, epoch.number, self._fresh)
            self._reseeder.notice_changes(updates.generators)
            if updates.announce is not None or updates.attributes:
                self._reseeder.add(self._reseeder.find_new())
        if not self._in_caller:
            if {"torch", "get_worker_info"} <= self._found.names:
                with contextlib.suppress(ImportError):  # it would be too late at the first sample
                    torch_worker.require("torch's worker info")
            if not self._epochs and (torch := torch_worker.get()):  # later, the hook's choice holds
                torch.use_one_thread()
            self._introduce()
        self._reseeder.begin()
        if self._in_caller or self._epochs:
            return
        before = self._fresh = epoch_sync.glance(self._epoch_parts)
        if job.worker_init_fn:
            try:
                self._reseeder.run_hook(job.worker_init_fn)
            except Exception as error:
                add_note(error, f"Raised by worker_init_fn({self._id}).")
                raise
            self._has_asked = False
            if before:
                after = self._fresh = epoch_sync.glance(self._epoch_parts)
                self._note().set_by_hook = {
                    slot for slot in after if after[slot] != before.get(slot)
                }
        Storage.isolate()

    def _introduce(self) -> None:
        job, epoch = self._job, self._epoch
        seed = epoch.base_seed + self._id
        info = WorkerInfo(self._id, job.num_workers, seed, job.dataset, self._on_worker_info)
        set_worker_info(info)
        if torch := torch_worker.get():
            torch.enter_worker(info, self._id, seed, None if self._epochs else epoch)
        self._awaits_torch = not torch

    def _on_worker_info(self) -> None:
        if not self._has_asked:
            self._has_asked = self._note().asked_worker = True
            files.own_read_only_files()

    def run(self, task: Task) -> Result:
        result = Result(task[0], _BATCH, None, 0, perf_counter())
        if self._broken:
            result.status, result.value = Status.FATAL, self._broken
            return result
        if self._awaits_torch and "torch" in sys.modules:  # the dataset has imported it
            self._introduce()
            self._reseeder.plan()
        if task[0] == QUESTION:
            result.value = self._answer(task.indices)
            return result
        token = sample.current.set(self._scope)
        if probe := self._job.probe:
            probe.enter()
        try:
            if self._borrow:
                with self._borrow:
                    self._load(task, result)
            else:
                self._load(task, result)
        except Exception as error:
            if self._in_caller:
                raise_if_interrupt(error)
            result.status = Status.FATAL if self._broken else Status.ERROR
            result.value = self._broken or no_stop_iteration(error)
        finally:
            sample.current.reset(token)
            if probe:
                probe.leave()
        if probe and (profile := probe.report()):
            self._note().profile = profile
        if self._skipped:
            self._note().skipped = self._skipped.copy()
            self._skipped.clear()
        result.notes, self._notes = self._notes, None
        try:
            return result
        finally:
            del result  # an error's traceback holds this frame

    def _load(self, task: Task, result: Result) -> None:
        raise NotImplementedError

    def _answer(self, question: Question) -> Any:
        raise NotImplementedError

    def _settle_throwaway(self) -> None:
        """Runs first in a throwaway process. The caller's thread pools are not there."""
        if self._in_caller:
            native_threads.limit(native_threads.find_libraries())
            if torch := torch_worker.get():
                torch.use_one_thread()

    def _finish(self, samples: Any, result: Result) -> None:
        fetched = perf_counter()
        self._cell[0] = -1
        result.value = self._collate(samples if self._job.batched else samples[0])
        result.fetch, result.collate = fetched - result.began, perf_counter() - fetched

    def _note(self) -> Notes:
        self._notes = self._notes or Notes()
        return self._notes

    def close(self) -> None:
        pass


def no_stop_iteration(error: Exception) -> Exception:
    """In the training loop, a StopIteration would pass for the end of the epoch."""
    if not isinstance(error, StopIteration):
        return error
    replacement = RuntimeError("StopIteration escaped from the dataset, collate_fn or hook")
    replacement.__cause__ = error
    for note in getattr(error, "__notes__", ()):
        replacement.add_note(note)
    return replacement
