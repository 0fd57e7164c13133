"""The random numbers of the user's code inside a pipe.

Whatever decides which items come has to agree in all workers before the split, and to repeat when
items are recalled. So such code finds its generators seeded from the item's address.

That takes microseconds, so it is done only for the generators that a step reaches or is seen to
draw from. The others are checked after each batch, which is made again if one has moved.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dataloader.data.samplers import pull_from
from dataloader.inspection.reach import walk_from
from dataloader.inspection.throwaway import observe
from dataloader.seeding.catalog import FEW
from dataloader.seeding.generators import Rng, generator_types, global_rngs, rng_of
from dataloader.seeding.seeds import derive
from dataloader.worker.managed import Setting

_FIRST_CALLS = 4  # of each step are watched, and later ones ever more rarely


class _Holder:
    """Code that draws from the generators bit by bit, while other code runs in between."""

    def __init__(self, seed: Callable[["_Generator"], object] = id) -> None:
        self.states: dict[_Generator, Any] = {}
        self.seed = seed


class _Generator:
    def __init__(self, rng: Rng, name: str, path: str, outside: _Holder, is_left: bool) -> None:
        self.rng, self.name, self.path, self.core = rng, name, path, id(rng.core)
        self.owner: _Holder | None = outside
        self.as_found = rng.get_state() if is_left else None
        """Set for one that a source gets as it is, since it may make a split."""

    def release(self) -> None:
        if self.owner:
            self.owner.states[self], self.owner = self.rng.get_state(), None

    def hand_to(self, turn: _Holder) -> None:
        self.release()
        self.owner = turn
        if self in turn.states:
            self.rng.set_state(turn.states.pop(self))
        else:
            turn.seed(self)


_Prepare = Callable[[_Generator], object]


class _Code:
    """What is known of one step's code."""

    def __init__(self, generators: list[_Generator]) -> None:
        self.generators = generators
        self.calls, self.next_check = 0, 1


class PipeGenerators:
    """The generators of one worker's pass through a pipe."""

    def __init__(self, setting: Setting, functions: list[object]) -> None:
        self.outside = _Holder()
        """The worker, or the caller."""
        job = setting.job
        held = job.catalog.to_reseed() if job.reseed else []
        named = [(rng, name, "") for name, rng in global_rngs().items()]
        named += [(one.rng, one.origin, one.path) for one in held if one.path or job.num_workers]
        self._by_core = {
            id(rng.core): _Generator(rng, name, path, self.outside, id(rng.core) in setting.left)
            for rng, name, path in named
        }
        self.as_found = setting.as_found
        self.watched = list(self._by_core.values())[: len(global_rngs()) + FEW]
        self._codes: dict[int, _Code] = {}
        self._loose: list[_Generator] = []  # seen to move, by nobody knows whom
        self._before: list[tuple[_Generator, object]] = []
        self._must_check, self._is_sound = False, True
        torchs = [self._by_core[id(h.core)] for n, h in global_rngs().items() if n == "torch"]
        drawing = sum(self._code(one).generators not in ([], torchs) for one in functions)
        # Seeding each is cheaper than swapping states, and leaves the caller's numbers alone.
        self._all_seeded = drawing > 1 or not job.seeded

    def runner(
        self, code: object, key: int, origins: dict[str, str], *, must_repeat: bool
    ) -> "StepRunner":
        """`origins` stand in for the generators' own, to repeat what a former worker drew."""
        self._must_check |= must_repeat
        return StepRunner(self, self._code(code), key, origins, must_repeat or self._all_seeded)

    def tracks(self, rng: Rng) -> bool:
        return id(rng.core) in self._by_core

    def _code(self, code: object) -> _Code:
        if id(code) not in self._codes:
            found = walk_from({"code": code}, shallow=True)
            rngs = [rng_of(one.value) for one in found.of_type(*generator_types())]
            if "random." in found.modules or "numpy.random." in found.modules:
                rngs += [global_rngs()[name] for name in ("random", "numpy.random")]
            rngs += [global_rngs().get("torch")] * ("torch." in found.modules)
            cores = {id(rng.core) for rng in rngs if rng}
            reached = [g for core, g in self._by_core.items() if core in cores or g in self._loose]
            self._codes[id(code)] = _Code(reached)
        return self._codes[id(code)]

    def _unused(self, among: list[_Generator]) -> list[_Generator]:
        used = {generator for code in self._codes.values() for generator in code.generators}
        return [generator for generator in among if generator not in used]

    def begin_batch(self) -> None:
        self._before = [(one, one.rng.get_state()) for one in self._unused(self.watched)]

    def look_for_unnoticed_draws(self) -> None:
        """A generator that has moved, though no step was seen to draw, is seeded for all."""
        before = self._before if self._must_check else ()
        moved = [
            generator
            for generator, position in before
            if generator.owner is self.outside and generator.rng.get_state() != position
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
                generator.rng.set_state(generator.as_found)

    def move_on(self, epoch: int) -> None:
        """Without the loader's seed, so that two sources that split one pool still agree."""
        for generator in self._by_core.values():
            if generator.as_found is not None:
                generator.rng.reseed(derive("next", generator.name), epoch)


class StepRunner:
    """Runs one step's code, with generators that are seeded from `key` if it has to repeat."""

    def __init__(
        self,
        generators: PipeGenerators,
        code: _Code,
        key: int,
        origins: dict[str, str],
        seeded: bool,
    ) -> None:
        self._generators, self._code, self._key, self._seeded = generators, code, key, seeded
        self._origins = origins
        self._keys: dict[_Generator, int] = {}

    def _seed(self, generator: _Generator, address: Any) -> None:
        if (key := self._keys.get(generator)) is None:
            name = self._origins.get(generator.path, generator.name)
            key = self._keys[generator] = derive(name, self._key)
        generator.rng.reseed(key, hash(address) % (1 << 64))  # of ints, so the same everywhere

    def _run(self, prepare: _Prepare, work: Callable[[], Any]) -> Any:
        code, outside = self._code, self._generators.outside
        code.calls += 1
        if code.calls >= code.next_check:
            self._generators.look_for_unnoticed_draws()
        for generator in code.generators:
            prepare(generator)
        if code.calls < code.next_check:
            return work()
        code.next_check = code.calls + 1 if code.calls < _FIRST_CALLS else code.calls * 4
        others = [one for one in self._generators.watched if one not in code.generators]
        for generator in others:
            prepare(generator)
        before = [generator.rng.get_state() for generator in others]
        try:
            return work()
        finally:
            for generator, position in zip(others, before, strict=True):
                if generator.rng.get_state() != position:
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
            elif generator.owner is not self._generators.outside:
                generator.hand_to(self._generators.outside)

        work = functools.partial(function, item)
        return self._run(self._allowing_set_up(prepare, work), work)

    def _allowing_set_up(self, prepare: _Prepare, work: Callable[[], object]) -> _Prepare:
        """A function that makes set-up, such as a split, finds its generators as they were."""
        found = self._generators.as_found
        if self._code.calls or not (held := [g for g in self._code.generators if g.core in found]):
            return prepare

        def run_twice() -> Iterator[list[object]]:
            for _ in range(2):
                for generator in self._code.generators:
                    self._seed(generator, 0)
                work()
                yield [generator.rng.get_state() for generator in held]

        steps, complete = observe(run_twice, sealed=True)
        made = [g for g, a, b in zip(held, *steps, strict=True) if a != b] if complete else []

        def prepare_first(generator: _Generator) -> None:
            prepare(generator)
            if generator in made:
                generator.rng.set_state(found[generator.core])

        return prepare_first

    def iterate(
        self,
        address: Any,
        start: Callable[[], Iterable[Any]],
        left: _Holder | None = None,
        *,
        of_item: bool = False,
    ) -> Iterable[Any]:
        """The items of `start()`, which goes on with its own numbers whatever runs in between.

        `left` is the turn for the generators that are left as found, if this is their source.
        """
        own = _Holder(lambda generator: self._seed(generator, address))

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
        replay = _Holder(lambda generator: generator.rng.set_state(generator.as_found))
        return self.iterate(0, start, replay if again else self._generators.outside)
