"""Whether the generators of a pipe's source only change the order of its items, or add noise.

One that decides which items come may split training from validation, and has to be left alone.
"""

import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

from dataloader.inspection.digest import Digest, digest
from dataloader.inspection.throwaway import observe
from dataloader.inspection.trail import Field, Kind, Trail, fields_of
from dataloader.pipes.step import Step
from dataloader.seeding import sample
from dataloader.seeding.catalog import Held, cores_of, held_by
from dataloader.seeding.generators import global_rngs
from dataloader.seeding.verdicts import Use, Verdicts
from dataloader.worker.managed import Setting

_ITEMS = 1024


class _Reading(NamedTuple):
    fields: tuple[Field, ...]
    """Checksums of the items in their order."""
    contents: list[Digest]
    """The same in any order, if the source has ended."""
    unique: list[bool]
    """For each field, whether it tells all items apart."""
    moved: set[str]


def judge_sources(sources: list[Step], setting: Setting, held: list[Held]) -> Verdicts:
    verdicts = Verdicts()
    for source in sources:
        cores = cores_of(held_by(source=source))
        if own := [one for one in held if id(one.rng.core) in cores]:
            # Any other source may be a live one, from which a trial would take items for good.
            reads_again = setting.seat.readers > 1 or source.survives_a_crash()
            noise = _noise_of(source, own) if reads_again and not source.is_one_shot() else set()
            verdicts |= Verdicts(
                {o.name: Use.NOISE if o.name in noise else Use.SET_UP for o in own}
            )
    return verdicts


def _noise_of(source: Step, held: list[Held]) -> set[str]:
    def read_twice() -> Iterator[_Reading]:
        yield _read(source, held)
        for one in held:
            one.rng.reseed(1, 1)
        yield _read(source, held)

    readings, complete = observe(read_twice)
    if not complete or len(readings[0].fields) != len(readings[1].fields):
        return set()
    first, second = readings
    same = [
        (one.checksum is not None and one == other) or (content is not None and content == again)
        for one, other, content, again in zip(
            first.fields, second.fields, first.contents, second.contents, strict=True
        )
    ]
    names = (equal for f, equal in zip(first.fields, same, strict=True) if f.kind == Kind.NAMES)
    identified = any(map(operator.and_, first.unique, same)) and all(names)
    keeps_its_items = identified or all(same)
    return first.moved & second.moved if keeps_its_items else set()


def _read(source: Step, held: list[Held]) -> _Reading:
    before = [one.rng.get_state() for one in held]
    sample.current.set(sample.Scope("trial", [0]))
    for rng in global_rngs().values():
        rng.reseed(0, 0)
    source.reset()
    trail, rows = Trail(), []
    for item in itertools.islice(source.generate(), _ITEMS):
        trail.add(item)
        rows.append(list(map(digest, fields_of(item))))
    columns = list(itertools.zip_longest(*rows, fillvalue=0))
    ended = len(rows) < _ITEMS
    contents = [digest(sorted(c)) if ended and None not in c else None for c in columns]
    moved = {one.name for one, was in zip(held, before, strict=True) if one.rng.get_state() != was}
    return _Reading(trail.mark().fields, contents, [len(set(c)) == len(c) for c in columns], moved)
