"""The pipe that users see: its steps as methods, its life cycle and its pickling."""

import enum
import functools
import pickle
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import cloudpickle

from dataloader.data.datasets import T_co
from dataloader.pipes import (
    arranging,
    batching,
    binding,
    flattening,
    joining,
    limits,
    mapping,
    packing,
    sharding,
    shuffling,
    source,
    splitting,
    trial,
)
from dataloader.pipes.run import Run
from dataloader.pipes.step import Step
from dataloader.resume.position import StepState
from dataloader.seeding import sample
from dataloader.seeding.catalog import Held
from dataloader.seeding.generators import draw_seed
from dataloader.seeding.verdicts import Verdicts
from dataloader.worker.managed import (
    Arrangement,
    Cursor,
    FormerWorker,
    ManagedStream,
    Seat,
    Setting,
)
from dataloader.worker.shipping import shipping

U = TypeVar("U")


class Phase(enum.StrEnum):
    NOT_STARTED = "not started"
    ITERATING = "iterating"
    RESTORED = "restored"


class IterDataPipe(Step, ManagedStream[T_co]):
    """A stream with steps. Start from `IterableWrapper`, or subclass this and define `__iter__`."""

    # The prefix keeps them apart from a subclass's attributes, which need no `super().__init__()`.
    _pipe_run: Run | None = None
    _pipe_restored = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        users = cls.__iter__
        if users is IterDataPipe.__iter__ or hasattr(users, "wraps_users"):
            return

        @functools.wraps(users)
        def managed(self: "IterDataPipe[Any]") -> Iterator[Any]:
            called_by_super = type(self).__iter__ is not managed
            return users(self) if called_by_super else IterDataPipe.__iter__(self)

        managed.wraps_users = True  # type: ignore[attr-defined]
        cls.__iter__, cls.generate = managed, users  # type: ignore[method-assign, assignment]

    @property
    def phase(self) -> Phase:
        """Equal to "not started", "iterating" or "restored"."""
        if self._pipe_run is None:
            return Phase.NOT_STARTED
        return Phase.RESTORED if self._pipe_restored else Phase.ITERATING

    def __iter__(self) -> Iterator[T_co]:
        if (run := self._pipe_run) is not None and self._pipe_restored:
            for step in self.walk():  # a user's step replays its inputs from their start
                step._pipe_run = None  # type: ignore[attr-defined]
        else:
            scope = sample.current.get()  # inside a step, a pipe repeats when the step does
            run = Run(draw_seed(scope and scope.rng()))
        self._pipe_run, self._pipe_restored = run, False
        return self._iterate(run, run.items(self.open(run)))

    def _iterate(self, run: Run, items: Iterator[T_co]) -> Iterator[T_co]:
        while self._pipe_run is run:
            for item in items:
                yield item
                break
            else:
                self._pipe_run = None
                return
        raise RuntimeError("this iterator is stale: iter() was called on its pipe again")

    def __add__(self, other: Any) -> "IterDataPipe[Any]":
        return self.concat(other)

    def __copy__(self) -> "IterDataPipe[T_co]":
        clone = self.rebuilt(lambda source: source)
        clone._pipe_run = None
        return clone

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        if shipping.get():  # to workers, by a pickler that knows lambdas
            return state | {"_pipe_run": None}
        if self.phase is Phase.RESTORED:
            raise pickle.PicklingError(
                "a restored pipe cannot be pickled before it is iterated: keep the first pickle"
            )
        functions = types.FunctionType, types.MethodType, functools.partial
        state |= {name: _ByValue(v) for name, v in state.items() if isinstance(v, functions)}
        return state | {"_pipe_restored": self._pipe_run is not None}

    def announce_pass(self) -> bytes | None:
        for step in self.walk():
            step.count_pass()
        if self.phase is not Phase.RESTORED:
            return None
        self._pipe_restored = False
        rest: bytes = cloudpickle.dumps(self)
        self._pipe_run = None  # later epochs are whole
        return rest

    def open_in_loader(self, setting: Setting, state: dict[str, StepState]) -> Cursor:
        return binding.PipeCursor(self, setting, state)

    def deal_again(
        self, arrangement: Arrangement, former: list[FormerWorker], seat: Seat
    ) -> list[dict[str, StepState]]:
        return arranging.deal_again(self, arrangement, former, seat)

    def count_for(self, seat: Seat) -> int | None:
        return splitting.count_for(self, seat)

    def count_left(self, arrangement: Arrangement, seat: Seat, steps: dict[str, StepState]) -> int:
        return arranging.count_left(self, arrangement, seat, steps)

    def deal_outline(self, *, may_skip: bool) -> str:
        return arranging.outline(self, may_skip=may_skip)

    def leaves(self) -> list[Any]:
        return [step for step in self.walk() if not step.inputs()]

    def judge_sources(self, setting: Setting, held: list[Held]) -> Verdicts:
        shared = [source for source in self.leaves() if not splitting.splits_itself(source)]
        return trial.judge_sources(shared, setting, held)

    def map(self, fn: Callable[[T_co], U]) -> "IterDataPipe[U]":
        """`fn(item)` for each item. The loader's `skip_errors` covers `fn`."""
        return Mapper(self, fn)

    def filter(self, fn: Callable[[T_co], object]) -> "IterDataPipe[T_co]":
        """The items for which `fn(item)` is true."""
        return Filter(self, fn)

    def flat_map(self, fn: Callable[[T_co], Iterable[U]]) -> "IterDataPipe[U]":
        """The items of `fn(item)` for each item, such as the lines of each file.

        After an error that the loader's `skip_errors` covers, the rest of that item is left out.
        """
        return FlatMapper(self, fn)

    def shuffle(self, *, buffer_size: int = 10_000) -> "Shuffler[T_co]":
        """Each item in turn is drawn at random from a buffer of `buffer_size`."""
        return Shuffler(self, buffer_size=buffer_size)

    def batch(self, batch_size: int, drop_last: bool = False) -> "IterDataPipe[list[T_co]]":
        """Lists of `batch_size` items."""
        return Batcher(self, batch_size, drop_last)

    def unbatch(self) -> "IterDataPipe[Any]":
        """The items of each item."""
        return self.flat_map(iter)  # type: ignore[arg-type]

    def concat(self, *others: "IterDataPipe[Any]") -> "IterDataPipe[Any]":
        """This pipe, then each of the others."""
        return Concater(self, *others)

    def zip(self, *others: "IterDataPipe[Any]") -> "IterDataPipe[tuple[Any, ...]]":
        """Tuples with an item of each pipe, until the shortest ends."""
        return Zipper(self, *others)

    def mix(
        self, *others: "IterDataPipe[Any]", weights: Sequence[float] | None = None
    ) -> "IterDataPipe[Any]":
        """Each item from one of the pipes, drawn by weight, until all have ended.

        When one runs out, the others share its weight. To keep the weights, `repeat()` each pipe.
        """
        return Mixer(self, *others, weights=weights)

    def take(self, count: int) -> "IterDataPipe[T_co]":
        """The first `count` items: in all, not in each worker or rank.

        After an endless `repeat()`, it gives the pipe a `len()`.
        """
        return Taker(self, count)

    def repeat(self, times: int | None = None) -> "IterDataPipe[T_co]":
        """The whole pipe `times` times, or for ever, with new shuffles each time."""
        return Repeater(self, times)

    def pack(
        self,
        length: int,
        *,
        overflow: Literal["error", "split"] = "error",
        pad_value: float | Mapping[str, float] = 0,
    ) -> "IterDataPipe[dict[str, Any]]":
        """Sequences end to end in rows of `length`: dicts of "tokens", "segment_ids", "positions".

        With `overflow="split"`, what does not fit goes on in the next row. With "error", sequences
        stay whole, and one that is longer than a row raises. Padding has segment id 0.

        Items may be dicts of equally long fields. Rows then have those fields in place of "tokens",
        and `pad_value` may give a value for each.
        """
        return Packer(self, length, overflow, pad_value)

    def bucket(
        self, max_tokens: int, *, buffer_size: int = 1024, length: Callable[[Any], int] = len
    ) -> "IterDataPipe[list[T_co]]":
        """Lists of items of like length, each at most `max_tokens` when padded to its longest."""
        return Bucketer(self, max_tokens, buffer_size, length)

    def sharding_filter(self, *, ranks: bool = True) -> "IterDataPipe[T_co]":
        """Deal the items out here, not at the source. With `ranks=False` each rank gets all."""
        return ShardingFilter(self, ranks)


class IterableWrapper(source.IterableSource, IterDataPipe[T_co]):
    """The start of a pipe: the items of any iterable, such as a list of files.

    `size(shard)` is a shard's weight, such as `os.path.getsize`. With it, the shards are listed and
    weighed at once, and each worker gets about the same weight.

    A source that picks its own part by worker info is not split again. The loader checks that
    while it runs, and raises if the source has to say so with `splits_itself`.
    """


class _Countable(IterDataPipe[T_co]):
    def __len__(self) -> int:
        if (take := splitting.counted_take(self)) is None:
            raise TypeError("a pipe has a len() only after take() follows an endless repeat()")
        return take.count

    def __bool__(self) -> bool:
        return True


class Shuffler(shuffling.Shuffle, _Countable[T_co]):
    """What `shuffle` returns. `set_shuffle` and the loader's `shuffle=` switch it on and off."""


class Mapper(mapping.Map, _Countable[T_co]): ...


class Filter(mapping.Select, IterDataPipe[T_co]): ...


class FlatMapper(flattening.FlatMap, IterDataPipe[T_co]): ...


class Batcher(batching.Batch, IterDataPipe[T_co]): ...


class Bucketer(batching.Bucket, IterDataPipe[T_co]): ...


class Packer(packing.Pack, IterDataPipe[T_co]): ...


class Concater(joining.Concat, IterDataPipe[T_co]): ...


class Zipper(joining.Zip, IterDataPipe[T_co]): ...


class Mixer(joining.Mix, IterDataPipe[T_co]): ...


class Taker(limits.Take, _Countable[T_co]): ...


class Repeater(limits.Repeat, IterDataPipe[T_co]): ...


class ShardingFilter(sharding.Shard, IterDataPipe[T_co]): ...


class _ByValue:
    """Lets plain pickle take a lambda or a local function."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return pickle.loads, (pickle.dumps(self._function),)
        except (pickle.PicklingError, AttributeError):
            return pickle.loads, (cloudpickle.dumps(self._function),)
