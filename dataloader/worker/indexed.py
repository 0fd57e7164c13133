"""The worker of an indexed dataset."""

import contextlib
import functools
from time import perf_counter
from typing import Any

from dataloader.data.chunks.chunking import Chunking
from dataloader.errors import CollateError, add_note
from dataloader.inspection.reach import Reach, walk_from
from dataloader.resume import checksums_v1
from dataloader.seeding import first_use, sample, trial
from dataloader.seeding.catalog import Held, cores_of
from dataloader.seeding.verdicts import Use, Verdicts
from dataloader.worker.base import Worker
from dataloader.worker.fetch import Fetcher
from dataloader.worker.messages import (
    QUESTION,
    Cell,
    Epoch,
    Job,
    Question,
    Result,
    Status,
    Task,
    Topic,
)
from dataloader.worker.reseeder import Reseeder
from dataloader.worker.windows import WindowReader


class IndexedWorker(Worker):
    def __init__(self, job: Job, found: Reach, number: int | None, cell: Cell) -> None:
        super().__init__(job, found, number, cell)
        self._reseeder = Reseeder(job, self._id)
        self._fetcher: Fetcher | None = None

    def _begin(self, epoch: Epoch) -> None:
        self.close()
        super()._begin(epoch)
        self._fetcher = Fetcher(self._job, self._cell, self._skipped)
        self._batches, self._next_review = 0, 1
        memory = self._job.chunk_memory
        chunking = memory and Chunking.of(self._job.dataset)
        self._windows = WindowReader(chunking, memory) if memory and chunking else None

    def _start_reading(self) -> None:
        found = walk_from({trial.ROOT: self._job.dataset}, shallow=True, code=False)
        describe = checksums_v1.describe_order if self._epoch.released else first_use.describe_order
        self._orders = first_use.OrderWatch(found, describe) if self._job.reseed else None
        self._reseeder.start(self._warm_up)
        self._scope.reseeded = cores_of(self._reseeder.active)
        self._changes = first_use.ChangeWatch(found)

    def _warm_up(self) -> None:
        """Have the set-up made that shares its generator with noise."""
        if probes := self._epoch.verdicts.warm_ups:
            parts = self._parts()
            for probe in probes:
                with contextlib.suppress(Exception):  # it raises again when its batch comes
                    parts.read(probe)

    def _load(self, task: Task, result: Result) -> None:
        if task.windows and self._windows:
            self._windows.run(task.windows, functools.partial(self._make_batch, task, result))
        else:
            self._make_batch(task, result)

    def _make_batch(self, task: Task, result: Result) -> None:
        fetcher = self._fetcher
        assert fetcher is not None
        if gathered := fetcher.gather(task):
            result.value, result.samples = gathered
            result.fetch = perf_counter() - result.began
            return
        if not self._batches:
            self._start_reading()
        self._reseeder.before_batch(task.number)
        self._scope.first = task.first
        indices = task.index_list(self._job.batched)
        try:
            samples = fetcher.read(task, indices, self.upcoming and self._safe_to_begin())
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
            self._batches += 1
            changed, new = self._changes.has_changed(), self._changes.has_new_generators()
            if changed or new or self._batches == self._next_review:
                self._review(task, changed, new)

    def _safe_to_begin(self) -> Task | None:
        """A review has to see one batch's draws alone, and a held generator may call for one."""
        task, is_due = self.upcoming, self._batches + 1 == self._next_review
        if is_due or not task or task.windows or task.number == QUESTION:
            return None
        return None if any(held.path for held in self._reseeder.active) else task

    def _review(self, task: Task, changed: bool, has_new_generators: bool) -> None:
        """Look at what the dataset has made on first use."""
        is_due = self._batches == self._next_review
        if is_due:
            self._next_review *= 8
        if self._changes.keeps_state:
            self._note().keeps_state = True
        if self._orders and (orders := self._orders.new_orders()):
            self._note().orders = orders
        if self._job.seeded:
            if not (self._fetcher and self._fetcher.is_reading_ahead()):
                self._check_verdicts(task, changed)
            in_code = has_new_generators or (is_due and self._batches > 1)
            self._adopt(self._reseeder.find_new(code=in_code), task)

    def _check_verdicts(self, task: Task, changed: bool) -> None:
        """The trial has read only a few samples, so set-up may yet come from any generator."""
        reseeder, is_new = self._reseeder, changed and self._changes.has_new_data()
        doubtful = [
            held
            for held in reseeder.for_each_batch()
            if is_new or reseeder.use_of(held) == Use.UNSEEN
        ]
        if not (moved := reseeder.moved_in_batch(task.number, doubtful)):
            return
        made = trial.made_set_up(
            lambda: self._read_again(task), [held.rng for held in moved], is_new
        )
        uses = {h.name: Use.SET_UP if m else Use.NOISE for h, m in zip(moved, made, strict=True)}
        self._learn(Verdicts(uses))
        if any(made):
            self._note().misjudged = True

    def _read_again(self, task: Task) -> list[Any]:
        self._settle_throwaway()
        self._reseeder.before_batch(task.number)
        cell = [0]
        sample.current.set(sample.Scope(self._scope.key, cell, task.first))
        fetcher = Fetcher(self._job, cell, [])
        samples = fetcher.read(task, task.index_list(self._job.batched))
        cell[0] = -1
        return [self._collate(samples if self._job.batched else samples[0])] if samples else []

    def _adopt(self, fresh: list[Held], task: Task) -> None:
        if fresh:
            # Some libraries make a new generator for each sample, always in the same place.
            untried = [held for held in fresh if not self._reseeder.has_verdict(held)]
            keys = task.some_keys(self._job.batched)
            uses = self._trial(untried, keys).judge().uses if untried else {}
            # It has run on from its first state, so there is none to warm up from.
            kept = {name: Use.SET_UP if use > Use.NOISE else use for name, use in uses.items()}
            self._learn(Verdicts(kept))
            if self._borrow:
                self._borrow.rngs += [held.rng for held in self._reseeder.adopt(fresh)]
            else:
                self._reseeder.adopt(fresh)
        self._reseeder.plan()  # it may have loaded a library that has a generator

    def _learn(self, verdicts: Verdicts) -> None:
        self._reseeder.learn(verdicts)
        self._note().verdicts = (self._note().verdicts or Verdicts()) | verdicts

    def _parts(self) -> trial.Parts:
        job, found = self._job, walk_from({trial.ROOT: self._job.dataset}, shallow=True, code=False)
        collate = self._collate
        return trial.Parts(
            job.dataset, found, (lambda one: collate([one])) if job.batched else collate
        )

    def _trial(self, held: list[Held], keys: tuple[Any, ...]) -> trial.Trial:
        return trial.Trial(self._parts(), keys, held, self._settle_throwaway)

    def _answer(self, question: Question) -> Any:
        if question.topic == Topic.GENERATORS:
            return self._trial(self._reseeder.not_seeded_by_hook(), question.keys).judge()

        def prepare() -> None:
            self._settle_throwaway()
            self._reseeder.start(self._warm_up)

        return trial.depends_on_history(
            self._parts(), question.keys, prepare, lambda: self._reseeder.before_batch(0)
        )

    def close(self) -> None:
        if self._fetcher:
            self._fetcher.close()
