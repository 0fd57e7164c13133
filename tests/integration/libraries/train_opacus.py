import torch
from opacus import PrivacyEngine
from recording import Rows, show, show_global_generator

torch.manual_seed(0)
model = torch.nn.Linear(3, 2)
model, optimizer, loader = PrivacyEngine().make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
    data_loader=torch.utils.data.DataLoader(Rows(), batch_size=1, num_workers=2),
    noise_multiplier=1,
    max_grad_norm=1,
)
sizes = set()
for _ in range(2):
    for inputs, labels in loader:
        show(inputs, labels)
        sizes.add(len(inputs))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels, reduction="sum").backward()
        optimizer.step()
assert 0 in sizes
show(*model.parameters())
show_global_generator()
