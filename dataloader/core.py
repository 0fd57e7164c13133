"""What connects a loader to the engine: any object with the attributes of torch's loader."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dataloader import options
from dataloader.data.datasets import is_stream
from dataloader.engine.config import Config
from dataloader.engine.counters import profilers
from dataloader.engine.evening import Meeting
from dataloader.engine.lengths import count_stream_batches
from dataloader.engine.planner import Planner
from dataloader.executors.protocol import Backend
from dataloader.options import Chosen, Extras
from dataloader.worker.messages import Job

ray_options: list[Callable[[], Any]] = []
"""Makes the options that `backend="ray"` stands for."""


class LoaderCore:
    """A loader's extra options and its planner."""

    planner_class = Planner

    def __init__(self, extras: Extras) -> None:
        self.extras, self.planner = extras, self.planner_class(extras.seed)
        self._backend: Backend | None = None
        self._backend_option: object = None
        self._backend_for(extras.backend)
        self._meeting = Meeting() if extras.even_ranks else None

    def _backend_for(self, option: Any) -> Backend | None:
        if option != self._backend_option:
            chosen = ray_options[0]() if option == "ray" else option
            self._backend, self._backend_option = chosen and chosen.make_backend(), option
        return self._backend

    def extras_in_force(self) -> Extras:
        return self.extras

    def is_depth_default(self, prefetch_factor: int | None) -> bool:
        return prefetch_factor is None or isinstance(prefetch_factor, Chosen)

    def config(self, loader: Any) -> Config:
        """Users and frameworks may assign to the options, so each call reads them anew."""
        extras, workers, depth = self.extras_in_force(), loader.num_workers, loader.prefetch_factor
        stream, sampler, size = is_stream(loader.dataset), loader._index_sampler, loader.batch_size
        if stream:  # torch takes a stream's batch size from there
            size = getattr(sampler, "batch_size", size)
        if stream and extras.even_ranks:
            self._meeting = self._meeting or Meeting()
        job = Job(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            stream=stream,
            batched=loader._auto_collation,
            batch_size=size and int(size),
            drop_last=bool(loader.drop_last),
            num_workers=int(workers),
            persistent=bool(loader.persistent_workers and workers),
            threads=1 if stream else extras.threads_per_worker,
            skip_errors=options.resolve_skip_errors(extras.skip_errors),
            seeded=workers > 0 or extras.seed is not None or isinstance(workers, Chosen),
            reseed=extras.reseed,
            catalog=self.planner.catalog,
        )
        return Config(
            job=job,
            index_sampler=sampler,
            length=loader.__len__,
            shuffle=extras.shuffle,
            generator=loader.generator,
            seed=extras.seed,
            context=loader.multiprocessing_context or options.default_context(),
            backend=self._backend_for(extras.backend),
            prefetch_factor=int(depth or 2),
            adaptive=self.is_depth_default(depth),
            in_order=loader.in_order,
            timeout=loader.timeout,
            max_restarts=extras.max_restarts,
            pin_memory=loader.pin_memory,
            pin_memory_device=loader.pin_memory_device,
            device=extras.device,
            even_ranks=self._meeting if stream and extras.even_ranks else None,
        )

    def count_batches(self, loader: Any) -> int:
        """Of a stream."""
        return count_stream_batches(self.config(loader), self.planner.history, len(loader.dataset))

    def config_for_pass(self, loader: Any) -> Config:
        self._count_cpus_again(loader)
        config = self.config(loader)
        if not profilers:
            return config
        probe = profilers[-1].watch(config, self.planner.counters)
        return config._replace(job=replace(config.job, probe=probe))

    def load(self, loader: Any, state: object) -> None:
        self._count_cpus_again(loader)
        self.planner.load(self.config(loader), state)

    def _count_cpus_again(self, loader: Any) -> None:
        """Lightning starts the other ranks only after the script has made its loaders."""
        if isinstance(loader.num_workers, Chosen) and not self.planner.counters.epochs:
            loader.num_workers = options.resolve_workers("auto")

    def close(self) -> None:
        self.planner.close()
        if self._backend is not None:
            self._backend.close()
