"""Hugging Face datasets: an indexed one, and a shuffled stream that resumes in mid-epoch."""

from itertools import islice

import datasets

from dataloader import DataLoader


def stream_loader(table):
    stream = table.to_iterable_dataset(num_shards=32).shuffle(seed=0, buffer_size=20)
    return DataLoader(stream, batch_size=8, num_workers=2)


def ids(batches):
    return [row for batch in batches for row in batch["id"].tolist()]


if __name__ == "__main__":
    table = datasets.Dataset.from_dict({"id": range(160), "tokens": [[1, 2, 3]] * 160})
    table = table.with_format("numpy")
    batch = next(iter(DataLoader(table, batch_size=8, shuffle=True, num_workers=2)))
    print("indexed:", {name: column.shape for name, column in batch.items()})

    with stream_loader(table) as loader:
        loader.set_epoch(3)  # reaches the stream, in workers too
        before = ids(islice(loader, 5))
        state = loader.state_dict()
    with stream_loader(table) as loader:
        loader.load_state_dict(state)
        after = ids(loader)
    print(f"{len(before)} samples, then {len(after)}: {len({*before, *after})} different ones")
