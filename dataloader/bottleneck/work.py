"""Kinds of work that one of our classes saves, known by the names of their functions."""

import enum
import functools
import re
from typing import Any


class Work(enum.Enum):
    DECODING = re.compile(
        r"(?:[dD]ecod(?:e|er|ing)|decompress|imread|(?:read|load)_image|pil_loader)(?![a-z])[^/:]*$"
        r"|PIL/ImageFile\.py:ImageFile\.load$|PIL/Image\.py:open$"
        r"|/(?:soundfile\.py:read|librosa/.*:load|torchaudio/.*:load|nibabel/.*get_fdata)$"
        r"|/(?:pydicom/.*pixel_array|_?npyio(?:_impl)?\.py:NpzFile\.__getitem__)$"
    )
    CHUNKS = re.compile(
        r"/(?:h5py/_hl/dataset\.py:Dataset|zarr/.*:Array)\.__getitem__$"
        r"|pyarrow/parquet/.*read_row_groups?$"
    )


@functools.cache
def _kinds_of(code: Any) -> list[Work]:
    name = code if isinstance(code, str) else f"{code.co_filename}:{code.co_qualname}"
    return [kind for kind in Work if kind.value.search(name)]


def seconds_by_kind(entries: list[Any]) -> dict[Work, float]:
    """From cProfile's entries. Such functions call one another, so only the longest counts."""
    seconds = dict.fromkeys(Work, 0.0)
    for entry in entries:
        for kind in _kinds_of(entry.code):
            seconds[kind] = max(seconds[kind], entry.totaltime)
    return seconds
