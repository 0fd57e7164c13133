"""The generators inside OpenCV and CUDA."""

import cv2
import numpy as np
import pytest
import torch

import dataloader as dl
from tests.helpers import Indexed, flat


def draw(*_):
    return cv2.randu(np.zeros(1), 0, 1).item()


@pytest.mark.parametrize("threads", [1, 2])
def test_opencv_differs_in_each_batch_and_epoch_and_follows_the_seed(threads):
    def run(workers):
        options = {"num_workers": workers, "threads_per_worker": threads, "seed": 0}
        loader = dl.DataLoader(Indexed(64, draw), 2, **options)
        return flat(loader) + flat(loader)

    values = run(2)
    assert len(set(values)) == 128 and values == run(3)
    assert abs(np.corrcoef(values[:-2:2], values[2::2])[0, 1]) < 0.4


def test_a_hook_that_seeds_opencv_keeps_it():
    def hook(_):
        cv2.setRNGSeed(5)

    loader = dl.DataLoader(Indexed(4, draw), num_workers=1, worker_init_fn=hook, seed=0)
    first = flat(loader)
    assert first == flat(loader) and len(set(first)) == 4


@pytest.mark.parametrize("running", [False, True])
def test_cuda_is_seeded_in_each_worker_and_for_each_batch_once_it_runs(monkeypatch, running):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: running)
    dataset = Indexed(8, lambda *_: seeds[-1])
    loader = dl.DataLoader(dataset, num_workers=2, multiprocessing_context="fork")
    assert len(set(flat(loader) + flat(loader))) == (16 if running else 4) and not seeds


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_numbers_differ_between_workers():
    dataset = Indexed(8, lambda *_: torch.rand((), device="cuda").item())
    assert (
        len(set(flat(dl.DataLoader(dataset, num_workers=2, multiprocessing_context="spawn")))) == 8
    )
