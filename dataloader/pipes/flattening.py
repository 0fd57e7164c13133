"""The step that opens each item, such as a shard, and gives its records."""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dataloader.errors import CheckpointError, add_note
from dataloader.pipes import agreement
from dataloader.pipes.handover import Handover
from dataloader.pipes.holding import Holding, unwrap
from dataloader.pipes.mapping import Calling
from dataloader.pipes.run import Address, Pairs, Run, group
from dataloader.pipes.source import has_sizes, name_shard
from dataloader.pipes.step import check_found
from dataloader.seeding.sample import current


class FlatMap(Calling, Holding):
    """The counters are the open item's records so far and, for shards with sizes, the records and
    the size of those that it has finished."""

    name = "flat_map"
    uses_parts = True

    def produce(self, run: Run) -> Pairs:
        return agreement.follow(run, self._flatten(run), "items", operator.itemgetter(1))

    def _flatten(self, run: Run) -> Pairs:
        state = self.refilled(run, 0)
        counters, expand = state.counters, self._expander(run, may_skip=True)
        is_sized = bool(run.setting) and self.source.gives_shards() and has_sizes(self.source)
        for pair in itertools.chain(list(state.buffer), self.open_input(run, state)):
            state.hold(pair)
            for inner in expand(*pair, counters[0]):
                counters[0] += 1
                yield inner
            if run.shared:
                agreement.check_count(run, pair[0], counters[0])
            if is_sized:
                records, size = counters[1:] or (0, 0)
                counters[1:] = records + counters[0], size + self.size_of_input(pair[0], run.path)
            counters[0] = 0
            state.hold(None)

    def _expander(self, run: Run, *, may_skip: bool) -> Callable[[Address, Any, int], Pairs]:
        enter, own = current.set, (run.scope(), run.runner(self.fn))

        def expand(address: Address, item: Any, start: int) -> Pairs:
            key, plain = unwrap(address, run.path)
            scope, runner = own
            if key is not None:
                scope, runner = (theirs := replace(run, key=key)).scope(), theirs.runner(self.fn)
            scope.cell[0] = (plain,)
            enter(scope)
            number = -1
            try:
                make = functools.partial(self.fn, item)
                records = enumerate(runner.iterate(plain, make, of_item=True) if runner else make())
                for number, _ in itertools.islice(records, start) if start else ():  # noqa: B007
                    pass
                for number, record in records:
                    yield (address, number), record
                    enter(scope)
            except Exception as error:
                place = f"record {number + 1} of {name_shard(item)}"
                if may_skip and self._skips(run, error, place):
                    return
                if not may_skip:
                    add_note(error, "Resuming needs this shard as it was, to fill a buffer again.")
                add_note(error, f"Raised in the pipe's step {self!r}, at {place}.")
                raise
            if number + 1 < start:
                raise CheckpointError(
                    f"cannot resume: {name_shard(item)} has fewer records than when the state "
                    "was saved"
                )

        return expand

    def _skips(self, run: Run, error: Exception, place: str) -> bool:
        if not (run.shared and run.setting and run.setting.seat.ranks > 1):
            return self.skip(run, error, f"the rest from {place} in {self!r}")
        # If only this rank skipped records, it would get the wrong ones of all later shards.
        if isinstance(error, run.setting.job.skip_errors):
            add_note(
                error,
                "It is not skipped, since the reader comes before the point of sharding and the "
                "other ranks may not get this error. Remove the shard, or catch the error.",
            )
        return False

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        wanted, found, expand = group(addresses), {}, self._expander(run, may_skip=False)
        for address, item in self.recall_inputs(run, wanted).items():
            numbers = wanted[address]
            pairs = itertools.islice(expand(address, item, min(numbers)), _span(numbers))
            found.update({at: record for at, record in pairs if at[1] in numbers})
        return check_found(found, addresses, self)

    def hand_over(self, handover: Handover) -> None:
        """Open shards and unread ones are dealt out together, by what is left of each."""
        if not self.source.gives_shards():
            return super().hand_over(handover)
        shards = self.weighed(handover)
        finished = [former.counters[1:] for former in handover.former if former.counters[1:]]
        records, size = map(sum, zip((0, 0), *finished, strict=True))
        # With no shard finished, sizes are taken to count records, unless a shard has more.
        per_size = records / size if records else max([1, *(s.lot.offset / s.size for s in shards)])
        shards = [
            s._replace(size=max(s.size - s.lot.offset / per_size, s.size / 100)) for s in shards
        ]
        self.source.hand_over(replace(handover.input(), shards=shards))
        return handover.deal_by_size(shards)


def _span(numbers: set[int]) -> int:
    return max(numbers) - min(numbers) + 1
