import torch
import transformers
from recording import Rows, show, show_global_generator


class Model(torch.nn.Linear):
    def forward(self, inputs, labels):
        show(inputs, labels)
        return {"loss": torch.nn.functional.cross_entropy(super().forward(inputs), labels)}


class Named(Rows):
    def __getitem__(self, index):
        return dict(zip(["inputs", "labels"], super().__getitem__(index), strict=True))


transformers.set_seed(0)
arguments = transformers.TrainingArguments(
    "run",
    use_cpu=True,
    num_train_epochs=2,
    per_device_train_batch_size=4,
    dataloader_num_workers=2,
    save_steps=13,
    disable_tqdm=True,
)
for checkpoint in (None, "run/checkpoint-13"):
    trainer = transformers.Trainer(Model(3, 2), arguments, train_dataset=Named())
    trainer.train(checkpoint)
    trainer.evaluate(Named())
    show_global_generator()
