"""transformers.Trainer makes its own loaders. After one call, they run on this engine."""

import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from dataloader.torch import use_in_accelerate


class Sentences:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index == 13:
            raise OSError("this file is damaged")
        return {"input_ids": torch.arange(8) + index % 2, "labels": index % 2}


if __name__ == "__main__":
    use_in_accelerate(skip_errors=OSError)
    config = BertConfig(
        vocab_size=16,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, num_train_epochs=1, dataloader_num_workers=2, use_cpu=True, disable_tqdm=True
        )
        trainer = Trainer(
            BertForSequenceClassification(config), arguments, train_dataset=Sentences()
        )
        trainer.train()
    print(f"trained for {trainer.state.global_step} steps, past a damaged sample")
