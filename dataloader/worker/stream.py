"""The worker of a stream."""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dataloader.inspection.reach import Reach
from dataloader.inspection.throwaway import observe
from dataloader.resume.position import Leftovers, ReaderPosition, States
from dataloader.resume.recording import GeneratorRecorder
from dataloader.seeding import opening, sample
from dataloader.seeding.catalog import Held, privately
from dataloader.seeding.first_use import ChangeWatch
from dataloader.seeding.generators import Borrowed, global_rngs
from dataloader.worker.base import Worker, no_stop_iteration
from dataloader.worker.managed import ManagedStream, Setting
from dataloader.worker.messages import Cell, Epoch, Job, Question, Result, Status, Task, Topic
from dataloader.worker.readers import Reader, open_reader
from dataloader.worker.reseeder import PipeReseeder, StreamReseeder

_AS_THEY_ARE = contextlib.nullcontext()


class StreamWorker(Worker):
    _reseeder: StreamReseeder

    def __init__(self, job: Job, found: Reach, number: int | None, cell: Cell) -> None:
        super().__init__(job, found, number, cell)
        kind = PipeReseeder if isinstance(job.dataset, ManagedStream) else StreamReseeder
        self._reseeder = kind(job, self._id, found)
        self._reader: Reader | None = None
        self._opening: opening.OpeningRecorder | None = None
        self._changes: ChangeWatch | None = None
        self._private: list[Held] = []

    def _begin(self, epoch: Epoch) -> None:
        self.close()
        self._reader, self._advised = None, False
        super()._begin(epoch)
        self._scope = sample.Scope((*self._scope.key, self._id), [0])
        if self._in_caller:
            left = self._reseeder.left_to_sources()
            self._private = [h for h in self._job.catalog.named() if id(h.rng.core) in left]

    def _on_worker_info(self) -> None:
        if not self._has_asked and self._reader and self._reader.has_given(opening.ITEMS):
            self._reseeder.on_splitting()
        super()._on_worker_info()

    def _setting(self) -> Setting:
        return Setting(
            self._job,
            self._epoch,
            self._id,
            self._note,
            lambda: self._has_asked,
            self._reseed_batch,
        )

    def _reseed_batch(self) -> None:
        batches = self._reader.batches if self._reader else 0
        self._reseeder.before_batch(batches * (self._job.num_workers or 1) + self._id)

    def _load(self, task: Task, result: Result) -> None:
        with privately(self._private) if self._private else _AS_THEY_ARE:
            self._read(result)

    def _read(self, result: Result) -> None:
        try:
            samples = self._next(self._reader, result) if self._reader else self._open(result)
        except Exception as error:  # a generator that has raised has lost its rest
            self._broken = no_stop_iteration(error)
            raise
        if samples:
            result.samples = len(samples)
            self._finish(samples, result)
        else:
            result.status = Status.END

    def _open(self, result: Result) -> list[Any]:
        job, saved = self._job, self._epoch.position
        as_found = {id(held.rng.core): held.rng.get_state() for held in job.catalog.named()}
        self._reseeder.start()
        recording = [] if saved.at_start is None else [saved.at_start]
        watched = {} if job.seeded else global_rngs()
        self._recorder = GeneratorRecorder(self._reseeder.unmanaged(), watched, recording)
        setting = replace(self._setting(), left=self._reseeder.left_to_sources(), as_found=as_found)
        if saved.before.set_up_by:
            self._make_set_up(saved.at_start or saved.before.at_end or {}, saved.before)
        if saved.at_end is not None:
            self._wind_through(setting, saved.leftovers())
            return []
        if not saved.batches:
            self._wind_through(setting, saved.before)
        if any(held.path for held in job.catalog.held):
            self._changes = ChangeWatch(job.reach(shallow=True, code=False))
        with self._recorder.step():
            self._reseeder.mark_start()
            if self._epoch.report_opening and self._id < 2:
                self._opening = opening.OpeningRecorder(self._reseeder.not_seeded_by_hook())
            follow = self._opening.follow if self._opening else self._reseeder.follow
            self._reader = open_reader(setting, self._found, saved, follow)
            samples = self._next(self._reader, result)
        result.advance = result.advance and result.advance._replace(at_start=recording[0])
        return samples

    def _make_set_up(self, states: States, before: Leftovers) -> None:
        """Before generators go to the `states` of a later epoch, make what the first one made."""
        rngs = [held.rng for held in self._job.catalog.held if held.path]
        if all(states.get(path, now) == now for path, now in self._recorder.snapshot().items()):
            return

        def read(count: int | None) -> list[object]:
            with contextlib.suppress(Exception):  # it raises again in the pass that counts
                for source in self._sources():
                    collections.deque(itertools.islice(source, count), maxlen=0)
            return [rng.get_state() for rng in rngs]

        def begin_two() -> Iterator[list[object]]:
            self._settle_throwaway()
            for _ in range(2):
                with Borrowed(rngs):
                    yield read(before.set_up_by)

        steps, complete = observe(begin_two)
        if complete and steps[0] != steps[1]:
            may_keep_a_cursor = not (isinstance(self._job.dataset, ManagedStream) or before.state)
            read(None if may_keep_a_cursor and before.at_end is not None else before.set_up_by)

    def _sources(self) -> list[Any]:
        dataset = self._job.dataset
        return dataset.leaves() if isinstance(dataset, ManagedStream) else [dataset]

    def _wind_through(self, setting: Setting, ended: Leftovers) -> None:
        """Leave the stream and the generators as an epoch that has ended left them."""
        # A stream with `set_epoch` has been told of its next epoch, which this would undo.
        if ended.state and not hasattr(self._job.dataset, "set_epoch"):
            reader = open_reader(setting, self._found, ReaderPosition(state=ended.state))
            while reader.read():
                pass
        self._recorder.restore(ended.at_end or {})

    def _next(self, reader: Reader, result: Result) -> list[Any]:
        self._reseed_batch()
        samples = reader.read()
        self._reseeder.check()
        result.advance = reader.advance()
        if self._changes and self._changes.has_changed():
            items = (reader.batches + 1) * (self._job.batch_size or 1)
            result.advance = result.advance._replace(changed_by=items)
        if reader.ended:
            result.advance = result.advance._replace(at_end=self._recorder.snapshot())
        if self._opening:
            report = self._opening.report(ended=reader.ended, asked=self._has_asked)
            self._note().opening = report
            self._opening = None if report.complete else self._opening
        # At doubling intervals, since looking costs more than a small batch.
        due = reader.ended or not reader.batches & (reader.batches - 1)
        if due and not self._advised and (advice := self._reseeder.advice()):
            self._advised = True
            self._note().advice.append(advice)
        return samples

    def _answer(self, question: Question) -> Any:
        job = self._job
        if question.topic == Topic.GENERATORS:
            held = self._reseeder.not_seeded_by_hook() if job.seeded else job.catalog.named()
            return job.dataset.judge_sources(self._setting(), held)
        return opening.read_with_equal_noise(job.dataset, self._reseeder.rewind)

    def close(self) -> None:
        if self._reader:
            with privately(self._private):
                self._reader.close()
