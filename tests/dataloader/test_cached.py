"""`CachedDataset`."""

import copy
import multiprocessing
import os
import pickle
import random
import signal
import threading

import numpy as np
import pytest
from PIL import Image

import shm
from dataloader import CachedDataset, DataLoader, Subset, WorkerRestartWarning, sample_rng
from shm.shared_file import SharedFile
from tests.helpers import Indexed, assert_same, eventually, flat
from tests.resuming import check_resuming


class Decoding:
    def __init__(self, length=200, size=2000):
        self.made, self.size = shm.zeros(length, dtype=int).share_memory_().numpy(), size

    def __len__(self):
        return len(self.made)

    def __getitem__(self, index):
        self.made[index] += 1
        return np.full(self.size, index, np.float64)


def augment(sample):
    sample[:3] += [random.random(), np.random.random(), sample_rng().random()]
    return sample


def epochs(dataset, count=3, **options):
    with DataLoader(dataset, 8, shuffle=True, seed=0, **options) as loader:
        return [list(loader) for _ in range(count)]


def uncached(dataset, transform=augment):
    return Indexed(len(dataset), lambda self, index: transform(self.inner[index]), inner=dataset)


@pytest.mark.parametrize("persistent", [False, True])
def test_each_sample_is_made_once_for_all_workers_and_epochs(start_method, persistent):
    cached = CachedDataset(dataset := Decoding(), augment)
    options = {"multiprocessing_context": start_method, "persistent_workers": persistent}
    assert_same(epochs(cached, 2, num_workers=2, **options), epochs(uncached(Decoding()), 2))
    assert min(dataset.made) == 1 and sum(dataset.made) <= 200 + 10  # and the spot checks
    stats = cached.stats()
    assert (stats.hits, stats.misses, stats.samples) == (200, 200, 200)
    assert 200 * 16_000 < stats.bytes < 200 * 16_400


@pytest.mark.parametrize(("max_bytes", "kept"), [(0, 0), (1.625e6, 100), (1 << 30, 200)])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}])
def test_batches_are_the_same_whatever_it_holds(max_bytes, kept, options):
    cached = CachedDataset(Decoding(), augment, max_bytes=max_bytes)
    assert_same(epochs(cached, **options), epochs(uncached(Decoding())))
    assert (cached.stats().samples, cached.stats().hits) == (kept, 2 * kept)


def palette_image():
    image = Image.fromarray(np.arange(64 * 80, dtype=np.uint8).reshape(64, 80), "P")
    image.putpalette(bytes(range(256)) * 3)
    return image


@pytest.mark.parametrize(
    "sample",
    [
        {"text": "a", "tags": {"x", "y", "z"}, "boxes": [(1, 2.5), None]},
        np.arange(24_000).reshape(20, 30, 40).transpose(2, 0, 1),
        np.arange(24_000)[::-2],
        np.frombuffer(bytes(5000), np.uint8),
        np.arange(1 << 20),
        (np.array(3), np.float32(1), np.array(["a", None], object), np.zeros((0, 3))),
        np.ma.masked_less(np.arange(2000), 5),
    ],
    ids=lambda sample: type(sample).__name__,
)
def test_samples_come_back_as_they_were(sample):
    cached = CachedDataset([sample])
    for _ in range(4):
        assert_same(found := cached[0], sample)
        if type(sample) is np.ndarray:
            assert found.flags.aligned
            assert np.argsort(found.strides).tolist() == np.argsort(np.abs(sample.strides)).tolist()
            found[...] = 7
            assert not (sample == 7).all()


def test_a_tensor_comes_back_as_a_tensor_of_its_own():
    cached = CachedDataset([shm.arange(2000)])
    for _ in range(4):
        found = cached[0]
        assert_same(found, shm.arange(2000))
        found += 1


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "I;16", "1"])
def test_images_stay_images_and_cannot_be_spoiled(mode):
    image = palette_image() if mode == "P" else palette_image().convert("L").convert(mode)
    cached, expected = CachedDataset([(image, 1)]), image.copy()
    for _ in range(4):
        found, _ = cached[0]
        assert type(found) is Image.Image and found == expected
        found.paste(1, (0, 0, 9, 9))


def test_an_image_with_several_frames_is_refused(tmp_path):
    frames = [Image.new("L", (4, 4), shade) for shade in (0, 99)]
    frames[0].save(tmp_path / "stack.tif", save_all=True, append_images=frames[1:])
    with (
        Image.open(tmp_path / "stack.tif") as image,
        pytest.raises(RuntimeError, match="one frame"),
    ):
        CachedDataset([image])[0]


def test_a_damaged_image_can_be_skipped(tmp_path):
    for name in "01":
        Image.effect_noise((64, 64), 50).save(tmp_path / name, "PNG")
    os.truncate(tmp_path / "0", 500)

    def read(_, index):
        with Image.open(tmp_path / str(index)) as image:
            return np.asarray(image)

    loader = DataLoader(CachedDataset(Indexed(2, read)), skip_errors=OSError)
    assert [len(list(loader)) for _ in range(2)] == [1, 1]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "read",
    [
        lambda self, index: index + random.random(),
        lambda self, index: -index if np.random.random() < 0.3 else index,
        lambda self, index: self.rng.random(),
        lambda self, index: sample_rng().random(),
        lambda self, index: np.random.default_rng().random(),
        lambda self, index: os.urandom(8),
    ],
)
def test_a_random_dataset_is_refused(read, workers):
    cached = CachedDataset(Indexed(64, read, rng=np.random.default_rng(0)))
    with pytest.raises(RuntimeError, match="to CachedDataset's transform"):
        epochs(cached, 2, num_workers=workers, skip_errors=Exception)


def look_up_in_lazy_split(self, index):
    if self.split is None:
        self.split = self.rng.permutation(100)
    return np.full(3, float(self.split[index]))


def seed_by_index(self, index):
    np.random.seed(index)
    return np.random.random(3)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("read", [look_up_in_lazy_split, seed_by_index])
def test_set_up_and_seeded_draws_are_no_noise(read, workers):
    def make():
        return Indexed(64, read, split=None, rng=np.random.default_rng(0))

    (idle := threading.Timer(60, print)).start()  # as a progress bar has
    found = epochs(CachedDataset(make(), augment), num_workers=workers)
    idle.cancel()
    assert_same(found, epochs(uncached(make()), num_workers=workers))


def test_set_up_that_the_trial_has_missed_leaves_no_wrong_samples():
    def read(self, index):
        return look_up_in_lazy_split(self, index)[0] if 10 < index < 20 else -1.0

    def make():
        return Indexed(64, read, split=None, rng=np.random.default_rng(0))

    cached, dataset = CachedDataset(make()), make()
    with DataLoader(cached, 8, num_workers=2) as loader:
        batches = iter(loader)
        next(batches)
        eventually(lambda: cached.stats().misses >= 24)  # and those batches are never looked at
    for _ in range(3):
        assert flat(DataLoader(cached, 8, num_workers=2)) == [dataset[n] for n in range(64)]
    assert cached.stats().samples == 64


def test_draws_of_other_threads_are_not_the_datasets():
    def read(_, index):
        (thread := threading.Thread(target=stop.wait, args=(0.0005,))).start()
        thread.join()
        return np.full(3, float(index))

    stop = threading.Event()
    cached = CachedDataset(Indexed(100, read), augment)
    assert len(epochs(cached, threads_per_worker=4)) == 3 and cached.stats().hits == 200


class Curriculum(Indexed):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_samples_that_change_with_the_epoch_are_never_delivered_stale(options):
    cached = CachedDataset(Curriculum(40, lambda self, index: index + 100 * (self.epoch > 1)))
    with DataLoader(cached, 4, **options) as loader:
        for epoch in range(2):
            loader.set_epoch(epoch)
            assert flat(loader) == list(range(40))
        loader.set_epoch(2)
        batches = iter(loader)
        for _ in range(10):
            with pytest.raises(RuntimeError, match="differs from the one that was cached"):
                next(batches)


@pytest.mark.processes
@pytest.mark.forks
@pytest.mark.parametrize("step", ["write", "unlock"])
def test_a_worker_that_is_killed_while_it_writes_costs_nothing(step, tmp_path, monkeypatch):
    cached = CachedDataset(Decoding(), augment)
    file = cached._store._file
    original = getattr(file, step)

    def die_once(*arguments):
        if cached.stats().samples > 20 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        original(*arguments)

    monkeypatch.setattr(file, step, die_once)
    with pytest.warns(WorkerRestartWarning):
        assert_same(epochs(cached, num_workers=2), epochs(uncached(Decoding())))
    assert cached.stats().samples == 200


@pytest.mark.parametrize("workers", [0, 2])
def test_resuming_with_an_empty_cache(workers):
    def make():
        cached = CachedDataset(Decoding(20, 3), augment)
        return DataLoader(cached, 8, shuffle=True, seed=0, num_workers=workers)

    check_resuming(make, every=3 if workers else 1)


def test_four_workers_hold_one_copy():
    cached = CachedDataset(Decoding(64, 50_000))
    epochs(Subset(cached, range(64)), 2, num_workers=4)
    assert 64 * 400_000 < os.fstat(cached._store._file.fd).st_blocks * 512 < 66 * 400_000


def test_a_shallow_copy_shares_the_cache_and_any_other_starts_empty():
    cached = CachedDataset([np.ones(3)], max_bytes=1000)
    cached[0]
    assert copy.copy(cached).stats().samples == 1
    for other in (copy.deepcopy(cached), pickle.loads(pickle.dumps(cached))):
        assert (other.stats().samples, other.stats().max_bytes) == (0, 1000)
        assert_same(other[0], np.ones(3))


def test_the_default_budget_is_a_part_of_what_is_free(monkeypatch):
    free = [400 << 20]
    monkeypatch.setattr("shm.system.free_memory", lambda: free[0])
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    cached = CachedDataset(Decoding(12, 1 << 20))
    assert cached.stats().max_bytes == 100 << 20
    free[0] = 50 << 20  # something else has taken it since
    assert [sample[0] for sample in cached] == list(range(12))
    assert cached.stats().bytes <= 32 << 20


def test_a_lock_ends_with_its_process():
    file = SharedFile()
    (child := multiprocessing.get_context("fork").Process(target=file.lock, args=(3,))).start()
    child.join()
    child.close()
    assert file.lock(3, wait=False)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CachedDataset(iter([1])), "with __getitem__ and __len__"),
        (lambda: CachedDataset([1], max_bytes=-1), "max_bytes must be"),
        (lambda: CachedDataset([1], 1 << 30), "transform must be"),
        (lambda: CachedDataset([1])["key"], "one integer as index"),
        (lambda: CachedDataset([1])[1], "out of range"),
        (lambda: CachedDataset([threading.Lock()])[0], "sample 0 cannot be cached"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError, IndexError, RuntimeError), match=message):
        make()
