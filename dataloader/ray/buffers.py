"""Writable copies of what Ray's object store holds read-only."""

from collections import deque

from shm import arena
from shm.segment import Bytes, Footprint, finalize


def writable(data: Bytes) -> Bytes:
    copy = arena.empty(data.shape, data.dtype)
    copy[:] = data
    return copy


class Recycler:
    """Copies into the memory of dead batches, which unlike fresh memory needs no page faults."""

    def __init__(self, spare: int) -> None:
        self._free: deque[Bytes] = deque(maxlen=spare)

    def copy(self, data: Bytes) -> Bytes:
        for _ in range(len(self._free)):
            if data.size <= (memory := self._free.popleft()).size < 2 * data.size:
                memory[: data.size] = data
                break
            self._free.append(memory)
        else:
            memory = writable(data)
        lease = Footprint(memory)  # the base of every view
        finalize(lease, self._free.append, memory)
        return lease.bytes()
