"""torch's generators, behind the interface of the others."""

import base64
import sys

import torch

from dataloader.seeding.generators import Rng, narrow_seed, to_text
from dataloader.seeding.seeds import derive


def draw(generator: torch.Generator | None = None) -> int:
    """A seed, drawn as torch's loader and samplers draw theirs."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


class TorchRng(Rng):
    def __init__(self, core: torch.Generator) -> None:
        super().__init__(core)
        self.on_cpu = core.device.type == "cpu"

    def reseed(self, key: int, step: int) -> None:
        torch.Generator.manual_seed(self.core, key >> 32 << 32 | narrow_seed(key, step))

    def get_state(self) -> bytes:
        return bytes(torch.Generator.get_state(self.core).numpy())

    def set_state(self, state: bytes) -> None:
        torch.Generator.set_state(self.core, torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def export(self) -> str:
        return to_text(self.get_state())

    def restore(self, exported: str) -> None:
        self.set_state(base64.b64decode(exported))

    def draw(self) -> int:
        return draw(self.core)

    def raw(self, words: int) -> bytes:
        output = torch.empty(words, dtype=torch.int32, device="cpu").random_(generator=self.core)
        return output.numpy().tobytes()  # type: ignore[no-any-return]

    def flip_spare_bit(self) -> None:
        state = bytearray(self.get_state())
        state[24] ^= 1  # in the first word, after the seed and three counters
        self.set_state(bytes(state))


GENERATOR: type = torch.Generator
GLOBAL_GENERATOR: Rng = TorchRng(torch.default_generator)


def adapt(generator: object) -> Rng:
    return TorchRng(generator)


def set_initial_seed(seed: int) -> None:
    """Set what `torch.initial_seed()` returns, which hooks build on, and not the numbers."""
    GLOBAL_GENERATOR.set_state(seed.to_bytes(8, sys.byteorder) + GLOBAL_GENERATOR.get_state()[8:])


def seed_accelerators(key: int, step: int) -> None:
    """If CUDA has not started yet, torch keeps the seed until it does."""
    limit, sys.tracebacklimit = vars(sys).get("tracebacklimit"), 0  # it formats the stack: 2 ms
    try:
        torch.cuda.manual_seed_all(derive(key, step))
    finally:
        sys.tracebacklimit = limit  # type: ignore[assignment, unused-ignore]


def accelerators_run() -> bool:
    return bool(torch.cuda.is_initialized())
