import torch
from ignite.engine import DeterministicEngine, Engine
from recording import Rows, show, show_global_generator

torch.manual_seed(0)
for kind in (Engine, DeterministicEngine):
    loader = torch.utils.data.DataLoader(Rows(), 6, shuffle=True, num_workers=2)
    kind(lambda _, batch: show(*batch)).run(loader, max_epochs=3, epoch_length=5)
    show_global_generator()
