"""Epochs that draw from torch's generators exactly as torch's own loader does."""

from dataclasses import replace

import torch

from dataloader.engine.config import Config
from dataloader.engine.planner import Planner
from dataloader.engine.sources.base import TaskSource
from dataloader.resume.position import Progress
from dataloader.torch.generators import draw
from dataloader.torch.samplers import ranks
from dataloader.torch.workers import is_datapipe
from dataloader.worker.messages import Epoch


class TorchPlanner(Planner):
    """Without `seed=`, each epoch draws its seeds as torch's loader does."""

    _workers_seed: int | None = None  # persistent workers draw theirs only once

    def ensure_seed(self, config: Config) -> None:
        pass

    def epoch_generator(self, config: Config) -> object:
        return config.generator

    def load(self, config: Config, state: object) -> None:
        super().load(config, state)
        latest = self._fit(config, self.history).latest
        self._workers_seed = latest.seed if latest else None

    def retire_workers(self) -> None:
        self._workers_seed = None
        super().retire_workers()

    def close(self) -> None:
        self._workers_seed = None
        super().close()

    def open(self, config: Config, progress: Progress) -> tuple[TaskSource, Epoch]:
        if self.history.seed is not None:
            return super().open(config, progress)
        source = (self._draw if progress.seed is None else self.source)(config, progress)
        assert progress.seed is not None
        count = progress.epoch if config.job.persistent else 0
        epoch = self.epoch(config, progress, progress.seed, count)
        return source, replace(epoch, base_seed=progress.seed)

    def _draw(self, config: Config, progress: Progress) -> TaskSource:
        """Draw the seeds, and call the sampler, as often and in the same order as torch does."""
        if pipe := is_datapipe(config.job.dataset):
            progress.shared_seed = _draw_for_all_ranks(config.generator)
        if not config.job.num_workers:
            source = self.source(config, progress)
            progress.seed = draw(config.generator)
            return source
        if self._workers_seed is None or not config.job.persistent:
            iter(config.index_sampler)
            self._workers_seed = draw(config.generator)
            if pipe:
                _draw_for_all_ranks(config.generator)
        progress.seed = self._workers_seed
        return self.source(config, progress)


def _draw_for_all_ranks(generator: torch.Generator | None) -> int:
    seed = torch.tensor(draw(generator), device="cpu")
    if ranks():
        torch.distributed.broadcast(seed, 0, torch.distributed.new_group(backend="gloo"))
    return int(seed)
