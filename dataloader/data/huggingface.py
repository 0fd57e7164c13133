"""The ways in which a Hugging Face stream would lose or repeat samples, and its private names."""

import sys
from typing import Any

from dataloader.errors import CheckpointError, private_name
from dataloader.inspection.reach import Reach

_MODULE = "datasets.iterable_dataset"


def _is_stream(value: object) -> bool:
    return _MODULE in sys.modules and isinstance(value, sys.modules[_MODULE].IterableDataset)


def _streams_in(reach: Reach) -> list[Any]:
    return list(filter(_is_stream, reach.having("set_epoch").values()))


def has_inexact_state(reach: Reach) -> bool:
    """Its state leaves out shuffle buffers, and before version 5 what is left of mapped batches."""
    if not _streams_in(reach):
        return False
    if int(sys.modules["datasets"].__version__.partition(".")[0]) < 5:
        return True
    return bool(reach.of_type(private_name(sys.modules[_MODULE], "BufferShuffledExamplesIterable")))


def is_whole_on_each_rank(reach: Reach) -> bool:
    """Whether there is one that `split_dataset_by_node` has not been applied to."""
    return any(private_name(stream, "_distributed") is None for stream in _streams_in(reach))


def check_epoch(stream: Any, state: Any) -> None:
    """It ignores a state from another epoch, and starts over."""
    if _is_stream(stream) and state.get("epoch", stream.epoch) != stream.epoch:
        raise CheckpointError(
            f"the stream was saved in epoch {state['epoch']}, but is in epoch {stream.epoch}. "
            f"Call set_epoch({state['epoch']}) before resuming."
        )


def forget_state(stream: Any) -> None:
    """It applies a loaded state again in every later epoch."""
    if _is_stream(stream) and private_name(stream, "_starting_state_dict"):
        stream.load_state_dict(None)
