"""Seeds derived by hashing, so that neighbouring inputs give unrelated streams."""

import hashlib
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence


def derive(*parts: object) -> int:
    """A 62-bit seed from plain values: ints, strings, None and tuples of them."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2


def epoch_step(epoch: int) -> int:
    """Xor this with a batch's count to number it within a run, however long the epochs are.

    Some generators use only 32 bits of a seed. Counts fill those from the bottom and epochs from
    the top, so that two batches never share them before a run has some 2**31 batches.
    """
    return epoch << 64 | int(f"{epoch & 0xFFFFFFFF:032b}"[::-1], 2)


class KeyedSequence(ISpawnableSeedSequence):
    """Stands in for `np.random.SeedSequence`, which takes several times as long to make."""

    def __init__(self, *entropy: Any) -> None:
        self.entropy = entropy
        self.n_children_spawned = 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        size = n_words * np.dtype(dtype).itemsize
        digest = hashlib.shake_128(repr(self.entropy).encode()).digest(size)
        return np.frombuffer(bytearray(digest), dtype)

    def spawn(self, n_children: int) -> list[Any]:
        first = self.n_children_spawned
        self.n_children_spawned += n_children
        return [KeyedSequence(self.entropy, n) for n in range(first, self.n_children_spawned)]


def keyed_rng(*key: Any) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(KeyedSequence(*key)))  # type: ignore[arg-type, unused-ignore]
