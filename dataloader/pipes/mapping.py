"""Steps that call a function on each item, and give at most one for it."""

from collections.abc import Callable
from typing import Any

from dataloader.errors import add_note
from dataloader.pipes.run import Address, Pairs, Run
from dataloader.pipes.step import Step
from dataloader.seeding.sample import current


class Calling(Step):
    splits_with_inputs = True
    name: str

    def __init__(self, source: Step, fn: Callable[[Any], Any]) -> None:
        if not callable(fn):
            raise TypeError(f"{self.name} takes a function, not {fn!r}")
        self.source, self.fn = source, fn

    def __repr__(self) -> str:
        return f"{self.name}({getattr(self.fn, '__qualname__', None) or repr(self.fn)})"

    def skip(self, run: Run, error: Exception, what: str) -> bool:
        """Whether the loader's `skip_errors` covers `error`. If so, it is logged and counted."""
        if not (run.setting and isinstance(error, run.setting.job.skip_errors)):
            return False
        run.setting.job.check_skip(error)
        run.notes().skipped.append(f"{what}: {type(error).__name__}: {error}")
        return True


class _EachItem(Calling):
    def gives_shards(self) -> bool:
        return self.source.gives_shards()

    def size_of(self, address: Address, path: str) -> float:
        return self.source.size_of(address, f"{path}.0")

    def _apply(
        self, run: Run, pairs: Pairs, fn: Callable[[Any], Any], may_skip: bool = False
    ) -> Pairs:
        """(address, `fn(item)`) for each pair."""
        scope, enter = run.scope(), current.set
        runner = run.runner(self.fn, must_repeat=run.must_repeat)
        free, cell = 0, scope.cell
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
            except Exception as error:
                if may_skip and self.skip(run, error, f"an item of {self!r}"):
                    continue
                add_note(error, f"Raised in the pipe's step {self!r}.")
                raise
            yield address, result


class Map(_EachItem):
    name = "map"

    def produce(self, run: Run) -> Pairs:
        return self._apply(run, self.source.open(run.input()), self.fn, may_skip=True)

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        return dict(
            self._apply(run, iter(self.source.recall(run.input(), addresses).items()), self.fn)
        )


class Select(_EachItem):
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
