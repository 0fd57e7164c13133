"""Which generators a worker re-seeds, when, and from what."""

import dis
import functools
from collections.abc import Callable
from typing import Any

from dataloader.bridge import torch_support
from dataloader.engine.messages import Epoch, Job
from dataloader.seeding.catalog import FEW, Held, held_in
from dataloader.seeding.generators import Handle, global_handles
from dataloader.seeding.search import Survey, survey
from dataloader.seeding.seeds import derive, epoch_step
from dataloader.seeding.tape import pass_counters
from dataloader.streams import ManagedStream, splits_itself


class Reseeder:
    """For an indexed dataset: makes each batch a function of (seed, epoch, rank, batch number)."""

    def __init__(self, job: Job, worker: int) -> None:
        self._job, self._worker = job, worker
        self._held = job.catalog.to_reseed() if job.reseed and job.seeded else []
        self._known = {id(held.handle.core): held for held in job.catalog.held}
        self._users: dict[str, Handle] = {}  # seeded or made by worker_init_fn
        self._each_batch: list[tuple[Callable[[int, int], None], int]] = []

    def handles(self) -> list[Handle]:
        """All that it re-seeds."""
        return [*self._globals().values(), *(held.handle for held in self._held)]

    def _globals(self) -> dict[str, Handle]:
        handles = global_handles() if self._job.seeded else {}
        return {name: handle for name, handle in handles.items() if name not in self._users}

    def begin(self, epoch: Epoch) -> None:
        """Give the worker numbers of its own for the epoch."""
        self._epoch = epoch
        step = epoch.step ^ (self._worker * epoch.world_size + epoch.rank)
        for name, handle in self._globals().items():
            handle.reseed(derive("worker", name, epoch.seed), step)
        if "torch" in self._globals():
            torch_support().set_initial_seed(epoch.base_seed + self._worker)
        self._begin_held(step)
        self.plan()

    def _begin_held(self, step: int) -> None:
        for held in self._held:
            held.handle.reseed(derive("worker", held.origin, self._epoch.seed), step)

    def plan(self) -> None:
        """Work out the keys for `before_batch`. Call it when there are new generators."""
        held = self._held
        if len(held) > FEW:
            held = [one for one in held if one.path]
            held = held if len(held) <= FEW else []
        named = [*self._globals().items(), *((one.origin, one.handle) for one in held)]
        self._each_batch = [(h.reseed, derive(name, self._epoch.seed)) for name, h in named]

    def before_batch(self, number: int) -> None:
        epoch = self._epoch
        step = epoch.step ^ (number * epoch.world_size + epoch.rank)
        for reseed, key in self._each_batch:
            reseed(key, step)

    def run_hook(self, hook: Callable[[int], object]) -> None:
        """Whatever the hook seeds or makes is the user's from then on."""
        named = self._globals() | {held.path or str(id(held)): held.handle for held in self._held}
        before = {name: handle.export() for name, handle in named.items()}
        hook(self._worker)
        self._users = {name: h for name, h in named.items() if h.export() != before[name]}
        self._users |= {held.path: held.handle for held in self._newcomers(self._survey())}
        taken = {id(handle.core) for handle in self._users.values()}
        self._held = [held for held in self._held if id(held.handle.core) not in taken]
        self.plan()

    def adopt(self, found: Survey, *, by_state: bool) -> list[Handle]:
        """Take on generators that have appeared since the worker started.

        One made on first use has been drawn from differently in each worker, so its origin is its
        path instead of its state. Twins still have equal states, and take the same path.
        """
        fresh = [held for held in self._newcomers(found) if not held.kept and not held.of_library]
        if not (fresh and self._job.reseed and self._job.seeded):
            return []
        if not by_state:
            first_paths: dict[str, str] = {}
            for held in fresh:
                held.origin = first_paths.setdefault(held.origin, held.path)
        replaced = {held.path for held in fresh}
        self._held = [held for held in self._held if held.path not in replaced] + fresh
        return [held.handle for held in fresh]

    def _survey(self) -> Survey:
        return survey(self._job.roots(), shallow=True)

    def _newcomers(self, found: Survey) -> list[Held]:
        fresh = [
            held for held in held_in(found.generators) if id(held.handle.core) not in self._known
        ]
        self._known |= {id(held.handle.core): held for held in fresh}
        return fresh

    def on_worker_info(self) -> None:
        """Called when the user's code asks for the worker's id."""


class StreamReseeder(Reseeder):
    """For a stream, whose generators may decide which samples come."""

    def __init__(self, job: Job, worker: int, found: Survey) -> None:
        super().__init__(job, worker)
        if isinstance(job.dataset, ManagedStream):
            parts = survey({"dataset": job.dataset.self_splitting_parts()}, shallow=True)
            in_step = {id(held.handle.core) for held in held_in(parts.generators, origin=False)}
            self._in_step = [held for held in self._held if id(held.handle.core) in in_step]
        elif splits_itself(found) or _may_split(job.worker_init_fn, job.dataset):
            self._in_step = self._held
        else:
            self._in_step = []
        in_step = set(map(id, self._in_step))
        self._held = [held for held in self._held if id(held) not in in_step]
        self._as_found = [(held, held.handle.save()) for held in self._held]
        self._as_begun: list[tuple[Held, Any]] = []
        self._too_late: list[str] = []
        self._counters = pass_counters(found)

    def _begin_held(self, step: int) -> None:
        if isinstance(
            self._job.dataset, ManagedStream
        ):  # it sees to agreement where that is needed
            super()._begin_held(step)
        else:  # with neither the rank nor the loader's seed, so that ranks that agreed still agree
            step = epoch_step(self._epoch.agreed_number()) ^ self._worker
            for held in self._held:
                held.handle.reseed(derive("stream", held.origin), step)
        self._as_begun = [(held, held.handle.export()) for held in self._held + self._in_step]

    def plan(self) -> None:
        if isinstance(self._job.dataset, ManagedStream):  # its order does not hang on these
            super().plan()

    def _drawn(self, among: list[Held]) -> list[str]:
        ids = set(map(id, among))
        moved = (h for h, state in self._as_begun if id(h) in ids and h.handle.export() != state)
        return [held.path or "a global" for held in moved]

    def on_worker_info(self) -> None:
        managed = isinstance(self._job.dataset, ManagedStream)
        if not self._held or managed or self._job.num_workers < 2:
            return
        self._too_late = self._drawn(self._held)
        for held, saved in self._as_found:
            held.handle.load(saved)
        self._held, self._in_step = [], self._in_step + self._held
        self._as_begun = [(held, held.handle.export()) for held in self._in_step]

    def check(self) -> None:
        if self._too_late:
            raise RuntimeError(
                f"the stream drew from {', '.join(self._too_late)}, which differs in each worker, "
                "and then split itself by worker info, so samples could be lost or repeated. "
                "If the generator decides which samples come, wrap it in dataloader.keep_state()."
            )

    def advice(self) -> str | None:
        if self._job.num_workers < 2 or not (drawn := self._drawn(self._in_step)):
            return None
        return (
            f"The stream splits itself among workers, so {', '.join(drawn)} gives the same numbers "
            "in all of them. That is right for shuffling; for noise, draw from sample_rng()."
        )

    def unmanaged(self) -> dict[str, Handle]:
        """The generators that a resumed epoch cannot seed again, and so has to record."""
        managed = set(map(id, self._held))
        others = [h for h in self._job.catalog.held if id(h) not in managed]
        users = {f"hook:{name}": h for name, h in self._users.items() if not name.isdigit()}
        theirs = {id(handle.core) for handle in users.values()}
        named = {h.path: h.handle for h in others if h.path and id(h.handle.core) not in theirs}
        return (named if len(named) <= FEW else {}) | users | self._counters


def _may_split(hook: Any, dataset: Any) -> bool:
    """Whether a hook could tell a stream its part without worker info: it has the worker's id."""
    if hook is None:
        return False
    if id(dataset) in survey({"hook": hook}, shallow=True).seen:
        return True
    while isinstance(hook, functools.partial):
        hook = hook.func
    code = getattr(hook, "__code__", None)
    stores = "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR"
    return code is None or any(step.opname in stores for step in dis.get_instructions(code))
