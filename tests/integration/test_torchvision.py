import numpy as np
import pytest
import torch
from PIL import Image, UnidentifiedImageError
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from dataloader.torch import DataLoader, default_collate
from tests.helpers import assert_same, flat
from tests.resuming import check_resuming

TO_FLOAT = v2.ToImage(), v2.ToDtype(torch.float32, scale=True)
FIXED = v2.Compose([*TO_FLOAT, v2.Resize((64, 64)), v2.Normalize([0.5] * 3, [0.25] * 3)])
RANDOM = v2.Compose([*TO_FLOAT, v2.RandomResizedCrop(64), v2.ColorJitter(0.5, 0.5)])


@pytest.fixture
def folder(tmp_path):
    """Every picture is the same, so that only a transform can make two samples differ."""
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(80, 96, 3), dtype="u1"))
    for label in "abc":
        (tmp_path / label).mkdir()
        for number in range(8):
            picture.save(tmp_path / label / f"{number}.jpg")
    return tmp_path


@pytest.mark.parametrize("transform", [FIXED, v2.ToImage(), v2.PILToTensor()], ids=type)
def test_batches_are_those_of_the_stock_loader(folder, transform, workers):
    def batches(kind):
        torch.manual_seed(0)
        return list(kind(ImageFolder(folder, transform), 5, shuffle=True, num_workers=workers))

    assert_same(batches(DataLoader), batches(torch.utils.data.DataLoader))


def test_no_augmentation_repeats(folder):
    loader = DataLoader(ImageFolder(folder, RANDOM), 4, num_workers=2)
    images = [image.numpy().tobytes() for _ in range(2) for batch, _ in loader for image in batch]
    assert len(set(images)) == 2 * 24


def test_a_seed_fixes_the_augmentations_with_any_workers(folder, start_method):
    def batches(**options):
        return list(DataLoader(ImageFolder(folder, RANDOM), 4, shuffle=True, seed=0, **options))

    assert_same(
        batches(num_workers=1, multiprocessing_context=start_method), batches(num_workers=2)
    )


def test_augmented_batches_resume_exactly(folder):
    dataset = ImageFolder(folder, RANDOM)
    check_resuming(lambda: DataLoader(dataset, 8, shuffle=True, num_workers=2, seed=0), epochs=2)


def test_mixup_in_the_collate_function(folder):
    mix = v2.MixUp(num_classes=3)

    def batches(workers):
        return list(
            DataLoader(
                ImageFolder(folder, FIXED),
                8,
                shuffle=True,
                num_workers=workers,
                collate_fn=lambda samples: mix(*default_collate(samples)),
                seed=0,
            )
        )

    mixed = batches(2)
    assert [labels.shape for _, labels in mixed] == [(8, 3)] * 3
    assert_same(mixed, batches(0))


def test_boxes_and_masks_keep_their_types_and_attributes():
    def sample(count):
        corners = torch.tensor([[0, 0, 9, 9]] * count)
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(200, 200))
        return {"boxes": boxes, "mask": tv_tensors.Mask(torch.full((200, 200), count))}

    samples = [sample(count) for count in (1, 2, 3, 4)]
    [batch] = DataLoader(samples, 4, num_workers=1, collate_fn=list)
    assert_same(batch, samples)
    assert [vars(one["boxes"]) for one in batch] == [vars(one["boxes"]) for one in samples]


def test_a_broken_file_is_named_or_skipped(folder):
    (folder / "b" / "3.jpg").write_bytes(b"not a picture")
    dataset = ImageFolder(folder, FIXED)
    with pytest.raises(UnidentifiedImageError, match=r"3\.jpg"):
        list(DataLoader(dataset, 4, num_workers=2))
    loader = DataLoader(dataset, 4, num_workers=2, skip_errors=OSError)
    assert flat(labels for _, labels in loader) == [0] * 8 + [1] * 7 + [2] * 8
