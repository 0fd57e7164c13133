"""The random numbers of the user's code inside a pipe.

Whatever decides which items come has to agree in all workers before the split, and to repeat when
items are recalled. So such code finds its generators seeded from the item's address.

That takes microseconds, so it is done only for the generators that a step reaches or is seen to
draw from. The others are checked after each batch, which is made again if one has moved.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dataloader.inspection.throwaway import observe
from dataloader.samplers import pull_from
from dataloader.seeding.catalog import FEW
from dataloader.seeding.generators import Handle, global_handles, handle_of
from dataloader.seeding.search import survey
from dataloader.seeding.seeds import derive
from dataloader.streams import Setting

_FIRST_CALLS = 4  # of each step are watched, and later ones ever more rarely


class _Turn:
    """Code that draws from the generators bit by bit, while other code runs in between."""

    def __init__(self, seed: Callable[["_Generator"], object] = id) -> None:
        self.states: dict[_Generator, Any] = {}
        self.seed = seed


class _Generator:
    def __init__(self, handle: Handle, name: str, outside: _Turn, is_left: bool) -> None:
        self.handle, self.name, self.core = handle, name, id(handle.core)
        self.owner: _Turn | None = outside
        self.as_found = handle.save() if is_left else None
        """Set for one that a source gets as it is, since it may make a split."""

    def release(self) -> None:
        if self.owner:
            self.owner.states[self], self.owner = self.handle.save(), None

    def hand_to(self, turn: _Turn) -> None:
        self.release()
        self.owner = turn
        if self in turn.states:
            self.handle.load(turn.states.pop(self))
        else:
            turn.seed(self)


_Prepare = Callable[[_Generator], object]


class _Code:
    """What is known of one step's code."""

    def __init__(self, generators: list[_Generator]) -> None:
        self.generators = generators
        self.calls, self.next_check = 0, 1


class Dice:
    """The generators of one worker's pass through a pipe."""

    def __init__(self, setting: Setting, functions: list[object]) -> None:
        self.outside = _Turn()
        """The worker, or the caller."""
        job = setting.job
        held = job.catalog.to_reseed() if job.reseed else []
        named = [(one.origin, one.handle) for one in held if one.path or job.num_workers]
        self._by_core = {
            id(handle.core): _Generator(handle, name, self.outside, id(handle.core) in setting.left)
            for name, handle in (*global_handles().items(), *named)
        }
        self.as_found = setting.as_found
        self.watched = list(self._by_core.values())[: len(global_handles()) + FEW]
        self._codes: dict[int, _Code] = {}
        self._loose: list[_Generator] = []  # seen to move, by nobody knows whom
        self._before: list[tuple[_Generator, object]] = []
        self._must_check, self._is_sound = False, True
        torchs = [self._by_core[id(h.core)] for n, h in global_handles().items() if n == "torch"]
        drawing = sum(self._code(one).generators not in ([], torchs) for one in functions)
        # Seeding each is cheaper than swapping states, and leaves the caller's numbers alone.
        self._all_seeded = drawing > 1 or not job.seeded

    def roller(self, code: object, key: int, *, must_repeat: bool) -> "Roller":
        self._must_check |= must_repeat
        return Roller(self, self._code(code), key, must_repeat or self._all_seeded)

    def tracks(self, handle: Handle) -> bool:
        return id(handle.core) in self._by_core

    def _code(self, code: object) -> _Code:
        if id(code) not in self._codes:
            found = survey({"code": code}, shallow=True)
            handles = [handle_of(sighting.generator) for sighting in found.generators]
            if "random." in found.modules or "numpy.random." in found.modules:
                handles += [global_handles()[name] for name in ("random", "numpy.random")]
            handles += [global_handles().get("torch")] * ("torch." in found.modules)
            cores = {id(handle.core) for handle in handles if handle}
            reached = [g for core, g in self._by_core.items() if core in cores or g in self._loose]
            self._codes[id(code)] = _Code(reached)
        return self._codes[id(code)]

    def _unused(self, among: list[_Generator]) -> list[_Generator]:
        used = {generator for code in self._codes.values() for generator in code.generators}
        return [generator for generator in among if generator not in used]

    def begin_batch(self) -> None:
        self._before = [(one, one.handle.position()) for one in self._unused(self.watched)]

    def look_for_unnoticed_draws(self) -> None:
        """A generator that has moved, though no step was seen to draw, is seeded for all."""
        before = self._before if self._must_check else ()
        moved = [
            generator
            for generator, position in before
            if generator.owner is self.outside and generator.handle.position() != position
        ]
        if moved and (loose := self._unused(moved)):
            self._loose += loose
            self._is_sound = False
            for code in self._codes.values():
                code.generators += loose

    def end_batch(self) -> bool:
        """False if some step has drawn unnoticed."""
        for generator in self._by_core.values():
            if generator.owner is not self.outside:
                generator.hand_to(self.outside)
        self.look_for_unnoticed_draws()
        is_sound, self._is_sound = self._is_sound, True
        return is_sound

    def put_back(self) -> None:
        """Leave the generators of sources as they were when the pass began."""
        for generator in self._by_core.values():
            if generator.as_found is not None:
                generator.handle.load(generator.as_found)

    def move_on(self, epoch: int) -> None:
        """Without the loader's seed, so that two sources that split one pool still agree."""
        for generator in self._by_core.values():
            if generator.as_found is not None:
                generator.handle.reseed(derive("next", generator.name), epoch)


class Roller:
    """Runs one step's code, with generators that are seeded from `key` if it has to repeat."""

    def __init__(self, dice: Dice, code: _Code, key: int, seeded: bool) -> None:
        self._dice, self._code, self._key, self._seeded = dice, code, key, seeded
        self._keys: dict[_Generator, int] = {}

    def _seed(self, generator: _Generator, address: Any) -> None:
        if (key := self._keys.get(generator)) is None:
            key = self._keys[generator] = derive(generator.name, self._key)
        generator.handle.reseed(key, hash(address) % (1 << 64))  # of ints, so the same everywhere

    def _run(self, prepare: _Prepare, work: Callable[[], Any]) -> Any:
        code, outside = self._code, self._dice.outside
        code.calls += 1
        if code.calls >= code.next_check:
            self._dice.look_for_unnoticed_draws()
        for generator in code.generators:
            prepare(generator)
        if code.calls < code.next_check:
            return work()
        code.next_check = code.calls + 1 if code.calls < _FIRST_CALLS else code.calls * 4
        others = [one for one in self._dice.watched if one not in code.generators]
        for generator in others:
            prepare(generator)
        before = [generator.handle.position() for generator in others]
        try:
            return work()
        finally:
            for generator, position in zip(others, before, strict=True):
                if generator.handle.position() != position:
                    code.generators.append(generator)
                elif generator.owner is not outside:
                    generator.hand_to(outside)  # so that an unnoticed draw shows

    def take_free_calls(self) -> int:
        """How many calls may be made without `call`, since the code seems not to draw."""
        code = self._code
        free = 0 if code.generators else max(code.next_check - code.calls - 1, 0)
        code.calls += free
        return free

    def call(self, address: Any, function: Callable[[Any], Any], item: Any) -> Any:
        """`function(item)`, with the numbers for `address`."""

        def prepare(generator: _Generator) -> None:
            if self._seeded or generator.as_found is not None:
                generator.release()
                self._seed(generator, address)
            elif generator.owner is not self._dice.outside:
                generator.hand_to(self._dice.outside)

        work = functools.partial(function, item)
        return self._run(self._allowing_set_up(prepare, work), work)

    def _allowing_set_up(self, prepare: _Prepare, work: Callable[[], object]) -> _Prepare:
        """A function that makes set-up, such as a split, finds its generators as they were."""
        found = self._dice.as_found
        if self._code.calls or not (held := [g for g in self._code.generators if g.core in found]):
            return prepare

        def run_twice() -> Iterator[list[object]]:
            for _ in range(2):
                for generator in self._code.generators:
                    self._seed(generator, 0)
                work()
                yield [generator.handle.position() for generator in held]

        steps, complete = observe(run_twice, sealed=True)
        made = [g for g, a, b in zip(held, *steps, strict=True) if a != b] if complete else []

        def prepare_first(generator: _Generator) -> None:
            prepare(generator)
            if generator in made:
                generator.handle.load(found[generator.core])

        return prepare_first

    def iterate(
        self,
        address: Any,
        start: Callable[[], Iterable[Any]],
        left: _Turn | None = None,
        *,
        of_item: bool = False,
    ) -> Iterable[Any]:
        """The items of `start()`, which goes on with its own numbers whatever runs in between.

        `left` is the turn for the generators that are left as found, if this is their source.
        """
        own = _Turn(lambda generator: self._seed(generator, address))

        def prepare(generator: _Generator) -> None:
            turn = left if left and generator.as_found is not None else own
            if generator.owner is not turn:
                generator.hand_to(turn)

        first = (
            self._allowing_set_up(prepare, lambda: next(iter(start()), None))
            if of_item
            else prepare
        )
        items: Iterable[Any] = self._run(first, start)
        if type(items) in (list, tuple, range):  # no code that could draw numbers
            return items
        return self._pull(self._run(prepare, lambda: pull_from(iter(items))), prepare)

    def _pull(self, items: Iterator[Any], prepare: _Prepare) -> Iterator[Any]:
        end, code = object(), self._code
        pull = functools.partial(next, items, end)
        while (item := self._run(prepare, pull)) is not end:
            yield item
            if not code.generators and code.calls >= _FIRST_CALLS:
                yield from items
                return

    def iterate_source(self, start: Callable[[], Iterable[Any]], *, again: bool) -> Iterable[Any]:
        """A source's first lap. `again` is for an extra pass, which starts as the first did."""
        replay = _Turn(lambda generator: generator.handle.load(generator.as_found))
        return self.iterate(0, start, replay if again else self._dice.outside)
