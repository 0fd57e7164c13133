"""States in torch's own checkpoints, and the private names of libraries that they depend on."""

import io
import itertools

import datasets
import lightning.pytorch.loops.fetchers
import pytest
import torch
import torch.distributed.checkpoint as dcp

import dataloader.torch
from tests.dataloader import released
from tests.helpers import flat
from tests.integration.loaders import any_loader
from tests.resuming import check_resuming


@any_loader
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")
@pytest.mark.parametrize("name", ["noise", "stateful sampler", "stateful stream", "drawing reader"])
def test_torchs_checkpoints_load_into_a_fresh_loader(kind, name, tmp_path):
    def make():
        dataset, options = released.PROGRAMS[name]()
        return kind(dataset, 2, **options)

    with make() as saved, make() as distributed, make() as weights_only:
        list(itertools.islice(batches := iter(saved), 2))
        dcp.save({"loader": saved}, checkpoint_id=tmp_path)
        dcp.load({"loader": distributed}, checkpoint_id=tmp_path)
        torch.save(saved.state_dict(), file := io.BytesIO())
        weights_only.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert flat(batches) == flat(distributed) == flat(weights_only)


@pytest.mark.parametrize("common", [False, True])
def test_a_rank_takes_rank_0s_order_only_if_it_had_the_same_seed(common, monkeypatch):
    def make(rank):
        monkeypatch.setenv("RANK", str(rank))
        torch.manual_seed(0 if common else rank)
        return dataloader.torch.DataLoader(range(100 * rank, 100 * rank + 20), 2, shuffle=True)

    monkeypatch.setenv("WORLD_SIZE", "2")
    expected = flat(make(1))[2:]
    next(iter(first := make(0)))
    state = first.state_dict()
    (second := make(1)).load_state_dict(state)
    assert flat(second) == expected


def stream():
    return datasets.Dataset.from_dict({"n": list(range(23))}).to_iterable_dataset(num_shards=2)


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s.filter(lambda row: row["n"] % 3),
        lambda s: s.filter(lambda rows: [n % 3 > 0 for n in rows["n"]], batched=True, batch_size=5),
        lambda s: s.map(lambda rows: {"n": rows["n"] * 2}, batched=True, batch_size=5),
        lambda s: s.batch(1),
    ],
)
@pytest.mark.parametrize("version", [datasets.__version__, "4.0.0"])
def test_a_hugging_face_stream_resumes_exactly_after_any_step(change, version, monkeypatch):
    monkeypatch.setattr(datasets, "__version__", version)
    check_resuming(lambda: dataloader.DataLoader(change(stream()), 2), epochs=1)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (datasets.iterable_dataset, "BufferShuffledExamplesIterable"),
        (lightning.pytorch.loops.fetchers, "_PrefetchDataFetcher"),
    ],
)
def test_a_private_name_that_has_gone_raises(module, name, monkeypatch):
    loader = dataloader.torch.DataLoader(stream(), 2)
    monkeypatch.delattr(module, name)
    with pytest.raises(RuntimeError, match=f"has no {name} any more"):
        list(loader)
