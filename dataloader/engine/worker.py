"""Turns tasks into results. Every executor runs this same code."""

import contextlib
import sys
from time import perf_counter
from typing import Any

from dataloader.bridge import require_torch, torch_support
from dataloader.engine import epoch_sync
from dataloader.engine.messages import Epoch, Job, Notes, Result, Status, Task
from dataloader.errors import CollateError, add_note
from dataloader.fetch import Cell, Fetcher, stock_collator
from dataloader.readers import Reader, open_reader
from dataloader.seeding import sample
from dataloader.seeding.first_use import OrderWatch
from dataloader.seeding.generators import global_handles
from dataloader.seeding.reseeder import Reseeder, StreamReseeder
from dataloader.seeding.search import Survey, survey
from dataloader.seeding.tape import Swap, Tape
from dataloader.streams import Setting
from dataloader.worker_info import WorkerInfo, set_worker_info
from shm import Storage

_BATCH = int(Status.BATCH)  # a plain int pickles faster


def make_worker(job: Job, found: Survey, number: int | None, cell: Cell) -> "Worker":
    """`number` is None for a worker that runs in the caller."""
    return (_StreamWorker if job.stream else _IndexedWorker)(job, found, number, cell)


class Worker:
    _reseeder: Reseeder

    def __init__(self, job: Job, found: Survey, number: int | None, cell: Cell) -> None:
        self._job, self._found, self._cell = job, found, cell
        self._id, self._in_caller = number or 0, number is None
        self._collator = stock_collator(job.collate_fn)
        self._collate = self._collator or job.collate_fn
        self._skipped: list[str] = []
        self._notes: Notes | None = None
        self._broken: Exception | None = None
        self._epochs = 0
        self._awaits_torch = False
        # In the caller's process, the generators are only borrowed.
        self._borrow: Swap | None = None

    def begin(self, epoch: Epoch) -> None:
        """An error here is the answer to each of the epoch's tasks."""
        self._epoch, self._broken = epoch, None
        self._scope = sample.Scope((epoch.seed, epoch.step, epoch.rank), self._cell)
        if self._in_caller and self._job.seeded:
            self._borrow = Swap(self._reseeder.handles(), remember=self._job.stream)
        if probe := self._job.probe:
            probe.enter()
        try:
            with self._borrow or contextlib.nullcontext():
                self._begin(epoch)
        except Exception as error:
            self._broken = _no_stop_iteration(error)
        finally:
            if probe:
                probe.leave()
        self._epochs += 1

    def _begin(self, epoch: Epoch) -> None:
        job = self._job
        if epoch.updates and epoch_sync.apply(epoch.updates, job.dataset, self._found):
            self._reseeder.adopt(survey(job.roots(), shallow=True), by_state=True)
        if not self._in_caller:
            if {"torch", "get_worker_info"} <= self._found.names:
                with contextlib.suppress(ImportError):  # it would be too late at the first sample
                    require_torch("torch's worker info")
            self._introduce()
        self._reseeder.begin(epoch)
        if self._in_caller or self._epochs:
            return
        if job.worker_init_fn:
            try:
                self._reseeder.run_hook(job.worker_init_fn)
            except Exception as error:
                add_note(error, f"Raised by worker_init_fn({self._id}).")
                raise
        Storage.isolate()

    def _introduce(self) -> None:
        job, epoch = self._job, self._epoch
        seed, on_use = epoch.base_seed + self._id, self._reseeder.on_worker_info
        info = WorkerInfo(self._id, job.num_workers, seed, job.dataset, on_use)
        set_worker_info(info)
        if torch := torch_support():
            torch.enter_worker(info, self._id, None if self._epochs else epoch)
        self._awaits_torch = not torch

    def run(self, task: Task) -> Result:
        result = Result(task[0], _BATCH, None, 0, perf_counter())
        if self._broken:
            result.status, result.value = Status.FATAL, self._broken
            return result
        if self._awaits_torch and "torch" in sys.modules:  # the dataset has imported it
            self._introduce()
            self._reseeder.plan()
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
            result.status = Status.FATAL if self._broken else Status.ERROR
            result.value = self._broken or _no_stop_iteration(error)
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


class _IndexedWorker(Worker):
    def __init__(self, job: Job, found: Survey, number: int | None, cell: Cell) -> None:
        super().__init__(job, found, number, cell)
        self._reseeder = Reseeder(job, self._id)
        self._fetcher: Fetcher | None = None
        self._watch: OrderWatch | None = None

    def _begin(self, epoch: Epoch) -> None:
        super()._begin(epoch)
        self.close()
        self._fetcher = Fetcher(self._job, self._cell, self._skipped)
        self._watch = OrderWatch(self._found) if self._job.seeded else None

    def _load(self, task: Task, result: Result) -> None:
        fetcher = self._fetcher
        assert fetcher is not None
        if gathered := fetcher.gather(task):
            result.value, result.samples = gathered
            result.fetch = perf_counter() - result.began
            return
        self._reseeder.before_batch(task.number)
        self._scope.first = task.first
        indices = task.index_list(self._job.batched)
        try:
            samples = fetcher.read(task, indices)
            result.samples = len(indices) - len(self._skipped)
            if self._skipped and not samples:
                result.status = Status.NOTHING
            else:
                self._finish(samples, result)
        except CollateError as error:
            if self._collator and not self._skipped and self._cell[0] < 0:
                error.samples = indices
            raise
        except Exception as error:
            if not hasattr(error, "__notes__"):
                add_note(error, f"Raised while collating samples {list(indices)[:20]}.")
            raise
        finally:
            if self._watch:
                self._review_first_batch(self._watch)

    def _review_first_batch(self, watch: OrderWatch) -> None:
        self._watch = None
        if orders := watch.new_orders():
            self._note().orders = orders
        adopted = self._reseeder.adopt(survey(self._job.roots(), shallow=True), by_state=False)
        if adopted:
            self._reseeder.plan()
            if self._borrow:
                self._borrow.handles += adopted

    def close(self) -> None:
        if self._fetcher:
            self._fetcher.close()


class _StreamWorker(Worker):
    _reseeder: StreamReseeder

    def __init__(self, job: Job, found: Survey, number: int | None, cell: Cell) -> None:
        super().__init__(job, found, number, cell)
        self._reseeder = StreamReseeder(job, self._id, found)
        self._reader: Reader | None = None

    def _begin(self, epoch: Epoch) -> None:
        self.close()
        super()._begin(epoch)
        self._scope = sample.Scope((*self._scope.key, self._id), [0])
        self._reader, self._advised = None, False

    def _load(self, task: Task, result: Result) -> None:
        try:
            samples = self._next(self._reader, result) if self._reader else self._open(result)
        except Exception as error:  # a generator that has raised has lost its rest
            self._broken = _no_stop_iteration(error)
            raise
        if samples:
            result.samples = len(samples)
            self._finish(samples, result)
        else:
            result.status = Status.END

    def _open(self, result: Result) -> list[Any]:
        job, saved = self._job, self._epoch.position or {}
        watched = {} if job.seeded else global_handles()
        self._tape = Tape(self._reseeder.unmanaged(), watched, saved.get("tape"))
        setting = Setting(job, self._epoch, self._id, self._note)
        if "end_tape" in saved:
            self._wind_through(setting, saved)
            if not saved.get("follows"):
                return []
            saved = {}
        with self._tape.step():
            self._reader = open_reader(setting, self._found, saved)
            samples = self._next(self._reader, result)
        assert result.position is not None
        result.position["tape"] = self._tape.recording
        return samples

    def _wind_through(self, setting: Setting, ended: dict[str, Any]) -> None:
        """Leave the stream and the generators as an epoch that has ended left them."""
        # A stream with `set_epoch` has been told of its next epoch, which this would undo.
        if ended.get("state") and not hasattr(self._job.dataset, "set_epoch"):
            reader = open_reader(setting, self._found, {"state": ended["state"]})
            while reader.read():
                pass
        self._tape.restore(ended["end_tape"])

    def _next(self, reader: Reader, result: Result) -> list[Any]:
        self._reseeder.before_batch(reader.batches * (self._job.num_workers or 1) + self._id)
        samples = reader.read()
        self._reseeder.check()
        result.position = reader.position()
        if reader.ended:
            result.position["end_tape"] = self._tape.snapshot()
        # At doubling intervals, since looking costs more than a small batch.
        due = reader.ended or not reader.batches & (reader.batches - 1)
        if due and not self._advised and (advice := self._reseeder.advice()):
            self._advised = True
            self._note().advice.append(advice)
        return samples

    def close(self) -> None:
        if self._reader:
            self._reader.close()


def _no_stop_iteration(error: Exception) -> Exception:
    """In the training loop, a StopIteration would pass for the end of the epoch."""
    if not isinstance(error, StopIteration):
        return error
    replacement = RuntimeError("StopIteration escaped from the dataset, collate_fn or hook")
    replacement.__cause__ = error
    for note in getattr(error, "__notes__", ()):
        replacement.add_note(note)
    return replacement
