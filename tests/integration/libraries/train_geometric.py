import torch
from recording import in_worker, show, show_global_generator
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader, NodeLoader
from torch_geometric.sampler import BaseSampler, SamplerOutput


def ring(size):
    nodes = torch.arange(size)
    return Data(x=nodes[:, None] * 1.0, edge_index=torch.stack([nodes, nodes.roll(-1)]))


class Rings(torch.utils.data.Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return in_worker(ring(index + 3))


class NextOnRing(BaseSampler):
    sample_from_edges = None

    def sample_from_nodes(self, index, **_):
        seeds, count = in_worker(index.node), len(index.node)
        return SamplerOutput(
            node=torch.cat([seeds, (seeds + 1) % 30]),
            row=torch.arange(count),
            col=torch.arange(count) + count,
            edge=seeds,
            metadata=(index.input_id, None),
        )


torch.manual_seed(0)
options = {"batch_size": 4, "shuffle": True, "num_workers": 2}
for loader in (
    DataLoader(Rings(), **options),
    NodeLoader(ring(30), NextOnRing(), filter_per_worker=True, **options),
    NodeLoader(ring(30), NextOnRing(), filter_per_worker=False, persistent_workers=True, **options),
):
    for _ in range(2):
        for batch in loader:
            assert isinstance(batch, Data)
            show(batch.x, batch.edge_index)
    show_global_generator()
