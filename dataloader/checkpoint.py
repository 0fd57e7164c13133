"""A loader's place in its run, and the saved form of it. docs/resuming.md describes the format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dataloader.errors import CheckpointError
from dataloader.progress import IndexProgress, Progress, StreamProgress, count, expect, maybe_count

VERSION = 2


class Layout(NamedTuple):
    """What a position depends on."""

    stream: bool
    batch_size: int | None
    drop_last: bool
    rank: int
    world_size: int
    workers: int | None = None
    pipe: str | None = None
    """These two are only for a stream. The rest are only for an indexed dataset."""
    length: int | None = None
    subset: str | None = None
    sampler: str | None = None
    distributed: bool = False
    """Whether the sampler is a stock distributed one, whose order any world size can take up."""


@dataclass
class History:
    seed: int | None = None
    next_epoch: int = 0
    chosen: int | None = None
    """What `set_epoch` last said."""
    latest: Progress | None = None
    layout: Layout | None = None
    """As it was when `latest` began."""
    resuming: bool = False
    """Whether the next pass takes up `latest`."""
    pinned: bool = False
    """Whether the user has asked for the epoch of `latest` since loading it."""
    moved_on: bool = False
    """Whether the user has chosen the next epoch since `latest` began."""
    at_length: bool = False
    """Whether the loaded pass had given `len(loader)` batches, and so has probably ended."""
    _length: int | None = -1  # of the loader; -1 until it is needed, since users' code may be slow

    def begin(self, progress: Progress, layout: Layout) -> None:
        self.latest, self.layout, self._length = progress, layout, -1
        self.resuming = self.pinned = self.moved_on = self.at_length = False

    def set_epoch(self, epoch: int) -> None:
        self.chosen = epoch
        self.pinned = self.resuming and self.latest is not None and self.latest.epoch == epoch
        self.moved_on = not self.pinned
        self.next_epoch = epoch + self.pinned

    def save(
        self, layout: Layout, origins: dict[str, str], length: Callable[[], int | None]
    ) -> dict[str, Any]:
        position = None
        if (latest := self.latest) is not None:
            self._length = length() if self._length == -1 else self._length
            position = latest.save()
            position["left"] = self.moved_on
            position["at_length"] = latest.finished or position["batches"] == self._length
        return {
            "version": VERSION,
            "seed": self.seed,
            "next_epoch": self.next_epoch,
            "chosen_epoch": self.chosen,
            "layout": layout._asdict(),
            "generators": origins.copy(),
            "position": position,
        }


def load(
    state: Any, layout: Layout, released_layout: Callable[[], Layout]
) -> tuple[History, dict[str, str]]:
    """Check a saved state against `layout`. Returns it as a history and generators' origins."""
    if not isinstance(state, dict) or "version" not in state:
        raise CheckpointError("this is not the state of a dataloader.DataLoader: it has no version")
    if state["version"] not in (1, VERSION):
        raise CheckpointError(
            f"the state has version {state['version']!r}, and this release reads 1 to {VERSION}"
        )
    try:
        if state["version"] == 1:
            state = _from_version_1(state, layout, released_layout())
        return _load(state, layout)
    except CheckpointError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CheckpointError(f"the state is damaged: {detail}") from error


def _from_version_1(state: dict[str, Any], layout: Layout, released: Layout) -> dict[str, Any]:
    """`released` is `layout` with the checksums of version 1."""
    saved, position = dict(state["layout"]), state["position"]
    for name in ("pipe", "subset"):
        if saved[name] == getattr(released, name):
            saved[name] = getattr(layout, name)
    added = {"released": True, "reseeded": None, "stateful": False, "new": None}
    return state | {"layout": saved, "position": position and position | added}


def _load(state: dict[str, Any], layout: Layout) -> tuple[History, dict[str, str]]:
    saved = Layout(*(state["layout"][name] for name in Layout._fields))
    origins = {
        expect(path, str): expect(origin, str) for path, origin in state["generators"].items()
    }
    seed, chosen = maybe_count(state["seed"]), maybe_count(state["chosen_epoch"])
    history = History(seed, count(state["next_epoch"]), chosen, layout=layout, resuming=True)
    _require_same(saved, layout, "stream", "length")
    if (position := state["position"]) is None:
        return history, origins
    progress = StreamProgress(0, 0) if layout.stream else IndexProgress(0)
    progress.load(position)
    history.latest, history.moved_on = progress, expect(position["left"], bool)
    history.at_length = expect(position["at_length"], bool)
    progress.own = saved.rank == layout.rank
    if saved._replace(rank=layout.rank) != layout:
        if progress.finished or history.moved_on or history.at_length:
            history.latest = _finished(progress, layout)
            return history, origins
        if isinstance(progress, IndexProgress) and saved.distributed and layout.distributed:
            _change_world(progress, saved, layout)
        else:
            _require_same(saved, layout, *_MID_EPOCH, "world_size")
    if not progress.own and not progress.finished:
        history.latest = _from_another_rank(progress)
    elif isinstance(progress, StreamProgress) and len(progress.positions) != (layout.workers or 1):
        raise ValueError("it has positions for another number of workers")
    return history, origins


_MID_EPOCH = "pipe", "subset", "sampler", "batch_size", "drop_last", "workers", "distributed"


_ADVICE = {
    "pipe": ". Use the same steps, on a source that is sorted.",
    "subset": ". Give random_split a generator with a seed.",
}


def _require_same(saved: Layout, layout: Layout, *names: str) -> None:
    for name in names:
        if (then := getattr(saved, name)) != (now := getattr(layout, name)):
            label = {"length": "dataset length", "workers": "num_workers"}.get(name, name)
            when = "" if name in ("stream", "length") else " in mid-epoch"
            raise CheckpointError(
                f"the state was saved{when} with {label} {then!r}, but this loader has {now!r}"
                + _ADVICE.get(name, "")
            )


def _finished(progress: Progress, layout: Layout) -> Progress:
    """The end of an epoch, without what only held under the old layout."""
    if isinstance(progress, IndexProgress):
        progress.batches, progress.ahead = 0, set()
    else:
        progress = StreamProgress(progress.epoch, layout.workers or 1)
    progress.finished = True
    return progress


def _change_world(progress: IndexProgress, saved: Layout, layout: Layout) -> None:
    """Ranks take turns along one order, so in step they have seen exactly a prefix of it."""
    _require_same(
        saved,
        layout,
        "subset",
        "sampler",
        *(_MID_EPOCH if saved.world_size == layout.world_size else ()),
    )
    _require_in_order(progress)
    progress.skipped += progress.batches * (saved.batch_size or 1) * count(saved.world_size)
    progress.batches = 0


def _require_in_order(progress: IndexProgress) -> None:
    if progress.ahead:
        raise CheckpointError("with in_order=False, each rank has to load a state of its own")


def _from_another_rank(progress: Progress) -> Progress:
    """Ranks are in step, so the count of batches holds for all. The rest was that rank's alone."""
    if isinstance(progress, IndexProgress):
        _require_in_order(progress)
        return progress
    assert isinstance(progress, StreamProgress)
    progress.positions = [{} for _ in progress.positions]
    progress.to_discard, progress.batches, progress.turn = progress.batches, 0, 0
    return progress
