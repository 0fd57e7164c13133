"""Steps that make lists of items. A list's address is the tuple of its items' addresses."""

import itertools
from collections.abc import Callable
from typing import Any

from dataloader.data.samplers import batched, check_count
from dataloader.errors import add_note
from dataloader.pipes.holding import Holding
from dataloader.pipes.run import Address, Pair, Pairs, Run
from dataloader.pipes.step import Step
from dataloader.resume.bundles import address_of
from dataloader.seeding.seeds import keyed_rng


class _Listing(Holding):
    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        items = self.recall_inputs(run, itertools.chain.from_iterable(addresses))
        return {members: [items[at] for at in members] for members in addresses}


def _join(pairs: list[Pair]) -> Pair:
    addresses, items = zip(*pairs, strict=True)
    return address_of(addresses), list(items)


class Batch(_Listing):
    def __init__(self, source: Step, batch_size: int, drop_last: bool) -> None:
        check_count("batch_size", batch_size)
        self.source, self.batch_size, self.drop_last = source, batch_size, drop_last

    def produce(self, run: Run) -> Pairs:
        for pairs in batched(self.source.open(run.input()), self.batch_size, drop_last=False):
            if self.drop_last and len(pairs) < self.batch_size:
                run.notes().dropped += len(pairs)
            else:
                yield _join(pairs)


class Bucket(_Listing):
    def __init__(
        self, source: Step, max_tokens: int, buffer_size: int, length: Callable[[Any], int]
    ) -> None:
        check_count("max_tokens", max_tokens)
        check_count("buffer_size", buffer_size)
        self.source, self.max_tokens, self.buffer_size = source, max_tokens, buffer_size
        self.length = length

    def produce(self, run: Run) -> Pairs:
        # The buffer holds batches end to end. The counters are the refills, and the batches' sizes.
        state = self.refilled(run, 0)
        buffer, counters = state.buffer, state.counters
        pairs = self.open_input(run, state)
        while True:
            while len(counters) > 1:
                size = counters.pop()
                batch, buffer[-size:] = buffer[-size:], []
                yield _join(batch)
            if not (batches := self._cut(list(itertools.islice(pairs, self.buffer_size)))):
                return
            counters[0] += 1
            rng = keyed_rng(run.key, run.path, run.laps, counters[0])
            for number in rng.permutation(len(batches)):
                buffer += batches[number]
                counters.append(len(batches[number]))
            state.changed.update(range(len(buffer)))

    def _cut(self, pool: list[Pair]) -> list[list[Pair]]:
        try:
            lengths = [int(self.length(item)) for _, item in pool]
        except Exception as error:
            name = getattr(self.length, "__qualname__", self.length)
            add_note(error, f"Raised in the pipe's step bucket(length={name}).")
            raise
        if (longest := max(lengths, default=0)) > self.max_tokens:
            raise ValueError(
                f"bucket(max_tokens={self.max_tokens}) met an item of length {longest}. "
                "Raise max_tokens, or filter or shorten such items first."
            )
        batches: list[list[Pair]] = []
        for number in sorted(range(len(pool)), key=lengths.__getitem__):
            if not batches or (len(batches[-1]) + 1) * lengths[number] > self.max_tokens:
                batches.append([])
            batches[-1].append(pool[number])
        return batches
