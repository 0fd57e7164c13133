"""Lightning: stop in mid-epoch, and resume with the very next batch."""

import tempfile

import lightning
import torch

from dataloader.torch import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.seen = []

    def training_step(self, batch):
        index, inputs, targets = batch
        self.seen += index.tolist()
        return torch.nn.functional.mse_loss(self.layer(inputs), targets)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(dataset, folder, checkpoint=None, **limits):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=3)
    trainer = lightning.Trainer(callbacks=saver, logger=False, enable_progress_bar=False, **limits)
    model = Regression()
    loader = DataLoader(dataset, batch_size=8, shuffle=True, num_workers=2, seed=0)
    trainer.fit(model, loader, ckpt_path=checkpoint)
    return model.seen


if __name__ == "__main__":
    inputs = torch.randn(64, 4)
    dataset = TensorDataset(torch.arange(64), inputs, inputs.sum(1, keepdim=True))
    with tempfile.TemporaryDirectory() as folder:
        before = fit(dataset, folder, max_steps=3, devices=1)
        after = fit(dataset, folder, f"{folder}/step=3.ckpt", max_epochs=1, devices=1)
    print(f"{len(before)} samples, then {len(after)}: {len({*before, *after})} different ones")
