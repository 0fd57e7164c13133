"""The bytes behind tensors, and how they move to shared memory."""

import weakref
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shm import forks
from shm.leases import Lease
from shm.pages import Packing, Pages, Region, map_copy_on_write, pages_of
from shm.segment import Bytes, address_of, root_of
from shm.system import PAGE

_OWN_PAGES = 64 << 10
# Kept apart because workers map the second kind copy-on-write, a page at a time.
_packed_for_user, _packed_for_workers = Packing(), Packing()
_moving = forks.Lock()
# So that a storage that arrives twice, or comes back, is one object.
_shared: weakref.WeakValueDictionary[tuple[object, int], "Storage"] = weakref.WeakValueDictionary()


class Storage:
    """A run of bytes that tensors view. `Storage(nbytes)` is zeroed.

    Until it is exported, only tensors know its address and they follow it anywhere. So it starts
    on the heap, and its first export moves it to pages whose address never changes.
    """

    __slots__ = ("__weakref__", "_borrowed", "_exported", "_for_workers", "_region", "memory")

    memory: Bytes
    """The bytes at their present place. Only what `export` returns follows a move."""

    def __init__(self, nbytes: int = 0) -> None:
        if nbytes < 0:
            raise ValueError(f"a storage cannot have {nbytes} bytes")
        if nbytes < _OWN_PAGES:
            self._hold(np.zeros(nbytes, np.uint8))
        else:
            self._settle(Pages(nbytes))

    @classmethod
    def wrap(cls, memory: Bytes, *, borrowed: bool) -> Self:
        """A storage on `memory`, which others still use if it is `borrowed`."""
        storage = cls.__new__(cls)
        storage._hold(memory, borrowed)
        return storage

    def _hold(self, memory: Bytes, borrowed: bool = False) -> None:
        self.memory = memory
        self._region: Region | None = None
        self._borrowed = borrowed
        self._exported = self._for_workers = False

    def _settle(self, region: Region) -> None:
        self._hold(region.bytes())
        self._region = region

    def nbytes(self) -> int:
        """The size in bytes."""
        return self.memory.size

    def data_ptr(self) -> int:
        """The address of the first byte. It stays valid while the storage lives."""
        return address_of(self.export())

    def is_shared(self) -> bool:
        """Whether the bytes are in shared memory."""
        return self._region is not None and self._region.segment is not None

    def export(self) -> Bytes:
        """The bytes, as an array that stays their alias and keeps them alive."""
        if self._region is None and not self._borrowed:
            with _moving:
                if isinstance(root_of(self.memory).base, Lease):
                    self._borrowed = True  # a batch: a move would cost the copy that it saved
                elif self._region is None:
                    pages = Pages(self.nbytes())
                    pages.bytes()[:] = self.memory
                    self._settle(pages)
        self._exported = True
        return self.memory

    def share_memory_(self) -> Self:
        """Move to shared memory, with every alias. If this raises, nothing has changed."""
        if self._borrowed:
            raise ValueError(
                "cannot share borrowed memory: its lender would be left behind. "
                "Copy it first, with shm.tensor(a).share_memory_()."
            )
        self._share(_packed_for_user)
        self._for_workers = False
        return self

    def _share(self, packing: Packing) -> None:
        with _moving:
            if self.is_shared():
                return
            if isinstance(self._region, Pages):
                self._region.share(self.memory)
            elif self.nbytes() < PAGE:
                self._settle(packing.add(self.memory))
            else:
                pages = Pages(self.nbytes())
                pages.share(self.memory)
                self._settle(pages)
            assert self._region is not None
            _shared[self._region.segment, self._region.offset] = self

    def can_cross(self) -> bool:
        """Whether another process can be given these very bytes, and not only a copy."""
        return not (self._borrowed or (self._region is not None and self._region.copy_on_write))

    def __copy__(self) -> Self:
        return self.wrap(self.memory.copy(), borrowed=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self.memory,)

    def reduce_for_process(self) -> tuple[Any, ...]:
        """Like `__reduce__`, but the receiving process shares the bytes where it can."""
        if not self.can_cross():
            return self.__reduce__()
        self._share(_packed_for_user)
        return _attach, (self._region, self._for_workers)

    def __repr__(self) -> str:
        return f"shm.Storage(nbytes={self.nbytes()}, shared={self.is_shared()})"

    @staticmethod
    def behind(array: NDArray[Any]) -> "Storage | None":
        """The shared storage that `array` was exported from, if that is still alive."""
        region: object = root_of(array).base
        return _shared.get((region.segment, region.offset)) if isinstance(region, Region) else None

    @staticmethod
    def share_with_workers(storages: Iterable["Storage"]) -> None:
        """Share those that can be, but unlike `share_memory_`, as subject to `isolate`."""
        for storage in storages:
            if storage.can_cross() and not storage.is_shared():
                storage._share(_packed_for_workers)
                storage._for_workers = True

    @staticmethod
    def isolate(storages: Iterable["Storage"]) -> None:
        """In a worker: keep later writes private, except to what the user shared."""
        regions = {s: s._region for s in storages if s._region and s.is_shared() and s.can_cross()}
        moved = {storage: region for storage, region in regions.items() if storage._for_workers}
        # The user may have shared a storage after it was packed among the others.
        small = [region for s, region in regions.items() if s not in moved and region.size < PAGE]
        if stay_shared := {page for region in small for page in pages_of(region)}:
            for storage, region in list(moved.items()):
                if region.size < PAGE and not stay_shared.isdisjoint(pages_of(region)):
                    del moved[storage]
                    if not storage._exported:  # else it has to stay with its aliases
                        storage._hold(storage.memory.copy())
        map_copy_on_write(moved.values())


def _load(memory: NDArray[Any]) -> Storage:
    return Storage.wrap(memory if memory.flags.writeable else memory.copy(), borrowed=False)


def _attach(region: Region, for_workers: bool) -> Storage:
    storage = _shared.get((region.segment, region.offset))
    if storage is None or not storage.can_cross():
        storage = _shared[region.segment, region.offset] = Storage()
        storage._settle(region)
        storage._for_workers = for_workers
    return storage


ForkingPickler.register(Storage, Storage.reduce_for_process)
