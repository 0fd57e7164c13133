import litdata
import torch
from litdata.streaming import Cache
from recording import in_worker, show

cache = Cache("data", chunk_size=20)
for index in range(240):
    cache[index] = index
cache.done()
cache.merge()

torch.manual_seed(0)
stream = litdata.StreamingDataset("data", shuffle=True, transform=in_worker)
batches = list(torch.utils.data.DataLoader(stream, 8, num_workers=2))
assert sorted(torch.cat(batches).tolist()) == list(range(240))
own = litdata.StreamingDataLoader(litdata.StreamingDataset("data"), batch_size=8, num_workers=2)
for batch in (*batches, *own):
    show(batch)
