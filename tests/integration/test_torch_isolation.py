"""torch's views of batches and exports are as safe from workers as NumPy's."""

import numpy as np
import pytest
import torch

import dataloader.torch as ours
import shm
from tests.dataloader.test_isolation import in_a_haystack, move_for_workers, write_in_a_worker
from tests.helpers import Indexed, flat


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_cannot_write_through_torch_views(start_method, persistent):
    moved, missed, users = shm.zeros(4), shm.zeros(4), torch.zeros(4).share_memory_()
    move_for_workers([moved])
    options = {"num_workers": 1, "persistent_workers": persistent}
    with ours.DataLoader(np.zeros((3, 5000)), None, **options) as loader:
        first, second, third = loader
        views = [first, second[5:], third.numpy(), torch.from_dlpack(moved)]
        aliases = [torch.from_numpy(missed.numpy()), missed]
        seen = write_in_a_worker(in_a_haystack(*views, *aliases, users), start_method)
    assert seen == [1, 1, 1, 1, 2, 2, 1]
    assert not any(view.any() for view in views) and missed[0] == 0 and users[0] == 1


def test_the_thread_count_that_the_hook_sets_lasts(start_method):
    dataset = Indexed(1, lambda *_: torch.get_num_threads())
    options = {
        "num_workers": 1,
        "persistent_workers": True,
        "multiprocessing_context": start_method,
    }
    for hook, count in ((None, 1), (lambda _: torch.set_num_threads(3), 3)):
        with ours.DataLoader(dataset, worker_init_fn=hook, **options) as loader:
            assert flat(loader) + flat(loader) == [count] * 2
