"""Shared memory for a worker's messages of middling size, which would clog its socket."""

from shm.segment import Segment
from shm.system import PAGE

SIZE = 512 << 10


class Ring:
    """One process puts messages in, and then tells the other their sizes, in order."""

    def __init__(self, segment: Segment, memory: memoryview, taken: memoryview) -> None:
        """It lies behind the segment's first page. `taken[0]` shows how far the reader has got."""
        self._segment, self._memory, self._taken = segment, memory, taken
        self._position = self._backed = 0

    def _start_of(self, size: int) -> int:
        """A message never wraps around."""
        room = SIZE - self._position % SIZE
        return self._position + (room if size > room else 0)

    def put(self, data: bytes) -> bool:
        """False if there is no room."""
        end = (start := self._start_of(len(data))) + len(data)
        if end - self._taken[0] > SIZE or len(data) > SIZE // 2:
            return False
        if (stop := (place := start % SIZE) + len(data)) <= self._backed:
            self._memory[place:stop] = data
        else:
            try:
                self._segment.write(PAGE + place, memoryview(data))
            except OSError:  # /dev/shm is full
                return False
            self._backed = stop
        self._position = end
        return True

    def take(self, size: int) -> memoryview:
        """The next message. It is valid until `free`."""
        place = (start := self._start_of(size)) % SIZE
        self._position = start + size
        return self._memory[place : place + size]

    def free(self) -> None:
        self._taken[0] = self._position
