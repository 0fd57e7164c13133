"""Stop in mid-epoch, and go on in a new loader with another number of workers."""

import json

from dataloader import DataLoader, sample_rng


class Jittered:
    def __len__(self) -> int:
        return 12

    def __getitem__(self, index: int) -> float:
        return round(index + sample_rng().random() / 2, 2)


if __name__ == "__main__":
    loader = DataLoader(Jittered(), batch_size=3, shuffle=True, num_workers=2)
    batches = iter(loader)
    print("before:       ", next(batches).tolist())
    saved = json.dumps(loader.state_dict())
    print("uninterrupted:", [batch.tolist() for batch in batches])

    loader = DataLoader(Jittered(), batch_size=3, shuffle=True, num_workers=3)
    loader.load_state_dict(json.loads(saved))
    print("resumed:      ", [batch.tolist() for batch in loader])
