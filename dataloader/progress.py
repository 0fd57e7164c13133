"""How far an epoch has come. It counts what was delivered, never what was read ahead."""

import pickle
from typing import Any, NamedTuple

from dataloader.engine.messages import Result
from dataloader.seeding.tape import Tape


class Progress:
    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.seed: int | None = None
        """What torch's loader would have drawn for this epoch. Only the drop-in has it."""
        self.shared_seed: int | None = None
        self.batches = 0
        self.skipped = 0
        """The samples that all ranks together had seen when the world size last changed."""
        self.to_discard = 0
        """Batches of a stream to replay in the parent, for want of this rank's own positions."""
        self.orders: dict[str, tuple[str, str]] = {}
        """Hashes of the orders that the dataset has made on first use."""
        self.finished = False
        self.own = True
        """False if it was saved by another rank."""
        self.released = False
        """Whether a state of version 1 began it."""
        self.reseeded: dict[str, str] | None = None
        """The held generators of a stream that are re-seeded, once that is decided."""
        self.keeps_state = False
        """Whether reading was seen to change an indexed dataset."""

    def commit(self, result: Result) -> None:
        raise NotImplementedError

    def save(self) -> dict[str, Any]:
        names = "epoch", "seed", "shared_seed", "batches", "finished", "released"
        return {name: getattr(self, name) for name in names}

    def load(self, saved: dict[str, Any]) -> None:
        self.epoch, self.batches = count(saved["epoch"]), count(saved["batches"])
        self.seed, self.shared_seed = (maybe_count(saved[name]) for name in ("seed", "shared_seed"))
        self.finished, self.released = (expect(saved[n], bool) for n in ("finished", "released"))


class Mark(NamedTuple):
    """Where a user's sampler stood after a batch."""

    samples: int = 0
    digest: int = 0
    state: bytes | None = None
    """Never from after its end: loading that could skip an epoch, or repeat one."""
    last: bool = False


class IndexProgress(Progress):
    """All of the first `batches` batches were delivered, and with `in_order=False` some `ahead`."""

    def __init__(self, epoch: int) -> None:
        super().__init__(epoch)
        self.ahead: set[int] = set()
        self.mark = Mark()
        self.total: int | None = None
        self.sampler_epoch: int | None = None
        self.fresh_workers: int | None = None
        """How many workers there were, if they had read nothing when the epoch began."""
        self.recording: list[Any] = []
        self.tape = Tape({}, {}, None)
        self._marks: dict[int, Mark] = {}

    def foresee(self, number: int, mark: Mark) -> bool:
        """Note a batch of a user's sampler. False if it was delivered before resuming."""
        self._marks[number] = mark
        if delivered := number in self.ahead:
            self._advance()
        return not delivered

    def commit(self, result: Result) -> None:
        self.ahead.add(result.number)
        self._advance()

    def _advance(self) -> None:
        while self.batches in self.ahead and (
            self.total is not None or self.batches in self._marks
        ):
            self.ahead.remove(self.batches)
            self.mark = self._marks.pop(self.batches, self.mark)
            self.batches += 1
        if self.batches == self.total or self.mark.last:
            self.finished = True

    def save(self) -> dict[str, Any]:
        samples, digest, state, _ = self.mark
        return super().save() | {
            "ahead": sorted(self.ahead),
            "orders": self.orders.copy(),
            "samples": samples,
            "digest": digest,
            "state": state and pickle.loads(state),
            "sampler_epoch": self.sampler_epoch,
            "skipped": self.skipped,
            "stateful": self.keeps_state,
            "new": self.fresh_workers,
            "tape": self.tape.recording or self.recording,
        }

    def load(self, saved: dict[str, Any]) -> None:
        super().load(saved)
        self.orders = {path: (items, order) for path, (items, order) in saved["orders"].items()}
        self.ahead = set(map(count, saved["ahead"]))
        self.mark = Mark(count(saved["samples"]), count(saved["digest"]), _freeze(saved["state"]))
        self.sampler_epoch = maybe_count(saved["sampler_epoch"])
        self.skipped = count(saved["skipped"])
        self.keeps_state = expect(saved["stateful"], bool)
        self.fresh_workers = maybe_count(saved["new"])
        self.recording = [expect(step, dict) for step in saved["tape"]]


class StreamProgress(Progress):
    """A position for each worker, and whose `turn` it is."""

    def __init__(self, epoch: int, workers: int) -> None:
        super().__init__(epoch)
        self.turn = 0
        self.positions: list[dict[str, Any]] = [{} for _ in range(workers)]
        self._live = True
        """Whether the workers are still as the epoch before left them."""

    def commit(self, result: Result) -> None:
        self.turn = result.number + 1
        self.batches += result.samples > 0
        if (changes := result.position) is None:
            return
        position = self.positions[result.worker]
        if "pipe" in changes:
            changes["pipe"] = _merge(position.get("pipe", {}), changes["pipe"])
        if position.pop("follows", False):
            del position["end_tape"], position["state"]
        position.update(changes)
        if position["ended"] and all(other.get("ended") for other in self.positions):
            self.finished = True

    def follow(self, before: "StreamProgress", resuming: bool) -> None:
        """Start from the streams and generators as the epoch `before` left them."""
        self._live = not resuming
        for position, old in zip(self.positions, before.positions, strict=False):
            if "end_tape" in old:
                position.update(follows=True, end_tape=old["end_tape"], state=old.get("state"))
            if items := max(old.get("changed_by", 0), old.get("set_up_by", 0)):
                position.update(set_up_by=items, ends="end_tape" in old)

    def position_for(self, worker: int) -> dict[str, Any]:
        position = self.positions[worker]
        if self._live and (position.get("follows") or "tape" not in position):
            position = {"rest": position.get("rest")}
        if "tape" not in position:  # nothing of it was delivered, but it must agree with the rest
            for other in (other for other in self.positions if "tape" in other):
                tape = other["tape"]
                position = {name: other.get(name) for name in ("set_up_by", "ends")} | position
                shared = [
                    {k: v for k, v in step.items() if not k.startswith("hook:")} for step in tape
                ]
                return position | {"tape": shared}
        return _copy(position)

    def save(self) -> dict[str, Any]:
        workers = [_copy(position) for position in self.positions]
        for position in workers:
            if position.get("state"):
                position["state"] = pickle.loads(position["state"])
        return super().save() | {
            "batches": self.batches + self.to_discard,
            "turn": self.turn,
            "reseeded": self.reseeded and dict(self.reseeded),
            "workers": workers,
        }

    def load(self, saved: dict[str, Any]) -> None:
        super().load(saved)
        self.turn, self._live = count(saved["turn"]), False
        if (names := saved["reseeded"]) is not None:
            self.reseeded = dict(expect(names, dict))
        self.positions = [_copy(expect(position, dict)) for position in saved["workers"]]
        for position in self.positions:
            count(position.get("batches", 0))
            position["state"] = _freeze(position.get("state"))


def _merge(state: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A pipe's state has a [counters, buffer] for each step. A change has only new buffer slots."""
    for step, (counters, length, slots) in changes.items():
        buffer = state[step][1] if step in state else []
        del buffer[length:]
        buffer.extend([None] * (length - len(buffer)))
        for slot, address in slots.items():
            buffer[slot] = address
        state[step] = [counters, buffer]
    return state


def _copy(position: dict[str, Any]) -> dict[str, Any]:
    if "pipe" not in position:
        return position.copy()
    steps = position["pipe"].items()
    return position | {
        "pipe": {step: [counters, list(buffer)] for step, (counters, buffer) in steps}
    }


def _freeze(states: Any) -> bytes | None:
    if states is None:
        return None
    own, iterators = states
    return pickle.dumps([own, iterators])


def expect(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {value!r}")
    return value


def count(value: Any) -> int:
    if expect(value, int) < 0:
        raise ValueError(f"expected a count, found {value}")
    return value  # type: ignore[no-any-return]


def maybe_count(value: Any) -> int | None:
    return None if value is None else count(value)
