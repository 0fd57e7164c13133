"""A shared page on which a worker shows what it is doing. It stays readable after a crash."""

import faulthandler
import os
import signal
import time

from dataloader.executors.processes import ring
from dataloader.executors.protocol import Activity
from shm.segment import Segment
from shm.system import PAGE

PASS, LOADED, STARTED, TASK, OFFSET = range(5)
"""Its cells. The parent writes the first: the number of the pass whose tasks are wanted."""
_TAKEN = 16  # in a cache line of its own
_STACK = PAGE + ring.SIZE

_DUMP_STACK = signal.SIGURG  # harmless to a worker that has no handler yet


class StatusPage:
    def __init__(self, segment: Segment | None = None) -> None:
        self.segment = segment or Segment.create(lambda segment: segment.commit(0, PAGE))
        memory = self.segment.map(_STACK).bytes().data
        self.cells = memory[:PAGE].cast("q")
        self.ring = ring.Ring(self.segment, memory[PAGE:], self.cells[_TAKEN:])
        if segment is None:
            self.cells[TASK] = self.cells[OFFSET] = -1

    def __reduce__(self) -> tuple[type["StatusPage"], tuple[Segment]]:
        return StatusPage, (self.segment,)

    def attend(self) -> None:
        """In the worker. The stack is written by C code, so a held GIL is no obstacle."""
        faulthandler.register(_DUMP_STACK, self.segment.fd, all_threads=True)
        self.cells[STARTED] = True

    def read(self) -> Activity:
        started, task, offset = self.cells[STARTED : OFFSET + 1].tolist()
        return Activity(bool(started), None if task < 0 else task, None if offset < 0 else offset)

    def stack(self, pid: int) -> str:
        """The worker's stack, which it writes behind the ring."""
        fd = self.segment.fd
        os.ftruncate(fd, _STACK)
        os.lseek(fd, _STACK, os.SEEK_SET)
        os.kill(pid, _DUMP_STACK)
        text = b""
        for _ in range(25):
            time.sleep(0.02)
            before, text = text, os.pread(fd, 1 << 16, _STACK)
            if text and text == before:
                break
        return text.decode(errors="replace").rstrip()
