import functools
import multiprocessing
import os
import types

import numpy as np
import psutil
import pytest

import dataloader as dl
import shm
from dataloader.executors.processes import child
from shm import system
from tests.helpers import eventually, flat, run_python, write_script


def shared_bytes(pid):
    """The pages of all the shared-memory objects that a process has open."""
    paths = [f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]
    return sum(os.stat(p).st_blocks * 512 for p in paths if "/dev/shm/#" in os.readlink(p))


class Sized:
    def __init__(self, sizes):
        self.sizes = sizes

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        return np.full(self.sizes[index], index, np.int32), os.getpid()


@pytest.mark.linux
def test_slices_of_thousands_of_kept_batches_stay_intact(tmp_path):
    script = """
        import resource, numpy as np, dataloader as dl
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        table = np.broadcast_to(np.arange(100, dtype="i4")[:, None], (100, 5000))
        loader = dl.DataLoader(table, 2, num_workers=2, multiprocessing_context="fork")
        kept = [batch[:, -3:] for _ in range(100) for batch in loader]
        assert loader.stats().shared_bytes > 5000 * 40_000
        assert (np.concatenate(kept) == np.tile(table[:, :3], (100, 1))).all()
        print(len(kept))
    """
    assert run_python(write_script(tmp_path, script)).stdout == "5000\n"


@pytest.mark.linux
def test_shared_memory_stays_flat_over_batches_of_random_sizes():
    sizes = np.random.default_rng(0).integers(10_000, 250_000, 1000)
    options = {"num_workers": 2, "prefetch_factor": 2, "persistent_workers": True}
    with dl.DataLoader(Sized(sizes), **options) as loader:
        usage, pids = [], set()
        for index, (values, pid) in enumerate(loader):
            assert values.shape == (1, sizes[index]) and values[0, -1] == index
            pids.add(pid.item())
            if index % 50 == 49:
                usage.append(sum(map(shared_bytes, pids)))
    assert 0 < max(usage) < 24 * 1_000_000  # of 520 MB that went through


def test_kept_labels_do_not_hold_their_images():
    dataset = dl.TensorDataset(np.zeros((64, 100_000), np.uint8), np.arange(64))
    loader = dl.DataLoader(dataset, 4, num_workers=2)
    labels = [labels for _, labels in loader]
    assert flat(labels) == list(range(64)) and loader.stats().shared_bytes == 0


@pytest.mark.linux
def test_idle_workers_give_their_pages_back(monkeypatch):
    monkeypatch.setattr(child, "TRIM_SECONDS", 0.05)
    options = {"persistent_workers": True, "multiprocessing_context": "fork"}
    with dl.DataLoader(Sized([250_000] * 20), num_workers=1, **options) as loader:
        kept = list(loader)
        pid = kept[0][1].item()
        assert shared_bytes(pid) > 20_000_000
        kept.clear()
        eventually(lambda: shared_bytes(pid) < 1_000_000)


def test_arrays_in_any_object_travel_in_blocks_and_a_kept_one_is_safe():
    previous = []

    def mix_in_previous(samples):
        previous.append(dl.default_collate(samples)[0])
        return types.SimpleNamespace(now=previous[-1], before=previous[-2:][0] + 0)

    loader = dl.DataLoader(Sized([50_000] * 30), num_workers=1, collate_fn=mix_in_previous)
    for index, batch in enumerate(loader):
        assert (batch.now == index).all() and (batch.before == max(index - 1, 0)).all()
        assert loader.stats().shared_bytes >= 400_000 and batch.now.ctypes.data % 64 == 0
        batch.now[:] = -1


def compare_alias(tensor, alias, worker):
    assert tensor.is_shared() and alias.tolist() == tensor.tolist() == [0, 1, 2]
    tensor += 10
    assert alias.tolist() == [10, 11, 12]
    alias -= 10


def test_a_tensor_and_its_array_in_the_hook_read_the_same_everywhere(start_method):
    t = shm.tensor([0, 1, 2])
    alias = t.numpy()
    hook = functools.partial(compare_alias, t, alias)
    options = {"worker_init_fn": hook, "multiprocessing_context": start_method}
    assert flat(dl.DataLoader([5], num_workers=1, **options)) == [5]
    assert t.is_shared() and alias.tolist() == t.tolist() == [0, 1, 2]


class InPlace:
    def __init__(self, size):
        self.moved, self.hooked, self.promoted = (shm.zeros(size) for _ in range(3))
        self.users = shm.zeros(size).share_memory_()
        self.array, self.borrowed = np.zeros(size), shm.from_numpy(np.zeros(size))

    def __len__(self):
        return 1

    def hook(self, worker):
        self.hooked += 1

    def __getitem__(self, index):
        for values in (self.moved, self.promoted, self.users, self.array, self.borrowed):
            values += 1
        return self.moved[0].item(), self.array[0]


@pytest.mark.parametrize("size", [1, 100_000])
def test_an_in_place_transform_cannot_spoil_the_dataset(start_method, size):
    d = InPlace(size)
    options = {"worker_init_fn": d.hook, "multiprocessing_context": start_method}
    loader = dl.DataLoader(d, None, num_workers=1, **options)
    assert list(loader) == [(1, 1)]
    d.promoted.share_memory_()
    assert list(loader) == [(1, 1)]
    last = [float(v[-1]) for v in (d.moved, d.array, d.borrowed, d.promoted, d.users, d.hooked)]
    assert last == [0, 0, 0, 1, 2, 2] and d.moved.is_shared() and not d.borrowed.is_shared()


def backing(array):
    """The file behind an array."""
    for region in psutil.Process().memory_maps(grouped=False):
        start, stop = (int(edge, 16) for edge in region.addr.split("-"))
        if start <= array.ctypes.data < stop:
            return region.path
    raise AssertionError


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_spawned_workers_map_one_copy_of_large_arrays_and_remap_files(tmp_path, method):
    values = np.arange(60_000.0).reshape(200, 300)
    np.save(tmp_path / "a.npy", values)
    mapped, edited = (np.load(tmp_path / "a.npy", mmap_mode=mode) for mode in "rc")
    edited[0, 0] = -1
    arrays = [values, values.T, values[::-3, 1::2], mapped[5:, ::2], np.asarray(mapped), edited]

    def inspect(_):
        return [(type(a), backing(a), np.array(a)) for a in arrays]

    options = {"collate_fn": inspect, "multiprocessing_context": method}
    first, second = dl.DataLoader(range(2), num_workers=2, **options)
    assert [path for _, path, _ in first] == [path for _, path, _ in second]
    assert [
        ("shm-dataloader-" if system.IS_PORTABLE else "/dev/shm/#") in path for _, path, _ in first
    ] == [1, 1, 1, 0, 0, 1]
    assert first[3][:2] == (np.memmap, str(tmp_path / "a.npy"))
    assert all(np.array_equal(got, sent) for (*_, got), sent in zip(first, arrays, strict=True))


def test_local_classes_closures_and_multiprocessing_objects_work(start_method):
    context = multiprocessing.get_context(start_method)
    counter, lock, queue = context.Value("i"), context.Lock(), context.Queue()
    paths, offset = shm.SharedList(["a", "b"]), shm.tensor(10)

    class Sample:
        def __init__(self, text):
            self.text = text

    class Local:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            with lock:
                counter.value += 1
            queue.put(index)
            return Sample(f"{paths[index]}{offset.item()}")

    options = {"collate_fn": lambda samples: samples[0], "multiprocessing_context": context}
    samples = list(dl.DataLoader(Local(), num_workers=2, **options))
    assert [(type(s), s.text) for s in samples] == [(Sample, "a10"), (Sample, "b10")]
    assert counter.value == 2 and {queue.get(), queue.get()} == {0, 1} and offset.is_shared()


@pytest.mark.parametrize("as_file", [True, False])
def test_classes_of_the_main_script_work_under_spawn(tmp_path, as_file):
    script = """
        import dataloader as dl
        scale = 1
        def hook(worker):
            global scale
            scale = 10
        class Scaled(list):
            def __getitem__(self, index):
                return index * scale
        if __name__ == "__main__":
            def guarded(samples):
                return sum(samples)
            options = dict(collate_fn=guarded, worker_init_fn=hook, multiprocessing_context="spawn")
            print(list(dl.DataLoader(Scaled("abc"), 2, num_workers=1, **options)))
    """
    path = write_script(tmp_path, script)
    assert run_python(*([path] if as_file else ["-c", path.read_text()])).stdout == "[10, 20]\n"


def test_a_crowd_of_tensors_moves_too():
    records = [{"id": n, "x": shm.tensor(n)} for n in range(51_000)]
    assert next(iter(dl.DataLoader(records, 2, num_workers=1)))["x"].tolist() == [0, 1]
    assert all(record["x"].is_shared() for record in records)


def test_workers_cannot_write_to_a_batch_or_an_export_that_is_their_dataset():
    (batch,) = dl.DataLoader(np.zeros((4, 10_000)), 4, num_workers=1)
    tensor = shm.zeros(4, 10)
    export = tensor.numpy()[1:]
    list(dl.DataLoader(tensor, num_workers=1))
    for data in (batch, export):
        list(dl.DataLoader(data, num_workers=1, collate_fn=lambda rows: rows[0].fill(1)))
        assert not data.any()


def test_batches_that_were_kept_through_a_fork_are_freed_when_dropped():
    loader = dl.DataLoader(np.zeros((10, 10_000)), num_workers=1)
    kept = list(loader)
    list(dl.DataLoader([0], num_workers=1))
    del kept[1:]
    assert 0 < loader.stats().shared_bytes < 100_000
