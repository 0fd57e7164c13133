"""Packing sequences into rows. A row's address has an (address, start, stop) for each piece."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dataloader.data.samplers import check_count
from dataloader.pipes.holding import Holding
from dataloader.pipes.rows import PadValue, Piece, as_piece, make_row
from dataloader.pipes.run import Address, Pair, Pairs, Run
from dataloader.pipes.step import Step
from dataloader.resume.bundles import address_of


class Pack(Holding):
    """After a row, at most one sequence is left over. The counter is how much of it went."""

    uses_parts = True

    def __init__(self, source: Step, length: int, overflow: str, pad_value: PadValue) -> None:
        check_count("length", length)
        if overflow not in ("error", "split"):
            raise ValueError(f'overflow must be "error" or "split", not {overflow!r}')
        self.source, self.length, self.overflow = source, length, overflow
        self.pad_value = dict(pad_value) if isinstance(pad_value, Mapping) else pad_value
        self._counting = np.arange(length + 1)

    def outline(self, describe: Callable[[Any], str]) -> str:
        return f"{super().outline(describe)} in rows of {self.length}"

    def produce(self, run: Run) -> Pairs:
        state = self.refilled(run, 0)
        length, split, counters = self.length, self.overflow == "split", state.counters
        places: list[tuple[Address, int, int]] = []
        pieces: list[Piece] = []
        room = length
        for address, item in itertools.chain(list(state.buffer), self.open_input(run, state)):
            tokens, start = as_piece(item), counters[0]
            if (size := tokens.size) > length and not split:
                raise ValueError(
                    f'pack({length}) met a sequence of {size} tokens. Pass overflow="split" to '
                    "let it go on in the next row, or make the rows longer."
                )
            if size < room and not start:  # the usual case. The next item may reuse the buffer
                if size:
                    places.append((address, 0, size))
                    pieces.append(tokens.copy())
                    room -= size
                continue
            while (left := size - start) > 0:
                if split or left <= room:
                    stop = start + min(left, room)
                    places.append((address, start, stop))
                    pieces.append(tokens[start:stop])
                    room, start = room - (stop - start), stop
                    if room:
                        pieces[-1] = pieces[-1].copy()
                        break
                state.hold((address, item) if start < size else None)
                counters[0] = start if start < size else 0
                yield self._row(places, pieces)
                places, pieces, room = [], [], length
            counters[0] = 0
        state.hold(None)
        if pieces:
            yield self._row(places, pieces)

    def _row(self, places: list[tuple[Address, int, int]], pieces: list[Piece]) -> Pair:
        return address_of(tuple(places)), make_row(pieces, self._counting, self.pad_value)

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        items = self.recall_inputs(run, (at for row in addresses for at, _, _ in row))
        whole = {at: as_piece(item) for at, item in items.items()}
        return {
            row: make_row(
                [whole[at][start:stop] for at, start, stop in row], self._counting, self.pad_value
            )
            for row in addresses
        }
