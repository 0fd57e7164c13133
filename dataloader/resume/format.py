"""The saved form of a history. docs/resuming.md describes it."""

import base64
import functools
import json
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from dataloader.errors import CheckpointError
from dataloader.inspection.digest import Digest, digest
from dataloader.resume import migration
from dataloader.resume.bundles import tupled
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

_NO_HISTORY, _NO_PROGRESS = History(), Progress(0, IndexPosition())
_ATOMS = int, str, type(None), bool, float
_encode = json.JSONEncoder(sort_keys=True, check_circular=False).encode


def save(history: History) -> Saved:
    """What ranks in step have in common gets keys of its own, and the rest is one value.

    So the keys never depend on progress, and a library that takes each key from another rank, as
    `torch.distributed.checkpoint` does, cannot mix two ranks' states.
    """
    assert history.layout is not None
    progress, details = history.latest, None
    position: Saved = {"epoch": None, "batches": 0, "ahead": []}
    if progress is not None:
        ahead = sorted(progress.position.ahead if type(progress.position) is IndexPosition else ())
        position = {"epoch": progress.epoch, "batches": progress.position.batches, "ahead": ahead}
        details = _fields(progress, _NO_PROGRESS, "epoch")
    layout = history.layout._asdict()
    own = _fields(history, _NO_HISTORY, "next_epoch", "chosen", "latest", "layout", "loaded")
    own["rank"] = layout.pop("rank")
    state = {"version": VERSION, "next_epoch": history.next_epoch, "chosen_epoch": history.chosen}
    checksums = _lasting_checksum(pickle.dumps((state, layout, own))), _checksum(position, details)
    return state | {"layout": layout, "position": position, "own": (own, details, *checksums)}


@functools.lru_cache(maxsize=8)
def _lasting_checksum(parts: bytes) -> Digest:
    """Some frameworks save a state after every batch."""
    return _checksum(*pickle.loads(parts))


def _fields(record: Any, usual: Any, *without: str) -> Saved:
    """Those that differ from the `usual` ones, as plain data that shares nothing with `record`."""
    is_tuple = isinstance(record, tuple)
    names = record._fields if is_tuple else vars(record)
    values, defaults = (record, usual) if is_tuple else (names.values(), vars(usual).values())
    return {
        name: _plain(name, value)
        for name, value, default in zip(names, values, defaults, strict=True)
        if (value != default or name == "position") and name not in without
    }


def _plain(name: str, value: Any) -> object:
    if type(value) in _ATOMS:
        return value
    match value:
        case IndexPosition():
            return _fields(value, IndexPosition(), "batches", "ahead")
        case StreamPosition():
            return _fields(value, StreamPosition(()), "batches")
        case SamplerPosition() | ReaderPosition() | Leftovers():
            return _fields(value, type(value)())
        case PipePosition():
            return value.save()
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
    return digest(_encode(_as_json(parts)))


def _as_json(value: Any) -> object:
    if isinstance(value, list | tuple):
        return [item if type(item) in _ATOMS else _as_json(item) for item in value]
    if isinstance(value, dict):
        return {
            key if isinstance(key, str) else _encode(_as_json(key)): (
                item if type(item) in _ATOMS else _as_json(item)
            )
            for key, item in value.items()
        }
    if isinstance(value, _ATOMS):
        return value
    return _as_json(value.tolist()) if hasattr(value, "tolist") else digest(value)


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
    progress.pipe_seed = tupled(progress.pipe_seed)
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
    pipe = PipePosition.load(saved["pipe"]) if "pipe" in saved else None
    return ReaderPosition(**_frozen(saved))._replace(pipe=pipe, before=before)


def _frozen(saved: Saved) -> Saved:
    return saved | {"state": migration.freeze(saved.get("state"))}
