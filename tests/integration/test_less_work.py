"""The cache, the chunks and the buckets with torch, HDF5, Zarr and OpenCV."""

import itertools
import json

import h5py
import numpy as np
import pytest
import torch
import zarr
from PIL import Image
from torch.utils import data
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import dataloader
from dataloader.torch import (
    BucketBatchSampler,
    CachedDataset,
    ChunkedDataset,
    DataLoader,
    DistributedSampler,
    random_split,
)
from tests.dataloader.test_bottleneck import profile
from tests.dataloader.test_chunked import ids_of, reads, table
from tests.helpers import Indexed, assert_same, run_python, write_script
from tests.resuming import check_resuming

FEATURES = np.stack([np.arange(3000), -np.arange(3000)], axis=1).astype(np.float32)
TEXTS = [f"text {n}" for n in range(3000)]


@pytest.fixture(params=["hdf5", "zarr"])
def arrays(request, tmp_path):
    if request.param == "zarr":
        group = zarr.open_group(tmp_path / "table.zarr", mode="w")
        group.create_array("texts", shape=3000, dtype=str)[:] = TEXTS
        group.create_array("ids", data=np.arange(3000))
        yield group.create_array("x", data=FEATURES, chunks=(100, 2)), group["ids"], group["texts"]
        zarr.core.sync.cleanup_resources()
        zarr.core.sync.reset_resources_after_fork()
        return
    with h5py.File(tmp_path / "table.h5", "w") as file:
        file.create_dataset("x", data=FEATURES, chunks=(100, 2), compression="gzip")
        file["ids"], file["texts"] = np.arange(3000), TEXTS
        yield file["x"], file["ids"], file["texts"].asstr()[:]


def test_real_arrays_under_any_start_method(arrays, start_method):
    options = {"num_workers": 2, "multiprocessing_context": start_method}
    dataset = ChunkedDataset(*arrays, chunk_rows=100, window=4)
    batches = list(dataloader.DataLoader(dataset, 64, shuffle=True, **options))
    assert sorted(ids := ids_of(batches)) == list(range(3000))
    assert [text for *_, texts in batches for text in texts] == [TEXTS[n] for n in ids]
    assert len(ChunkedDataset(*arrays[:2]).edges) == 31


@pytest.mark.parametrize("shuffle", [False, True])
def test_torchs_splits_and_samplers_keep_to_whole_chunks(shuffle):
    train, valid = random_split(dataset := table(), [0.9, 0.1])
    found = ids_of(DataLoader(train, 16, shuffle=shuffle, num_workers=2))
    assert reads(dataset) == ({1}, 100)
    assert sorted(found + ids_of(DataLoader(valid, 16))) == list(range(1000))
    train, _ = data.random_split(dataset := table(), [0.9, 0.1])
    samplers = [DistributedSampler(train, 3, rank) for rank in range(3)]
    shares = [ids_of(DataLoader(train, 16, sampler=sampler)) for sampler in samplers]
    assert sorted(itertools.chain(*shares)) == sorted(train.indices)
    assert reads(dataset)[1] <= 102


@pytest.mark.parametrize("generator", [lambda: None, lambda: torch.Generator().manual_seed(1)])
def test_the_drop_in_resumes_in_chunks(generator):
    def make():
        return DataLoader(table(100), 16, shuffle=True, generator=generator())

    check_resuming(make, epochs=1, first_cut=1)


def test_the_drop_in_resumes_with_the_plain_loaders_sampler():
    check_resuming(
        lambda: DataLoader(range(20), 4, sampler=dataloader.RandomSampler(range(20))),
        epochs=1,
        first_cut=1,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transform", [None, list])
def test_tensors_beside_other_arrays(dtype, transform):
    tensor = torch.arange(200).view(100, 2).to(dtype)
    dataset = ChunkedDataset(tensor, np.arange(100), transform=transform, chunk_rows=7, window=3)
    for rows, ids in DataLoader(dataset, 16, shuffle=True, num_workers=2):
        assert_same(rows, tensor[ids])


def test_all_three_work_under_torchs_own_loader():
    assert sorted(ids_of(data.DataLoader(table(100), 8, shuffle=True))) == list(range(100))
    cached = CachedDataset(range(40))
    loader = data.DataLoader(cached, batch_sampler=BucketBatchSampler([2] * 40, 9), num_workers=2)
    first, second = (torch.cat(list(loader)).tolist() for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(40))
    assert cached.stats().hits == 40


AUGMENT = v2.Compose([v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), v2.ToImage()])


@pytest.mark.parametrize("decoded", [None, v2.ToImage()])
def test_an_image_folder_gives_the_same_batches_with_a_cache(tmp_path, decoded):
    for n in range(24):
        (tmp_path / str(n % 2)).mkdir(exist_ok=True)
        Image.effect_noise((80 + n, 60), 40).convert("RGB").save(tmp_path / f"{n % 2}/{n}.jpg")

    def epochs(dataset):
        torch.manual_seed(0)
        loader = DataLoader(dataset, 4, shuffle=True, num_workers=2)
        return [list(loader) for _ in range(3)]

    cached = CachedDataset(ImageFolder(tmp_path, decoded), AUGMENT)
    whole = v2.Compose([decoded or v2.Identity(), AUGMENT])
    assert_same(epochs(cached), epochs(ImageFolder(tmp_path, whole)))
    with pytest.raises(RuntimeError, match="draws random numbers from torch"):
        epochs(CachedDataset(ImageFolder(tmp_path, whole)))


@pytest.mark.parametrize("step", ["NoOp(p=1)", "RandomCrop(8, 8)", "HorizontalFlip(p=0.001)"])
def test_albumentations_is_cached_unless_it_is_random(tmp_path, step):
    script = f"""
        import albumentations as A, numpy as np, dataloader as dl
        class Photos(list):
            shrink = A.Compose([A.Resize(16, 16), A.{step}])
            def __getitem__(self, index):
                return self.shrink(image=np.eye(32, dtype=np.uint8) * index)["image"]
        loader = dl.DataLoader(dl.CachedDataset(Photos(range(64))), 8, num_workers=2)
        print(sum(map(len, [*loader, *loader])))
    """
    done = run_python(write_script(tmp_path, script), check=False, NO_ALBUMENTATIONS_UPDATE="1")
    assert done.stdout == "128\n" if "NoOp" in step else "draws random numbers" in done.stderr


def test_accelerate_may_not_split_the_buckets_again():
    from accelerate.data_loader import BatchSamplerShard

    buckets = BucketBatchSampler([1] * 40, 4, num_replicas=2, rank=0)
    with pytest.raises(ValueError, match="would split those again"):
        list(BatchSamplerShard(buckets, 2, 0, even_batches=False))


def test_tensors_come_back_as_they_were_and_without_their_whole_storage():
    whole = torch.rand(500, 4000)
    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(9, 9))
    sample = [whole[3], whole[:2].bfloat16().T, tv_tensors.Mask(whole[:2]), boxes]
    sample += [torch.eye(3).to_sparse(), torch.ones(3, requires_grad=True)]
    cached = CachedDataset(Indexed(1, lambda *_: sample))
    for _ in range(4):
        assert_same(found := cached[0], sample)
        assert (found[1].stride(), found[3].canvas_size) == (sample[1].stride(), (9, 9))
        found[0].add_(1), found[2].add_(1)
    assert cached.stats().bytes < 100_000


READERS = {
    "ChunkedDataset": [
        "h5py.File('table.h5', 'w').create_dataset('x', data=values, chunks=C, compression=1)",
        "zarr.create_array('table.zarr', data=values, chunks=C)",
    ],
    "CachedDataset": ["Pictures()"],
}


@pytest.mark.parametrize(
    ("rows", "suggestion"), [(rows, name) for name, kinds in READERS.items() for rows in kinds]
)
def test_the_profiler_names_the_class_that_helps(tmp_path, rows, suggestion):
    script = f"""
        import cv2, h5py, numpy as np, zarr, dataloader as dl
        values, C = np.random.random((9984, 256)).round(2), (256, 256)
        cv2.imwrite("picture.png", (values[:999] * 255).astype(np.uint8))
        class Pictures:
            def __getitem__(self, index):
                return cv2.imread("picture.png")[0]
        rows = {rows}
        if isinstance(rows, h5py.Dataset):
            rows.file.flush()
        loader = dl.DataLoader(rows, 8, sampler=np.random.permutation(9984)[:200], num_workers=1)
        list(loader), list(loader)
    """
    _, report = profile(tmp_path, script, cwd=tmp_path)
    assert report["loaders"][0]["suggestion"].startswith(suggestion), json.dumps(report)
