"""`transformers.Trainer`, which prepares its loaders with Accelerate."""

import pytest
import torch
import transformers
from accelerate.utils import set_seed

import dataloader
from dataloader.pipes import IterableWrapper
from dataloader.torch import install, use_in_accelerate
from tests.integration.test_accelerate import fresh_accelerate  # noqa: F401


class Sentences:
    def __len__(self):
        return 48

    def __getitem__(self, index):
        if index == 47:
            raise OSError("unreadable")
        return {"input_ids": torch.tensor([index, 1, 2]), "labels": index % 2}


class Tagged(Sentences):
    def __getitem__(self, index):
        ours = dataloader.get_worker_info() is not None
        return {"input_ids": torch.tensor([index, ours, 2]), "labels": index % 2}


def train(folder, dataset, checkpoint=None, **arguments):
    """The first two tokens of each sentence that the model was trained on, and the trainer."""

    def record(model, args, kwargs):
        if model.training:
            seen.extend(kwargs["input_ids"][:, :2].tolist())

    seen = []
    set_seed(0)
    config = transformers.BertConfig(
        vocab_size=48,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
    )
    model = transformers.BertForSequenceClassification(config)
    model.register_forward_pre_hook(record, with_kwargs=True)
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=3,
        per_device_train_batch_size=4,
        dataloader_num_workers=2,
        save_steps=16,
        disable_tqdm=True,
        **arguments,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=dataset, eval_dataset=dataset)
    trainer.train(resume_from_checkpoint=checkpoint)
    return seen, trainer


@pytest.mark.parametrize("persistent", [False, True])
def test_the_trainer_loads_with_our_workers_in_the_stock_order(tmp_path, persistent):
    stock_seen, _ = train(tmp_path / "a", Tagged(), dataloader_persistent_workers=persistent)
    with use_in_accelerate():
        seen, trainer = train(tmp_path / "b", Tagged(), dataloader_persistent_workers=persistent)
        assert trainer.predict(Tagged()).label_ids.tolist() == [0, 1] * 24
    assert seen == [[index, True] for index, _ in stock_seen]
    assert not any(ours for _, ours in stock_seen)


def test_the_trainer_resumes_in_mid_epoch(tmp_path):
    with use_in_accelerate():
        whole, _ = train(tmp_path, Tagged())
        rest, _ = train(tmp_path, Tagged(), checkpoint=str(tmp_path / "checkpoint-16"))
    assert rest == whole[16 * 4 :]
    assert all(ours for _, ours in rest)


@pytest.mark.parametrize("enter", [use_in_accelerate, install])
def test_the_trainer_trains_and_resumes_on_a_pipe(tmp_path, enter):
    pipe = IterableWrapper(range(48)).repeat(2).shuffle(buffer_size=8).map(Tagged().__getitem__)
    with enter():
        whole, _ = train(tmp_path, pipe, max_steps=24)
        rest, _ = train(tmp_path, pipe, str(tmp_path / "checkpoint-16"), max_steps=24)
    assert sorted(whole) == sorted([[index, True] for index in range(48)] * 2)
    assert rest == whole[16 * 4 :]


def test_the_trainer_takes_our_options_from_the_call(tmp_path):
    with use_in_accelerate(skip_errors=OSError):
        seen, _ = train(tmp_path, Sentences())
    assert sorted(index for index, _ in seen) == sorted(list(range(47)) * 3)
