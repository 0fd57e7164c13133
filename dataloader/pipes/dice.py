"""The random numbers of the user's code inside a step.

Whatever decides which items come has to agree in all workers before the split, and to repeat when
items are recalled. So such code gets generators that are seeded from the item's address.
"""

from collections.abc import Iterator
from time import perf_counter
from typing import Any

from dataloader.seeding.catalog import held_in
from dataloader.seeding.generators import global_handles
from dataloader.seeding.search import survey
from dataloader.seeding.seeds import derive
from dataloader.seeding.tape import Swap
from dataloader.streams import Setting

_DRAWS = {"random", "sample", "shuffle", "permutation", "uniform", "normal", "gauss", "multinomial"}
_PREFIXES = "rand", "choice", "bernoulli", "uniform_", "normal_"
_CHUNK_ITEMS, _CHUNK_SECONDS = 256, 0.002


class Dice:
    """The generators that `code` may draw from. `key` seeds them."""

    def __init__(self, code: object, key: int, setting: Setting, *, with_held: bool = True) -> None:
        found, job = survey({"code": code}, shallow=True), setting.job
        seeds = [(handle, derive(name, key)) for name, handle in global_handles().items()]
        origins = {id(held.handle.core): held.origin for held in job.catalog.to_reseed()}
        for held in held_in(found.generators, origin=False) if job.reseed and with_held else ():
            if origin := origins.get(id(held.handle.core)):
                seeds.append((held.handle, derive(origin, key)))
        self._seeds = seeds
        self.handles = [handle for handle, _ in seeds]
        names_one = any(name in _DRAWS or name.startswith(_PREFIXES) for name in found.names)
        self.needed = names_one or bool(found.generators)
        """False if the code shows no sign of drawing, which saves microseconds for each item."""

    def throw(self, address: Any) -> None:
        """Seed the generators for one item."""
        step = hash(address) % (1 << 64)  # of ints, so the same in every process
        for handle, key in self._seeds:
            handle.reseed(key, step)

    def guard(self, address: Any, start: Any) -> Iterator[Any]:
        """The items of `start()`, which has the generators to itself while other steps run.

        Swapping their states is dear, so it is done for several items at a time, and only for the
        first if the code shows no sign of drawing.
        """
        swap = Swap(self.handles, remember=True)
        with swap:
            self.throw(address)
            items = iter(start())
            chunk = _pull(items, 1)
        while chunk:
            yield from chunk
            if not self.needed:
                yield from items
                return
            with swap:
                chunk = _pull(items, _CHUNK_ITEMS)


def _pull(items: Iterator[Any], count: int) -> list[Any]:
    chunk, deadline = [], perf_counter() + _CHUNK_SECONDS
    for item in items:
        chunk.append(item)
        if len(chunk) == count or perf_counter() > deadline:
            break
    return chunk
