"""Pinning batches and copying them to a device, ahead of the training loop."""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from dataloader.collate.leaves import NumpyCollator
from dataloader.engine.config import Config
from dataloader.errors import add_note
from dataloader.interrupts import raise_if_interrupt
from dataloader.worker.messages import Result, Status
from dataloader.worker.threads import Threads

_HOST = "cpu", "meta"


class _Mapper(NumpyCollator):
    """Applies `change` to whatever has `method`, inside containers that keep their types."""

    def __init__(self, method: str, change: Callable[[Any], Any]) -> None:
        super().__init__()
        self._method, self._change = method, change

    def convert(self, sample: Any) -> Any:
        if callable(getattr(type(sample), self._method, None)):
            return self._change(sample)
        return super().convert(sample)


class _Pending:
    def __init__(self, future: Future[tuple[Any, Any]]) -> None:
        self.future = future


class DeviceDelivery:
    def __init__(self, pin_for: torch.device | None, device: torch.device | None) -> None:
        self._pin_for, self._device = pin_for, device
        accelerated = device is not None and device.type not in _HOST
        self._stream = torch.Stream(device) if accelerated else None
        self._thread = Threads(1, "dataloader-pin")

    def prepare(self, results: list[Result]) -> None:
        for result in results:
            if result.status == Status.BATCH and type(result.value) is not _Pending:
                result.value = _Pending(self._thread.submit(self._move, result.value))

    def finish(self, result: Result) -> None:
        try:
            result.value, event = result.value.future.result()
        except Exception as error:
            raise_if_interrupt(error)
            add_note(error, "Raised while pinning a batch or copying it to its device.")
            result.status, result.value = Status.ERROR, error
            return
        if event is not None:
            consumer = torch.accelerator.current_stream(self._device)
            consumer.wait_event(event)
            # Else the allocator would reuse the memory as soon as our own stream is done with it.
            _Mapper("record_stream", lambda tensor: tensor.record_stream(consumer)).convert(
                result.value
            )

    def close(self) -> None:
        self._thread.close()

    def _move(self, batch: Any) -> tuple[Any, Any]:
        if self._pin_for is not None:
            if self._pin_for.index is not None:  # a new thread starts on device 0
                torch.accelerator.set_device_index(self._pin_for.index)
            batch = _Mapper("pin_memory", lambda part: part.pin_memory()).convert(batch)
        if self._device is None:
            return batch, None
        copy = _Mapper("to", self._copy).convert
        if self._stream is None:
            return copy(batch), None
        with self._stream:
            return copy(batch), self._stream.record_event()

    def _copy(self, part: Any) -> Any:
        # Only pinned memory has torch's guard against reuse while a copy is under way.
        if self._stream is not None and isinstance(part, torch.Tensor) and part.is_pinned():
            return part.to(self._device, non_blocking=True)
        return part.to(self._device)


def check_device(device: object) -> None:
    try:
        torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must name a torch device, not {device!r}") from error


def _with_index(name: object) -> torch.device:
    device = torch.device(name)
    if device.index is None and device.type not in _HOST and torch.accelerator.is_available():
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def plan_delivery(config: Config, said: set[str]) -> Callable[[], DeviceDelivery] | None:
    available = torch.accelerator.is_available()
    accelerator = torch.accelerator.current_accelerator() if available else None
    device = None if config.device is None else _with_index(config.device)
    if device is not None and not available and device.type not in _HOST:
        raise RuntimeError(f"cannot deliver batches on {device}: torch finds no accelerator")
    pin_for = None
    if config.pin_memory and accelerator is not None and accelerator.type != "mps":
        same_kind = device is not None and device.type == accelerator.type
        pin_for = _with_index(config.pin_memory_device or (device if same_kind else accelerator))
    elif config.pin_memory and "pin" not in said:
        said.add("pin")
        warnings.warn(
            "pin_memory=True has no effect: no accelerator takes pinned memory", stacklevel=2
        )
    if pin_for is None and device is None:
        return None
    return functools.partial(DeviceDelivery, pin_for, device)
