"""Work on the next batches that goes on in the background, as pinning does."""

from collections.abc import Callable
from typing import Protocol

from dataloader.bridge import TorchSlot
from dataloader.engine.config import Config
from dataloader.worker.messages import Result


class Delivery(Protocol):
    def prepare(self, results: list[Result]) -> None: ...
    def finish(self, result: Result) -> None: ...
    def close(self) -> None: ...


class TorchDelivery(Protocol):
    def check_device(self, device: object) -> None: ...
    def plan_delivery(self, config: Config, said: set[str]) -> Callable[[], Delivery] | None: ...


torch_delivery: TorchSlot[TorchDelivery] = TorchSlot()
