"""The ways in which a Hugging Face stream would lose or repeat samples."""

from typing import Any

from dataloader.errors import CheckpointError
from dataloader.seeding.search import Survey


def omits_a_buffer(found: Survey) -> bool:
    return "datasets.iterable_dataset.BufferShuffledExamplesIterable" in found.instantiated


def check_epoch(stream: Any, state: Any) -> None:
    """It ignores a state from another epoch, and starts over."""
    if hasattr(stream, "_starting_state_dict") and state["epoch"] != stream.epoch:
        raise CheckpointError(
            f"the stream was saved in epoch {state['epoch']}, but is in epoch {stream.epoch}. "
            f"Call set_epoch({state['epoch']}) before resuming."
        )


def forget_state(stream: Any) -> None:
    """It applies a loaded state again in every later epoch."""
    if getattr(stream, "_starting_state_dict", None):
        stream.load_state_dict(None)


def is_whole_on_each_rank(found: Survey) -> bool:
    """Whether there is one that `split_dataset_by_node` has not been applied to."""
    streams = (s for s in found.epoch_parts.values() if hasattr(s, "_starting_state_dict"))
    return any(stream._distributed is None for stream in streams)
