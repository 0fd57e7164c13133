"""The loader that users hold: its options and its methods."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from multiprocessing.context import BaseContext
from typing import Any, Generic, Literal, Self, TypeVar

from dataloader import options
from dataloader.collate.leaves import default_collate, default_convert
from dataloader.core import LoaderCore
from dataloader.data import samplers
from dataloader.data.datasets import is_stream, torch_data
from dataloader.engine.iterator import BatchIterator
from dataloader.options import Extras
from dataloader.stats import Stats
from dataloader.worker.managed import ManagedStream

_FIXED = "dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers"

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
        even_ranks: End a stream on one step on all ranks. Those that run short repeat batches.
    """

    __initialized = False  # under torch's name, which some of its subclasses switch off
    _core_class = LoaderCore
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
        even_ranks: bool = False,
    ) -> None:
        num_workers = options.resolve_workers(num_workers)
        if pin_memory:
            options.check_device("cpu")
        extras = Extras(
            shuffle,
            seed,
            reseed,
            threads_per_worker,
            skip_errors,
            max_restarts,
            device,
            backend,
            even_ranks,
        )
        options.check_extras(extras)
        torch = torch_data.get()
        is_datapipe = torch is not None and isinstance(dataset, torch.DATA.IterDataPipe)
        options.check(locals(), shuffles_itself=is_datapipe or isinstance(dataset, ManagedStream))
        if torch and is_datapipe:
            torch.shuffle_datapipe(dataset, shuffle)
        batched = batch_size is not None or batch_sampler is not None
        self.dataset, self.drop_last = dataset, drop_last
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
        self.sampler = self._default_sampler(shuffle) if sampler is None else sampler
        if batch_sampler is None and batched and self.sampler is not None:
            batch_sampler = self._samplers.BatchSampler(
                self.sampler, int(batch_size or 1), bool(drop_last)
            )
        self.batch_sampler = batch_sampler
        extras = replace(extras, seed=None if seed is None else int(seed))
        self._loader_core = self._core_class(extras)
        self._finish_init(extras)
        self.__initialized = True

    def _finish_init(self, extras: Extras) -> None:
        vars(self).update(vars(extras) | vars(self))  # frameworks rebuild a loader from these

    @property
    def _auto_collation(self) -> bool:
        """Under torch's name, as is the next, since the core reads both of any loader."""
        return self.batch_size is not None or self.batch_sampler is not None

    @property
    def _index_sampler(self) -> Any:
        return self.batch_sampler if self._auto_collation else self.sampler

    def _default_sampler(self, shuffle: bool | None) -> Any:
        if is_stream(self.dataset):
            return None
        kind = samplers.RandomSampler if shuffle else samplers.SequentialSampler
        return kind(self.dataset)

    def __setattr__(self, name: str, value: object) -> None:
        is_subclass = not type(self).__module__.startswith("dataloader.")
        is_fixed = name in _FIXED or (name in Extras.__annotations__ and not is_subclass)
        if is_fixed and self.__initialized:
            raise ValueError(f"{name} cannot be changed once the loader is made: make another")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        """Batches in an epoch. For a stream it rests on the stream's own `__len__`."""
        if not is_stream(self.dataset):
            return len(self._index_sampler)
        return self._loader_core.count_batches(self)

    def __iter__(self) -> Iterator[Any]:
        config = self._loader_core.config_for_pass(self)
        return BatchIterator(self._loader_core.planner, config).start(config)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch, and pass it to the sampler and the dataset, in workers too.

        After `load_state_dict`, the saved epoch's number keeps the saved position.
        """
        samplers.check_count("epoch", epoch, 0)
        self._loader_core.planner.set_epoch(self._loader_core.config(self), int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the latest batch that was delivered, as small, plain data."""
        return self._loader_core.planner.save(self._loader_core.config(self))

    def load_state_dict(self, state: dict[str, Any] | list[dict[str, Any]]) -> None:
        """Make the next pass go on from `state`. If that does not fit, raise and change nothing.

        It also takes the list of all ranks' states, which lets a pipe change its number of ranks.
        """
        self._loader_core.load(self, state)

    def stats(self) -> Stats:
        """Counts and times since the loader was made."""
        return self._loader_core.planner.counters.snapshot()

    def close(self) -> None:
        """Stop all workers and iterators. Iterating again starts new ones."""
        self._loader_core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        """A loader with the same options and a run of its own."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _loader_core=self._core_class(self._loader_core.extras))
        return clone
