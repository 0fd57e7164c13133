import lightning
import torch
from recording import Rows, show


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def training_step(self, batch):
        show(*batch, torch.tensor([self.global_rank, self.global_step]))
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_save_checkpoint(self, checkpoint):
        assert not checkpoint["loops"]["fit_loop"]["state_dict"]


lightning.seed_everything(0, workers=True)
loader = torch.utils.data.DataLoader(Rows(), 4, True, num_workers=2, persistent_workers=True)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, max_epochs=2, logger=False, enable_progress_bar=False
)
trainer.fit(Model(), loader)
