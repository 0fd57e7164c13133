"""Importing this module fills the slots that `dataloader.bridge` describes."""

import torch

from dataloader.collate.leaves import torch_collate
from dataloader.data.datasets import torch_data
from dataloader.data.freezing import torch_freezing
from dataloader.engine.delivery import torch_delivery
from dataloader.engine.evening import torch_ranks
from dataloader.inspection import digest, reach
from dataloader.seeding.generators import torch_generators
from dataloader.torch import collate, delivery, generators, ranks, samplers, tensors, workers
from dataloader.worker.messages import torch_worker

torch_generators.support = generators
torch_collate.support = collate
torch_data.support = samplers
torch_freezing.support = tensors
torch_worker.support = workers
torch_delivery.support = delivery
torch_ranks.support = ranks
digest.array_readers[torch.Tensor] = tensors.values_of
reach.sought_types.append(torch.Generator)
