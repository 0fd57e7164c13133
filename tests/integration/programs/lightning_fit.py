"""As a program: two CPU processes fit, save a checkpoint in mid-epoch, and resume from it."""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from dataloader.pipes import IterableWrapper
from dataloader.torch import DataLoader
from tests.integration.programs.common import Noisy, report


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.steps = []

    def training_step(self, batch):
        seen = {name: column.tolist() for name, column in batch.items()}
        self.steps.append(seen | {"epoch": self.current_epoch})
        return self.layer(batch["noise"].float()[:, None]).square().mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def make_trainer(folder, save_every=None, **options):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=save_every, save_top_k=-1)
    return lightning.Trainer(
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(save_every),
        callbacks=[saver] if save_every else [],
        **{"max_epochs": 3} | options,
    )


def main(folder):
    for name, checkpoint in ("whole", None), ("resumed", f"{folder}/step=8.ckpt"):
        loader = DataLoader(
            Noisy(), 4, shuffle=True, num_workers=2, persistent_workers=True, seed=5, max_restarts=7
        )
        model = Recorder()
        trainer = make_trainer(folder, None if checkpoint else 8, devices=2, strategy="ddp")
        trainer.fit(model, loader, ckpt_path=checkpoint)
        used = trainer.train_dataloader
        rebuilt = {
            "new": used is not loader and type(used) is DataLoader,
            "sampler": type(used.sampler).__name__,
            "options": [used.seed, used.max_restarts, used.persistent_workers],
        }
        report(folder, name, {"steps": model.steps, "loader": rebuilt})
    shards = IterableWrapper([range(12), range(12, 16)])
    loader = DataLoader(shards.flat_map(iter).map(Noisy().__getitem__), 4, even_ranks=True)
    make_trainer(folder, devices=2, strategy="ddp", max_epochs=2).fit(model := Recorder(), loader)
    report(folder, "pipe", [step["index"][0] for step in model.steps])


if __name__ == "__main__":
    main(sys.argv[1])
