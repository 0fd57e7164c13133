"""The state that a user's stream or sampler keeps of itself."""

import pickle
from typing import Any

from dataloader.interrupts import raise_if_interrupt


def own_state(*owners: Any) -> bytes | None:
    """A snapshot of `state_dict()` of each owner that has one, or None if there is none to have."""
    try:
        states = [owner.state_dict() if is_stateful(owner) else None for owner in owners]
        is_empty = all(state is None for state in states)
        return None if is_empty else pickle.dumps(states, pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # a state that cannot be taken is replayed instead
        raise_if_interrupt(error)
        return None


def is_stateful(owner: object) -> bool:
    return hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")
