"""The checksums in states of version 1. An epoch that such a state began is checked by them."""

import array
import contextlib
import hashlib
import itertools
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_FIELDS, _VALUES = 8, 64
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")

Checksums = Sequence[int]


class TrailV1:
    """Checksums of a stream's items 1, 2, 4, 8 and so on, and of the latest, field by field."""

    def __init__(self, marks: Sequence[Checksums], latest: Checksums | None = None) -> None:
        self._saved, self._saved_latest = list(map(tuple, marks)), latest
        self._marks: list[Checksums] = []
        self._length = 0

    def add(self, item: object) -> None:
        self._length += 1
        if not self._length & (self._length - 1):
            self._marks.append(_checksums(item))
        self._latest = item

    def agrees(self) -> bool:
        if self._saved_latest is None:
            return _agree(self._saved, self._marks)
        latest = [tuple(self._saved_latest), *self._saved], [_checksums(self._latest)]
        return _agree(self._saved, self._marks) and _agree(*latest)


def _agree(marks: Sequence[Checksums], others: Sequence[Checksums]) -> bool:
    columns = list(zip(*marks, strict=False))
    varying = [field for field, column in enumerate(columns) if len(set(column)) > 1]
    pairs = list(zip(marks, others, strict=False))
    return not pairs or any(
        all(one[field : field + 1] == other[field : field + 1] for one, other in pairs)
        for field in varying or range(len(columns))
    )


def _checksums(item: Any) -> Checksums:
    fields = item.values() if isinstance(item, Mapping) else item if type(item) is tuple else [item]
    return tuple(zlib.crc32(_essence(field)) for field in itertools.islice(fields, _FIELDS)) or (0,)


def describe_sequence(items: Any) -> str:
    digest = 0
    for at in range(0, len(items), len(items) // _VALUES + 1):
        item = items[at]
        name = os.path.basename(item) if isinstance(item, str | os.PathLike) else item
        digest = zlib.crc32(_essence(name), digest)
    return f"{len(items)} items with checksum {digest:08x}"


def _essence(value: Any, depth: int = 0) -> bytes:
    if isinstance(value, str | bytes):
        return ascii(value[:: len(value) // 1024 + 1]).encode()
    if isinstance(value, int | float | np.generic):
        return str(value).encode()
    if isinstance(value, Mapping | list | tuple) and depth < 2:
        parts = value.values() if isinstance(value, Mapping) else value
        return b",".join(_essence(part, depth + 1) for part in itertools.islice(parts, _VALUES))
    with contextlib.suppress(Exception):  # a tensor on a GPU, for one
        if hasattr(value, "dtype") and not (values := np.asarray(value)).dtype.hasobject:
            return values.flat[:: values.size // _VALUES + 1].tobytes()
    return b""


def add_indices(indices: Any, running: int) -> int:
    """A sampler's running checksum, after one more batch."""
    try:
        data = array.array("q", indices if hasattr(indices, "__len__") else [indices]).tobytes()
    except (TypeError, OverflowError, ValueError):
        data = _ADDRESS.sub("", repr(indices)).encode()
    return zlib.crc32(data, running)


def describe_order(items: list[Any]) -> tuple[str, str]:
    """Hashes of the sorted items, and of their order."""
    texts = repr(sorted(items)), repr(items)
    unordered, ordered = (hashlib.blake2b(text.encode()).hexdigest() for text in texts)
    return unordered, ordered
