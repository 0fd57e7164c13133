"""The line that `install` prints for each loader."""

import sys
import weakref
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


class Line:
    def __init__(self, loader: Any) -> None:
        self._loader = weakref.ref(loader)
        dataset = type(loader.dataset).__name__
        self._heading = f"{type(loader).__name__}({dataset}, num_workers={loader.num_workers})"

    def say_ours(self, core: TorchCore, job: Job) -> None:
        changed = core.extras_in_force().changed().items()
        given = ", ".join(f"{name}={value!r}" for name, value in changed if name != "shuffle")
        self._say(f"runs on shm-dataloader{given and f' with {given}'}. {_generators(core, job)}")

    def say_theirs(self) -> None:
        self._say(
            "makes its own iterator or workers, so it stays on torch's engine. "
            "No generator that its dataset holds is re-seeded."
        )

    def _say(self, text: str) -> None:
        if (loader := self._loader()) is not None:
            if loader in _seen:
                return
            _seen.add(loader)
        _said[line := f"dataloader: {self._heading} {text}\n"] += 1
        if _said[line] <= _MOST_REPEATS and sys.stderr is not None:
            sys.stderr.write(line)  # in one piece, since ranks share the stream


def due_for(loader: Any) -> Line | None:
    return None if installs.is_quiet() or loader in _seen or get_worker_info() else Line(loader)


def forget() -> None:
    _seen.clear()
    _said.clear()


def _generators(core: TorchCore, job: Job) -> str:
    if not job.seeded:
        return "It has no workers, so no generator is re-seeded."
    held = reseeded(job, core.planner.findings)
    names = [name for name in held if name]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES:] = [f"{len(names) - _MOST_NAMES} more of the dataset's"]
    rest = [f"{held.count('')} elsewhere in the program"] if "" in held else []
    but = ", except those that worker_init_fn seeds" if job.worker_init_fn else ""
    return f"Re-seeded: {', '.join(['the global generators', *names, *rest])}{but}."
