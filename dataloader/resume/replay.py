"""Reading a stream or a sampler again up to a saved position, and checking that it is the same."""

import logging
import time
from collections.abc import Callable

from dataloader.errors import CheckpointError

logger = logging.getLogger("dataloader")


def replay(skip_one: Callable[[], object], count: int, what: str) -> None:
    """Call `skip_one` `count` times, with progress in the log."""
    logger.info("resuming: replaying %d batches of %s", count, what)
    logged = time.monotonic()
    for done in range(count):
        skip_one()
        if time.monotonic() - logged > 10:
            logged = time.monotonic()
            logger.warning("resuming: replayed %d of %d batches of %s", done + 1, count, what)


def require_same(agrees: bool | None) -> None:
    """Of a replayed stream and the one that was saved."""
    if agrees is None:
        logger.warning("resuming: the stream's samples cannot be read, so the replay is unchecked")
    elif not agrees:
        raise CheckpointError(
            "cannot resume: the stream gives other samples than it gave before the state was "
            "saved. Give the loader and the stream's shuffles a seed and set its epoch as it was, "
            "or give it state_dict and load_state_dict. To go on at the next epoch, set "
            'state["position"] to None.'
        )
