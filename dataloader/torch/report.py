"""The line that `install` prints for each loader."""

import sys
from collections import Counter
from typing import Any

from dataloader.data.worker_info import get_worker_info
from dataloader.engine.vetting import reseeded
from dataloader.torch import installs
from dataloader.torch.core import TorchCore
from dataloader.worker.messages import Job
from shm.weak import WeakList

_MOST_NAMES = 8
_MOST_REPEATS = 10  # some programs make a loader for each step

_seen: WeakList[object] = WeakList()
_said: Counter[str] = Counter()


def heading(loader: Any) -> str | None:
    """None if no line is due."""
    if installs.is_quiet() or loader in _seen or get_worker_info():
        return None
    _seen.add(loader)
    dataset = type(loader.dataset).__name__
    return f"{type(loader).__name__}({dataset}, num_workers={loader.num_workers})"


def forget() -> None:
    _seen.clear()
    _said.clear()


def say_ours(heading: str, core: TorchCore, job: Job) -> None:
    changed = core.extras_in_force().changed().items()
    given = ", ".join(f"{name}={value!r}" for name, value in changed if name != "shuffle")
    _say(f"{heading} runs on shm-dataloader{given and f' with {given}'}. {_generators(core, job)}")


def say_theirs(heading: str, iterator: object) -> None:
    _say(
        f"{heading} makes its own iterator, {type(iterator).__name__}, so it stays on torch's "
        "engine. No generator that its dataset holds is re-seeded."
    )


def _generators(core: TorchCore, job: Job) -> str:
    if not job.seeded:
        return "It has no workers, so no generator is re-seeded."
    held = reseeded(job, core.planner.findings)
    names = [name for name in held if name][:_MOST_NAMES]
    rest = [f"{len(held) - len(names)} more"] if len(held) > len(names) else []
    but = ", except those that worker_init_fn seeds" if job.worker_init_fn else ""
    return f"Re-seeded: {', '.join(['the global generators', *names, *rest])}{but}."


def _say(line: str) -> None:
    _said[line] += 1
    if _said[line] <= _MOST_REPEATS and sys.stderr is not None:
        sys.stderr.write(f"dataloader: {line}\n")  # in one piece, since ranks share the stream
