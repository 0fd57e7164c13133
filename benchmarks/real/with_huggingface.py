"""A tokenised Hugging Face dataset of long-tailed lengths, with transformers' padding collator."""

from pathlib import Path
from typing import Any

import datasets
import numpy as np
from tokenizers import Tokenizer, models
from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast
from transformers.trainer_pt_utils import LengthGroupedSampler

from benchmarks.real import CLASS, PEER, make_loader

BATCH = 32
LENGTHS = np.random.default_rng(0).lognormal(4.8, 0.9, 50_000).clip(4, 2048).astype(int)


def write(folder: Path) -> None:
    datasets.disable_progress_bars()
    tokens = np.random.default_rng(0).integers(1, 30_000, LENGTHS.sum(), np.int32)
    columns = {"input_ids": np.split(tokens, LENGTHS.cumsum()[:-1]), "label": LENGTHS % 2}
    datasets.Dataset.from_dict(columns).save_to_disk(folder / "texts")


def make(form: str, folder: Path) -> Any:
    vocabulary = Tokenizer(models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="[PAD]")
    pad = DataCollatorWithPadding(tokenizer)
    order: dict[str, Any] = {"batch_size": BATCH, "shuffle": True}
    if form == CLASS:
        from dataloader import BucketBatchSampler

        # A budget that gives batches of as many samples, on average.
        order = {"batch_sampler": BucketBatchSampler(LENGTHS, int(BATCH * LENGTHS.mean()))}
    elif form == PEER:
        order = {
            "batch_size": BATCH,
            "sampler": LengthGroupedSampler(BATCH, lengths=LENGTHS.tolist()),
        }
    return make_loader(form, datasets.load_from_disk(folder / "texts"), collate_fn=pad, **order)
