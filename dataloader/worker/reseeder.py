"""Which generators a worker re-seeds, when, and from what."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dataloader.inspection.reach import Reach
from dataloader.resume.recording import pass_counters
from dataloader.seeding import native
from dataloader.seeding.catalog import FEW, Held, cores_of, held_by, held_in
from dataloader.seeding.generators import Rng, global_rngs, torch_generators
from dataloader.seeding.seeds import derive, epoch_step
from dataloader.seeding.verdicts import Use, Verdicts
from dataloader.worker.messages import Epoch, Job


class Reseeder:
    """For an indexed dataset: makes each batch a function of (seed, epoch, rank, batch number).

    An epoch goes through `put_back`, `begin`, the first time `run_hook`, and then `start`.
    """

    def __init__(self, job: Job, worker: int) -> None:
        self._job, self._worker = job, worker
        # In the caller's process, any other generator may be another thread's.
        held = job.catalog.to_reseed() if job.num_workers else job.catalog.named()
        self.candidates = held if job.reseed and job.seeded else []
        """The held generators that it re-seeds if they make noise."""
        self.active: list[Held] = []
        self._known = {id(held.rng.core): held for held in job.catalog.held}
        self._users: dict[str, Rng | None] = {}  # seeded or made by worker_init_fn
        self._before_hook: dict[str, Any] = {}  # of the candidates that it has moved
        self._as_found: list[tuple[Held, Any]] = []
        self._learned = Verdicts()
        self._each_batch: list[tuple[native.Reseed, int]] = []

    def rngs(self) -> list[Rng]:
        """All that it re-seeds."""
        return [*self._globals().values(), *(held.rng for held in self._choose())]

    def _globals(self) -> dict[str, Rng]:
        rngs = global_rngs() if self._job.seeded else {}
        return {name: rng for name, rng in rngs.items() if name not in self._users}

    def _natives(self, *, running: bool) -> dict[str, native.Reseed]:
        found = native.native_generators(running=running) if self._job.num_workers else {}
        return {name: reseed for name, reseed in found.items() if name not in self._users}

    def put_back(self) -> None:
        """Leave the held generators as they were before they were re-seeded."""
        for held, saved in self._as_found:
            held.rng.set_state(saved)
        self._as_found, self.active = [], []
        for held in self.candidates:
            held.last_seen = held.rng.fingerprint()

    def notice_changes(self, states: dict[str, Any]) -> None:
        """Take over the states that the user has given, in the parent or through `set_epoch`."""
        for held in self._known.values():
            if held.path in states:
                held.rng.restore(states[held.path])
                held.last_seen = ""
        for held in self.candidates:
            held.notice_change()

    def expect(self, epoch: Epoch) -> None:
        self._epoch = epoch
        self._step = self._step_of(self._worker)

    def begin(self) -> None:
        """Give the global generators numbers of the worker's own for the epoch."""
        reseeds = {name: rng.reseed for name, rng in self._globals().items()}
        for name, reseed in (reseeds | self._natives(running=False)).items():
            reseed(derive("worker", name, self._epoch.seed), self._step)
        if "torch" in reseeds:
            torch_generators.require().set_initial_seed(self._epoch.base_seed + self._worker)

    def run_hook(self, hook: Callable[[int], object]) -> None:
        """The hook finds the held generators as they were. What it seeds or makes is the user's."""
        saved = [held.rng.get_state() for held in self.candidates]
        for held in self.candidates:
            held.rng.flip_spare_bit()
        opencv = native.next_of_opencv()
        self.begin()
        shared = {name: (rng, rng.export()) for name, rng in self._globals().items()}
        marked = [held.rng.get_state() for held in self.candidates]
        hook(self._worker)
        self._users = {name: h for name, (h, before) in shared.items() if h.export() != before}
        if opencv is not None and opencv != native.next_of_opencv():
            self._users[native.OPENCV] = None
        if "torch" in self._users:
            self._users[native.CUDA] = None
        for held, state, position in zip(self.candidates, saved, marked, strict=True):
            if held.rng.get_state() == position:
                held.rng.set_state(state)
            else:
                self._before_hook[held.name] = state
                self._users[held.name] = held.rng
        self._users |= {held.path: held.rng for held in self._newcomers()}

    def not_seeded_by_hook(self) -> list[Held]:
        """The candidates, without those that the hook has seeded. It may take milliseconds."""
        return [held for held in self.candidates if not self._was_seeded(held)]

    def _was_seeded(self, held: Held) -> bool:
        if (before := self._before_hook.get(held.name)) is None:
            return False
        return held.rng.get_state() == before or held.rng.distance_from(before) is None

    def use_of(self, held: Held) -> Use:
        use = max(self._epoch.verdicts[held.name], self._learned[held.name])
        return Use.SET_UP if use == Use.UNSEEN and held.name in self._before_hook else use

    def has_verdict(self, held: Held) -> bool:
        return held.name in self._epoch.verdicts.uses or held.name in self._learned.uses

    def learn(self, verdicts: Verdicts) -> None:
        self._learned |= verdicts

    def _choose(self) -> list[Held]:
        return [held for held in self.candidates if self.use_of(held) != Use.SET_UP]

    def start(self, warm_up: Callable[[], object] = lambda: None) -> None:
        """Take over the held generators that make noise, once `warm_up` has had them."""
        self.active = self._choose()
        if self._job.num_workers:  # in the caller, they are put back after each batch
            self._as_found = [(held, held.rng.get_state()) for held in self.active]
        warm_up()
        self._seed_for_epoch()
        self.plan()

    def _seed_for_epoch(self) -> None:
        for held in self.active:
            held.rng.reseed(derive("worker", held.origin, self._epoch.seed), self._step)

    def for_each_batch(self) -> list[Held]:
        if len(self.active) <= FEW:
            return self.active
        named = [held for held in self.active if held.path]
        return named if len(named) <= FEW else []

    def plan(self) -> None:
        """Work out the keys for `before_batch`. Call it when there are new generators."""
        held = [(one.origin, one.rng) for one in self.for_each_batch()]
        named = *self._globals().items(), *held
        reseeds: list[tuple[str, native.Reseed]] = [(name, one.reseed) for name, one in named]
        reseeds += self._natives(running=True).items()
        self._each_batch = [(reseed, derive(name, self._epoch.seed)) for name, reseed in reseeds]

    def _step_of(self, number: int) -> int:
        return self._epoch.step ^ (number * self._epoch.world_size + self._epoch.rank)

    def before_batch(self, number: int) -> None:
        step = self._step_of(number)
        for reseed, key in self._each_batch:
            reseed(key, step)

    def moved_in_batch(self, number: int, among: Iterable[Held]) -> list[Held]:
        """Those that the batch which has just been made drew from."""
        moved = []
        for held in among:
            state = held.rng.get_state()
            held.rng.reseed(derive(held.origin, self._epoch.seed), self._step_of(number))
            moved += [held] * (held.rng.get_state() != state)
            held.rng.set_state(state)
        return moved

    def find_new(self, *, code: bool = True) -> list[Held]:
        """The generators that have appeared since the last look, if they may be re-seeded."""
        fresh = [h for h in self._newcomers(code=code) if not h.kept and not h.of_library]
        return fresh if self._job.reseed and self._job.seeded else []

    def add(self, fresh: list[Held]) -> None:
        replaced = {held.path for held in fresh}
        self.candidates = [held for held in self.candidates if held.path not in replaced] + fresh

    def adopt(self, fresh: list[Held]) -> list[Held]:
        """Take on generators in mid-epoch, and return those that are re-seeded from now on.

        They have been drawn from differently in each worker, so the origin of each is its path
        instead of its state. Twins still have equal states, and take the same path.
        """
        first_paths: dict[str, str] = {}
        for held in fresh:
            held.origin = first_paths.setdefault(held.origin, held.path)
        self.add(fresh)
        self.active = self._choose()
        self.plan()
        return [held for held in fresh if self.use_of(held) != Use.SET_UP]

    def _newcomers(self, *, code: bool = True) -> list[Held]:
        sightings = held_in(self._job.reach(shallow=True, code=code))
        fresh = [held for held in sightings if id(held.rng.core) not in self._known]
        for held in fresh:
            held.origin = held.last_seen = held.rng.fingerprint()
            self._known[id(held.rng.core)] = held
        return fresh


class StreamReseeder(Reseeder):
    """For a stream. Its generators may decide which samples come, so a doubt leaves them alone."""

    def __init__(self, job: Job, worker: int, found: Reach) -> None:
        super().__init__(job, worker)
        self._counters = pass_counters(found)
        self._as_begun: dict[str, object] = {}
        self._states_as_begun: list[tuple[Held, Any]] = []
        self._too_late: list[str] = []

    def _choose(self) -> list[Held]:
        if (recorded := self._recorded_by_version_1()) is not None:
            unrecorded = (held for held in self.candidates if held.path not in recorded)
            return [held for held in unrecorded if held.name not in self._users]
        return [held for held in self.candidates if self.use_of(held) in (Use.NOISE, Use.BOTH)]

    def _recorded_by_version_1(self) -> dict[str, Any] | None:
        """A state of version 1 recorded the generators that were not re-seeded."""
        return self._epoch.position.at_start if self._epoch.released else None

    def _seed_for_epoch(self) -> None:
        self._seed([held for held in self.active if self.use_of(held) != Use.BOTH])

    def follow(self, items: Iterator[Any]) -> Iterator[Any]:
        """A generator that makes a split before it picks samples is re-seeded after the first."""
        late = [held for held in self.active if self.use_of(held) == Use.BOTH]
        return self._seed_after_first(items, late) if late else items

    def _seed_after_first(self, items: Iterator[Any], late: list[Held]) -> Iterator[Any]:
        for item in itertools.islice(items, 1):
            self._seed(late)
            yield item
            yield from items

    def _seed(self, generators: list[Held]) -> None:
        # With neither the rank nor the loader's seed, so that ranks that agreed still agree.
        step = epoch_step(self._epoch.agreed_number()) ^ self._worker
        for held in generators:
            held.rng.reseed(derive("stream", held.origin), step)

    def plan(self) -> None:
        pass

    def mark_start(self) -> None:
        self._as_begun = {held.name: held.rng.get_state() for held in self.candidates}
        if self._epoch.report_opening:
            self._states_as_begun = [(held, held.rng.get_state()) for held in self.candidates]

    def rewind(self) -> None:
        """In a throwaway process, to read the stream's opening again."""
        for held, saved in self._states_as_begun:
            held.rng.set_state(saved)

    def left_to_sources(self) -> frozenset[int]:
        return frozenset()

    def _drawn(self, among: Iterable[Held]) -> list[str]:
        begun = ((held, self._as_begun.get(held.name)) for held in among)
        moved = (held for held, then in begun if then and held.rng.get_state() != then)
        return [held.path or "a global" for held in moved]

    def on_splitting(self) -> None:
        """The stream has asked which worker it is in, which it did not do for its first items."""
        if self.active and self._job.num_workers > 1:
            self._too_late = self._drawn(self.active)
            self.put_back()
            self.mark_start()

    def check(self) -> None:
        if self._too_late:
            raise RuntimeError(
                f"the stream drew from {', '.join(self._too_late)}, which differs in each worker, "
                "and then split itself by worker info, so samples could be lost or repeated. "
                "If the generator decides which samples come, wrap it in dataloader.keep_state()."
            )

    def advice(self) -> str | None:
        job, active = self._job, set(map(id, self.active))
        left = [h for h in self.candidates if id(h) not in active and h.name not in self._users]
        repeats = job.num_workers > 1 or (job.num_workers == 1 and not job.persistent)
        if not repeats or not (drawn := self._drawn(left)):
            return None
        return (
            f"The stream draws from {', '.join(drawn)}, which is left as it is and so gives the "
            f"same numbers in every {self._repeats_in()}. That is right "
            "for an order or a split. For noise, draw from sample_rng()."
        )

    def _repeats_in(self) -> str:
        return "worker" if self._job.num_workers > 1 else "epoch"

    def unmanaged(self) -> dict[str, Rng]:
        """The generators that a resumed epoch cannot seed again, and so has to record."""
        managed = {id(held.rng.core) for held in self.active}
        users = {
            f"hook:{name}": rng
            for name, rng in self._users.items()
            if rng and id(rng.core) not in managed
        }
        managed |= {id(rng.core) for rng in users.values()}
        others = (h for h in self._known.values() if h.path and id(h.rng.core) not in managed)
        named = {held.path: held.rng for held in others}
        return (named if len(named) <= FEW else {}) | users | self._counters


class PipeReseeder(StreamReseeder):
    """For a pipe, whose steps see to agreement where it is needed. See `pipes.step_seeding`."""

    def _choose(self) -> list[Held]:
        left = self.left_to_sources()
        return [
            held
            for held in self.candidates
            if id(held.rng.core) not in left and self.use_of(held) != Use.SET_UP
        ]

    def left_to_sources(self) -> frozenset[int]:
        """The ids of the cores that a source holds and that are not known to make only noise."""
        cores = cores_of(held_by(sources=self._job.dataset.leaves()))
        recorded = self._recorded_by_version_1()
        return frozenset(
            id(held.rng.core)
            for held in self._job.catalog.named()
            if id(held.rng.core) in cores
            and (self.use_of(held) != Use.NOISE if recorded is None else held.path in recorded)
        )

    _seed_for_epoch, plan = Reseeder._seed_for_epoch, Reseeder.plan

    def on_splitting(self) -> None:
        pass

    def _repeats_in(self) -> str:
        return "epoch"
