"""No worker's write reaches the parent's memory, unless the user shared it."""

import multiprocessing
import os

import numpy as np
import pytest

import dataloader as dl
import shm


class AddsOne:
    """Writes to each array that `arrays` holds, and returns the first value of each."""

    def __init__(self, arrays):
        self.arrays = arrays

    def __len__(self):
        return 1

    def __getitem__(self, index):
        arrays = [array for array in self.arrays if array is not None]
        for array in arrays:
            array += 1
        return [array[0].item() for array in arrays]


def write_in_a_worker(arrays, method, **options):
    options |= {"num_workers": 1, "multiprocessing_context": method}
    (seen,) = dl.DataLoader(AddsOne(arrays), None, **options)
    return seen


def in_a_haystack(*needles):
    """Probes of so long a list find nothing."""
    return [*[None] * 100, *needles, *[None] * 60_000]


def move_for_workers(tensors):
    next(iter(dl.DataLoader(tensors, num_workers=1)))
    assert all(tensor.is_shared() for tensor in tensors)


@pytest.mark.parametrize("persistent", [False, True])
def test_hundreds_of_kept_batches_stay_as_they_were(start_method, persistent):
    options = {"num_workers": 2, "persistent_workers": persistent}
    with dl.DataLoader(np.zeros((300, 5000)), None, **options) as loader:
        kept = list(loader)
        assert write_in_a_worker(kept, start_method) == [1] * 300
        assert not any(batch.any() for batch in [*kept, *loader])


def test_kept_batches_hold_no_descriptors():
    before = len(os.listdir("/proc/self/fd"))
    kept = [list(dl.DataLoader(np.zeros((1, 5000)), num_workers=1)) for _ in range(12)]
    assert len(os.listdir("/proc/self/fd")) < before + len(kept) // 2


def test_a_tensor_in_a_batch_of_a_local_class_does_not_arrive_shared():
    class Batch:
        def __init__(self, samples):
            self.values = shm.zeros(3)

    (batch,) = dl.DataLoader([0], num_workers=1, collate_fn=Batch)
    assert write_in_a_worker([batch.values], "fork") == [1] and batch.values[0] == 0


@pytest.mark.parametrize("size", [1, 100_000])
def test_exports_of_moved_tensors_stay_as_they_were(start_method, size):
    tensors = [shm.zeros(size) for _ in range(3)]
    early = [tensors[0].numpy(), np.asarray(tensors[1].numpy().data)]
    move_for_workers(tensors)
    exports = [*early, np.asarray(tensors[2])]
    del tensors[1:]  # the exports outlive them
    assert write_in_a_worker(in_a_haystack(*exports), start_method) == [1, 1, 1]
    assert not any(export.any() for export in exports)


def test_an_export_that_outlives_a_tensor_of_the_users_stays_shared(start_method):
    export = shm.zeros(3).share_memory_().numpy()
    assert write_in_a_worker(in_a_haystack(export), start_method) == [1] and export[0] == 1


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_tensor_that_no_search_finds_is_private_and_keeps_its_aliases(start_method, size):
    tensor, lone, users = shm.zeros(size), shm.zeros(size), shm.zeros(size).share_memory_()
    arrays = in_a_haystack(users, tensor.numpy(), tensor, tensor.numpy(), lone)
    for count in (1, 2):
        assert write_in_a_worker(arrays, start_method) == [count, 3, 3, 3, 1]
        assert tensor[0] == lone[0] == 0


def write_in_the_hook(worker):
    np.asarray(dl.get_worker_info().dataset.arrays[-1])[:] = 10


def test_the_hook_cannot_write_to_an_export_whose_tensor_was_never_given(start_method):
    tensor = shm.zeros(3)
    seen = write_in_a_worker([tensor.numpy()], start_method, worker_init_fn=write_in_the_hook)
    assert seen == [11] and tensor[0] == 0 and not tensor.is_shared()


def test_the_hook_writes_through_an_export_of_a_packed_tensor(start_method):
    crowd = [shm.zeros(1) for _ in range(1500)]
    assert write_in_a_worker(crowd, start_method, worker_init_fn=write_in_the_hook)[-1] == 11
    assert [tensor.item() for tensor in crowd[-2:]] == [0, 10]


@pytest.mark.parametrize("count", [6, 1500])
def test_neighbours_of_a_tensor_that_is_shared_later_stay_private(start_method, count):
    crowd = [shm.zeros(1) for _ in range(count)]
    move_for_workers(crowd)
    plain, shared, exported, both, sent, _ = crowd[-6:]
    exports = [exported.numpy(), both.numpy()]
    shared.share_memory_(), both.share_memory_()
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs:
        ours.send(sent)
        assert theirs.recv().storage() is sent.storage()
    assert write_in_a_worker([plain, shared, *exports, sent], start_method) == [1] * 5
    assert [tensor.item() for tensor in crowd[-6:]] == [0, 1, 0, 1, 1, 0]
    assert [export.item() for export in exports] == [0, 1]
