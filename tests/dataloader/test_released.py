"""States that version 0.1.0 has written. The file is never regenerated."""

import json
from pathlib import Path

import pytest

import dataloader as dl
from dataloader.pipes import IterableWrapper
from tests.dataloader import released
from tests.resuming import through_json

SAVED = json.loads((Path(__file__).parent / "states_v1_by_source.json").read_text())


@pytest.mark.sweep
@pytest.mark.parametrize("case", SAVED)
@pytest.mark.parametrize("saved_again_after", [None, 0, 1])
def test_every_kind_of_source_resumes_with_the_same_batches(case, saved_again_after):
    name, saved, got = case.partition(",")[0], SAVED[case], []
    state = saved["state"]
    for count in (None,) if saved_again_after is None else (saved_again_after, None):
        with released.ranks_of(name), released.make(name, seed=9) as loader:
            loader.load_state_dict(state)
            loader.set_epoch(saved["epoch"])
            for batch in () if count == 0 else loader:
                got.append(batch.tolist())
                if count:
                    break
            state = through_json(loader.state_dict())
    assert got == saved["rest"]


@pytest.mark.parametrize(
    ("name", "dataset", "options"),
    [
        ("subset", dl.Subset(range(99), list(range(12))), {"shuffle": True}),
        ("keys", range(10), {"sampler": list(range(10))}),
        ("sampling inline", released.Shuffling(), {}),
        ("sampling source", IterableWrapper(released.Shuffling()).repeat(2), {}),
    ],
)
def test_their_checksums_are_still_checked(name, dataset, options):
    loader = dl.DataLoader(dataset, 2, **options)
    with pytest.raises(dl.CheckpointError):
        loader.load_state_dict(SAVED[f"{name}, in the first epoch"]["state"])
        list(loader)
