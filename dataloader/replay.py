"""Reading a stream or a sampler again up to a saved position, and checking that it is the same."""

import contextlib
import itertools
import logging
import os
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


Marks = tuple[tuple[int, ...], ...]


class Trail:
    """Checksums of a stream's items 1, 2, 4, 8 and so on, field by field."""

    def __init__(self, saved: Iterable[Iterable[int]] = ()) -> None:
        self.marks: Marks = tuple(map(tuple, saved))
        self._saved = self.marks

    def follow(
        self, items: Iterator[Any], on_mark: Callable[[Marks], object] = len
    ) -> Iterator[Any]:
        """Pass `items` on, and raise if they are not the saved ones."""
        marks: Marks = ()
        for number, item in enumerate(items):
            marks += (checksums(item),)
            _require(agree(self._saved, marks))
            self.marks = max(self.marks, marks, key=len)
            on_mark(marks)
            yield item
            yield from itertools.islice(items, 2**number - 1)

    def check_latest(self, saved: Iterable[int] | None, replayed: tuple[int, ...]) -> None:
        """Compare the last item of a replay too, since it may lie far beyond the last mark."""
        _require(saved is None or agree((tuple(saved), *self._saved), (replayed,)))


def agree(marks: Marks, others: Marks) -> bool:
    """Noise need not repeat, so it is enough that one field does, if that tells items apart."""
    columns = list(zip(*marks, strict=False))
    varying = [field for field, column in enumerate(columns) if len(set(column)) > 1]
    pairs = list(zip(marks, others, strict=False))
    return not pairs or any(
        all(one[field : field + 1] == other[field : field + 1] for one, other in pairs)
        for field in varying or range(len(columns))
    )


def _require(same: bool) -> None:
    if not same:
        raise CheckpointError(
            "cannot resume: the stream gives other samples than it gave before the state was "
            "saved. Give the loader and the stream's shuffles a seed and set its epoch as it was, "
            "or give it state_dict and load_state_dict. To go on at the next epoch, set "
            'state["position"] to None.'
        )


def check_workers_agree(seen: dict[str, Marks], new: dict[str, Marks]) -> None:
    """In the parent: all workers must read the same items from a source that they then share."""
    for source, marks in new.items():
        known = seen.get(source, ())
        if not agree(known, marks):
            raise RuntimeError(
                "the workers read different items from a source of the pipe, so sharing them out "
                "would lose some. Draw its order from sample_rng(), or set its splits_itself to "
                "True if each worker is to keep all that it reads."
            )
        seen[source] = max(known, marks, key=len)


def checksums(item: Any) -> tuple[int, ...]:
    fields = item.values() if isinstance(item, Mapping) else item if type(item) is tuple else [item]
    return tuple(zlib.crc32(_essence(field)) for field in itertools.islice(fields, _FIELDS)) or (0,)


def sequence_digest(items: Any) -> str:
    """Tells a sequence from the same items in another order. Files count by their last name."""
    digest = 0
    for at in range(0, len(items), len(items) // _VALUES + 1):
        item = items[at]
        name = os.path.basename(item) if isinstance(item, str | os.PathLike) else item
        digest = zlib.crc32(_essence(name), digest)
    return f"{len(items)} items with checksum {digest:08x}"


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
