"""`even_ranks`: a rank whose stream runs short repeats batches until all streams have ended.

Each rank posts how many batches of its own it has had, and only one that has run short reads what
the others post. So no collective is involved, and a rank that has batches does not wait.
"""

import itertools
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from dataloader.bridge import TorchSlot
from dataloader.errors import WorkerTimeoutError
from dataloader.worker.messages import Result, Status

T = TypeVar("T")

_MOST_BATCHES, _MOST_BYTES = 256, 64 << 20  # kept to be repeated
_KEPT_PASSES = 8  # nobody knows when a pass was left by all, so its posts stay for so many more
_READING, _ENDED, _GONE = range(3)

_loaders = itertools.count()
_recent_passes: dict[str, None] = {}


class Board(Protocol):
    """Values that all ranks can read."""

    @property
    def timeout(self) -> float: ...
    def post(self, key: str, value: bytes) -> None: ...
    def read(self, key: str) -> bytes | None: ...
    def remove(self, key: str) -> None: ...
    def lower(self, key: str, number: int) -> bool:
        """Post `number`, unless a lower one is there."""


class TorchRanks(Protocol):
    def open_board(self) -> Board | None: ...
    def freeze(self, batch: Any) -> bytes: ...
    def thaw(self, frozen: bytes, device: object) -> Any: ...


torch_ranks: TorchSlot[TorchRanks] = TorchSlot()


class Meeting:
    """Where a loader meets its twins: all ranks make them, and pass over them, in the same order.

    A look at the first batch is no pass, since one rank may take it alone.
    """

    def __init__(self) -> None:
        self.loader, self.passes = next(_loaders), 0


class EvenPass:
    def __init__(
        self, meeting: Meeting, ranks: tuple[int, int], batches: int, timeout: float, device: object
    ) -> None:
        """`batches` were delivered before the pass was resumed."""
        torch = torch_ranks.get()
        if torch is None or (board := torch.open_board()) is None:
            raise RuntimeError(
                "even_ranks=True needs torch.distributed on several ranks: call "
                "torch.distributed.init_process_group() before you loop over the loader."
            )
        self._torch, self._board, self._meeting = torch, board, meeting
        self._rank, self._world_size = ranks
        self._before, self._timeout, self._device = batches, timeout or board.timeout, device
        self._passes, self._name = meeting.passes, f"{meeting.loader}/{meeting.passes}"
        self._own = self._kept_bytes = 0
        self._kept: list[bytes] = []
        self._shorter = {self._rank}  # the ranks that are known to have ended
        self._clear_up()

    def _clear_up(self) -> None:
        _recent_passes[self._name] = None
        if len(_recent_passes) > _KEPT_PASSES:
            del _recent_passes[oldest := next(iter(_recent_passes))]
            for key in (self._rank, f"loan/{self._rank}", "lender"):
                self._board.remove(f"{oldest}/{key}")

    def count(self, result: Result, batches: int) -> None:
        """`result` is the rank's own, and makes the epoch's count `batches`."""
        self._own = self._step(batches)
        if len(self._kept) < min(self._own, _MOST_BATCHES) and self._kept_bytes < _MOST_BYTES:
            self._kept.append(frozen := self._torch.freeze((result.value, result.samples)))
            self._kept_bytes += len(frozen)
            # The lowest rank that has a batch lends it to those that have none.
            if len(self._kept) == 1 and self._board.lower(f"{self._name}/lender", self._rank):
                self._board.post(f"{self._name}/loan/{self._rank}", frozen)
        self._post(_READING)

    def pad(self, batches: int) -> Result | None:
        """A batch to make the epoch's count `batches`, unless all ranks have ended."""
        step = self._step(batches)
        self._post(_ENDED)
        if not any(self._has(rank, step) for rank in range(self._world_size)):
            self._leave()
            return None
        if not self._kept:
            lender = int(self._fetch("lender"))
            self._kept.append(self._fetch(f"loan/{lender}"))
        frozen = self._kept[(step - self._own - 1) % len(self._kept)]
        batch, samples = self._torch.thaw(frozen, self._device)
        return Result(-1, Status.BATCH, batch, samples, time.perf_counter())

    def _step(self, batches: int) -> int:
        if (step := batches - self._before) > 1:
            self._meeting.passes = max(self._meeting.passes, self._passes + 1)
        return step

    def _fetch(self, key: str) -> bytes:
        return self._wait(0, lambda: self._board.read(f"{self._name}/{key}"))

    def _post(self, stage: int) -> None:
        self._board.post(f"{self._name}/{self._rank}", b"%d %d" % (self._own, stage))

    def _status(self, rank: int) -> tuple[int, int]:
        count, stage = map(int, (self._board.read(f"{self._name}/{rank}") or b"0 0").split())
        return count, stage

    def _has(self, rank: int, step: int) -> bool:
        """Whether a rank has a batch of its own for `step`. It says so when it gets there."""

        def ask() -> bool | None:
            count, stage = self._status(rank)
            return None if count < step and stage == _READING else count >= step

        if rank not in self._shorter and not self._wait(rank, ask):
            self._shorter.add(rank)
        return rank not in self._shorter

    def _leave(self) -> None:
        """Rank 0 may be the host of the board, so it is the last to go."""
        self._meeting.passes = max(self._meeting.passes, self._passes + 1)
        if self._rank:
            self._post(_GONE)
            return
        for rank in range(1, self._world_size):
            self._wait(rank, lambda: self._status(rank)[1] == _GONE or None)  # noqa: B023

    def _wait(self, rank: int, ask: Callable[[], T | None]) -> T:
        waited, nap = 0.0, 0.0001
        while (answer := ask()) is None:
            if waited > self._timeout:
                raise WorkerTimeoutError(
                    f"even_ranks waited {self._timeout:g} seconds for rank {rank}. Every rank has "
                    "to make its loaders in the same order, and to loop over this one as often."
                )
            began = time.monotonic()
            time.sleep(nap)
            waited += min(time.monotonic() - began, 1)  # else the job was suspended
            nap = min(nap * 1.5, 0.02)
        return answer
