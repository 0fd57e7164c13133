"""The saved form of a history. docs/resuming.md describes it."""

import base64
import dataclasses
import json
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from dataloader.errors import CheckpointError
from dataloader.inspection.digest import Digest, digest
from dataloader.resume import migration
from dataloader.resume.position import (
    History,
    IndexPosition,
    Layout,
    Leftovers,
    PipePosition,
    Position,
    Progress,
    ReaderPosition,
    SamplerPosition,
    Standing,
    StreamPosition,
    Upcoming,
)
from dataloader.seeding.generators import to_text

VERSION = 2

Saved = dict[str, Any]


def save(history: History) -> Saved:
    """What ranks in step have in common gets keys of its own, and the rest is one value.

    So the keys never depend on progress, and a library that takes each key from another rank, as
    `torch.distributed.checkpoint` does, cannot mix two ranks' states.
    """
    assert history.layout is not None
    layout, progress = history.layout._asdict(), history.latest
    position: Saved = {"epoch": None, "batches": 0, "ahead": []}
    own = _fields(history, History(), without="next_epoch chosen latest layout loaded")
    own["rank"] = layout.pop("rank")
    state = {"version": VERSION, "next_epoch": history.next_epoch, "chosen_epoch": history.chosen}
    details = None
    if progress is not None:
        ahead = sorted(progress.position.ahead if type(progress.position) is IndexPosition else ())
        position = {"epoch": progress.epoch, "batches": progress.position.batches, "ahead": ahead}
        details = _fields(progress, Progress(0, IndexPosition()), without="epoch")
    checksums = _checksum(state, layout, own), _checksum(position, details)
    return state | {"layout": layout, "position": position, "own": (own, details, *checksums)}


def _fields(record: Any, usual: Any, without: str = "") -> Saved:
    """Those that differ from the `usual` ones, as plain data that shares nothing with `record`."""
    values = vars(record) if dataclasses.is_dataclass(record) else record._asdict()
    names = [name for name in values if name not in without.split()]
    return {
        n: _plain(n, values[n]) for n in names if values[n] != getattr(usual, n) or n == "position"
    }


def _plain(name: str, value: Any) -> object:
    match value:
        case IndexPosition():
            return _fields(value, IndexPosition(), without="batches ahead")
        case StreamPosition():
            return _fields(value, StreamPosition(()), without="batches")
        case SamplerPosition() | ReaderPosition() | Leftovers():
            return _fields(value, type(value)())
        case PipePosition():
            return value.steps()
        case Standing() | Upcoming():
            return value.value
        case bytes():
            return to_text(value) if name == "rest" else pickle.loads(value)
        case dict():
            return {key: _plain(key, item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(name, item) for item in value]
    return value


def _checksum(*parts: object) -> Digest:
    """It is the same after a trip through JSON or through pickle."""

    def as_json(value: Any) -> object:
        if isinstance(value, Mapping):
            keys = (key if isinstance(key, str) else json.dumps(as_json(key)) for key in value)
            return dict(zip(keys, map(as_json, value.values()), strict=True))
        if isinstance(value, list | tuple):
            return list(map(as_json, value))
        if value is None or isinstance(value, str | int | float):
            return value
        return as_json(value.tolist()) if hasattr(value, "tolist") else digest(value)

    return digest(json.dumps(as_json(parts), sort_keys=True))


def load(state: object, layout: Layout, layout_v1: Callable[[], Layout]) -> History:
    """`layout` is the loader's, and `layout_v1` the same with the checksums of version 1."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise CheckpointError("this is not the state of a dataloader.DataLoader: it has no version")
    if state["version"] not in (1, VERSION) or type(state["version"]) is not int:
        raise CheckpointError(
            f"the state has version {state['version']!r}, and this release reads 1 to {VERSION}"
        )
    try:
        if state["version"] == 1:
            return migration.from_version_1(state, layout, layout_v1())
        return _load(state)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CheckpointError(f"the state is damaged: {detail}") from error


def _load(state: Mapping[str, Any]) -> History:
    own, details, *checksums = state["own"]
    common = {name: state[name] for name in ("version", "next_epoch", "chosen_epoch")}
    position = state["position"]
    epoch = None if position is None else position["epoch"]
    of_position = checksums[1] if position is None else _checksum(position, details)
    if checksums != [_checksum(common, state["layout"], own), of_position]:
        raise ValueError("its checksum does not match")
    own = dict(own)
    layout = Layout(rank=own.pop("rank"), **state["layout"])
    history = History(**own, layout=layout, loaded=True)._replace(
        next_epoch=common["next_epoch"], chosen=common["chosen_epoch"]
    )
    history = history._replace(upcoming=Upcoming(history.upcoming))
    if epoch is None:
        return history
    progress = Progress(epoch, **details)
    progress.position = _position(layout, position, details["position"])
    progress.recording = list(progress.recording)
    progress.orders = {path: (items, order) for path, (items, order) in progress.orders.items()}
    progress.rest = details.get("rest") and base64.b64decode(details["rest"])
    return history._replace(latest=progress)


def _position(layout: Layout, position: Saved, details: Saved) -> Position:
    batches, standing = position["batches"], Standing(details.get("standing", Standing.OPEN))
    if layout.stream:
        readers = tuple(map(_reader, details["readers"]))
        return StreamPosition(**details)._replace(
            readers=readers, batches=batches, standing=standing
        )
    sampler = SamplerPosition(**_frozen(details.get("sampler", {})))
    return IndexPosition(batches, standing, frozenset(position["ahead"]), sampler)


def _reader(saved: Saved) -> ReaderPosition:
    before = Leftovers(**_frozen(saved.get("before", {})))
    return ReaderPosition(**_frozen(saved))._replace(pipe=PipePosition.load(saved), before=before)


def _frozen(saved: Saved) -> Saved:
    return saved | {"state": migration.freeze(saved.get("state"))}
