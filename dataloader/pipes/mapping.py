"""Steps that call a function on each item."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

from dataloader.errors import add_note
from dataloader.pipes import agreement
from dataloader.pipes.run import Address, Pairs, Run, group
from dataloader.pipes.step import Step, check_found, refill
from dataloader.seeding.sample import current


class _Calling(Step):
    splits_with_inputs = True
    name: str

    def __init__(self, source: Step, fn: Callable[[Any], Any]) -> None:
        if not callable(fn):
            raise TypeError(f"{self.name} takes a function, not {fn!r}")
        self.source, self.fn = source, fn

    def __repr__(self) -> str:
        return f"{self.name}({getattr(self.fn, '__qualname__', None) or repr(self.fn)})"

    def _blame(self, error: Exception) -> None:
        add_note(error, f"Raised in the pipe's step {self!r}.")

    def _apply(
        self, run: Run, pairs: Pairs, fn: Callable[[Any], Any], may_skip: bool = False
    ) -> Pairs:
        """(address, `fn(item)`) for each pair."""
        scope, enter, setting = run.scope(), current.set, run.setting
        runner = run.runner(self.fn, must_repeat=run.must_repeat)
        free, cell = 0, scope.cell
        skip = setting.job.skip_errors if setting and may_skip else ()
        for address, item in pairs:
            cell[0] = (address,)
            enter(scope)
            try:
                if free or runner is None:
                    free -= 1
                    result = fn(item)
                else:
                    result = runner.call(address, fn, item)
                    free = runner.take_free_calls()
            except skip as error:
                assert setting is not None
                setting.job.check_skip(error)
                setting.notes().skipped.append(
                    f"an item of {self!r}: {type(error).__name__}: {error}"
                )
                continue
            except Exception as error:
                self._blame(error)
                raise
            yield address, result


class Map(_Calling):
    name = "map"

    def produce(self, run: Run) -> Pairs:
        return self._apply(run, self.source.open(run.input()), self.fn, may_skip=True)

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        return dict(
            self._apply(run, iter(self.source.recall(run.input(), addresses).items()), self.fn)
        )


class Select(_Calling):
    name = "filter"

    def produce(self, run: Run) -> Pairs:
        fn, latest = self.fn, [None]

        def judge(item: Any) -> bool:
            latest[0] = item
            return bool(fn(item))

        verdicts = self._apply(run, self.source.open(run.input()), judge)
        return ((address, latest[0]) for address, keep in verdicts if keep)

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        return self.source.recall(run.input(), addresses)


class FlatMap(_Calling):
    name = "flat_map"

    def produce(self, run: Run) -> Pairs:
        return agreement.follow(run, self._flatten(run), "items", operator.itemgetter(1))

    def _flatten(self, run: Run) -> Pairs:
        state = refill(run.state(0), self.source, run.recalled_input())
        counters, expand = state.counters, self._expander(run)
        for pair in itertools.chain(list(state.buffer), self.source.open(run.recalled_input())):
            state.hold(pair)
            for inner in expand(*pair, counters[0]):
                counters[0] += 1
                yield inner
            counters[0] = 0
            state.hold(None)

    def _expander(self, run: Run) -> Callable[[Address, Any, int], Pairs]:
        scope, enter, runner = run.scope(), current.set, run.runner(self.fn)

        def expand(address: Address, item: Any, start: int) -> Pairs:
            scope.cell[0] = (address,)
            enter(scope)
            try:
                make = functools.partial(self.fn, item)
                items = runner.iterate(address, make, of_item=True) if runner else make()
                for number, inner in enumerate(itertools.islice(items, start, None), start):
                    yield (address, number), inner
                    enter(scope)
            except Exception as error:
                self._blame(error)
                raise

        return expand

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        wanted, found, expand = group(addresses), {}, self._expander(run)
        for address, item in self.source.recall(run.recalled_input(), set(wanted)).items():
            pairs = itertools.islice(expand(address, item, 0), max(wanted[address]) + 1)
            found.update({at: inner for at, inner in pairs if at in addresses})
        return check_found(found, addresses, self)
