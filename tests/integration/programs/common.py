import json
import os
from pathlib import Path

import numpy as np

import dataloader


class Noisy:
    """Each sample is its index, a random number, and whether one of our workers loaded it."""

    def __init__(self, length=48):
        self.length = length
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        ours = dataloader.get_worker_info() is not None
        return {"index": index, "noise": self.rng.random(), "ours": ours}


def report(folder, name, value):
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "0")
    Path(folder, f"{name}-{rank}.json").write_text(json.dumps(value))
