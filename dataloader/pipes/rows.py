"""The items that `pack` takes, and the rows that it makes of their pieces."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dataloader.collate.promotion import common_dtype, holds, to_array
from dataloader.errors import RoundingError

PadValue = float | Mapping[str, float]

_ADDED = "segment_ids", "positions"


class Fields:
    """Equally long arrays, which are cut and copied as one."""

    def __init__(self, arrays: dict[str, np.ndarray], size: int) -> None:
        self.arrays, self.size = arrays, size

    def __getitem__(self, part: slice) -> "Fields":
        arrays = {name: array[part] for name, array in self.arrays.items()}
        return Fields(arrays, part.stop - part.start)

    def copy(self) -> "Fields":
        return Fields({name: array.copy() for name, array in self.arrays.items()}, self.size)


Piece = Any
"""A flat array, or `Fields`."""


def as_piece(item: Any) -> Piece:
    if type(item) is np.ndarray and item.ndim == 1:
        return item
    if type(item) is not list and isinstance(item, Mapping):
        return _as_fields(item)
    if (tokens := _as_array(item, "tokens")).ndim != 1:
        found = f"an array of shape {tokens.shape}" if tokens.ndim else type(item).__name__
        raise ValueError(
            f"pack takes flat sequences of tokens or dicts of them, not {found}. "
            "Tokenise the item in a map before it."
        )
    return tokens


def _as_fields(item: Mapping[str, Any]) -> Fields:
    arrays = {name: _as_array(value, name) for name, value in item.items()}
    for name, array in arrays.items():
        if not array.ndim:
            raise ValueError(
                f"pack takes dicts of sequences, but field {name!r} is of type "
                f"{type(item[name]).__name__}. Leave it out in a map before it."
            )
        if name in _ADDED:
            raise ValueError(f"pack adds the field {name!r} itself. Give yours another name.")
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"pack needs equally long fields, but an item has the lengths {lengths}.")
    return Fields(arrays, max(lengths.values()))


def _as_array(values: Any, name: str) -> np.ndarray:
    try:
        return to_array(values)
    except RoundingError as error:
        raise _explain(error, name) from None


def _explain(error: RoundingError, name: str) -> ValueError:
    return ValueError(error.explain(f"cannot pack field {name!r}: a sequence"))


def make_row(pieces: list[Piece], counting: np.ndarray, pad_value: PadValue) -> dict[str, Any]:
    """`counting` goes from 0 up to and including the length of a row."""
    sizes = [piece.size for piece in pieces]
    if Fields in map(type, pieces):
        row = {name: _join(arrays, name) for name, arrays in _columns(pieces).items()}
    else:
        row = {"tokens": _join(pieces, "tokens")}
    if isinstance(pad_value, dict) and not pad_value.keys() <= row.keys():
        unknown = sorted(pad_value.keys() - row.keys())
        raise ValueError(f"pad_value names {unknown}, but the items have the fields {list(row)}.")
    ids = counting[1 : len(sizes) + 1].repeat(sizes)
    row["segment_ids"], row["positions"] = ids, np.concatenate([counting[:n] for n in sizes])
    if not (room := len(counting) - 1 - len(ids)):
        return row
    own = [name for name in row if name not in _ADDED]
    values = pad_value if isinstance(pad_value, Mapping) else dict.fromkeys(own, pad_value)
    return {name: _padded(array, room, name, values.get(name, 0)) for name, array in row.items()}


def _columns(pieces: list[Piece]) -> dict[str, list[np.ndarray]]:
    items = [piece.arrays if type(piece) is Fields else {"tokens": piece} for piece in pieces]
    for item in items:
        if item.keys() != items[0].keys():
            raise ValueError(
                f"pack needs the same fields in all items, but one has {list(items[0])} and "
                f"another {list(item)}."
            )
    return {name: [item[name] for item in items] for name in items[0]}


def _join(arrays: list[np.ndarray], name: str) -> np.ndarray:
    try:  # which is faster than `suppress`
        return np.concatenate(arrays, casting="no")
    except TypeError:  # the dtypes differ
        pass
    try:
        return np.concatenate(arrays, dtype=common_dtype(arrays), casting="unsafe")
    except RoundingError as error:
        raise _explain(error, name) from None


def _padded(array: np.ndarray, room: int, name: str, value: float) -> np.ndarray:
    if not holds(array.dtype, value):
        raise ValueError(
            f"pack cannot pad {name} of {array.dtype} with {value!r}: choose another pad_value, "
            "which may be a dict by field, or give the field a wider dtype"
        )
    return np.concatenate([array, np.full((room, *array.shape[1:]), value, array.dtype)])
