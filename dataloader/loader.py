"""The loader: it checks its options, and wires the parts together for each pass."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.context import BaseContext
from typing import Any, Generic, Literal, Self, TypeVar

from dataloader import checkpoint, options, samplers, stats
from dataloader.bridge import require_torch, torch_support
from dataloader.collate.leaves import default_collate, default_convert
from dataloader.datasets import is_stream
from dataloader.distributed import find_ranks
from dataloader.engine import sources
from dataloader.engine.crew import Crew, MakeExecutor
from dataloader.engine.epoch import Pass, Plan
from dataloader.engine.epoch_sync import call_set_epoch
from dataloader.engine.messages import Backend, Epoch, Job
from dataloader.engine.processes.executor import ProcessExecutor
from dataloader.iterator import Batches
from dataloader.progress import IndexProgress, Progress, StreamProgress
from dataloader.seeding.catalog import Catalog
from dataloader.seeding.generators import draw_seed, to_text
from dataloader.seeding.seeds import derive, epoch_step
from dataloader.streams import ManagedStream

T_co = TypeVar("T_co", covariant=True)


class DataLoader(Generic[T_co]):
    """Batches of a dataset, loaded ahead by workers. The options up to `in_order` are torch's.

    Args:
        dataset: Anything with `__getitem__` and `__len__`, or a stream with `__iter__`.
        batch_size: Samples in a batch. None delivers samples one by one, with no batch axis.
        shuffle: A new random order in each epoch. For a pipe, it switches the pipe's shuffles.
        sampler: An iterable of indices, in place of `shuffle`.
        batch_sampler: An iterable of lists of indices, in place of the three above.
        num_workers: Worker processes. 0 loads in the caller; "auto" uses this rank's CPUs.
        collate_fn: Turns a list of samples into a batch.
        pin_memory: Pin torch tensors on a background thread, for fast copies to an accelerator.
        drop_last: Leave out a last batch that is not full.
        timeout: Seconds to wait for a batch before raising, or 0 for no limit.
        worker_init_fn: Called in each worker with its id, before it reads anything.
        multiprocessing_context: "fork", "spawn", "forkserver" or a context.
        generator: Where the seed comes from if `seed` is not given.
        prefetch_factor: Batches read ahead per worker. By default 2, and more when they are small.
        persistent_workers: Keep the workers from one epoch to the next.
        pin_memory_device: The accelerator to pin for, if not the current one.
        in_order: False delivers each batch as soon as it is ready.
        seed: Fixes the order and the augmentations, whatever the number of workers.
        reseed: False leaves alone the generators that the dataset holds.
        threads_per_worker: Threads that read a batch's samples, for datasets that wait on I/O.
        skip_errors: Exception classes whose samples are left out, logged and counted.
        max_restarts: How often a worker may be replaced for dying on one batch.
        device: A torch device on which torch tensors are delivered.
        backend: "ray" or a `dataloader.ray.RayOptions`, to run the workers on a Ray cluster.
    """

    _samplers: Any = samplers
    _default_collate, _default_convert = (
        staticmethod(default_collate),
        staticmethod(default_convert),
    )

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: str | BaseContext | None = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        reseed: bool = True,
        threads_per_worker: int = 1,
        skip_errors: type[Exception] | tuple[type[Exception], ...] | None = None,
        max_restarts: int = 3,
        device: Any = None,
        backend: Any = None,
    ) -> None:
        num_workers = options.resolve_workers(num_workers)
        torch = (
            require_torch("pin_memory or device")
            if pin_memory or device is not None
            else torch_support()
        )
        is_datapipe = bool(torch and torch.is_datapipe(dataset))
        options.check(locals(), shuffles_itself=is_datapipe or isinstance(dataset, ManagedStream))
        if is_datapipe:
            torch.shuffle_datapipe(dataset, shuffle)
        if device is not None:
            torch.check_device(device)
        batched = batch_size is not None or batch_sampler is not None
        self.dataset, self.shuffle, self.drop_last = dataset, shuffle, drop_last
        self.batch_size = batch_size if batch_sampler is None else None
        self.num_workers, self.worker_init_fn, self.timeout = num_workers, worker_init_fn, timeout
        self.multiprocessing_context = (
            options.resolve_context(multiprocessing_context) if num_workers else None
        )
        self.collate_fn = collate_fn or (
            self._default_collate if batched else self._default_convert
        )
        self.pin_memory, self.pin_memory_device, self.device = pin_memory, pin_memory_device, device
        self.prefetch_factor = prefetch_factor or (options.Chosen(2) if num_workers else None)
        self.persistent_workers, self.in_order = persistent_workers, in_order
        self.generator, self.seed, self.reseed = generator, seed, reseed
        self.threads_per_worker, self.skip_errors = threads_per_worker, skip_errors
        self.max_restarts, self.backend = max_restarts, backend
        self.sampler = self._default_sampler() if sampler is None else sampler
        if batch_sampler is None and batched and self.sampler is not None:
            batch_sampler = self._samplers.BatchSampler(
                self.sampler, int(batch_size or 1), bool(drop_last)
            )
        self.batch_sampler = batch_sampler
        self._history = checkpoint.History(seed=None if seed is None else int(seed))
        self._catalog, self._crew, self._counters = Catalog(), Crew(), stats.Counters()
        self._advised: set[str] = set()
        self._announce: int | None = None
        if backend == "ray":
            backend = importlib.import_module("dataloader.ray").RayOptions()
        self._backend: Backend | None = backend and backend.make_backend()
        self._fixed = True

    def _default_sampler(self) -> Any:
        if is_stream(self.dataset):
            return None
        kind = samplers.RandomSampler if self.shuffle else samplers.SequentialSampler
        return kind(self.dataset)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_fixed" in vars(self):
            raise ValueError(f"{name} cannot be changed once the loader is made: make another")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        """Batches in an epoch. For a stream it rests on the stream's own `__len__`."""
        if not is_stream(self.dataset):
            return len(self._index_sampler)
        return samplers.count_batches(len(self.dataset), self.batch_size or 1, self.drop_last)

    def __iter__(self) -> Batches:
        history = self._history
        saved = history.latest if history.resuming else None
        passes: list[Callable[[], Pass]] = []
        if saved and not history.moved_on and not saved.finished:
            passes.append(functools.partial(self._start, saved))
        # One rank's share may be used up before the epoch is.
        if not (saved and history.pinned) and not (passes and self._layout().distributed):
            passes.append(functools.partial(self._start_next, saved))
        # Lazy, since Lightning sets a sampler's epoch only after its first call of iter().
        return Batches(passes, self._counters, self.__len__, lazy=history.resuming)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch, and pass it to the sampler and the dataset, in workers too.

        After `load_state_dict`, the saved epoch's number keeps the saved position.
        """
        samplers.check_count("epoch", epoch, 0)
        self._announce_epoch(int(epoch))
        self._history.set_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the latest batch that was delivered, as small, plain data."""
        self._ensure_seed()
        history = self._history
        return history.save(
            history.layout or self._layout(), self._catalog.origins, self._known_length
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from `state`. If that does not fit, raise and change nothing."""
        history, origins = checkpoint.load(state, self._layout())
        self._crew.close()
        self._history = history
        self._catalog.load(origins)
        if isinstance(latest := history.latest, IndexProgress) and latest.finished:
            sources.wind_through(
                self._index_sampler, self._batched, self._epoch_generator(), latest
            )
        if history.chosen is not None:
            self._announce_epoch(history.chosen)

    def stats(self) -> stats.Stats:
        """Counts and times since the loader was made."""
        return self._counters.snapshot()

    def close(self) -> None:
        """Stop all workers and iterators. Iterating again starts new ones."""
        self._crew.close()
        if self._backend is not None:
            self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _batched(self) -> bool:
        return self.batch_size is not None or self.batch_sampler is not None

    @property
    def _index_sampler(self) -> Any:
        return self.batch_sampler if self._batched else self.sampler

    def _known_length(self) -> int | None:
        with contextlib.suppress(Exception):
            return len(self)
        return None

    def _announce_epoch(self, epoch: int) -> None:
        seen: set[int] = set()
        for part in (self._index_sampler, self.dataset):
            call_set_epoch(part, epoch, seen)
        self._announce = epoch

    def _layout(self) -> checkpoint.Layout:
        rank, world_size = find_ranks() or (0, 1)
        if is_stream(self.dataset):
            size = self.batch_size and int(self.batch_size)
            workers = max(int(self.num_workers), 1)
            return checkpoint.Layout(
                True, None, None, size, bool(self.drop_last), workers, rank, world_size, False
            )
        sampler, size, drop_last = sources.unbatch(self._index_sampler, self._batched)
        if share := sources.share_of(sampler):
            rank, world_size = share.rank, share.world_size
        length = len(self.dataset) if hasattr(self.dataset, "__len__") else None
        name = type(sampler).__name__
        return checkpoint.Layout(
            False, length, name, size, drop_last, None, rank, world_size, bool(share)
        )

    def _start_next(self, saved: Progress | None) -> Pass:
        history = self._history
        progress: Progress = IndexProgress(history.next_epoch)
        if is_stream(self.dataset):
            progress = StreamProgress(history.next_epoch, self.num_workers or 1)
            # Such workers would have lived through the saved epoch, and their generators too.
            if isinstance(saved, StreamProgress) and (
                self.persistent_workers or not self.num_workers
            ):
                progress.follow(saved)
        history.next_epoch += 1
        return self._start(progress)

    def _start(self, progress: Progress) -> Pass:
        history = self._history
        history.latest, history.layout = progress, self._layout()
        history.resuming = history.pinned = history.moved_on = False
        self._ensure_seed()
        source, epoch = self._open(progress)
        announce, self._announce = self._announce, None
        return Pass(
            Plan(
                job=self._job(),
                epoch=epoch,
                source=source,
                progress=progress,
                crew=self._crew,
                make_executor=self._make_executor(),
                make_stage=self._make_stage(),
                counters=self._counters,
                advised=self._advised,
                on_delivery=functools.partial(setattr, history, "latest"),
                announce=announce,
                persistent=self.persistent_workers and self.num_workers > 0,
                prefetch_factor=int(self.prefetch_factor or 2),
                adaptive=self.prefetch_factor is None
                or isinstance(self.prefetch_factor, options.Chosen),
                in_order=self.in_order,
                timeout=self.timeout,
                max_restarts=self.max_restarts,
            )
        )

    def _ensure_seed(self) -> None:
        if self._history.seed is None:
            self._history.seed = draw_seed(self.generator)

    def _epoch_generator(self) -> Any:
        """The generator that each epoch draws from, if any does."""
        return None

    def _open(self, progress: Progress) -> tuple[sources.Source, Epoch]:
        assert self._history.seed is not None
        return self._source(progress), self._epoch(progress, self._history.seed, progress.epoch)

    def _source(self, progress: Progress) -> sources.Source:
        if isinstance(progress, StreamProgress):
            managed = isinstance(self.dataset, ManagedStream)
            if managed and (rest := self.dataset.announce_pass()):
                for position in progress.positions:
                    position["rest"] = to_text(rest)
            return sources.StreamSource(progress.turn, managed and self.dataset.survives_a_crash())
        assert isinstance(progress, IndexProgress)
        seed = self._history.seed
        seed = None if seed is None else derive("order", seed, progress.epoch)
        return sources.open_source(
            self._index_sampler, self._batched, seed, self._epoch_generator(), progress
        )

    def _epoch(self, progress: Progress, seed: int, count: int) -> Epoch:
        """`count` tells this epoch from the others that have the same `seed`."""
        history = self._history
        assert history.layout is not None
        rank, world_size = history.layout.rank, history.layout.world_size
        # Only what the user has said is sure to be the same on all ranks.
        agreed = (seed, count) if world_size == 1 else (int(self.seed or 0), history.chosen or 0)
        return Epoch(
            number=progress.epoch,
            chosen=history.chosen,
            seed=derive(seed, progress.skipped),  # a new world size counts batches from 0 again
            step=epoch_step(count),
            base_seed=derive(seed, count, rank),
            shared_seed=derive(*agreed),
            rank=rank,
            world_size=world_size,
            shuffle=self.shuffle,
        )

    def _job(self) -> Job:
        workers = self.num_workers
        return Job(
            dataset=self.dataset,
            collate_fn=self.collate_fn,
            worker_init_fn=self.worker_init_fn,
            stream=is_stream(self.dataset),
            batched=self._batched,
            batch_size=self.batch_size,
            drop_last=self.drop_last,
            num_workers=int(workers),
            threads=self.threads_per_worker,
            skip_errors=options.resolve_skip_errors(self.skip_errors),
            seeded=workers > 0 or self.seed is not None or isinstance(workers, options.Chosen),
            reseed=self.reseed,
            catalog=self._catalog,
            probe=stats.observers[-1].watch(self, self._counters) if stats.observers else None,
        )

    def _make_executor(self) -> MakeExecutor:
        if self._backend is not None:
            return self._backend.make_executor
        context = self.multiprocessing_context or options.default_context()
        return functools.partial(ProcessExecutor, context=context, counters=self._counters)

    def _make_stage(self) -> Any:
        if not self.pin_memory and self.device is None:
            return None
        torch = require_torch("pin_memory or device")
        return torch.plan_delivery(
            self.pin_memory, self.pin_memory_device, self.device, self._advised
        )


_FIXED = "dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers"
