"""Whether torch's result is right, and whether ours is as good."""

import dataclasses
import itertools
from collections import Counter


@dataclasses.dataclass(frozen=True)
class Result:
    """`numbers` and `noise` hold a list for each epoch, under "train" and "validation"."""

    numbers: dict = dataclasses.field(default_factory=dict)
    noise: dict = dataclasses.field(default_factory=dict)
    error: str | None = None
    refused: bool = False  # the error is a CheckpointError, raised on resuming


def is_right(program, result):
    """Each epoch has each sample once, and no sample is ever on both sides of the split."""
    if result.error or program.kind == "sampling stream":
        return False
    epochs = zip(*result.numbers.values(), strict=True)
    sides = [set(itertools.chain(*side)) for side in result.numbers.values()]
    complete = all(sorted(itertools.chain(*epoch)) == list(program.pool) for epoch in epochs)
    return complete and sum(map(len, sides)) == len(program.pool)


def may_refuse(program):
    """New workers cannot know what the old ones had read in earlier epochs."""
    keeps_dataset = program.persistent or not program.workers
    in_later_epoch = program.resume == "mid-epoch" and program.cut_epoch > 0
    return program.depends_on_earlier_reads and keeps_dataset and in_later_epoch


def needs_fresh_noise(program):
    """Where one generator's noise cannot be parted from its set-up, it may repeat as in torch."""
    if program.kind != "indexed" or not program.workers:
        return False
    if program.noise_generator == "own" or program.setup in ("none", "init"):
        return True  # by the time that there is a loader, the generator makes only noise
    return program.noise == "every sample" and not program.depends_on_earlier_reads


def find_fault(program, torchs, ours):
    """What is wrong with our result, or None."""
    if ours.error:
        return None if ours.refused and may_refuse(program) else ours.error
    if program.kind == "sampling stream":
        return _sampling_fault(torchs, ours)
    return _sample_fault(torchs, ours) or (
        _noise_fault(ours) if needs_fresh_noise(program) else None
    )


def _sample_fault(torchs, ours):
    # This holds after any resume too: a right result keeps the split of its first epoch.
    for role, epochs in torchs.numbers.items():
        for epoch, (expected, got) in enumerate(zip(epochs, ours.numbers[role], strict=True)):
            lost, extra = Counter(expected) - Counter(got), Counter(got) - Counter(expected)
            if lost or extra:
                return (
                    f"other samples: {role} lacks {lost.total()} of torch's {len(expected)} "
                    f"in epoch {epoch}, and has {extra.total()} more"
                )
    return None


def _noise_fault(ours):
    for role, epochs in ours.noise.items():
        if repeats := _count_repeats(itertools.chain(*epochs)):
            return f"repeated noise: {repeats} values in {role}"
    return None


def _sampling_fault(torchs, ours):
    for epoch, pair in enumerate(zip(torchs.noise["train"], ours.noise["train"], strict=True)):
        expected, got = pair
        if len(got) != len(expected):
            return f"other length: {len(got)} samples in epoch {epoch}, not {len(expected)}"
        if repeats := _count_repeats(got):
            return f"repeated draws: {repeats} of {len(got)} in epoch {epoch}"
    return None


def _count_repeats(values):
    return sum(count - 1 for count in Counter(values).values())
