"""A region of shared memory that holds one window of chunks, each in a slot.

Whichever worker needs a chunk first reads it, and tags its slot last. A task locks the key of its
window, so a region passes to a later window only when no task can be reading from it.
"""

import enum
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from dataloader.data.chunks.arrays import RowType, copy_row, count_rows, split_rows
from dataloader.data.chunks.chunking import Chunking
from dataloader.data.freezing import freeze, thaw
from dataloader.data.orders import Indices
from dataloader.interrupts import raise_if_interrupt
from shm import system
from shm.shared_file import SharedFile

_KEYS = 1 << 36  # a region has a lock for each key, and then one for each slot
_PICKLE_ROOM = 1 << 32  # of a slot. Only what is written takes memory


class Stored(enum.IntEnum):
    """How a slot holds its chunk."""

    PLAIN = 1
    """As rows of the region's arrays."""
    PICKLED = 2
    """Row by row, since they are objects, or unlike those of the first part."""
    NOT = 3
    """Its rows have to be read one by one, which raises at the right sample if anything does."""


class WindowRegion:
    def __init__(self, file: SharedFile, number: int, chunking: Chunking) -> None:
        self._file, self._locks = file, 2 * _KEYS * number
        self._slots, self.slot_rows = chunking.window, int(chunking.sizes.max())
        parts = [split_rows(column.example) for column in chunking.parts[0].columns]
        plain = [] if None in parts else list(filter(None, parts))
        self._types: list[RowType] = [kind for _, kind, _ in plain]
        rows = self._slots * self.slot_rows
        sizes = [8 * (1 + self._slots), *(rows * kind.nbytes for kind in self._types)]
        self._starts = list(itertools.accumulate(map(system.round_up, sizes)))
        self._offset = number * (self._starts[-1] + self._slots * _PICKLE_ROOM)
        memory = file.view(self._offset, self._starts[-1])
        self.columns = [
            wrap(np.ndarray((rows, *kind.shape), kind.dtype, memory, start))
            for (_, kind, wrap), start in zip(plain, self._starts, strict=False)
        ]
        self._key = 0
        self.chunks: Indices = np.zeros(0, np.int64)
        self.places: dict[int, tuple[int, Stored]] = {}
        """The slot of each chunk."""
        self.is_plain = False

    def enter(self, key: int, chunks: bytes, read: Callable[[int], list[Any]]) -> bool:
        """Have all the chunks in place until the file is unlocked. False if it is too late."""
        file, locks = self._file, self._locks
        file.lock(locks + key, shared=True)
        if (current := file.read_numbers(self._offset, 1)[0]) < key:
            file.lock(locks, key)
            file.write_numbers(self._offset, key)
            file.unlock(locks, key)
        if current <= key != self._key:
            self._key, self.chunks = 0, np.frombuffer(chunks, np.int64)[: self._slots]
            stored = self._fill(key, read)
            self.places = dict(zip(self.chunks.tolist(), enumerate(stored), strict=True))
            self._key, self.is_plain = key, set(stored) == {Stored.PLAIN}
        return current <= key

    def _fill(self, key: int, read: Callable[[int], list[Any]]) -> list[Stored]:
        """First those that no other worker is reading, and then wait for the rest."""
        file, count = self._file, len(self.chunks)
        for wait in (False, True):
            tags = file.read_numbers(self._offset + 8, count)
            for slot in [slot for slot, tag in enumerate(tags) if tag >> 2 != key]:
                lock, place = self._locks + _KEYS + slot, self._offset + 8 * (1 + slot)
                if file.lock(lock, wait=wait):
                    if file.read_numbers(place, 1)[0] >> 2 != key:
                        file.write_numbers(place, key << 2 | self._load(slot, read))
                    file.unlock(lock, 1)
        return [Stored(tag & 3) for tag in file.read_numbers(self._offset + 8, count)]

    def _load(self, slot: int, read: Callable[[int], list[Any]]) -> Stored:
        try:
            columns = read(int(self.chunks[slot]))
            parts = list(map(split_rows, columns))
            if [part and part[1] for part in parts] != self._types:
                return self._pickle_rows(slot, columns)
            for (values, kind, _), start in zip(filter(None, parts), self._starts, strict=False):
                place = self._offset + start + slot * self.slot_rows * kind.nbytes
                self._file.write(place, np.ascontiguousarray(values).reshape(-1).view(np.uint8))
        except Exception as error:
            raise_if_interrupt(error)
            return Stored.NOT
        return Stored.PLAIN

    def _pickle_rows(self, slot: int, columns: list[Any]) -> Stored:
        count = count_rows(columns[0])
        rows = [freeze(tuple([one[n] for one in columns]), whole=True)[0] for n in range(count)]
        edges = list(itertools.accumulate(map(len, rows), initial=8 * (count + 1)))
        if edges[-1] > _PICKLE_ROOM:
            return Stored.NOT
        self._file.write_numbers(place := self._pickles_of(slot), *edges)
        self._file.write(place + edges[0], memoryview(b"".join(rows)))
        return Stored.PICKLED

    def _pickles_of(self, slot: int) -> int:
        return self._offset + self._starts[-1] + slot * _PICKLE_ROOM

    def row(self, chunk: int, number: int) -> tuple[Any, ...] | None:
        """A copy of a chunk's row, if it is here."""
        slot, stored = self.places.get(chunk, (0, Stored.NOT))
        if stored is Stored.PLAIN:
            return tuple([copy_row(one, slot * self.slot_rows + number) for one in self.columns])
        if stored is Stored.NOT:
            return None
        start, stop = self._file.read_numbers((place := self._pickles_of(slot)) + 8 * number, 2)
        row: tuple[Any, ...] = thaw([self._file.read(place + start, stop - start)])
        return row
