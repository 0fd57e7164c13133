"""Messages and descriptors over a socket pair. No thread and no lock stands in between."""

import array
import itertools
import os
import pickle
import socket
import struct
from collections import deque
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from dataloader.executors.processes.ring import Ring
from shm import system
from shm.weak import WeakList

BEGIN, TASKS, SEGMENT, RESULT = range(4)
"""The first field of each message. Messages are plain tuples, which pickle fastest."""

_LENGTH = struct.Struct("q")  # negative for a message that lies in the ring
_SHORT = 1024  # bytes
_ANCILLARY = socket.CMSG_SPACE(64 * 4)
# As plain ints: operations on the enums take longer than the system call.
_NO_SIGNAL, _DONT_WAIT = system.SEND_FLAGS, int(socket.MSG_DONTWAIT)
_CLOSE_ON_EXEC, _TRUNCATED = system.RECEIVE_FLAGS, int(socket.MSG_CTRUNC)


private: WeakList[socket.socket | Connection] = WeakList()
"""Ends that a forked child closes, because a second copy would hide their owner's death."""


def _close_private() -> None:
    for end in list(private):
        end.close()
    private.clear()


os.register_at_fork(after_in_child=_close_private)


class Channel:
    def __init__(self, end: socket.socket, ring: Ring) -> None:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
        end.set_inheritable(False)
        private.add(end)
        self.socket, self._ring = end, ring
        self.descriptors: deque[int] = deque()
        self._reads: list[tuple[int, list[tuple[int, int, bytes]], int, object]] = []
        self.unsent = bytearray()
        self._received = bytearray()
        self._scratch = np.empty(256 << 10, np.uint8).data  # only pages that are used cost a fault

    def send(self, message: object, descriptor: int | None = None) -> None:
        """Wait until all is sent. Only one side may do that, or both could wait for good."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        if len(data) > _SHORT and self._ring.put(data):
            frame = _LENGTH.pack(-len(data))
        else:
            frame = _LENGTH.pack(len(data)) + data
        if descriptor is not None:
            frame = frame[socket.send_fds(self.socket, [frame], [descriptor]) :]
        self.socket.sendall(frame, _NO_SIGNAL)

    def post(self, message: object) -> None:
        """Send what fits now. The rest stays in `unsent`, for `flush`."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.unsent += _LENGTH.pack(len(data)) + data
        self.flush()

    def flush(self) -> None:
        try:
            del self.unsent[: self.socket.send(self.unsent, _NO_SIGNAL | _DONT_WAIT)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.unsent.clear()  # `receive` reports it

    def receive(self, *, wait: bool) -> list[Any]:
        """The whole messages that one read completes. Raises EOFError when the peer is gone."""
        flags = _CLOSE_ON_EXEC if wait else _CLOSE_ON_EXEC | _DONT_WAIT
        try:
            # In one step of C, so that no interrupt can come before descriptors are noted down.
            arguments = [self._scratch], _ANCILLARY, flags
            self._reads.extend(itertools.starmap(self.socket.recvmsg_into, [arguments]))
        except BlockingIOError:
            return []
        except ConnectionError:
            raise EOFError from None
        size, extras, flags, _ = self._reads[0]
        if extras:
            self._note_descriptors()
        self._reads.clear()
        if not size:
            raise EOFError
        if flags & _TRUNCATED:
            raise OSError("out of descriptors for a worker's shared memory: raise `ulimit -n`")
        received, messages, start = self._received, [], 0
        received += self._scratch[:size]
        while (body := start + _LENGTH.size) <= len(received):
            if (size := _LENGTH.unpack_from(received, start)[0]) < 0:
                messages.append(pickle.loads(self._ring.take(-size)))
                self._ring.free()
                start = body
            elif body + size <= len(received):
                messages.append(pickle.loads(received[body : (start := body + size)]))
            else:
                break
        del received[:start]
        return messages

    def _note_descriptors(self) -> None:
        for _, extras, _, _ in self._reads:
            numbers = array.array("i", b"".join([data for *_, data in extras]))
            self.descriptors, self._reads = deque([*self.descriptors, *numbers]), []

    def close(self) -> None:
        self.socket.close()
        self._note_descriptors()
        while self.descriptors:
            os.close(self.descriptors.pop())
