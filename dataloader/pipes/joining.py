"""Steps with several inputs."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any

from dataloader.pipes.run import Address, Pairs, Run, group
from dataloader.pipes.step import Step
from dataloader.resume.bundles import address_of


class _Joining(Step):
    def __init__(self, *sources: Step) -> None:
        for source in sources:
            if not isinstance(source, Step):
                raise TypeError(
                    f"expected a pipe, not {type(source).__name__}: use IterableWrapper"
                )
        self.sources = sources

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        """For addresses of the form (number of the input, address there)."""
        return {
            (number, at): item
            for number, wanted in group(addresses).items()
            for at, item in self.sources[number].recall(run.input(number), wanted).items()
        }


class _Merging(_Joining):
    splits_with_inputs = True

    def gives_shards(self) -> bool:
        return all(source.gives_shards() for source in self.sources)

    def size_of(self, address: Address, path: str) -> float:
        number, inner = address
        return self.sources[number].size_of(inner, f"{path}.{number}")  # type: ignore[no-any-return]


class Concat(_Merging):
    def produce(self, run: Run) -> Pairs:
        counters = run.state(0).counters
        for number in range(counters[0], len(self.sources)):
            counters[0] = number
            for address, item in self.sources[number].open(run.input(number)):
                yield (number, address), item


class Mix(_Merging):
    def __init__(self, *sources: Step, weights: Sequence[float] | None) -> None:
        super().__init__(*sources)
        self.weights = [1.0] * len(sources) if weights is None else list(map(float, weights))
        if len(self.weights) != len(sources) or not all(0 < w < math.inf for w in self.weights):
            raise ValueError(
                f"mix needs a weight above 0 for each of {len(sources)} pipes, not {weights}"
            )

    def produce(self, run: Run) -> Pairs:
        counters = run.state(0, *range(len(self.sources))).counters  # draws, then the inputs left
        inputs = {n: self.sources[n].open(run.input(n)) for n in counters[1:]}
        uniforms = run.uniforms(counters[0])
        while left := counters[1:]:
            edges = list(itertools.accumulate(self.weights[number] for number in left))
            for uniform in uniforms:
                counters[0] += 1
                number = left[bisect.bisect(edges, uniform * edges[-1], hi=len(left) - 1)]
                if (pair := next(inputs[number], None)) is None:
                    del counters[1 + left.index(number)]
                    break
                yield (number, pair[0]), pair[1]


class Zip(_Joining):
    def produce(self, run: Run) -> Pairs:
        inputs = [source.open(run.input(number)) for number, source in enumerate(self.sources)]
        for pairs in zip(*inputs, strict=False):
            addresses, items = zip(*pairs, strict=True)
            yield address_of(addresses), items

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        items = super().recall(run, {part for row in addresses for part in enumerate(row)})
        return {row: tuple(items[part] for part in enumerate(row)) for row in addresses}
