import os

import numpy as np
import pytest

from shm.arena import LARGE, Arena
from shm.leases import Ledger
from shm.pickling import BlockPickler, unpack
from shm.segment import address_of
from tests.helpers import assert_same


class Link:
    """A producer and a consumer in one process."""

    def __init__(self):
        self.arena, self.ledger = Arena(), Ledger()
        self.packer, self.segments = BlockPickler(self.arena, {}), []

    def send(self, make):
        for block in self.ledger.returns():
            self.arena.take_back(*block)
        self.packer.pickle(make())
        packet = self.packer.seal()
        while self.arena.opened:
            segment, size = self.arena.opened.pop(0)
            self.segments.append(segment)
            self.ledger.attach(segment.fd, size)
        return unpack(packet, self.ledger.lease)

    def backed(self):
        return sum(os.fstat(segment.fd).st_blocks * 512 for segment in self.segments)


@pytest.mark.parametrize("rows", [0, 2, 3000])
@pytest.mark.parametrize("dtype", ["f4", ">i8", "?", "U3", "M8[s]", "i2,f8", "O", "g", "q"])
def test_arrays_of_any_layout_arrive_equal_and_writable(rows, dtype):
    link, array = Link(), np.arange(rows * 60).reshape(rows, 20, 3).astype(dtype)
    frozen = array.copy()
    frozen.flags.writeable = False
    arrays = [array, array[::-1, ::2], array.transpose(2, 0, 1), frozen, array[:1, 0, 0]]
    arrived = link.send(lambda: arrays)
    assert_same(arrived, arrays)
    assert all(one.flags.writeable for one in arrived)


def test_a_block_is_reused_only_after_its_last_view():
    link = Link()
    first = link.send(lambda: np.full(LARGE, 1))
    address, views = address_of(first), [first[5:9], memoryview(first), np.from_dlpack(first)]
    del first
    while views:
        assert address_of(link.send(lambda: np.full(LARGE, 2))) != address
        assert views.pop()[0] == 1
    assert address_of(link.send(lambda: np.full(LARGE, 3))) == address


def test_a_block_that_the_producer_still_uses_is_copied():
    link = Link()
    kept = link.arena.allocate(LARGE)
    kept[:] = 1
    arrived = link.send(lambda: kept)
    kept[:] = 2
    assert (arrived == 1).all()


def test_a_block_that_a_forked_child_may_hold_is_not_recycled():
    link = Link()
    batch = link.send(lambda: np.full(LARGE, 1))
    address, (read_end, write_end) = address_of(batch), os.pipe()
    if not (pid := os.fork()):
        os.read(read_end, 1)
        os._exit(int(batch[0]))
    del batch
    assert address_of(link.send(lambda: np.full(LARGE, 2))) != address
    os.write(write_end, b"x")
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1
    assert address_of(link.send(lambda: np.full(LARGE, 3))) == address
    os.close(read_end), os.close(write_end)


@pytest.mark.linux
def test_idle_pages_are_given_back_and_kept_blocks_stay():
    link = Link()
    kept, *dropped = (link.send(lambda: np.full(1 << 20, 7, np.uint8)) for _ in range(8))
    dropped.clear()
    link.send(list)
    assert link.backed() == 8 << 20
    while link.arena.trim():
        pass
    assert link.backed() == 1 << 20
    link.ledger.close()
    assert (kept == 7).all()
    del kept
    assert link.backed() == 0


def test_a_long_pickle_travels_in_a_block_that_comes_back_at_once():
    link, words = Link(), [str(n) for n in range(50_000)]
    assert link.send(lambda: words) == words
    assert link.backed() > 0 and link.ledger.leased_bytes() == 0


def in_a_fork(check):
    if not (pid := os.fork()):
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize("closed", [False, True])
def test_leased_blocks_are_copy_on_write_in_children_and_grandchildren(closed):
    link = Link()
    first, dropped, last = (link.send(lambda: np.full(LARGE, 1)) for _ in range(3))
    first += 1
    del dropped
    if closed:
        link.ledger.close()

    def add_ten(value):
        first[:] += 10
        last[:] += 10
        return (first == value + 1).all() and (last == value).all()

    assert in_a_fork(lambda: add_ten(11) and in_a_fork(lambda: add_ten(21)) and add_ten(21))
    assert (first == 2).all() and (last == 1).all()


def test_blocks_that_a_child_may_hold_are_looked_at_again_only_when_it_ends(monkeypatch):
    link = Link()
    kept = [link.send(lambda: np.full(LARGE, 1)) for _ in range(50)]
    read_end, write_end = os.pipe()
    if not (pid := os.fork()):
        os._exit(len(os.read(read_end, 1)))
    kept.clear(), link.send(list)
    with monkeypatch.context() as patch:
        patch.delattr(type(link.ledger), "_pass_on")
        assert link.ledger.returns() == [] and link.ledger.leased_bytes() > 0
    os.write(write_end, b"x"), os.waitpid(pid, 0), os.close(read_end), os.close(write_end)
    assert link.ledger.leased_bytes() == 0
