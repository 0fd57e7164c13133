import numpy as np
import torch
from PIL import Image
from recording import in_worker, show, show_global_generator
from timm.data import create_loader


class Pictures(torch.utils.data.Dataset):
    transform = None

    def __len__(self):
        return 22

    def __getitem__(self, index):
        pixels = np.random.default_rng(index).integers(256, size=(24, 24, 3), dtype=np.uint8)
        return in_worker((self.transform(Image.fromarray(pixels)), index))


torch.manual_seed(0)
for endless in (False, True):
    for prefetcher in (False, True):
        loader = create_loader(
            Pictures(),
            (3, 16, 16),
            batch_size=4,
            is_training=True,
            no_aug=True,
            num_workers=2,
            use_prefetcher=prefetcher,
            use_multi_epochs_loader=endless,
            device=torch.device("cpu"),
        )
        for _ in range(3):
            for images, labels in loader:
                show(images, labels)
            show_global_generator()
