import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import shm
from shm import system


def test_aliases_are_coherent_both_ways_before_and_after_sharing():
    for share_first in (False, True):
        t0 = shm.tensor([[0, 1, 2], [3, 4, 5]])
        t1, t2 = t0[1], shm.from_dlpack(t0.numpy())
        if share_first:
            assert t0.share_memory_() is t0
        t2[1, 0] = 10
        t1[0] *= 2
        assert t0[1, 0].item() == t1[0].item() == t2[1, 0].item() == 20


@pytest.mark.parametrize("size", [1, 1000, 100_000])
def test_every_kind_of_alias_follows_into_shared_memory(size):
    t = shm.arange(size)
    view, array, address = t[::-1], np.asarray(t), t.data_ptr()
    aliases = [array[::1], memoryview(t.numpy()), np.from_dlpack(t)]
    assert not t.is_shared()
    t.share_memory_().share_memory_()
    t[0] = 7
    assert view.is_shared() and t.data_ptr() == address
    assert [view[-1].item()] + [alias[0] for alias in aliases] == [7] * 4


def test_a_failed_share_changes_nothing(monkeypatch):
    def refuse():
        raise OSError(24, "Too many open files")

    t = shm.ones(40 << 20, dtype=np.uint8)
    alias = t.numpy()
    with monkeypatch.context() as patch:
        patch.setattr(system, "open_shared_object", refuse)
        with pytest.raises(OSError, match="open files"):
            t.share_memory_()
    t[5] = 9
    assert not t.is_shared() and alias[5] == 9 and alias[6] == 1
    assert t.share_memory_().is_shared() and alias[5] == 9


def test_set_views_the_whole_storage_and_leaves_earlier_exports_alone():
    t, other = shm.tensor([[1, 2], [3, 4]]), shm.arange(6)
    old = t.numpy()
    assert t.set_(other.storage()) is t
    gc.collect()
    assert t.tolist() == [0, 1, 2, 3, 4, 5] and old.tolist() == [[1, 2], [3, 4]]
    assert t.set_(other.storage(), 1, (2, 2), (1, 2)).tolist() == [[1, 3], [2, 4]]
    assert t.set_(other.storage(), 5, (3,), (-2,)).tolist() == [5, 3, 1]


@pytest.mark.parametrize(
    "layout", [(7,), (-1,), (0, (7,)), (1, (2, 3)), (0, (2,), (6,)), (0, (2,), (-1,)), (0, (-1,))]
)
def test_a_view_outside_its_storage_is_refused(layout):
    t = shm.tensor([9])
    with pytest.raises(ValueError, match="do not fit a storage of 6 int64"):
        t.set_(shm.arange(6).storage(), *layout)
    with pytest.raises(ValueError, match="do not fit"):
        t.set_(shm.Storage(0), 0, (2,), (1,))
    assert t.tolist() == [9]


def test_bad_input_says_what_to_do():
    with pytest.raises(ValueError, match=r"ragged.*Pad them"):
        shm.tensor([[1], [2, 3]])
    for make in (shm.tensor, shm.from_numpy):
        with pytest.raises(TypeError, match=r"Python objects.*SharedList"):
            make(np.array([None, 1]))
    for borrowed in (shm.from_numpy(np.ones(3)), shm.frombuffer(bytearray(8))):
        with pytest.raises(ValueError, match=r"borrowed.*shm\.tensor\(a\)"):
            borrowed[:1].share_memory_()


def test_tensor_copies_and_from_numpy_borrows_and_keeps_the_lender():
    array = np.arange(12.0).reshape(3, 4)[::-1, ::2]
    copied, borrowed, lender = shm.tensor(array), shm.from_numpy(array), weakref.ref(array)
    array[0, 0] = -1
    del array
    assert copied[0, 0].item() == 8 and borrowed.tolist() == [[-1, 10], [4, 6], [0, 2]]
    assert lender() is not None
    del borrowed
    assert lender() is None
    with pytest.raises(ValueError, match="read-only"):
        shm.frombuffer(bytes(8))[0] = 1


def test_tensors_from_temporary_buffers_survive_collection():
    makers = shm.tensor, lambda buffer: shm.frombuffer(buffer, np.int64)
    tensors = [makers[n % 2](np.full(10_000, n).data) for n in range(100)]
    gc.collect()
    churn = [np.full(10_000, -1) for _ in range(200)]
    assert all((t.numpy() == n).all() for n, t in enumerate(tensors)) and churn


def test_numpy_does_the_maths():
    t = shm.tensor([[1, 2], [3, 4]], dtype=np.float32)
    alias = t.numpy()
    t += 1
    np.multiply(t, 2, out=t)
    assert alias.tolist() == [[4, 6], [8, 10]]
    assert isinstance(alias + t, shm.Tensor) and (t @ t.T)[0, 1].item() == 92
    assert np.sum(t) == 28 and np.concatenate([t, t]).shape == (4, 2)
    assert t[t > 6].tolist() == [8, 10] and t[[1]].storage() is not t.storage()
    assert [row.tolist() for row in t] == t.tolist() and len(t) == 2 and 8 in t
    assert repr(t[0]) == "shm.tensor([4., 6.], dtype=float32)" and f"{t[0, 0]:.1f}" == "4.0"


def test_views_share_the_storage():
    t = shm.arange(6, dtype=np.int32)
    views = t.view(2, 3), t.reshape(3, 2).T, t[1:], t[2], t.view("u1"), t[None, ..., ::2]
    assert all(view.storage() is t.storage() for view in views)
    with pytest.raises(ValueError, match="use reshape"):
        views[1].view(6)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_copies_and_pickles_are_by_value(protocol):
    t = shm.arange(10_000).share_memory_()
    data = pickle.dumps(t[:3], protocol)
    copies = [pickle.loads(data), copy.copy(t[:3]), copy.deepcopy(t[:3]), t[:3].clone()]
    t[0] = 5
    assert len(data) < 400
    assert all(c.tolist() == [0, 1, 2] and c.share_memory_()[0].item() == 0 for c in copies)


def test_shared_list_reads_like_a_list():
    items = ["a/b.jpg", {"boxes": [1, 2]}, None, "é" * 300]
    packed = shm.SharedList(iter(items))
    assert list(packed) == items == list(pickle.loads(pickle.dumps(packed)))
    assert packed[-1] == items[-1] and packed[np.int64(1) :: 2] == items[1::2]
    assert packed.index(None) == 2 and list(shm.SharedList([])) == []
    with pytest.raises(IndexError, match="index 4 is out of range"):
        packed[4]
    with pytest.raises(TypeError):
        packed[0] = "b"
    with pytest.raises(TypeError, match="Item 1 of the SharedList"):
        shm.SharedList([0, (n for n in items)])


def test_views_from_numpys_functions_follow_too():
    t = shm.arange(4)
    assert np.mean(t) == 1.5
    views = [np.split(t, 2)[0], np.broadcast_to(t, (2, 4))[1], np.ravel(t)]
    twin = copy.copy(t.storage())
    t.share_memory_()[0] = 9
    assert [view[0] for view in views] == [9, 9, 9] and not views[1].flags.writeable
    assert shm.arange(1).set_(twin).tolist() == [0, 1, 2, 3]
