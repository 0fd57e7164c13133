"""What has to be known about the user's code before its batches can be trusted.

Workers report what they see, and answer questions from throwaway processes. This is the parent's
side: it holds delivery back while a question is open, and starts again if a guess was wrong.
"""

import itertools
import logging
from array import array
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dataloader.engine.pool import WorkerPool
from dataloader.errors import (
    CheckpointError,
    DisagreementError,
    WorkerError,
    not_split_error,
    shortfall_error,
)
from dataloader.inspection.trail import Mark
from dataloader.resume.position import Progress
from dataloader.seeding import opening
from dataloader.seeding.catalog import FEW
from dataloader.seeding.first_use import check_orders
from dataloader.seeding.verdicts import Use, Verdicts
from dataloader.worker.managed import ManagedStream
from dataloader.worker.messages import Job, Notes, Result, Status, Topic

logger = logging.getLogger("dataloader")

_HISTORY = "the dataset's samples depend on which ones it has read before, as with a cursor"


@dataclass
class Findings:
    """What a loader has learned of its dataset."""

    verdicts: Verdicts = field(default_factory=Verdicts)
    tried: set[str] | None = None
    """The generators that the verdicts cover, or None before the first."""
    asks_worker: bool = False
    keeps_state: bool = False
    depends_on_history: bool | None = None
    passes: int = 0
    homes: "array[int]" = field(default_factory=lambda: array("q"))
    """For the scheduler: where persistent workers have had each batch."""

    def by_worker(self) -> bool:
        """Whether it matters which worker gets a batch."""
        return self.asks_worker or Use.SET_UP in self.verdicts.uses.values()


def reseeded(job: Job, findings: Findings) -> list[str]:
    """The paths of the held generators that workers re-seed. Those of strays are empty."""
    if not (job.reseed and job.seeded and _may_repeat(job)):
        return []
    uses = (Use.NOISE, Use.BOTH) if job.stream else (Use.UNSEEN, Use.NOISE, Use.BOTH)
    return sorted(h.path for h in job.catalog.to_reseed() if findings.verdicts[h.name] in uses)


def _may_repeat(job: Job) -> bool:
    """A hand-written stream on one worker has no other whose numbers it could repeat."""
    return isinstance(job.dataset, ManagedStream) or not job.stream or job.num_workers > 1


class Ask(NamedTuple):
    worker: int
    topic: Topic


class ReadMore(NamedTuple):
    """Wait for a result, and read further ahead if all are in."""


class DealAgain(NamedTuple):
    """Drop the results that were not delivered, and have them made under the new findings."""

    new_workers: bool = False
    replay: bool = False
    """Whether the batches from before resuming have to be read again first."""


class Vetting:
    """It does no I/O: `next_step` says what has to be done."""

    def __init__(
        self,
        job: Job,
        progress: Progress,
        findings: Findings,
        pool: WorkerPool,
        *,
        interrupted: bool,
    ) -> None:
        self._job, self._progress, self._findings = job, progress, findings
        batches, may_change = progress.position.batches, pool.has_set_epoch
        self._are_fresh = pool.updates is None and (job.num_workers > 0 or not findings.passes)
        findings.passes += 1
        if not (job.stream or batches or interrupted):
            progress.fresh_workers = job.num_workers if self._are_fresh else None
            progress.keeps_state = findings.keeps_state
        self._is_pipe = isinstance(job.dataset, ManagedStream)
        self._named = {held.path for held in job.catalog.named()} if job.reseed else set()
        if progress.reseeded is not None:  # it is resumed, and has to go on as it began
            findings.verdicts = Verdicts(
                {name: Use[use] for name, use in progress.reseeded.items()}
            )
            findings.tried = self._named
        untried = self._named - (findings.tried or set())
        is_decided = progress.released and job.stream and batches > 0
        self._needs_trial = not is_decided and (
            bool(untried) if self._is_pipe
            else not job.stream and job.seeded and bool(untried or (self._named and may_change))
        )  # fmt: skip
        self.needs_opening = (
            job.stream
            and not (self._is_pipe or is_decided)
            and job.num_workers > 1
            and findings.tried is None
            and bool(job.reseed and job.catalog.to_reseed())
        )
        # An interrupt in the caller may have come in the middle of the dataset's very first read.
        was_read = (batches > 0 and progress.keeps_state) or (interrupted and not job.num_workers)
        self._needs_replay = was_read and not job.stream
        self._answers: dict[Ask, Any] = {}
        self._lost: dict[int, str] = {}  # workers whose state is gone, and how
        self._misjudged: list[str] = []
        self._openings: dict[int, opening.Opening] = {}
        self._has_failed = False
        self._marks: dict[str, Mark] = {}
        self._reports: Counter[str] = Counter()
        self._record()

    @property
    def holds_tasks(self) -> bool:
        """Whether workers must not begin to read."""
        return self._needs_trial or self._needs_replay

    @property
    def holds_results(self) -> bool:
        return self.holds_tasks or self.needs_opening or bool(self._lost or self._misjudged)

    def first_topic(self) -> Topic:
        return Topic.GENERATORS if self._needs_trial else Topic.HISTORY

    def verdicts(self) -> Verdicts:
        return self._findings.verdicts if _may_repeat(self._job) else Verdicts()

    def _record(self) -> None:
        if self._job.stream and not self.holds_results and not self._progress.released:
            uses = self.verdicts().uses.items()
            self._progress.reseeded = {name: use.name for name, use in uses if use != Use.SET_UP}

    def has_answer(self, ask: Ask) -> bool:
        is_known = ask.topic == Topic.HISTORY and self._findings.depends_on_history is not None
        return is_known or ask in self._answers

    def take_answer(self, ask: Ask, answer: object) -> None:
        """It is None from a worker that is broken, which its next batch will show."""
        self._answers[ask] = answer
        if ask.topic == Topic.HISTORY:
            self._findings.depends_on_history = bool(answer)

    def next_step(self) -> Ask | ReadMore | DealAgain | None:
        """Call it while `holds_results`."""
        step: Ask | ReadMore | DealAgain | None = None
        if self.holds_tasks and not self.has_answer(ask := Ask(0, self.first_topic())):
            return ask
        if self._needs_trial:
            self._adopt(self._answers[ask] or Verdicts())
            self._needs_trial, step = False, DealAgain()
        elif self._needs_replay:
            if replay := bool(self._findings.depends_on_history):
                self._check_replay()
            self._needs_replay, step = False, DealAgain(replay=replay)
        elif self.needs_opening:
            step = self._judge_opening()
        elif self._misjudged:
            step = self._start_over()
        elif not self.has_answer(ask := Ask(min(self._lost), Topic.HISTORY)):
            return ask
        elif (how := self._lost.pop(ask.worker)) and self._findings.depends_on_history:
            raise WorkerError(f"{how}, but cannot go on from where that was: {_HISTORY}.")
        self._record()
        return step

    def _adopt(self, verdicts: Verdicts) -> None:
        findings = self._findings
        new = self._named - (findings.tried or set())
        findings.verdicts |= verdicts
        findings.tried = (findings.tried or set()) | self._named
        if names := [name for name in reseeded(self._job, findings) if name in new]:
            logger.info("re-seeding %d held generators: %s", len(names), ", ".join(names[:FEW]))
        for name in verdicts.also_noisy & new:
            logger.warning(
                "%s makes set-up again and again, so it is left as it is, and its noise repeats in "
                "every worker and epoch. Give the noise a generator of its own.",
                name,
            )
        if names := sorted(new.difference(names)):
            logger.info("leaving %d held generators alone: %s", len(names), ", ".join(names[:FEW]))

    def _check_replay(self) -> None:
        progress = self._progress
        if (
            not self._are_fresh
            or progress.fresh_workers != self._job.num_workers
            or progress.skipped
        ):
            raise CheckpointError(
                f"cannot resume in mid-epoch: {_HISTORY}. The loader can read the epoch again up "
                "to its place only on a new dataset with the same num_workers, and only if the "
                "epoch began with new workers. To go on at the next epoch, set "
                'state["position"] to None.'
            )

    def _judge_opening(self) -> Ask | ReadMore | DealAgain | None:
        finding = opening.compare(list(self._openings.values()))
        if finding == opening.Finding.TOO_EARLY and not self._has_failed:
            return ReadMore()
        repeats = finding == opening.Finding.EQUAL
        if finding == opening.Finding.PARTLY_EQUAL and self._openings[0].moving:
            asks = [Ask(worker, Topic.OPENING) for worker in range(2)]
            for ask in itertools.filterfalse(self.has_answer, asks):
                return ask
            one, other = (self._answers[ask] for ask in asks)
            repeats = one is not None and one.is_identical(other)
        self._adopt(opening.judge(self._openings[0], finding) if repeats else Verdicts())
        self.needs_opening = False
        if repeats and not self._openings[0].moving:
            logger.warning(
                "All workers gave the same samples, so %s is re-seeded in each. If it draws a "
                "split, wrap it in dataloader.keep_state(), and split the stream by worker info.",
                ", ".join(sorted(self._openings[0].moved)),
            )
        return DealAgain(new_workers=True) if repeats else None

    def _start_over(self) -> DealAgain:
        names, self._misjudged = self._misjudged, []
        if not self._job.num_workers:
            raise DisagreementError(
                f"{', '.join(names)} was re-seeded, and has then made something that the dataset "
                "keeps, such as an order or a split. Wrap it in dataloader.keep_state()."
            )
        if not self._progress.position.batches:
            self._progress.orders.clear()
        elif self._findings.keeps_state:
            self._lost[0] = (
                f"new workers came to leave {', '.join(names)} alone, as keep_state() would"
            )
        return DealAgain(new_workers=True)

    def lose(self, worker: int, how: str) -> Ask | None:
        """A replacement has read nothing. It may have to be asked whether that matters."""
        if self._findings.keeps_state:
            self._lost[worker] = how
        return Ask(worker, Topic.HISTORY) if self._findings.keeps_state else None

    def heed(self, result: Result) -> None:
        """Called for each result that has notes or has failed, as soon as it arrives."""
        self._has_failed |= result.status == Status.FATAL
        findings, notes = self._findings, result.notes
        if notes is None or self._misjudged:
            return
        findings.asks_worker |= notes.asked_worker
        if notes.keeps_state:
            findings.keeps_state = self._progress.keeps_state = True
        if notes.verdicts:
            findings.verdicts |= notes.verdicts
        if notes.opening:
            self._openings[result.worker] = notes.opening
        if notes.verdicts and notes.misjudged:
            self._misjudged = notes.verdicts.names(Use.SET_UP)
        else:
            check_orders(self._progress.orders, notes.orders)
        self._compare_pipes(notes)

    def _compare_pipes(self, notes: Notes) -> None:
        for place, is_met in notes.quotas.items():
            if self._progress.quotas.setdefault(place, is_met) != is_met:
                raise shortfall_error()
        for place, mark in notes.shared.items():
            if (other := self._meet(place, mark)) and mark.agrees(other, strict=True) is False:
                if place.startswith("records"):
                    raise DisagreementError(
                        "the workers read different items before the pipe is split: an error that "
                        "skip_errors covers has cut a shard short in only some of them."
                    )
                raise DisagreementError(
                    "the workers read different items before the pipe is split, so sharing them "
                    "out would lose some. Draw the numbers that decide from sample_rng(), or set "
                    "the source's splits_itself to True if each worker is to keep all it reads."
                )
        for place, mark in notes.parts.items():
            other = self._meet(place, mark)
            if other and mark.is_identical(other) and (mark.varies() or mark.length == 1):
                raise not_split_error()

    def _meet(self, place: str, mark: Mark) -> Mark | None:
        """What another worker has reported of the same place, if one has."""
        other = self._marks.get(place)
        self._marks.setdefault(place, mark)
        self._reports[place] += 1
        if self._reports[place] == self._job.num_workers:
            del self._marks[place], self._reports[place]
        return other
