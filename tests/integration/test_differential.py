"""The quick part of the differential test. `make differential` runs 2,000 programs."""

import dataclasses

import pytest

from tests.helpers import ROOT, run_python
from tests.integration.differential import oracle
from tests.integration.differential.oracle import Result
from tests.integration.differential.programs import PARTS, POOL, TRAINING, Program, build

QUICK = 100
TRAIN, VALIDATION = list(range(TRAINING)), list(range(TRAINING, POOL))


def result(train=(TRAIN, TRAIN), validation=(VALIDATION, VALIDATION), noise=([], [])):
    return Result({"train": train, "validation": validation}, {"train": noise})


def test_wherever_torch_is_right_both_loaders_give_its_samples():
    command = "-m", "tests.integration.differential", "--count", QUICK
    assert " 0 failures" in run_python(*command, cwd=ROOT, timeout=280).stdout


@pytest.mark.parametrize("part", PARTS)
def test_the_quick_seeds_use_every_option(part):
    assert {getattr(build(seed), part) for seed in range(QUICK)} == set(PARTS[part])


def test_the_oracle_accepts_the_same_samples_in_another_order():
    assert oracle.is_right(Program(), result())
    assert not oracle.find_fault(Program(), result(), result(train=(TRAIN[::-1], TRAIN)))


@pytest.mark.parametrize(
    "wrong",
    [
        pytest.param(result(train=(TRAIN, TRAIN[1:])), id="lost"),
        pytest.param(result(train=(TRAIN, [*TRAIN, 0])), id="repeated"),
        pytest.param(result((TRAIN, TRAIN[1:]), (VALIDATION, [0, *VALIDATION])), id="leaked later"),
        pytest.param(Result(error="hang"), id="hung"),
    ],
)
def test_the_oracle_rejects_a_wrong_result(wrong):
    assert not oracle.is_right(Program(), wrong)
    assert oracle.find_fault(Program(), result(), wrong)


def test_the_oracle_rejects_a_clean_split_that_is_not_torchs():
    other = result([TRAIN[1:]] * 2, [[0, *VALIDATION]] * 2)
    assert oracle.is_right(Program(), other) and oracle.find_fault(Program(), result(), other)


def test_the_oracle_rejects_noise_that_repeats():
    fresh = result(noise=([0.1, 0.2], [0.3, 0.4]))
    in_workers = result(noise=([0.1, 0.1], [0.3, 0.4]))
    in_epochs = result(noise=([0.1, 0.2], [0.1, 0.2]))
    noisy = Program(noise="every sample", workers=2)
    sampling = dataclasses.replace(noisy, kind="sampling stream")
    for program, wrong in ((noisy, in_workers), (noisy, in_epochs), (sampling, in_workers)):
        assert not oracle.find_fault(program, wrong, fresh)
        assert "repeated" in oracle.find_fault(program, wrong, wrong)


def test_the_oracle_allows_a_refusal_only_where_earlier_epochs_matter():
    refusal = Result(error="CheckpointError", refused=True)
    program = Program(memory="cursor", resume="mid-epoch", cut_epoch=1, cut_batch=1)
    assert not oracle.find_fault(program, result(), refusal)
    for change in ({"memory": "cache"}, {"cut_epoch": 0}, {"workers": 1}):
        assert oracle.find_fault(dataclasses.replace(program, **change), result(), refusal)


def test_rare_noise_beside_a_cursor_and_a_lazy_order_is_not_taken_for_set_up():
    command = "-m", "tests.integration.differential", "--first=1397", "--count=1"
    assert " 0 failures" in run_python(*command, cwd=ROOT).stdout
