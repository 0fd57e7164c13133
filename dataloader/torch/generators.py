"""torch's generators, behind the interface of the others."""

import base64
from typing import Any

import torch

from dataloader.seeding.generators import Handle, narrow_seed, to_text
from dataloader.seeding.seeds import derive


def draw(generator: Any = None) -> int:
    """A seed, drawn as torch's loader and samplers draw theirs."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


class TorchHandle(Handle):
    def __init__(self, core: Any) -> None:
        super().__init__(core)
        self.on_cpu = core.device.type == "cpu"

    def reseed(self, key: int, step: int) -> None:
        torch.Generator.manual_seed(self.core, key >> 32 << 32 | narrow_seed(key, step))

    def save(self) -> Any:
        return torch.Generator.get_state(self.core)

    def load(self, saved: Any) -> None:
        torch.Generator.set_state(self.core, saved)

    def export(self) -> Any:
        return to_text(self.save().numpy().data)

    def restore(self, exported: Any) -> None:
        self.load(torch.frombuffer(bytearray(base64.b64decode(exported)), dtype=torch.uint8))

    def draw(self) -> int:
        return draw(self.core)

    def position(self) -> object:
        return self.save().numpy().tobytes()

    def raw(self, words: int) -> bytes:
        output = torch.empty(words, dtype=torch.int32, device="cpu").random_(generator=self.core)
        return output.numpy().tobytes()  # type: ignore[no-any-return]

    def flip_spare_bit(self) -> None:
        state = self.save()
        state[24] ^= 1  # in the first word, after the seed and three counters
        self.load(state)


GLOBAL_GENERATOR = TorchHandle(torch.default_generator)


def set_initial_seed(seed: int) -> None:
    """Set what `torch.initial_seed()` returns, which hooks build on, and not the numbers."""
    state = GLOBAL_GENERATOR.save()
    state.numpy()[:8].view("u8")[0] = seed
    GLOBAL_GENERATOR.load(state)


def seed_accelerators(key: int, step: int) -> None:
    """If CUDA has not started yet, torch keeps the seed until it does."""
    torch.cuda.manual_seed_all(derive(key, step))


def accelerators_run() -> bool:
    return bool(torch.cuda.is_initialized())
