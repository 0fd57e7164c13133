"""What a loader keeps between passes, and how it wires the parts of the next one together."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from dataloader import checkpoint, options, released, stats
from dataloader.bridge import require_torch, torch_support
from dataloader.datasets import is_stream
from dataloader.distributed import find_ranks
from dataloader.engine import sources
from dataloader.engine.crew import Crew, MakeExecutor
from dataloader.engine.epoch import Pass
from dataloader.engine.epoch_sync import call_set_epoch
from dataloader.engine.messages import Backend, Epoch, Job
from dataloader.engine.plan import Plan
from dataloader.engine.processes.executor import ProcessExecutor
from dataloader.engine.vetting import Findings
from dataloader.gather import is_subset
from dataloader.inspection.trail import describe_sequence
from dataloader.iterator import Batches
from dataloader.options import Extras, Options
from dataloader.progress import IndexProgress, Progress, StreamProgress
from dataloader.seeding.catalog import Catalog
from dataloader.seeding.generators import draw_seed, to_text
from dataloader.seeding.search import survey
from dataloader.seeding.seeds import derive, epoch_step
from dataloader.streams import ManagedStream


class Planner:
    """It is handed the options at each call, since users and frameworks may assign to them."""

    def __init__(self, extras: Extras) -> None:
        self.extras = extras
        self.history = checkpoint.History(None if extras.seed is None else int(extras.seed))
        self.counters = stats.Counters()
        self._catalog, self._crew = Catalog(), Crew()
        self._findings = Findings()
        self._said: set[str] = set()
        self._announce: int | None = None
        backend = extras.backend
        if backend == "ray":
            backend = importlib.import_module("dataloader.ray").RayOptions()
        self._backend: Backend | None = backend and backend.make_backend()

    def iterate(self, loader: Options) -> Iterator[Any]:
        history = self.history
        saved = history.latest if history.resuming else None
        passes: list[Callable[[], Pass]] = []
        if saved and not history.moved_on and not saved.finished:
            passes.append(functools.partial(self._start, loader, saved))
        # One rank's share may be used up before the epoch is.
        if not (saved and history.pinned) and not (passes and layout_of(loader).distributed):
            passes.append(functools.partial(self._start_next, loader))
        # Lazy, since Lightning sets a sampler's epoch only after its first call of iter().
        return Batches(
            passes, self.counters, loader.__len__, lazy=history.resuming, lenient=history.at_length
        )

    def set_epoch(self, loader: Options, epoch: int) -> None:
        self._announce_epoch(loader, epoch)
        self.history.set_epoch(epoch)

    def save(self, loader: Options) -> dict[str, Any]:
        self.ensure_seed(loader)
        layout = self.history.layout or layout_of(loader)
        return self.history.save(layout, self._catalog.origins, lambda: _length_of(loader))

    def load(self, loader: Options, state: dict[str, Any]) -> None:
        history, origins = checkpoint.load(
            state, layout_of(loader), lambda: layout_of(loader, released.describe_sequence)
        )
        self._crew.close()
        self.history = history
        self._catalog.load(origins, survey({"dataset": loader.dataset}, shallow=True))
        if isinstance(latest := history.latest, IndexProgress) and latest.finished:
            sources.wind_through(loader, self.epoch_generator(loader), latest)
        if history.chosen is not None:
            self._announce_epoch(loader, history.chosen)

    def close(self) -> None:
        self._crew.close()
        if self._backend is not None:
            self._backend.close()

    def ensure_seed(self, loader: Options) -> None:
        if self.history.seed is None:
            self.history.seed = draw_seed(loader.generator)

    def epoch_generator(self, loader: Options) -> Any:
        """The generator that each epoch draws from, if any does."""
        return None

    def open(self, loader: Options, progress: Progress) -> tuple[sources.Source, Epoch]:
        """A pass's tasks and its seeds."""
        assert self.history.seed is not None
        source = self.source(loader, progress)
        return source, self.epoch(loader, progress, self.history.seed, progress.epoch)

    def source(self, loader: Options, progress: Progress) -> sources.Source:
        if isinstance(progress, IndexProgress):
            seed = self.history.seed
            seed = None if seed is None else derive("order", seed, progress.epoch)
            return sources.open_source(loader, seed, self.epoch_generator(loader), progress)
        assert isinstance(progress, StreamProgress)
        managed = isinstance(loader.dataset, ManagedStream)
        if managed and (rest := loader.dataset.announce_pass()) and not progress.batches:
            for position in progress.positions:
                position["rest"] = to_text(rest)
        return sources.StreamSource(progress.turn, managed and loader.dataset.survives_a_crash())

    def epoch(self, loader: Options, progress: Progress, seed: int, count: int) -> Epoch:
        """`count` tells this epoch from the others that have the same `seed`."""
        layout, chosen = self.history.layout, self.history.chosen
        assert layout is not None
        # Only what the user has said is sure to be the same on all ranks.
        agreed = (
            (seed, count) if layout.world_size == 1 else (int(self.extras.seed or 0), chosen or 0)
        )
        return Epoch(
            number=progress.epoch,
            chosen=chosen,
            seed=derive(seed, progress.skipped),  # a new world size counts batches from 0 again
            step=epoch_step(count),
            base_seed=derive(seed, count, layout.rank),
            shared_seed=derive(*agreed),
            rank=layout.rank,
            world_size=layout.world_size,
            shuffle=loader.shuffle,
            released=progress.released,
            torch_ranks=((torch := torch_support()) and torch.ranks()) or (0, 1),
        )

    def _announce_epoch(self, loader: Options, epoch: int) -> None:
        seen: set[int] = set()
        for part in (options.index_sampler(loader), loader.dataset):
            call_set_epoch(part, epoch, seen)
        self._announce = epoch

    def _start_next(self, loader: Options) -> Pass:
        history = self.history
        progress: Progress = IndexProgress(history.next_epoch)
        if is_stream(loader.dataset):
            progress = StreamProgress(history.next_epoch, loader.num_workers or 1)
            lives_on = loader.persistent_workers or not loader.num_workers
            if lives_on and isinstance(history.latest, StreamProgress):
                progress.follow(history.latest, history.resuming)
        history.next_epoch += 1
        return self._start(loader, progress)

    def _start(self, loader: Options, progress: Progress) -> Pass:
        if progress.batches:
            self._catalog.keep_origins()
        self.history.begin(progress, layout_of(loader))
        self.ensure_seed(loader)
        source, epoch = self.open(loader, progress)
        announce, self._announce = self._announce, None
        depth = loader.prefetch_factor
        plan = Plan(
            job=self._job(loader),
            epoch=epoch,
            source=source,
            progress=progress,
            on_delivery=functools.partial(setattr, self.history, "latest"),
            crew=self._crew,
            findings=self._findings,
            make_executor=self._executor_maker(loader),
            make_stage=self._stage_maker(loader),
            counters=self.counters,
            said=self._said,
            announce=announce,
            prefetch_factor=int(depth or 2),
            adaptive=depth is None or isinstance(depth, options.Chosen),
            in_order=loader.in_order,
            timeout=loader.timeout,
            max_restarts=self.extras.max_restarts,
        )
        return Pass(plan)

    def _job(self, loader: Options) -> Job:
        workers = loader.num_workers
        return Job(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            stream=is_stream(loader.dataset),
            batched=options.is_batched(loader),
            batch_size=loader.batch_size,
            drop_last=loader.drop_last,
            num_workers=int(workers),
            persistent=loader.persistent_workers and workers > 0,
            threads=self.extras.threads_per_worker,
            skip_errors=options.resolve_skip_errors(self.extras.skip_errors),
            seeded=workers > 0
            or self.extras.seed is not None
            or isinstance(workers, options.Chosen),
            reseed=self.extras.reseed,
            catalog=self._catalog,
            probe=stats.observers[-1].watch(loader, self.counters) if stats.observers else None,
        )

    def _executor_maker(self, loader: Options) -> MakeExecutor:
        if self._backend is not None:
            return self._backend.make_executor
        context = loader.multiprocessing_context or options.default_context()
        return functools.partial(ProcessExecutor, context=context, counters=self.counters)

    def _stage_maker(self, loader: Options) -> Any:
        if not loader.pin_memory and self.extras.device is None:
            return None
        return require_torch("pin_memory or device").plan_delivery(
            loader, self.extras.device, self._said
        )


def layout_of(
    loader: Options, describe: Callable[[Any], str] = describe_sequence
) -> checkpoint.Layout:
    rank, world_size = find_ranks() or (0, 1)
    dataset = loader.dataset
    if is_stream(dataset):
        size, workers = loader.batch_size and int(loader.batch_size), int(loader.num_workers) or 1
        layout = checkpoint.Layout(True, size, bool(loader.drop_last), rank, world_size, workers)
        managed = isinstance(dataset, ManagedStream)
        return layout._replace(
            pipe=f"{dataset.outline(describe)}, shuffle={loader.shuffle}" if managed else None
        )
    sampler, size, drop_last = sources.unbatch(loader)
    if share := sources.share_of(sampler):
        rank, world_size = share.rank, share.world_size
    layout = checkpoint.Layout(False, size, drop_last, rank, world_size)
    return layout._replace(
        length=_length_of(dataset),
        subset=describe(dataset.indices) if is_subset(dataset) else None,
        sampler=type(sampler).__name__,
        distributed=bool(share),
    )


def _length_of(sized: Any) -> int | None:
    with contextlib.suppress(Exception):
        return len(sized)
    return None
