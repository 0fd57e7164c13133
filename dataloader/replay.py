"""Reading a stream or a sampler again up to a saved position, and checking that it is the same."""

import contextlib
import itertools
import logging
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dataloader.errors import CheckpointError

logger = logging.getLogger("dataloader")

_FIELDS, _VALUES = 8, 64


def replay(skip_one: Callable[[], object], count: int, what: str) -> None:
    """Call `skip_one` `count` times, with progress in the log."""
    logger.info("resuming: replaying %d batches of %s", count, what)
    logged = time.monotonic()
    for done in range(count):
        skip_one()
        if time.monotonic() - logged > 10:
            logged = time.monotonic()
            logger.warning("resuming: replayed %d of %d batches of %s", done + 1, count, what)


class Trail:
    """Checksums of a stream's items 1, 2, 4, 8 and so on, field by field.

    Augmentation need not repeat in a replay, so it is enough that one field does, if that field
    tells items apart.
    """

    def __init__(self, saved: Iterable[Iterable[int]] = ()) -> None:
        self.marks = tuple(map(tuple, saved))
        columns = list(zip(*self.marks, strict=False))
        varying = [field for field, column in enumerate(columns) if len(set(column)) > 1]
        self._witnesses = varying or list(range(len(columns)))

    def follow(self, items: Iterator[Any]) -> Iterator[Any]:
        for number, item in enumerate(items):
            self._check(number, _checksums(item))
            yield item
            yield from itertools.islice(items, 2**number - 1)

    def _check(self, number: int, mark: tuple[int, ...]) -> None:
        if number == len(self.marks):
            self.marks += (mark,)
            return
        saved = self.marks[number]
        self._witnesses = [f for f in self._witnesses if saved[f : f + 1] == mark[f : f + 1]]
        if not self._witnesses:
            raise CheckpointError(
                "cannot resume: the stream gives other samples than it gave before the state was "
                "saved. Give its shuffles a seed and set its epoch as it was, or give it "
                'state_dict and load_state_dict. To go on at the next epoch, set state["position"] '
                "to None."
            )


def _checksums(item: Any) -> tuple[int, ...]:
    fields = item.values() if isinstance(item, Mapping) else item if type(item) is tuple else [item]
    return tuple(zlib.crc32(_essence(field)) for field in itertools.islice(fields, _FIELDS)) or (0,)


def _essence(value: Any, depth: int = 0) -> bytes:
    """A little of the value, and nothing that depends on the process."""
    if isinstance(value, str | bytes):
        return ascii(value[:: len(value) // 1024 + 1]).encode()
    if isinstance(value, int | float | np.generic):
        return str(value).encode()
    if isinstance(value, Mapping | list | tuple) and depth < 2:
        parts = value.values() if isinstance(value, Mapping) else value
        return b",".join(_essence(part, depth + 1) for part in itertools.islice(parts, _VALUES))
    with contextlib.suppress(Exception):  # a tensor on a GPU, for one
        if hasattr(value, "dtype") and not (array := np.asarray(value)).dtype.hasobject:
            return array.flat[:: array.size // _VALUES + 1].tobytes()
    return b""
