"""The loader that users hold: its options and its methods."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.context import BaseContext
from typing import Any, Generic, Literal, Self, TypeVar

from dataloader import options
from dataloader.collate.leaves import default_collate, default_convert
from dataloader.data import samplers
from dataloader.data.datasets import is_stream, torch_data
from dataloader.engine.config import Config
from dataloader.engine.counters import profilers
from dataloader.engine.delivery import torch_delivery
from dataloader.engine.iterator import BatchIterator
from dataloader.engine.planner import Planner
from dataloader.options import Extras
from dataloader.stats import Stats
from dataloader.worker.managed import ManagedStream
from dataloader.worker.messages import Job, Probe

ray_options: list[Callable[[], object]] = []
"""Makes the options that `backend="ray"` stands for."""

_FIXED = "dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers"
_EXTRAS = "shuffle", *Extras.__annotations__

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

    __initialized = False  # under torch's name, which some of its subclasses switch off
    _planner_class = Planner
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
        generator: object = None,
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
        device: object = None,
        backend: Any = None,
    ) -> None:
        num_workers = options.resolve_workers(num_workers)
        if pin_memory or device is not None:
            torch_delivery.require("pin_memory or device").check_device(
                "cpu" if device is None else device
            )
        torch = torch_data.get()
        is_datapipe = torch is not None and isinstance(dataset, torch.DATA.IterDataPipe)
        options.check(locals(), shuffles_itself=is_datapipe or isinstance(dataset, ManagedStream))
        if torch and is_datapipe:
            torch.shuffle_datapipe(dataset, shuffle)
        batched = batch_size is not None or batch_sampler is not None
        self.dataset, self.shuffle, self.drop_last = dataset, shuffle, drop_last
        self.batch_size = batch_size if batch_sampler is None else None
        self.num_workers, self.worker_init_fn, self.timeout = num_workers, worker_init_fn, timeout
        self.multiprocessing_context = (
            options.resolve_context(multiprocessing_context) if num_workers else None
        )
        default = self._default_collate if batched else self._default_convert
        self.collate_fn = default if collate_fn is None else collate_fn
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self.prefetch_factor = prefetch_factor or (options.Chosen(2) if num_workers else None)
        self.persistent_workers, self.in_order = persistent_workers, in_order
        self.generator = generator
        seed = None if seed is None else int(seed)
        extras = Extras(
            seed, reseed, threads_per_worker, skip_errors, max_restarts, device, backend
        )
        vars(self).update(vars(extras) | vars(self))  # frameworks rebuild a loader from these
        self.sampler = self._default_sampler() if sampler is None else sampler
        if batch_sampler is None and batched and self.sampler is not None:
            batch_sampler = self._samplers.BatchSampler(
                self.sampler, int(batch_size or 1), bool(drop_last)
            )
        self.batch_sampler = batch_sampler
        self._extras = extras
        self._planner = self._new_planner()
        self.__initialized = True

    def _new_planner(self) -> Planner:
        seed, backend = self._extras.seed, self._extras.backend
        chosen: Any = ray_options[0]() if backend == "ray" else backend
        return self._planner_class(seed, chosen and chosen.make_backend())

    def _index_sampler_now(self) -> Any:
        return self.batch_sampler if self._is_batched() else self.sampler

    def _is_batched(self) -> bool:
        return self.batch_size is not None or self.batch_sampler is not None

    def _config(self, probe: Probe | None = None) -> Config:
        """Users and frameworks may assign to the options, so each call reads them anew."""
        extras, workers, depth = self._extras, self.num_workers, self.prefetch_factor
        job = Job(
            dataset=self.dataset,
            collate_fn=self.collate_fn,
            worker_init_fn=self.worker_init_fn,
            stream=is_stream(self.dataset),
            batched=self._is_batched(),
            batch_size=self.batch_size and int(self.batch_size),
            drop_last=bool(self.drop_last),
            num_workers=int(workers),
            persistent=self.persistent_workers and workers > 0,
            threads=extras.threads_per_worker,
            skip_errors=options.resolve_skip_errors(extras.skip_errors),
            seeded=workers > 0 or extras.seed is not None or isinstance(workers, options.Chosen),
            reseed=extras.reseed,
            catalog=self._planner.catalog,
            probe=probe,
        )
        return Config(
            job=job,
            index_sampler=self._index_sampler_now(),
            length=self.__len__,
            shuffle=self.shuffle,
            generator=self.generator,
            seed=extras.seed,
            context=self.multiprocessing_context or options.default_context(),
            prefetch_factor=int(depth or 2),
            adaptive=depth is None or isinstance(depth, options.Chosen),
            in_order=self.in_order,
            timeout=self.timeout,
            max_restarts=extras.max_restarts,
            pin_memory=self.pin_memory,
            pin_memory_device=self.pin_memory_device,
            device=extras.device,
        )

    def _default_sampler(self) -> Any:
        if is_stream(self.dataset):
            return None
        kind = samplers.RandomSampler if self.shuffle else samplers.SequentialSampler
        return kind(self.dataset)

    def __setattr__(self, name: str, value: object) -> None:
        is_subclass = not type(self).__module__.startswith("dataloader.")
        if self.__initialized and (name in _FIXED or (name in _EXTRAS and not is_subclass)):
            raise ValueError(f"{name} cannot be changed once the loader is made: make another")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        """Batches in an epoch. For a stream it rests on the stream's own `__len__`."""
        if not is_stream(self.dataset):
            return len(self._index_sampler_now())
        return samplers.count_batches(len(self.dataset), self.batch_size or 1, self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        probe = profilers[-1].watch(self, self._planner.counters) if profilers else None
        return BatchIterator(self._planner, self._config(probe))

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch, and pass it to the sampler and the dataset, in workers too.

        After `load_state_dict`, the saved epoch's number keeps the saved position.
        """
        samplers.check_count("epoch", epoch, 0)
        self._planner.set_epoch(self._config(), int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the latest batch that was delivered, as small, plain data."""
        return self._planner.save(self._config())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from `state`. If that does not fit, raise and change nothing."""
        self._planner.load(self._config(), state)

    def stats(self) -> Stats:
        """Counts and times since the loader was made."""
        return self._planner.counters.snapshot()

    def close(self) -> None:
        """Stop all workers and iterators. Iterating again starts new ones."""
        self._planner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        """A loader with the same options and a run of its own."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _planner=self._new_planner())
        return clone
