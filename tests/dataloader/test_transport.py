"""The ring, and the threads that go on into the next batch."""

import collections
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataloader import DataLoader, sample_rng
from dataloader.executors.processes import ring
from dataloader.executors.processes.status_page import StatusPage
from tests.helpers import Indexed, assert_same, flat


@given(st.lists(st.one_of(st.none(), st.integers(1, ring.SIZE)), max_size=60))
def test_a_ring_gives_back_what_it_has_taken(steps):
    reader = StatusPage()
    writer, waiting = StatusPage(reader.segment), collections.deque()
    for number, size in enumerate(steps):
        if size is None and waiting:
            expected = waiting.popleft()
            assert bytes(reader.ring.take(len(expected))) == expected
            reader.ring.free()
        elif size and writer.ring.put(message := bytes([number]) * size):
            waiting.append(message)
        else:
            assert not size or waiting or size > ring.SIZE // 2
    reader.segment.close()


def test_batches_of_all_sizes_keep_their_order():
    sizes = np.random.default_rng(0).integers(0, 18, 1500)
    dataset = Indexed(1500, lambda _, index: bytes([index % 256]) * 2 ** int(sizes[index]))
    assert list(DataLoader(dataset, None, num_workers=2)) == [dataset[n] for n in range(1500)]


@pytest.mark.forks
def test_threads_begin_the_next_batch_while_a_sample_still_waits():
    later_has_begun = threading.Event()

    def read(_, index):
        if index == 12:
            later_has_begun.set()
        return index if index != 8 or later_has_begun.wait(10) else -1

    loader = DataLoader(Indexed(40, read), 4, num_workers=1, threads_per_worker=4)
    assert flat(loader) == list(range(40))


def draw_or_fail(_, index):
    if index % 7 == 3:
        raise KeyError(index)
    return sample_rng().random()


def test_samples_that_are_begun_early_keep_their_numbers_and_their_errors():
    def load(**options):
        loader = DataLoader(Indexed(200, draw_or_fail), 4, seed=0, skip_errors=KeyError, **options)
        return [(batch, loader.stats().skipped) for batch in loader]

    assert_same(load(num_workers=2, threads_per_worker=3), load())
