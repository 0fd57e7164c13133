"""Programs that know nothing of this package. Each prints its rate."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from benchmarks.timing import consume

SECONDS = 4


def print_rate(loader: Iterable[Any], tensor_of: Callable[[Any], Any]) -> None:
    """Samples per second over whole epochs after the first, the start of their workers included."""

    def epoch() -> int:
        return sum(consume(tensor_of(batch)) for batch in loader)

    epoch()
    samples, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS:
        samples += epoch()
    print(samples / elapsed)
