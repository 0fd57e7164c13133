import collections
import dataclasses
import fractions
import types

import numpy as np
import pytest

import dataloader as dl
import shm
from dataloader.collate import leaves
from tests.helpers import assert_same

Pair = collections.namedtuple("Pair", "a b")


class Tagged(list):
    def __init__(self, items, tag):
        super().__init__(items)
        self.tag = tag


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    a: object


@pytest.mark.parametrize(
    "wrap",
    [
        lambda v: (v,),
        lambda v: Pair(v, v),
        lambda v: Tagged([v], "t"),
        lambda v: collections.deque([v]),
        lambda v: collections.OrderedDict(a=v),
        lambda v: collections.defaultdict(list, a=v),
        lambda v: collections.UserDict(a=v),
        lambda v: types.MappingProxyType({"a": v}),
        Frozen,
    ],
)
def test_containers_keep_their_type_and_samples_stay_as_they_were(wrap):
    samples = [wrap(1), wrap(2)]
    batch = dl.default_collate(samples)
    assert type(batch) is type(samples[0]) and repr(batch) == repr(wrap(np.array([1, 2])))
    assert getattr(batch, "tag", "t") == "t" and samples == [wrap(1), wrap(2)]
    assert dl.default_convert(wrap(1)) == wrap(1)


def test_a_range_becomes_a_list():
    assert_same(dl.default_collate([range(2), range(2)]), [np.array([0, 0]), np.array([1, 1])])
    assert dl.default_convert(range(2)) == [0, 1]


def load(samples, **options):
    return next(iter(dl.DataLoader(samples, len(samples), **options)))


@pytest.mark.parametrize("size", [1, 1000, 50_000])
def test_mixed_dtypes_promote_and_shapes_never_broadcast(size):
    samples = [np.ones(size, np.uint8), np.full(size, 0.5, np.float32), np.full(size, -300, "i2")]
    assert_same(load(samples), np.stack(samples))
    with pytest.raises(dl.CollateError, match="sample 1 has shape"):
        load([np.ones((2, size)), np.ones((1, size))])
    assert_same(load([1, 2.5, True]), np.array([1, 2.5, 1]))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("side", [2, 224])
def test_a_bad_batch_names_the_field_the_samples_and_their_shapes(workers, side):
    dataset = {n: {"id": n, "image": [np.zeros((c, side, side))]} for n, c in [(17, 3), (40, 1)]}
    with pytest.raises(ValueError) as caught:
        next(iter(dl.DataLoader(dataset, batch_sampler=[[17, 17, 40]], num_workers=workers)))
    assert str(caught.value).splitlines()[0] == (
        f"cannot stack field 'image'[0]: sample 17 has shape (3, {side}, {side}), "
        f"sample 40 has shape (1, {side}, {side})."
    )


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"a": 1}, {"a": 1, "b": 2}], r"keys \['a'\], sample 1 has keys \['a', 'b'\]"),
        ([{"a": 1}, {"b": 2}], "sample 1 has keys"),
        ([[1], [1, 2]], "length 1, sample 1 has length 2"),
        ([1.0, None], "a number, sample 1 has type NoneType"),
        ([1, "2"], "sample 1 has type str"),
        ([np.ones(2), None], "sample 1 has type NoneType"),
        ([{"when": object()}], "field 'when': there is no rule for builtins.object"),
    ],
)
def test_samples_that_do_not_match_raise(samples, message):
    with pytest.raises((dl.CollateError, TypeError), match=message):
        dl.default_collate(samples)


def test_masks_survive():
    batch = dl.default_collate([np.ma.array([1, 2], mask=[0, 1])] * 2)
    assert batch.mask.tolist() == [[False, True]] * 2


def total(values):
    return sum(values)


def test_a_registered_rule_holds_in_workers_and_on_fast_paths(start_method):
    options = {"num_workers": 1, "multiprocessing_context": start_method}
    dl.register_collate(fractions.Fraction, total)
    dl.register_collate(np.ndarray, len)
    try:
        assert load([[fractions.Fraction(1, 2)]] * 3, **options) == [fractions.Fraction(3, 2)]
        assert load(dl.TensorDataset(np.ones((3, 50_000))), **options) == (3,)
    finally:
        leaves.user_rules.clear()


def test_pad_collate_pads_and_gives_lengths(start_method):
    samples = [
        {"ids": [1, 2], "grid": np.ones((1, 2), "f4"), "y": 0, "name": "a"},
        {"ids": [], "grid": np.ones((2, 1), "f4"), "y": 1, "name": "b"},
    ]
    options = {"num_workers": 1, "multiprocessing_context": start_method}
    batch = load(samples, collate_fn=dl.pad_collate(-1), **options)
    grid = np.array([[[1, 1], [-1, -1]], [[1, -1], [1, -1]]], "f4")
    expected = {
        "ids": dl.Padded(np.array([[1, 2], [-1, -1]]), np.array([2, 0])),
        "grid": dl.Padded(grid, np.array([1, 2])),
        "y": np.array([0, 1]),
        "name": ["a", "b"],
    }
    assert_same(batch, expected)


def test_pad_collate_can_be_limited_to_fields():
    samples = [(shm.ones(1), np.zeros(2)), (shm.ones(2), np.zeros(2))]
    padded = dl.Padded(shm.tensor([[1.0, 0], [1, 1]]), np.array([1, 2]))
    assert_same(dl.pad_collate(fields=[0])(samples), (padded, np.zeros((2, 2))))


def test_unusual_containers_are_filled_and_never_written_through():
    class Attributes(dict):
        def __init__(self, **fields):
            super().__init__(fields)
            self.__dict__ = self

    class Wrapping(collections.UserList):
        __copy__ = None

    assert dl.default_collate([collections.Counter(a=5)] * 2)["a"].tolist() == [5, 5]
    assert dl.default_collate([Attributes(a=1), Attributes(a=2)]).a.tolist() == [1, 2]
    samples = [Wrapping([1]), Wrapping([2])]
    assert dl.default_collate(samples)[0].tolist() == [1, 2] and samples == [[1], [2]]


def test_pad_collate_takes_nested_lists_and_refuses_a_value_that_does_not_fit():
    boxes, counts = dl.pad_collate()([[[1, 2], [3, 4]], []])
    assert boxes.tolist() == [[[1, 2], [3, 4]], [[0, 0], [0, 0]]] and counts.tolist() == [2, 0]
    with pytest.raises(ValueError, match="field of bool with -100"):
        dl.pad_collate(-100)([np.ones(1, bool)])


@pytest.mark.parametrize("shape", [3, (3, 2)])
def test_a_batch_never_aliases_an_array_of_samples(shape):
    samples = np.zeros(shape)
    assert not np.shares_memory(dl.default_collate(samples), samples)
