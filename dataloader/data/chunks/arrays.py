"""One interface to anything that has a shape and can be sliced."""

import contextlib
import copy
import math
import numbers
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataloader.collate.leaves import torch_collate
from dataloader.collate.walker import Wrap
from dataloader.data.orders import Indices

_CHUNK_BYTES = 1 << 20  # for arrays that have no chunks of their own
_OBJECT_BYTES = 1 << 10  # a guess at a string or the like


class RowType(NamedTuple):
    """What the rows of a plain array have in common."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    tensor_dtype: object = None
    """Set if they are torch's."""

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


def split_rows(rows: Any) -> tuple[np.ndarray, RowType, Wrap] | None:
    """For a plain array: its values, their type, and what turns values into such an array again."""
    if type(rows) is np.ndarray and not rows.dtype.hasobject:
        return rows, RowType(rows.dtype, rows.shape[1:]), np.asarray
    if (torch := torch_collate.get()) and (parts := torch.split_tensor(rows)):
        return parts[0], RowType(parts[0].dtype, parts[0].shape[1:], rows.dtype), parts[1]
    return None


def _is_tensor(value: object) -> bool:
    return (torch := torch_collate.get()) is not None and isinstance(value, torch.TENSOR)


def _kind_of(array: object) -> str | None:
    return getattr(getattr(array, "dtype", None), "kind", None)


def count_rows(rows: Any) -> int:
    """A sparse matrix has no `len`, and a list no shape."""
    return int(rows.shape[0]) if hasattr(rows, "shape") else len(rows)


def copy_row(rows: Any, number: int) -> Any:
    """A transform may work in place."""
    row = rows[number]
    if isinstance(row, np.ndarray | np.void):
        return row.copy()
    if isinstance(row, np.generic):
        return row
    return row.clone() if _is_tensor(row) else copy.deepcopy(row)


class SlicedArray:
    def __init__(self, array: Any, number: int) -> None:
        if not len(getattr(array, "shape", ())) or not hasattr(array, "__getitem__"):
            raise TypeError(
                f"array {number} of a ChunkedDataset needs a shape and slices, but it is "
                f"{type(array).__name__}. For a file or a group, pass the arrays inside it."
            )
        self.array, self.length = array, int(array.shape[0])
        self.example = self._find_example()
        """A slice that tells the type of the rows."""
        parts = split_rows(self.example)
        self.row_bytes = parts[1].nbytes if parts else _OBJECT_BYTES
        chunks = getattr(array, "chunks", None)
        self.chunk_rows: Any = chunks[0] if isinstance(chunks, tuple | list) and chunks else None
        """A number, or one for each chunk."""

    def _find_example(self) -> Any:
        dtype = getattr(self.array, "dtype", None)
        if isinstance(dtype, np.dtype):  # reading a row would cost a whole chunk
            return np.empty((0, *self.array.shape[1:]), dtype)
        return self.read(0, 1) if self.length else None

    def read(self, start: int, stop: int) -> Any:
        """Those rows, in memory."""
        rows = self.array[start:stop]
        if isinstance(rows, Mapping):
            raise TypeError(f"a {type(self.array).__name__} is a table: pass its columns as arrays")
        is_lazy = hasattr(rows, "__array__") and not isinstance(rows, np.ndarray)
        if type(rows) is np.memmap or (is_lazy and not _is_tensor(rows)):
            rows = np.asarray(rows)
        if (count := count_rows(rows)) != stop - start:
            raise ValueError(
                f"the slice [{start}:{stop}] of a {type(self.array).__name__} has {count} rows"
            )
        if count > 1 and _kind_of(rows) == "f" and self._holds_integers():
            raise ValueError(
                "missing values have turned integers into floats, which may round them"
            )
        return rows

    def _holds_integers(self) -> bool:
        return not {_kind_of(self.array), _kind_of(self.example)}.isdisjoint("iu")

    def __getstate__(self) -> dict[str, Any]:
        """h5py refuses to pickle, but a worker can open the file for itself."""
        h5py, array = sys.modules.get("h5py"), self.array
        if not (h5py and isinstance(array, h5py.Dataset) and os.path.isfile(array.file.filename)):
            return vars(self)
        array.file.flush()
        return vars(self) | {"array": _Hdf5Name(os.path.abspath(array.file.filename), array.name)}


class _Hdf5Name(NamedTuple):
    path: str
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_hdf5, tuple(self)


def _open_hdf5(path: str, name: str) -> Any:
    import h5py

    with contextlib.suppress(OSError):  # the trainer has it open for writing
        return h5py.File(path, "r")[name]
    return h5py.File(path, "r", locking=False)[name]


def chunk_edges(arrays: Sequence[SlicedArray], chunk_rows: Any) -> Indices:
    """The first row of each chunk, and the end. The array with the largest rows decides."""
    main = max(arrays, key=lambda array: (array.row_bytes, array.chunk_rows is not None))
    rows, length = main.chunk_rows if chunk_rows is None else chunk_rows, main.length
    if rows is None:
        rows = max(_CHUNK_BYTES // max(sum(array.row_bytes for array in arrays), 1), 1)
    if isinstance(rows, numbers.Integral) and not isinstance(rows, bool) and int(rows) > 0:
        return np.append(np.arange(0, length, int(rows)), length)
    sizes = np.asarray(rows)
    if sizes.ndim != 1 or sizes.dtype.kind not in "iu" or sizes.min() < 0 or sizes.sum() != length:
        raise ValueError(
            "chunk_rows must be an integer of at least 1, or a list with the rows of each chunk, "
            f"which sum to {length}, not {rows!r:.200}"
        )
    return np.append(0, np.cumsum(sizes[sizes > 0], dtype=np.int64))
