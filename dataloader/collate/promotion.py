"""NumPy's promotion of mixed dtypes, except that it never rounds an integer."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataloader.errors import RoundingError

DType = np.dtype[Any]

_EXACT = 2**53  # float64 holds every integer up to here
_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)
_dtype = operator.attrgetter("dtype")


def same_dtype(values: Sequence[Any]) -> bool:
    """Whether all `values` are arrays or scalars of one dtype, in any library."""
    try:
        return operator.countOf(map(_dtype, values), values[0].dtype) == len(values)
    except (AttributeError, IndexError):
        return False


def to_array(values: Any, sample: int | None = None) -> np.ndarray:
    """`np.asarray`. An error blames `sample`, or else takes each of `values` for a sample."""
    if hasattr(values, "dtype"):
        return np.asarray(values)
    if type(values) is list and values and isinstance(values[0], float) and _same_type(values):
        return np.fromiter(values, np.float64, len(values))  # its speed makes up for the check
    array = np.asarray(values)
    if not (_may_round(array.dtype) and array.ndim) or same_dtype(values) or not _has_large(array):
        return array
    dtype = _exact_dtype(values, array.dtype, sample)
    return array if dtype == array.dtype else np.array(values, dtype)


def common_dtype(arrays: Sequence[np.ndarray]) -> DType:
    """The dtype to join `arrays` in. It holds all their integers, so any cast to it is safe."""
    dtypes = {array.dtype for array in arrays}
    promoted = np.result_type(*dtypes)
    if len(dtypes) == 1 or not _may_round(promoted):
        return promoted
    if not any(_has_large(array) for array in arrays if array.dtype.kind in "iu"):
        return promoted
    return _exact_dtype(arrays, promoted)


def holds(dtype: DType, value: Any) -> bool:
    """False if `dtype` is of integers or bools, and would wrap `value` around or cut it."""
    if dtype.kind not in "biu":
        return True
    low, high = _bounds(dtype)
    number = np.asarray(value).item()
    return bool(low <= number <= high and number == int(number))


def _same_type(values: list[Any]) -> bool:
    return operator.countOf(map(type, values), type(values[0])) == len(values)


@functools.cache
def _bounds(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _may_round(promoted: DType) -> bool:
    """NumPy promotes to a narrower float only from integers that it holds."""
    return promoted.char in "dD"


def _has_large(array: np.ndarray) -> bool:
    return bool((np.abs(array.real, dtype=np.float64) >= _EXACT).any())


def _exact_dtype(parts: Sequence[Any], promoted: DType, sample: int | None = None) -> DType:
    numbers = [np.array(part, object).ravel().tolist() for part in parts]
    integers = [
        (position, int(number))
        for position, part in enumerate(numbers)
        for number in part
        if isinstance(number, int | np.integer | np.bool_)
    ]
    if len(integers) == sum(map(len, numbers)):
        extremes = [pick(number for _, number in integers) for pick in (min, max)]
        for dtype in (_INT64, _UINT64):
            if all(holds(dtype, extreme) for extreme in extremes):
                return dtype
    for position, number in integers:
        if float(number) != number:
            raise RoundingError.of(number, promoted, position if sample is None else sample)
    return promoted
