"""The array type: NumPy's view of a storage that may move."""

import operator
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from shm.segment import Bytes, address_of, root_of
from shm.storage import Storage


def check_dtype(dtype: np.dtype[Any]) -> None:
    if dtype.hasobject:
        raise TypeError(
            f"a tensor cannot hold Python objects (dtype {dtype}). "
            "Give a numeric dtype, or keep the objects in shm.SharedList."
        )


class Tensor(NDArrayOperatorsMixin):
    """An array that can move to shared memory with all its views and exports.

    Make one with `shm.tensor`, `zeros`, `ones`, `empty` or `arange`, or borrow memory with
    `from_numpy`, `from_dlpack` or `frombuffer`. Operators and NumPy's functions work on it.
    """

    __slots__ = ("__weakref__", "_array", "_memory", "_storage")

    def __init__(self, storage: Storage, array: np.ndarray) -> None:
        if type(storage) is not Storage:
            raise TypeError("make tensors with shm.tensor(data), not with shm.Tensor(data)")
        self._storage = storage
        self._memory = storage.memory  # where the storage was when `_array` was made
        self._array = array

    @classmethod
    def adopt(cls, array: np.ndarray) -> Self:
        """A tensor that takes over `array`, which nothing else may use afterwards."""
        check_dtype(array.dtype)
        if not (array.flags.c_contiguous and array.flags.writeable):
            array = array.copy()
        return cls(Storage.wrap(array.reshape(-1).view(np.uint8), borrowed=False), array)

    @classmethod
    def on(
        cls,
        storage: Storage,
        shape: Sequence[int],
        dtype: DTypeLike,
        offset: int = 0,
        strides: Sequence[int] | None = None,
    ) -> Self:
        """A view of `storage`, with NumPy's units: `offset` and `strides` count bytes."""
        return cls(storage, _view(storage.memory, shape, dtype, offset, strides))

    def peek(self) -> np.ndarray:
        """The values, to use at once. Unlike `numpy()`, the result does not follow a move."""
        if (memory := self._storage.memory) is not self._memory:
            array = self._array
            self._array = _view(memory, array.shape, array.dtype, self._offset(), array.strides)
            self._memory = memory
        return self._array

    def _offset(self) -> int:
        return address_of(self._array) - address_of(self._memory) if self._array.size else 0

    def _derive(self, result: np.ndarray) -> "Tensor":
        """Wrap what NumPy made of `peek()`: a view of the same storage, or a new array."""
        base = result.base
        if base is not None and (
            base is self._memory.base or root_of(result) is root_of(self._memory)
        ):
            return Tensor(self._storage, result)
        return Tensor.adopt(result)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of the elements."""
        return self._array.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._array.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._array.size

    @property
    def T(self) -> "Tensor":
        """A view with the axes reversed."""
        return self.transpose()

    def storage(self) -> Storage:
        """The storage that this tensor views."""
        return self._storage

    def data_ptr(self) -> int:
        """The address of the first element. Sharing does not change it."""
        return address_of(self.numpy())

    def is_shared(self) -> bool:
        """Whether the storage is in shared memory."""
        return self._storage.is_shared()

    def share_memory_(self) -> Self:
        """Move the storage to shared memory. Every alias, made before or after, follows."""
        self._storage.share_memory_()
        return self

    def set_(
        self,
        storage: Storage,
        offset: int = 0,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
    ) -> Self:
        """View `storage` from now on: all of it as one axis, unless told otherwise.

        `offset` and `strides` count elements. Earlier views and exports keep the old memory.
        """
        if not isinstance(storage, Storage):
            raise TypeError(f"set_ takes a storage, not {type(storage).__name__}: use t.storage()")
        itemsize = self.dtype.itemsize
        length, rest = divmod(storage.nbytes(), itemsize)
        if shape is None and rest:
            raise ValueError(
                f"{storage.nbytes()} bytes are no whole number of {self.dtype}: give a shape"
            )
        shape = (length - offset,) if shape is None else tuple(shape)
        steps = None if strides is None else [stride * itemsize for stride in strides]
        try:
            if not 0 <= offset <= length or min(shape, default=0) < 0:
                raise ValueError("the offset or a length is out of range")
            array = _view(storage.memory, shape, self.dtype, offset * itemsize, steps)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"offset {offset}, shape {shape} and strides {strides} do not fit a storage of "
                f"{length} {self.dtype} elements. Make the view smaller or the storage larger."
            ) from error
        self._storage, self._memory, self._array = storage, storage.memory, array
        return self

    def numpy(self) -> np.ndarray:
        """A NumPy alias, which follows the tensor into shared memory and keeps the memory alive."""
        self._storage.export()
        return self.peek().view()

    def clone(self) -> "Tensor":
        """A copy with a private storage of its own."""
        array = self.peek()
        copy = Tensor.on(Storage(array.nbytes), array.shape, array.dtype)
        copy[...] = array
        return copy

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self.peek().item()

    def tolist(self) -> Any:
        """The values as nested lists."""
        return self.peek().tolist()

    def reshape(self, *shape: Any, **options: Any) -> "Tensor":
        """The same values in another shape: a view where the layout allows, else a copy."""
        return self._derive(self.peek().reshape(*shape, **options))

    def view(self, *shape: Any) -> "Tensor":
        """A view in another shape, or, given a dtype, of the same bytes as that type."""
        if len(shape) == 1 and isinstance(shape[0], str | type | np.dtype):
            return self._derive(self.peek().view(shape[0]))
        result = self.reshape(*(shape or (self.shape,)))
        if result._storage is not self._storage:
            raise ValueError(f"this layout has no view of shape {result.shape}: use reshape()")
        return result

    def transpose(self, *axes: Any) -> "Tensor":
        """A view with the axes in the given order, reversed by default, as in NumPy."""
        return self._derive(self.peek().transpose(*axes))

    def __getitem__(self, key: Any) -> "Tensor":
        storage = self._storage
        array = self._array if storage.memory is self._memory else self.peek()
        if type(key) is int:  # what a dataset does for each sample, so no time goes to __init__
            row = _new(Tensor)
            row._storage, row._memory, row._array = storage, self._memory, array[key, ...]
            return row
        key = _unwrap(key, Tensor.peek)
        result = array[key]
        if not isinstance(result, np.ndarray):  # one element: make it a view too
            result = array[(*key, ...) if isinstance(key, tuple) else (key, ...)]
        return self._derive(result)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.peek()[_unwrap(key, Tensor.peek)] = _unwrap(value, Tensor.peek)

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: object) -> bool:
        return _unwrap(value, Tensor.peek) in self.peek()

    def __bool__(self) -> bool:
        return bool(self.peek())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        return operator.index(self.peek())

    def __format__(self, spec: str) -> str:
        return format(self.peek(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        values = np.array2string(self.peek(), separator=", ", prefix="shm.tensor(")
        return f"shm.tensor({values}, dtype={self.dtype}{', shared=True' * self.is_shared()})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if not copy and (dtype is None or dtype == self.dtype):
            return self.numpy()
        if copy is False:
            raise ValueError(f"converting {self.dtype} to {dtype} needs a copy")
        return np.array(self.peek(), dtype)

    def __buffer__(self, flags: int) -> memoryview:
        return self.numpy().data

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        # Another library's operand could keep what it is handed, so it gets lasting aliases.
        unwrap = Tensor.peek if all(isinstance(v, _KNOWN) for v in inputs) else Tensor.numpy
        result = getattr(ufunc, method)(*_unwrap(inputs, unwrap), **_unwrap(options, unwrap))
        results = result if isinstance(result, tuple) else (result,)
        outs = options.get("out", (None,) * len(results))
        wrapped = [_wrap(r) if out is None else out for r, out in zip(results, outs, strict=True)]
        return tuple(wrapped) if isinstance(result, tuple) else wrapped[0]

    def __array_function__(self, func: Any, types: Any, args: Any, options: Any) -> Any:
        inputs: list[Tensor] = []

        def lend(tensor: Tensor) -> np.ndarray:
            inputs.append(tensor)
            return tensor.peek() if all(issubclass(t, _KNOWN) for t in types) else tensor.numpy()

        return _export_views(func(*_unwrap(args, lend), **_unwrap(options, lend)), inputs)

    def __copy__(self) -> "Tensor":
        return self.clone()

    def __deepcopy__(self, memo: Any) -> "Tensor":
        return self.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self.peek(),)

    def reduce_for_process(self) -> tuple[Any, ...]:
        """Like `__reduce__`, but the receiving process gets a view of the same storage."""
        array = self.peek()
        return Tensor.on, (self._storage, array.shape, array.dtype, self._offset(), array.strides)


_new = object.__new__
_KNOWN = Tensor, np.ndarray, np.generic, int, float, complex, list, tuple


def _view(
    memory: Bytes,
    shape: Sequence[int],
    dtype: DTypeLike,
    offset: int,
    strides: Sequence[int] | None,
) -> np.ndarray:
    if not memory.size and 0 not in shape:  # NumPy checks no strides against an empty buffer
        raise ValueError("the storage is empty")
    return np.ndarray(shape, dtype, memory, offset, strides)


def _load(array: np.ndarray) -> Tensor:
    return Tensor.adopt(array)


def _export_views(result: Any, inputs: list[Tensor]) -> Any:
    """Only a result that is a view needs an export, which costs a small tensor a whole page."""
    if type(result) in (list, tuple):
        return type(result)(_export_views(part, inputs) for part in result)
    if isinstance(result, np.ndarray) and not result.flags.owndata:
        for storage in map(Tensor.storage, inputs):
            if np.may_share_memory(result, storage.memory):
                alias = Tensor(storage, result).numpy()
                if not result.flags.writeable:
                    alias.flags.writeable = False
                return alias
    return result


def _wrap(result: Any) -> Any:
    return Tensor.adopt(result) if type(result) is np.ndarray and result.dtype != object else result


def _unwrap(value: Any, to_array: Callable[[Tensor], np.ndarray]) -> Any:
    if isinstance(value, Tensor):
        return to_array(value)
    if isinstance(value, tuple):
        return tuple(_unwrap(item, to_array) for item in value)
    if isinstance(value, list):
        return [_unwrap(item, to_array) for item in value]
    if type(value) is dict:
        return {key: _unwrap(item, to_array) for key, item in value.items()}
    return value


ForkingPickler.register(Tensor, Tensor.reduce_for_process)
