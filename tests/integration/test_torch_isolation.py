"""torch's views of batches and exports are as safe from workers as NumPy's."""

import numpy as np
import pytest
import torch

import dataloader.torch as ours
import shm
from tests.dataloader.test_isolation import in_a_haystack, move_for_workers, write_in_a_worker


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
