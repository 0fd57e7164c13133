"""Sending one large object to several new processes, with one copy of its arrays."""

import ast
import bisect
import contextlib
import functools
import inspect
import io
import mmap
import pickle
import sys
import types
from collections.abc import Iterator
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from shm import system
from shm.pages import Region, shared_regions
from shm.pickling import Reduced, Reducers, with_reducers
from shm.segment import Bytes, Footprint, Segment, address_of, root_of
from shm.storage import Storage

_LARGE = 16 << 10


class _Stash:
    """Copies of arrays, end to end in a segment that receivers map copy-on-write."""

    def __init__(self, first: Bytes) -> None:
        self.segment = Segment.create(lambda segment: segment.write(0, first))
        self.size = first.size

    def add(self, data: Bytes) -> int:
        offset = system.round_up(self.size, 64)
        self.segment.write(offset, data)
        self.size = offset + data.size
        return offset


class Parcel:
    """Pickles for processes that are being spawned. Use one parcel for all of them.

    Large arrays are copied to shared memory the first time they are met, memory maps are mapped
    again, tensors are shared for workers, and their exports are still aliases on arrival.
    """

    def __init__(self, reducers: Reducers) -> None:
        self._reducers = reducers
        self._regions: list[Region] = []
        self._storages: set[Storage] = set()  # one made while pickling must last until the start
        self._exports_moved = False
        self._stashes: list[_Stash] = []
        self._stashed: dict[tuple[Any, ...], tuple[object, int, int]] = {}

    def dump(self, obj: object) -> "Packed":
        """Only valid inside `Process.start`, where locks and queues allow being pickled."""
        with _passing_descriptors_once():
            file = self._pickle(obj)
            if self._exports_moved:  # they were not known as aliases, and went as copies
                file = self._pickle(obj)
        # Kept out of the start-up pipe, where writing blocks for good if the process dies first.
        stashes = [*self._stashes, _Stash(np.frombuffer(file.getbuffer(), np.uint8))]
        return Packed([(stash.segment, stash.size) for stash in stashes])

    def _pickle(self, obj: object) -> io.BytesIO:
        file, self._regions, self._exports_moved = io.BytesIO(), shared_regions(), False
        try:
            with_reducers(_Pickler, self._reducers)(file, self).dump(obj)
        finally:
            self._regions = []
        return file

    def reduce_storage(self, storage: Storage) -> Reduced:
        self._storages.add(storage)
        self._exports_moved |= storage.share_for_workers()
        return storage.reduce_as_is()

    def reduce_array(self, array: np.ndarray) -> Reduced | None:
        if array.dtype.hasobject or not array.size:
            return None
        return self._reduce_alias(array) or _reduce_memmap(array) or self._reduce_large(array)

    def _reduce_alias(self, array: np.ndarray) -> Reduced | None:
        if array.flags.owndata:
            return None
        address = address_of(array)
        if not (after := bisect.bisect(self._regions, address, key=lambda region: region.address)):
            return None
        region = self._regions[after - 1]
        if (offset := address - region.address) >= region.size:
            return None
        return _alias, (region, array.shape, array.dtype, offset, array.strides)

    def _reduce_large(self, array: np.ndarray) -> Reduced | None:
        if array.nbytes < _LARGE:
            return None
        footprint = Footprint(array)
        dense = footprint.size <= array.nbytes  # any order of axes, or windows that overlap
        key = (footprint.address, footprint.size, dense or (array.shape, array.strides))
        if key not in self._stashed:
            data = footprint if dense else Footprint(np.ascontiguousarray(array))
            self._stashed[key] = (array, *self._stash(data.bytes()))  # the array pins its address
        _, number, offset = self._stashed[key]
        layout = (offset + footprint.first, array.strides) if dense else (offset,)
        return np.ndarray, (array.shape, array.dtype, _StashRef(number), *layout)

    def _stash(self, data: Bytes) -> tuple[int, int]:
        if self._stashes:
            with contextlib.suppress(OSError):  # /dev/shm is full: go on in a new segment
                return len(self._stashes) - 1, self._stashes[-1].add(data)
        self._stashes.append(_Stash(data))
        return len(self._stashes) - 1, 0


@contextlib.contextmanager
def _passing_descriptors_once() -> Iterator[None]:
    """A process cannot be spawned if it is given one descriptor twice, as a second pickle would."""
    if (popen := get_spawning_popen()) is None:
        yield
        return
    vars(popen)["duplicate_for_child"] = functools.cache(popen.duplicate_for_child)
    try:
        yield
    finally:
        del vars(popen)["duplicate_for_child"]


class _StashRef(int):
    def __reduce__(self) -> Reduced:
        return _stash_memory, (int(self),)


def _stash_memory(number: int) -> Bytes:
    raise pickle.UnpicklingError("a parcel must be opened with Packed.load")


class Packed(NamedTuple):
    """The segments that hold a parcel's arrays, and last its pickle."""

    segments: list[tuple[Segment, int]]

    def load(self) -> Any:
        *stashes, data = (part.map(size, shared=False).bytes() for part, size in self.segments)
        self.segments.clear()

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                found = super().find_class(module, name)
                return stashes.__getitem__ if found is _stash_memory else found

        return Unpickler(io.BytesIO(data.data)).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles by name what the new process can import, and by value what it cannot."""

    def __init__(self, file: io.BytesIO, parcel: Parcel) -> None:
        super().__init__(file, 5)
        self._parcel = parcel

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray or type(obj) is np.memmap:
            return self._parcel.reduce_array(obj) or NotImplemented
        if type(obj) is Storage:
            return self._parcel.reduce_storage(obj)
        if isinstance(obj, type | types.FunctionType) and _in_script(obj):
            return NotImplemented
        return super().reducer_override(obj)


def _in_script(obj: Any) -> bool:
    """Whether importing the main script again defines `obj`. A notebook cannot be imported."""
    main = sys.modules["__main__"]
    if obj.__module__ not in ("__main__", "__mp_main__"):
        return False
    path = obj.__qualname__.split(".")
    found: object = main
    for name in path:
        found = getattr(found, name, None)
    return found is obj and path[0] in _names_on_import(main)


@functools.cache
def _names_on_import(main: types.ModuleType) -> set[str]:
    """The names that a script binds outside its `if __name__ == "__main__":` block."""
    if (spec := getattr(main, "__spec__", None)) and spec.name.endswith("__main__"):
        return set()  # multiprocessing does not run a package's __main__.py again
    try:
        script = ast.parse(inspect.getsource(main))
    except (OSError, TypeError):
        return set()
    guards = [s for s in script.body if isinstance(s, ast.If) and "__name__" in ast.unparse(s.test)]
    nodes = [node for s in script.body if s not in guards for node in ast.walk(s)]
    assigned = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return assigned | {n.name for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef)}


def _alias(region: Region, shape: Any, dtype: Any, offset: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, region.bytes(), offset, strides)


def _reduce_memmap(array: np.ndarray) -> Reduced | None:
    root = root_of(array)
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)) or root.mode == "c":
        return None
    if (path := system.mapped_file(root)) is None:
        return None
    file = (path, "r" if root.mode == "r" else "r+", root.offset, root.nbytes)
    layout = (array.shape, array.dtype, address_of(array) - address_of(root), array.strides)
    return _map_again, (_FileRef(file), type(array), layout)


class _FileRef(tuple[Any, ...]):
    def __reduce__(self) -> Reduced:
        return _open_map, tuple(self)


@functools.cache
def _open_map(path: str, mode: Any, offset: int, size: int) -> np.ndarray:
    """Cached, so that many views of one file cost one descriptor."""
    return np.memmap(path, np.uint8, mode, offset, size)


def _map_again(file: np.ndarray, cls: type[np.ndarray], layout: tuple[Any, ...]) -> Any:
    shape, dtype, offset, strides = layout
    array = np.ndarray.__new__(cls, shape, dtype, file, offset, strides)
    if cls is np.memmap:
        array.__array_finalize__(file)  # brings the file name, mode and flush() along
    return array
