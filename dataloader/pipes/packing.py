"""Packing sequences into rows. A row's address has an (address, start, stop) for each piece."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from dataloader.collate.promotion import common_dtype, holds, to_array
from dataloader.data.samplers import check_count
from dataloader.errors import RoundingError
from dataloader.pipes.run import Address, Pairs, Run
from dataloader.pipes.step import Step, refill


def _explain(error: RoundingError) -> ValueError:
    return ValueError(error.explain("cannot pack field 'tokens': a sequence"))


def _join(pieces: list[np.ndarray]) -> np.ndarray:
    with contextlib.suppress(TypeError):  # the dtypes differ
        return np.concatenate(pieces, casting="no")
    try:
        return np.concatenate(pieces, dtype=common_dtype(pieces), casting="unsafe")
    except RoundingError as error:
        raise _explain(error) from None


class Pack(Step):
    splits_with_inputs = True

    def __init__(self, source: Step, length: int, overflow: str, pad_value: int) -> None:
        check_count("length", length)
        if overflow not in ("error", "split"):
            raise ValueError(f'overflow must be "error" or "split", not {overflow!r}')
        self.source, self.length = source, length
        self.overflow, self.pad_value = overflow, pad_value
        self._counting = np.arange(length + 1)

    def outline(self, describe: Callable[[Any], str]) -> str:
        return f"{super().outline(describe)} in rows of {self.length}"

    def produce(self, run: Run) -> Pairs:
        # After a row, at most one sequence is left over. The counter is how much of it went.
        state = refill(run.state(0), self.source, run.recalled_input())
        length, split, start = self.length, self.overflow == "split", state.counters[0]
        places: list[tuple[Address, int, int]] = []
        pieces: list[np.ndarray] = []
        room = length
        for address, item in itertools.chain(
            list(state.buffer), self.source.open(run.recalled_input())
        ):
            try:
                tokens = to_array(item)
            except RoundingError as error:
                raise _explain(error) from None
            if tokens.ndim != 1 or (tokens.size > length and not split):
                raise self._refusal(item, tokens)
            while left := tokens.size - start:
                if split or left <= room:
                    stop = start + min(left, room)
                    places.append((address, start, stop))
                    pieces.append(tokens[start:stop])
                    room, start = room - (stop - start), stop
                    if room:
                        pieces[-1] = pieces[-1].copy()  # the next item may come in the same buffer
                        break
                state.hold((address, item) if start < tokens.size else None)
                state.counters[0] = start if start < tokens.size else 0
                yield tuple(places), self._row(pieces)
                places, pieces, room = [], [], length
            start = 0
        state.hold(None)
        state.counters[0] = 0
        if pieces:
            yield tuple(places), self._row(pieces)

    def _refusal(self, item: object, tokens: np.ndarray) -> ValueError:
        if tokens.ndim != 1:
            found = f"an array of shape {tokens.shape}" if tokens.ndim else type(item).__name__
            return ValueError(
                f"pack takes flat sequences of tokens, not {found}. "
                "Tokenise the item, or pick its field, in a map before it."
            )
        return ValueError(
            f"pack({self.length}) met a sequence of {tokens.size} tokens. "
            'Pass overflow="split" to let it go on in the next row, or make the rows longer.'
        )

    def _row(self, pieces: list[np.ndarray]) -> dict[str, np.ndarray]:
        counting, sizes = self._counting, [piece.size for piece in pieces]
        tokens = _join(pieces)
        ids = counting[1 : len(sizes) + 1].repeat(sizes)
        positions = np.concatenate([counting[:size] for size in sizes])
        if room := self.length - tokens.size:
            if not holds(tokens.dtype, self.pad_value):
                raise ValueError(
                    f"pack cannot pad tokens of {tokens.dtype} with {self.pad_value!r}: "
                    "choose another pad_value, or give the tokens a wider dtype"
                )
            tokens = np.concatenate([tokens, np.full(room, self.pad_value, tokens.dtype)])
            ids, positions = (
                np.concatenate([a, np.zeros(room, a.dtype)]) for a in (ids, positions)
            )
        return {"tokens": tokens, "segment_ids": ids, "positions": positions}

    def recall(self, run: Run, addresses: set[Address]) -> dict[Address, Any]:
        items = self.source.recall(
            run.recalled_input(), {at for row in addresses for at, _, _ in row}
        )
        return {
            row: self._row([to_array(items[at])[start:stop] for at, start, stop in row])
            for row in addresses
        }
