"""Long runs of a pipe's addresses, which are hashed, sent and saved as one value.

An address is an int, or a tuple of addresses. That of a batch lists all its members, and each item
that is taken out of the batch again repeats it. A bundle lets them share it, also in a saved state.
"""

import base64
import functools
import json
import zlib
from typing import Any, Self

from dataloader.seeding.generators import to_text

_LONGEST_TUPLE = 16

Coded = tuple[int, str, tuple["Coded", ...]]
"""A length, the members as JSON, and the bundles among them. In the JSON, those are floats."""


class Bundle:
    """It stands for the tuple of its `members`, and decodes them only when they are needed."""

    def __init__(self, members: tuple[Any, ...] = ()) -> None:
        self.length, self.members = len(members), members

    @classmethod
    def load(cls, length: int, text: str) -> Self:
        """The reverse of `save`."""
        return cls._known_by(length, text=text) if length else cls()

    @classmethod
    def _known_by(cls, length: int, **form: object) -> Self:
        bundle = cls.__new__(cls)
        vars(bundle).update(form, length=length)
        return bundle

    def save(self) -> tuple[int, str]:
        return self.length, self.text if self.length else ""

    @functools.cached_property
    def members(self) -> tuple[Any, ...]:
        _, text, coded = self.coded
        inner = list(map(decode, coded))
        members: tuple[Any, ...] = tupled(
            json.loads(text, parse_float=lambda n: inner[int(n[:-2])])
        )
        return members

    @functools.cached_property
    def coded(self) -> Coded:
        if "members" not in vars(self):
            return _from_table(json.loads(zlib.decompress(base64.b64decode(self.text))))
        inner: dict[Coded, int] = {}
        text = json.dumps(
            self.members,
            separators=(",", ":"),
            check_circular=False,
            default=lambda bundle: float(inner.setdefault(bundle.coded, len(inner))),
        )
        return self.length, text, tuple(inner)

    @functools.cached_property
    def text(self) -> str:
        return to_text(zlib.compress(json.dumps(_to_table(self.coded)).encode(), 1))

    # The hash and the text seed the user's code, so they are those of the tuple.
    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.members)

    @functools.cached_property
    def _repr(self) -> str:
        return repr(self.members)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return self._repr

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bundle) and self.members == other.members

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Any:
        return iter(self.members)

    def __reduce__(self) -> tuple[Any, ...]:
        return decode, (self.coded,)


@functools.lru_cache(maxsize=16)  # one message after another names the same batch
def _shared(coded: Coded) -> Coded:
    return coded


def decode(coded: Coded) -> Bundle:
    return Bundle._known_by(coded[0], coded=_shared(coded))


def _to_table(root: Coded) -> list[object]:
    """Each bundle once, after those that it holds."""
    rows: dict[Coded, int] = {}
    table: list[object] = []

    def enter(coded: Coded) -> int:
        if coded not in rows:
            table.append((*coded[:2], list(map(enter, coded[2]))))
            rows[coded] = len(table) - 1
        return rows[coded]

    enter(root)
    return table


def _from_table(table: list[Any]) -> Coded:
    rows: list[Coded] = []
    for length, text, inner in table:
        rows.append((length, text, tuple(rows[row] for row in inner)))
    return rows[-1]


def address_of(members: tuple[Any, ...]) -> Any:
    """The address of an item that is made of several."""
    return members if len(members) <= _LONGEST_TUPLE else Bundle(members)


def tupled(value: Any) -> Any:
    """JSON turns tuples into lists."""
    if type(value) not in (list, tuple):
        return value
    return tuple([item if type(item) is int else tupled(item) for item in value])
