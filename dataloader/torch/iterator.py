"""The engine's iterator, with the private names of torch's that libraries use."""

import contextlib
import signal
import time
import warnings
from typing import Any, Self

import psutil

from dataloader.engine.config import Config
from dataloader.engine.iterator import BatchIterator
from dataloader.resume.position import Position
from dataloader.torch import report
from dataloader.torch.core import StockCore, TorchCore
from dataloader.torch.lightning import ReadAhead
from dataloader.torch.private import BaseIterator
from dataloader.worker.shipping import shipping


def iterate(core: TorchCore, loader: Any) -> "TorchIterator":
    config = core.config_for_pass(loader)
    return TorchIterator(core, config).open(loader, config)


class TorchIterator(BatchIterator, BaseIterator):
    def __init__(self, core: TorchCore, config: Config) -> None:
        super().__init__(core.planner, config)
        self._core, self._num_yielded = core, 0
        self._reported_length: int | None = None
        self._line: report.Line | None = None
        self.read_ahead: ReadAhead | None = None

    def open(self, loader: Any, config: Config) -> Self:
        if config.backend is None and not (config.job.persistent and self._planner.worker_pids()):
            loader.check_worker_number_rationality()
        self._num_yielded, self._reported_length = 0, loader._IterableDataset_len_called
        self._line = report.due_for(loader)
        self.read_ahead = None if isinstance(self._core, StockCore) else ReadAhead.of_caller()
        return self.start(config)

    def _prepare(self) -> tuple[Any, Position]:
        if self.read_ahead:
            self.read_ahead.before = self._planner.snapshot(self._config)
        try:
            prepared = BatchIterator._prepare(self)
        finally:
            if self._line:  # only now is it known what each generator makes
                line, self._line = self._line, None
                line.say_ours(self._core, self._config.job)
        self._num_yielded += 1
        if self._num_yielded - 1 == self._reported_length:
            warnings.warn(
                f"Length of IterableDataset {type(self._config.job.dataset).__name__} was given as "
                f"{self._reported_length}, but it has made more batches than that. If each worker "
                "gives all samples, split the stream by get_worker_info().",
                stacklevel=3,
            )
        return prepared

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """With persistent workers, torch keeps one iterator and calls this for each epoch."""
        self.close()
        self.open(loader, self._core.config_for_pass(loader))

    def __len__(self) -> int:
        return len(self._index_sampler)

    _index_sampler = property(lambda self: self._config.index_sampler)
    _dataset = property(lambda self: self._config.job.dataset)
    _num_workers = property(lambda self: self._config.job.num_workers)
    _next_data = property(lambda self: self.__next__)  # a replacement would never be called

    @property
    def _workers(self) -> list["WorkerHandle"]:
        kept = self._planner.worker_pids() if self._config.job.persistent else []
        return list(map(WorkerHandle, self.worker_pids() or kept))

    def _shutdown_workers(self) -> None:
        self.close()
        if self._config.job.persistent:
            self._core.close()

    def __reduce__(self) -> Any:
        """A collate function may be a method of the loader, which may hold this iterator."""
        return (type(None), ()) if shipping.get() else super().__reduce__()


class WorkerHandle:
    """What libraries use of a `multiprocessing.Process`. It stays valid once that has ended."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(pid)  # which knows when the number has been reused

    def is_alive(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process is not None and self._process.is_running():
                return self._process.status() != psutil.STATUS_ZOMBIE
        return False

    def join(self, timeout: float | None = None) -> None:
        """It leaves reaping the process to the engine."""
        began = time.monotonic()
        while self.is_alive() and (timeout is None or time.monotonic() < began + timeout):
            time.sleep(0.005)

    def terminate(self) -> None:
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        self._send(signal.SIGKILL)

    def _send(self, number: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process is not None:
                self._process.send_signal(number)
