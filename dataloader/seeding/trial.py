"""Telling noise from set-up, by reading a few samples of an indexed dataset in a throwaway process.

A sample that is read twice, with the generators put back in between, draws its noise both times
and its set-up only the first time.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dataloader.inspection.digest import Digest, digest
from dataloader.inspection.objects import attributes
from dataloader.inspection.reach import Reach
from dataloader.inspection.throwaway import observe
from dataloader.inspection.trail import Mark, Trail, fields_of
from dataloader.seeding import sample
from dataloader.seeding.catalog import FEW, Held, cores_of, held_by
from dataloader.seeding.generators import Rng, global_rngs
from dataloader.seeding.verdicts import SampleAt, Use, Verdicts

ROOT = "dataset"
_ALIKE = 8  # how many parts of one class are read, if they all draw from the same generators
_MOST_HALVINGS = 4
_CURSOR_READS = 24
_HISTORY_PROBES, _HISTORY_PARTS = 8, 16

Content = tuple[Digest, ...] | None
"""Of each field of a sample, or None if reading it raised."""


class Parts:
    """A dataset and the datasets inside it, by path."""

    def __init__(self, dataset: Any, found: Reach, collate: Callable[[Any], Any]) -> None:
        """`collate` makes a batch of one sample. It may draw from generators too."""
        self._collate = collate
        self.by_path = {path: p for path, p in found.datasets().items() if path.startswith(ROOT)}
        self.by_path[ROOT] = dataset
        known, pending = set(map(id, self.by_path.values())), [(ROOT, dataset)]
        for path, part in pending:  # a long list of parts is more than the walk names
            fields = attributes(part)
            several = fields["datasets"] if type(fields.get("datasets")) in (list, tuple) else ()
            inner = [(f"{path}.datasets[{n}]", one) for n, one in enumerate(several)]
            for name, one in [*inner, (f"{path}.dataset", fields.get("dataset"))]:
                if hasattr(type(one), "__getitem__") and name.count(".") < FEW:
                    pending.append((name, one))
                    if id(one) not in known:
                        known.add(id(one))
                        self.by_path[name] = one

    def innermost_first(self, keys: Sequence[Any]) -> list[str]:
        if not _are_positions(keys):
            return [ROOT]
        return sorted(self.by_path, key=lambda path: -path.count("."))

    def probes(self, path: str, keys: Sequence[Any], count: int = 3) -> list[SampleAt]:
        """Samples from a part's first to its last, or `keys` if it is not read by position."""
        with contextlib.suppress(Exception):
            if _are_positions(keys):
                last = len(self.by_path[path]) - 1
                keys = sorted({last * n // (count - 1) for n in range(count if last >= 0 else 0)})
                return [SampleAt(path, key) for key in keys]
        return [SampleAt(path, key) for key in keys[:count] if path == ROOT]

    def read(self, probe: SampleAt) -> Any:
        """The sample, with the same numbers from `sample_rng` each time."""
        token = sample.current.set(sample.Scope("trial", [0]))
        try:
            part = self.by_path[probe.part]
            in_bulk = getattr(part, "__getitems__", None) and type(probe.index) is not list
            item = part.__getitems__([probe.index])[0] if in_bulk else part[probe.index]
            if probe.part != ROOT:
                return item
            with contextlib.suppress(Exception):  # it may need more than one sample
                return *fields_of(item), *fields_of(self._collate(item))
            return item
        finally:
            sample.current.reset(token)

    def content(self, probe: SampleAt) -> Content:
        try:
            return tuple(map(digest, fields_of(self.read(probe))))
        except Exception:
            return None


def _are_positions(keys: Sequence[Any]) -> bool:
    return all(hasattr(key, "__index__") and not getattr(key, "ndim", 0) for key in keys)


class _Reading(NamedTuple):
    probe: SampleAt
    uses: dict[str, Use]
    """Of the generators that moved."""
    content: Content
    keeps_a_cursor: bool


class Trial:
    """`prepare` runs first in each throwaway process, and leaves `held` as the dataset had them."""

    def __init__(
        self, parts: Parts, keys: Sequence[Any], held: list[Held], prepare: Callable[[], object]
    ) -> None:
        self._parts, self._keys, self._held, self._prepare = parts, keys, held, prepare

    def judge(self) -> Verdicts:
        readings, complete = observe(self._read_all)
        readings = self._allow_for_cursors(readings)
        seen = [(name, use, reading) for reading in readings for name, use in reading.uses.items()]
        noisy = {name for name, use, _ in seen if use != Use.SET_UP}
        uses = {held.name: Use.NOISE if held.name in noisy else Use.UNSEEN for held in self._held}
        set_ups = [(name, reading) for name, use, reading in seen if use != Use.NOISE]
        times = Counter((name, reading.probe.part) for name, reading in set_ups)
        for name, reading in set_ups:
            # Reading a sample ahead must make all of the set-up, and do no harm.
            is_once = times[name, reading.probe.part] == 1 and not reading.keeps_a_cursor
            uses[name] = max(uses[name], Use.BOTH if is_once and name in noisy else Use.SET_UP)
        unseen = [held for held in self._held if held.path and uses[held.name] == Use.UNSEEN]
        if complete and unseen:
            uses |= {held.name: Use.SET_UP for held in self._read_but_not_moved(unseen, readings)}
        if not complete or any(reading.content is None for reading in readings):
            # What was not reached may be set-up, so the workers are to check for themselves.
            uses |= {name: Use.UNSEEN for name, use in uses.items() if use == Use.NOISE}
        warm_ups = (reading.probe for name, reading in set_ups if uses[name] == Use.BOTH)
        return Verdicts(uses, tuple(warm_ups), frozenset(n for n in noisy if uses[n] == Use.SET_UP))

    def _allow_for_cursors(self, readings: list[_Reading]) -> list[_Reading]:
        """With a cursor, the second read is of another sample, which may draw other noise."""
        by_name = {held.name: held for held in self._held}
        probes = {r.probe.part: r.probe for r in readings if r.keeps_a_cursor}
        lasts = functools.cache(lambda name, part: self._lasts(by_name[name], probes[part]))

        def corrected(reading: _Reading) -> _Reading:
            uses = {
                name: use if use != Use.NOISE and lasts(name, reading.probe.part) else Use.NOISE
                for name, use in reading.uses.items()
            }
            return reading._replace(uses=uses)

        return [corrected(reading) if reading.keeps_a_cursor else reading for reading in readings]

    def _lasts(self, held: Held, probe: SampleAt) -> bool:
        """Whether what one read draws from `held` shows in other reads."""

        def read(disturbed: int | None) -> Iterator[Content]:
            self._prepare()
            for number in range(_CURSOR_READS):
                for rng in global_rngs().values():
                    rng.reseed(0, number)
                for other in self._held:
                    other.rng.reseed(other is held and number % 2 == disturbed, number)
                yield self._parts.content(probe)

        plain, *others = (observe(functools.partial(read, n)).steps for n in (None, 1, 0))
        is_readable = len(plain) == _CURSOR_READS and all(one and None not in one for one in plain)
        return not is_readable or any(plain[n::2] != one[n::2] for n, one in enumerate(others))

    def _read_all(self, scrambled: Sequence[Held] = ()) -> Iterator[_Reading]:
        self._prepare()
        for held in scrambled:
            held.rng.reseed(1, 1)
        for probes, among in self._plan():
            readings = []
            for probe in probes:
                readings.append(self._read_twice(probe, among))
                yield readings[-1]
            if len(readings) > 1 and any(
                r.uses and max(r.uses.values()) > Use.NOISE for r in readings
            ):
                yield self._read_twice(probes[0], among)  # to see whether the set-up comes again

    def _plan(self) -> Iterator[tuple[list[SampleAt], list[Held]]]:
        """The samples of each part that reaches a generator, and the generators to watch."""
        by_core = {id(held.rng.core): held for held in self._held}
        alike: Counter[object] = Counter()
        for path in self._parts.innermost_first(self._keys):
            part, among = self._parts.by_path[path], self._held
            if path != ROOT:
                reached = frozenset(cores_of(held_by(part=part)) & by_core.keys())
                alike[type(part), reached] += 1
                if not reached or alike[type(part), reached] > _ALIKE:
                    continue
                among = among if len(among) <= FEW else [by_core[core] for core in reached]
            yield self._parts.probes(path, self._keys), among

    def _read_twice(self, probe: SampleAt, among: list[Held]) -> _Reading:
        rngs = [*(held.rng for held in among), *global_rngs().values()]
        saved = [rng.get_state() for rng in rngs]

        def read() -> tuple[Content, list[object]]:
            for rng, state in zip(rngs, saved, strict=True):
                rng.set_state(state)
            return self._parts.content(probe), [held.rng.get_state() for held in among]

        (content, first), (again, second) = read(), read()
        uses = {
            held.name: Use.NOISE if one == two else Use.SET_UP if two == zero else Use.BOTH
            for held, zero, one, two in zip(among, saved, first, second, strict=False)
            if not zero == one == two
        }
        made_set_up = first != second
        keeps_a_cursor = made_set_up and (again is None or None in again or again != read()[0])
        return _Reading(probe, uses, content, keeps_a_cursor)

    def _read_but_not_moved(self, unseen: list[Held], readings: list[_Reading]) -> list[Held]:
        """Those that are copied or asked for their seed: with another state, samples change."""
        expected = [reading.content or () for reading in readings]

        def fields_like_before(scrambled: Sequence[Held]) -> list[set[int]]:
            others = observe(functools.partial(self._read_all, scrambled)).steps
            contents = [other.content or () for other in others] + [()] * len(readings)
            return [
                {n for n, (a, b) in enumerate(zip(*pair, strict=False)) if a == b and a is not None}
                for pair in zip(expected, contents, strict=False)
            ]

        control = functools.cache(lambda: fields_like_before(()))

        def culprits(group: list[Held], halvings: int) -> list[Held]:
            same = fields_like_before(group)
            if list(map(len, same)) == list(map(len, expected)):
                return []
            # A field such as the time differs anyway. If all do, nothing speaks for re-seeding.
            if any(control()) and all(map(set.issubset, control(), same)):
                return []
            if len(group) == 1 or halvings == _MOST_HALVINGS:
                return group
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            return [held for half in halves for held in culprits(half, halvings + 1)]

        return culprits(unseen, 0)


def made_set_up(read_again: Callable[[], Any], moved: list[Rng], has_new_data: bool) -> list[bool]:
    """For each generator that a batch has just moved: would it move otherwise a second time?"""
    ends = [rng.get_state() for rng in moved]

    def read(times: int) -> Iterator[tuple[Mark, list[bool]]]:
        for _ in range(times):
            mark = Trail(read_again()).mark()
            yield mark, [rng.get_state() != end for rng, end in zip(moved, ends, strict=True)]

    steps, complete = observe(functools.partial(read, 2))
    if complete and steps[0] != steps[1]:
        # A dataset with a cursor gives other samples each time, of which only some may draw noise.
        if not has_new_data or not any(steps[0][1]):
            return [False] * len(moved)
        steps, complete = observe(functools.partial(read, _CURSOR_READS))
    return [complete and all(differs[n] for _, differs in steps) for n in range(len(moved))]


def depends_on_history(
    parts: Parts, keys: Sequence[Any], prepare: Callable[[], object], reseed: Callable[[], object]
) -> bool:
    """Whether an index gives another sample after other reads, as with a cursor."""
    paths = parts.innermost_first(keys)[-_HISTORY_PARTS:]
    groups = [parts.probes(path, keys, _HISTORY_PROBES) for path in paths]

    def read(step: int) -> Iterator[Mark]:
        prepare()
        for probes in groups:
            items = []
            with contextlib.suppress(Exception):
                for probe in probes[::step]:
                    reseed()
                    items.append(tuple(map(digest, fields_of(parts.read(probe)))))
            yield Trail(items[::step]).mark()

    forwards, backwards = (observe(functools.partial(read, step)).steps for step in (1, -1))
    pairs = enumerate(zip(forwards, backwards, strict=False))
    if not (odd := [n for n, (a, b) in pairs if a.length == b.length and a.agrees(b) is False]):
        return False
    again = observe(functools.partial(read, 1)).steps  # noise from the system differs anyway
    return any(n < len(again) and again[n].agrees(forwards[n]) for n in odd)
