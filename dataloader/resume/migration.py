"""Reading states of version 1. They have no checksum, so each value is checked for its type."""

import base64
import io
import pickle
from collections.abc import Mapping
from typing import Any, TypeVar

from dataloader.resume.bundles import Bundle, address_of, tupled
from dataloader.resume.position import (
    History,
    IndexPosition,
    Layout,
    Leftovers,
    PipePosition,
    Progress,
    ReaderPosition,
    SamplerPosition,
    Standing,
    StreamPosition,
    Upcoming,
)

T = TypeVar("T")

_MOVED = {
    "dataloader.datasets": "dataloader.data.datasets",
    "dataloader.distributed": "dataloader.data.ranks",
    "dataloader.samplers": "dataloader.data.samplers",
    "dataloader.worker_info": "dataloader.data.worker_info",
}


def from_version_1(state: Mapping[str, Any], layout: Layout, layout_v1: Layout) -> History:
    saved = Layout(*(state["layout"][name] for name in Layout._fields))
    if saved.pipe == layout_v1.pipe:
        saved = saved._replace(pipe=layout.pipe)
    if saved.subset == layout_v1.subset:
        saved = saved._replace(subset=layout.subset)
    origins = {_expect(k, str): _expect(v, str) for k, v in state["generators"].items()}
    seed, chosen = _maybe_count(state["seed"]), _maybe_count(state["chosen_epoch"])
    history = History(seed, _count(state["next_epoch"]), chosen, layout=saved, origins=origins)
    if (position := state["position"]) is not None:
        history = history._replace(latest=_progress(position, saved))
        if _expect(position["left"], bool):
            history = history._replace(upcoming=Upcoming.NEXT)
    return history._replace(loaded=True)


def _progress(saved: Mapping[str, Any], layout: Layout) -> Progress:
    epoch, batches = _count(saved["epoch"]), _count(saved["batches"])
    standing = Standing.AT_LENGTH if _expect(saved["at_length"], bool) else Standing.OPEN
    standing = Standing.FINISHED if _expect(saved["finished"], bool) else standing
    seeds = _maybe_count(saved["seed"]), _maybe_count(saved["shared_seed"])
    progress = Progress(epoch, IndexPosition(), *seeds, released=True)
    if layout.stream:
        readers = tuple(_reader(_expect(worker, dict)) for worker in saved["workers"])
        if len(readers) != layout.workers:
            raise ValueError("it has positions for another number of workers")
        progress.position = StreamPosition(readers, batches, standing, _count(saved["turn"]))
        progress.rest = (rest := saved["workers"][0].get("rest")) and base64.b64decode(rest)
        return progress
    sampler = SamplerPosition(
        _count(saved["samples"]), _count(saved["digest"]), freeze(saved["state"])
    )
    ahead = frozenset(map(_count, saved["ahead"]))
    progress.position = IndexPosition(batches, standing, ahead, sampler)
    progress.orders = {path: (items, order) for path, (items, order) in saved["orders"].items()}
    progress.recording = [_expect(step, dict) for step in saved["tape"]]
    progress.sampler_epoch = _maybe_count(saved["sampler_epoch"])
    progress.skipped = _count(saved["skipped"])
    return progress


def _reader(saved: dict[str, Any]) -> ReaderPosition:
    state, at_end = freeze(saved.get("state")), saved.get("end_tape")
    if saved.get("follows"):
        return ReaderPosition(before=Leftovers(at_end, state))
    return ReaderPosition(
        batches=_count(saved.get("batches", 0)),
        ended=_expect(saved.get("ended", False), bool),
        state=state,
        pipe=_pipe(saved["pipe"]) if "pipe" in saved else None,
        at_start=saved["tape"][0] if "tape" in saved else None,
        at_end=at_end,
        marks_v1=(saved.get("trail", []), saved.get("latest")),
    )


def _pipe(steps: dict[str, Any]) -> PipePosition:
    """The counters at the point of sharding need the pipe itself: see `pipes.released`."""
    return PipePosition(
        {
            path: (tupled(counters), Bundle(tuple(map(_address, buffer))))
            for path, (counters, buffer) in steps.items()
        }
    )


def _address(saved: Any) -> Any:
    return saved if type(saved) is int else address_of(tuple(map(_address, saved)))


class PipeUnpickler(pickle.Unpickler):
    """A state may hold a pickled pipe, which names the modules of the release that wrote it."""

    @classmethod
    def loads(cls, pickled: bytes) -> Any:
        return cls(io.BytesIO(pickled)).load()

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(_MOVED.get(module, module), name)
        return self.loads if found is pickle.loads else found


def freeze(states: Any) -> bytes | None:
    """The own states of a stream or a sampler, and of its iterator."""
    if states is None:
        return None
    own, iterators = states
    return pickle.dumps([own, iterators])


def _expect(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {value!r}")
    return value


def _count(value: object) -> int:
    if (count := _expect(value, int)) < 0:
        raise ValueError(f"expected a count, found {value}")
    return count


def _maybe_count(value: object) -> int | None:
    return None if value is None else _count(value)
