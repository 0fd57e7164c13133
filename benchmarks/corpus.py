"""The user's side of the stream workload: shards of text, a tokeniser and a packer."""

from collections.abc import Iterable, Iterator

import numpy as np

SHUFFLE_BUFFER = 10_000


class Corpus:
    """`length` shards of text, a document to a line, to be packed into rows of `row` tokens."""

    def __init__(self, length: int, documents: int, longest: int, row: int) -> None:
        rng = np.random.default_rng(0)
        ends = np.cumsum(rng.integers(longest // 20, longest, documents))
        text = rng.integers(ord("a"), ord("z") + 1, ends[-1], np.uint8)
        text[ends[:-1]] = ord("\n")
        self.text = text.tobytes()
        self.shards = list(range(length))
        self.row = row

    def __len__(self) -> int:
        """The number of full rows in an epoch."""
        return len(self.shards) * (len(self.text) - self.text.count(b"\n")) // self.row

    def read(self, shard: int) -> list[bytes]:
        return self.text.split(b"\n")


class UnequalCorpus(Corpus):
    """Its shards have from 5% to all of the documents, as the sizes of real ones vary."""

    def __init__(self, length: int, documents: int, longest: int, row: int) -> None:
        super().__init__(length, documents, longest, row)
        shares = np.random.default_rng(0).permutation(np.geomspace(0.05, 1, length))
        self.counts = (shares * documents).astype(int).tolist()

    def read(self, shard: int) -> list[bytes]:
        return self.text.split(b"\n", self.counts[shard])[: self.counts[shard]]

    def size(self, shard: int) -> int:
        return self.counts[shard]


def tokenise(document: bytes) -> np.ndarray:
    return np.frombuffer(document, np.uint8).astype(np.int32)


def pack(sequences: Iterable[np.ndarray], length: int) -> Iterator[dict[str, np.ndarray]]:
    """Join and split sequences into rows, for the libraries that have no such step."""
    ramp = np.arange(length, dtype=np.int32)
    used = segment = 0
    for sequence in sequences:
        while len(sequence):
            if not used:
                tokens, segments, positions = np.zeros((3, length), np.int32)
                row = {"tokens": tokens, "segment_ids": segments, "positions": positions}
            taken = min(len(sequence), length - used)
            span = slice(used, used + taken)
            segment += 1
            tokens[span], segments[span], positions[span] = sequence[:taken], segment, ramp[:taken]
            sequence = sequence[taken:]
            used += taken
            if used == length:
                yield row
                used = segment = 0
    if used:
        yield row
