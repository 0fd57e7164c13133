"""The bytes behind tensors, and how they move to shared memory."""

import os
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import numpy as np

from shm import forks
from shm.leases import Lease
from shm.pages import (
    Packing,
    Pages,
    Region,
    count_shared_regions,
    map_copy_on_write,
    shared_regions,
)
from shm.segment import Bytes, address_of, root_of
from shm.system import PAGE
from shm.weak import WeakValues

_OWN_PAGES = 64 << 10
_CROWD = 1024  # shared regions; until then, each storage that moves for workers gets its own pages
# Kept apart because workers map the second kind copy-on-write, a page at a time.
_packed_for_user, _packed_for_workers = Packing(), Packing()
_moving = forks.new_lock()
# So that a storage that arrives twice, or comes back, is one object.
_shared: WeakValues[tuple[object, int], "Storage"] = WeakValues()


class Storage:
    """A run of bytes that tensors view. `Storage(nbytes)` is zeroed.

    Until it is exported, only tensors know its address and they follow it anywhere. So it starts
    on the heap, and its first export moves it to pages whose address never changes.
    """

    __slots__ = ("__weakref__", "_borrowed", "_exported", "_region", "memory")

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
        self._exported = False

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

    def shares_writes(self) -> bool:
        """Whether the user has shared it. One that was moved for workers is theirs to copy."""
        return self.is_shared() and self._region is not None and self._region.mover is None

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
        elif self._region is not None and self._region.packed and self._region.mover == os.getpid():
            # The user may still share it, and once exported it could not leave its neighbours.
            self._move_for_workers(None)
        self._exported = True
        return self.memory

    def share_memory_(self) -> Self:
        """Move to shared memory, with every alias. If this raises, nothing has changed."""
        if self._borrowed:
            raise ValueError(
                "cannot share borrowed memory: its lender would be left behind. "
                "Copy it first, with shm.tensor(a).share_memory_()."
            )
        with _moving:
            region = self._region
            if region is None or region.segment is None:
                self._move(_packed_for_user)
            elif not region.packed:
                region.mover = None
            elif region.mover is not None and self.can_cross() and not self._exported:
                self._move(_packed_for_user)  # workers isolate its neighbours, and so its page
        return self

    def _move(self, packing: Packing | None) -> Region:
        """Move to shared memory: in place if it has pages of its own, else to a new address."""
        region = self._region
        if isinstance(region, Pages):
            if region.segment is None:
                region.share(self.memory)
        else:
            if region is not None:
                _shared.discard((region.segment, region.offset))
            if packing and self.nbytes() < PAGE:
                region = packing.add(self.memory)
            else:
                region = Pages(self.nbytes())
                region.share(self.memory)
            self._settle(region)
        _shared[region.segment, region.offset] = self
        return region

    def _move_for_workers(self, packing: Packing | None) -> None:
        with _moving:
            self._move(packing).mover = os.getpid()

    def share_for_workers(self) -> bool:
        """Share it if it can be, as subject to `isolate`. True if exports have moved with it."""
        with _moving:
            if self.is_shared() or not self.can_cross():
                return False
            self._move_for_workers(_packed_for_workers if count_shared_regions() > _CROWD else None)
            return self._exported

    def can_cross(self) -> bool:
        """Whether another process can be given these very bytes, and not only a copy."""
        return not (self._borrowed or (self._region is not None and self._region.copy_on_write))

    def __copy__(self) -> Self:
        return self.wrap(self.memory.copy(), borrowed=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self.memory,)

    def reduce_for_process(self) -> tuple[Any, ...]:
        """Like `__reduce__`, but the receiving process shares the bytes where it can."""
        if self.can_cross():
            self.share_memory_()
        return self.reduce_as_is()

    def reduce_as_is(self) -> tuple[Any, ...]:
        """For another process: these very bytes if they are shared, and otherwise a copy."""
        if self.is_shared() and self.can_cross():
            return _attach, (self._region,)
        return self.__reduce__()

    def __repr__(self) -> str:
        return f"shm.Storage(nbytes={self.nbytes()}, shared={self.is_shared()})"

    @staticmethod
    def share_with_workers(storages: Iterable["Storage"]) -> None:
        """Call `share_for_workers` on each."""
        for storage in storages:
            storage.share_for_workers()

    @staticmethod
    def isolate() -> None:
        """In a worker: keep later writes private, except to what the user shared."""
        map_copy_on_write(region for region in shared_regions() if region.mover is not None)


def _load(memory: np.ndarray) -> Storage:
    return Storage.wrap(memory if memory.flags.writeable else memory.copy(), borrowed=False)


def _attach(region: Region) -> Storage:
    storage = _shared.get((region.segment, region.offset))
    if storage is None or not storage.can_cross():
        storage = _shared[region.segment, region.offset] = Storage()
        storage._settle(region)
    return storage


ForkingPickler.register(Storage, Storage.reduce_for_process)
