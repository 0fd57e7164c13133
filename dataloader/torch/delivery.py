"""Pinning batches and copying them to a device, ahead of the training loop."""

import copy
import functools
import gc
import types
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from dataloader import native_threads
from dataloader.collate.leaves import NumpyCollator
from dataloader.engine.config import Config
from dataloader.errors import add_note
from dataloader.inspection.objects import attributes, is_stock
from dataloader.interrupts import raise_if_interrupt
from dataloader.torch.tensors import dense_parts
from dataloader.worker.messages import Result, Status
from dataloader.worker.threads import Threads

_HOST = "cpu", "meta"
_CONTAINERS = dict, list, tuple, set, deque
_CODE = type, types.ModuleType, types.FunctionType, types.FrameType  # these lead everywhere


class _Mapper(NumpyCollator):
    """Applies `change` to whatever has `method`, inside containers that keep their types."""

    def __init__(self, method: str, change: Callable[[Any], Any]) -> None:
        super().__init__()
        self._method, self._change = method, change

    def convert(self, sample: Any) -> Any:
        if callable(getattr(type(sample), self._method, None)):
            return self._change(sample)
        return super().convert(sample)


def _contents(batch: object) -> Iterable[object]:
    """All that it holds, in objects of any class too. It runs none of their code."""
    seen: dict[int, object] = {}
    level = [batch]
    while fresh := {
        id(o): o for o in level if id(o) not in seen and not issubclass(type(o), _CODE)
    }:
        seen |= fresh
        level = gc.get_referents(*fresh.values())
    return seen.values()


def _dense_tensors_in(batch: object) -> Iterator[torch.Tensor]:
    """Only these can be recorded on a stream. A wrapper's own are among its attributes."""
    for one in _contents(batch):
        if issubclass(type(one), torch.Tensor) and is_stock(
            one, torch.Tensor, "__torch_dispatch__"
        ):
            yield from dense_parts(one)


def _own_copy(part: object) -> object:
    """It has containers and attributes of its own, and shares its tensors, arrays and the like."""

    def is_shared(one: object) -> bool:
        if issubclass(type(one), torch.Tensor):
            return not isinstance(one, torch.nn.Parameter)  # modules move those in place
        return one is not part and not (issubclass(type(one), _CONTAINERS) or attributes(one))

    return copy.deepcopy(part, {id(one): one for one in filter(is_shared, _contents(part))})


class _Moved(NamedTuple):
    batch: Any
    event: Any = None
    """Recorded behind the copies."""
    on_device: Sequence[torch.Tensor] = ()


class _Pending:
    def __init__(self, future: Future[_Moved]) -> None:
        self.future = future


class DeviceDelivery:
    def __init__(
        self, pin_for: torch.device | None, device: torch.device | None, *, in_caller: bool
    ) -> None:
        self._pin_for, self._device, self._in_caller = pin_for, device, in_caller
        self._thread = Threads(1, "dataloader-pin")
        libraries = native_threads.find_libraries()  # on that thread it could deadlock an import
        self._stream = self._thread.submit(self._set_up_thread, libraries)

    def _set_up_thread(self, libraries: list[Any]) -> torch.Stream | None:
        torch.get_num_threads()  # or torch would set this thread's count at its first operation
        native_threads.limit_this_thread(libraries)
        is_accelerated = self._device is not None and self._device.type not in _HOST
        target = self._device if is_accelerated else self._pin_for
        if target is not None and target.index is not None:
            # A new thread starts on device 0, where any call would make a context.
            torch.accelerator.set_device_index(target.index)
        if not is_accelerated:
            return None
        torch.accelerator.set_stream(stream := torch.Stream(target))
        return stream

    def prepare(self, results: list[Result]) -> None:
        for result in results:
            if result.status == Status.BATCH and type(result.value) is not _Pending:
                result.value = _Pending(self._thread.submit(self._move, result.value))

    def finish(self, result: Result) -> None:
        try:
            result.value, event, on_device = result.value.future.result()
        except Exception as error:
            raise_if_interrupt(error)
            add_note(error, "Raised while pinning a batch or copying it to its device.")
            result.status, result.value = Status.ERROR, error
            return
        if event is not None:
            consumer = torch.accelerator.current_stream(self._device)
            consumer.wait_event(event)
            for tensor in on_device:  # else its memory is reused once our own stream is done
                tensor.record_stream(consumer)

    def close(self) -> None:
        self._thread.close()

    def _move(self, batch: Any) -> _Moved:
        stream = self._stream.result()
        if self._pin_for is not None:
            batch = _Mapper("pin_memory", lambda part: part.pin_memory()).convert(batch)
        if self._device is None:
            return _Moved(batch)
        batch = _Mapper("to", self._copy).convert(batch)
        if stream is None:
            return _Moved(batch)
        on_device = [t for t in _dense_tensors_in(batch) if t.device.type == self._device.type]
        return _Moved(batch, stream.record_event(), on_device)

    def _copy(self, part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            # Only pinned memory has torch's guard against reuse while a copy is under way.
            may_overlap = self._stream.result() is not None and part.is_pinned()
            return part.to(self._device, non_blocking=may_overlap)
        if self._in_caller:  # it may be the dataset's own, and its `to` may work in place
            part = _own_copy(part)
        moved = part.to(self._device)
        return part if moved is None else moved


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
    return functools.partial(DeviceDelivery, pin_for, device, in_caller=not config.job.num_workers)
