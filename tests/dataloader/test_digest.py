import threading
from pathlib import Path

import numpy as np
import pytest

import shm
from dataloader.inspection.digest import digest, digest_column
from dataloader.inspection.trail import Trail, describe_sequence
from tests.helpers import run_python


class Node:
    def __init__(self, value):
        self.value, self.parent = value, self


def variants(n):
    large = np.zeros(100_000)
    large[54_321] = n
    values = [n, n / 3, f"{n}", Path(f"a/{n}/b"), {f"{n}", "x", "y"}, Node(n), large, large[1::2]]
    values += [np.array([n], object), np.ma.array([1, 1], mask=[n, 0]), shm.tensor([n])]
    return values + [{"a": [[(value,)]]} for value in values]


def test_it_sees_any_change_and_is_the_same_in_another_process():
    ours = [digest(value) for n in (0, 1) for value in variants(n)]
    assert None not in ours and len(set(ours)) == len(ours)
    code = "from tests.dataloader.test_digest import *; print(list(map(digest, variants(0))))"
    assert run_python("-c", code).stdout == f"{ours[: len(ours) // 2]}\n"


def test_it_does_not_matter_which_equal_parts_are_one_object():
    part = [np.arange(3), "text"]
    assert digest([part, part]) == digest([part, [np.arange(3), "".join("text")]])


def test_what_cannot_be_read_is_unknown_and_never_equal():
    mark = Trail([("constant", threading.Lock())] * 2).mark()
    assert digest([threading.Lock()]) is None
    assert mark.agrees(mark) is None and not mark.is_identical(mark)


@pytest.mark.parametrize("wrap", [str, Path])
def test_shards_are_known_by_what_tells_them_apart(wrap):
    def describe(folder, languages):
        return describe_sequence([wrap(f"{folder}/lang={one}/part-0") for one in languages])

    assert describe("/data", "abc") == describe("/mnt/moved", "abc") != describe("/data", "cba")


@pytest.mark.parametrize(
    "make",
    [
        int,
        np.int16,
        lambda n: np.full(3, n),
        lambda n: np.full((4, 4), n)[:, ::2],
        lambda n: np.r_[np.zeros(9000), n, np.zeros(9000)],
        lambda n: np.arange(40_000) == n,
        lambda n: np.array([str(n)], object),
        lambda n: [n, None],
    ],
)
def test_a_columns_digest_sees_each_value_and_their_order(make):
    columns = [1, 2, 3], [1, 2, 3], [1, 4, 3], [3, 2, 1]
    first, same, *others = (digest_column(list(map(make, column))) for column in columns)
    assert first == same and len({first, None, *others}) == 4


def test_a_batchs_checksums_cover_fields_that_its_first_sample_lacks():
    def mark(number):
        (trail := Trail()).add_batch([{"a": 0}, {"a": 0, "id": number}])
        return trail.mark()

    assert mark(1).agrees(mark(1)) and mark(1).agrees(mark(2)) is False
