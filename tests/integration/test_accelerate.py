import accelerate
import pytest
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import set_seed

import dataloader
from dataloader.torch import DataLoader, use_in_accelerate
from tests.integration.launching import joined, reports, torchrun
from tests.integration.programs import accelerate_ranks
from tests.integration.programs.accelerate_ranks import Stream, rows
from tests.integration.programs.common import Noisy

Stock = torch.utils.data.DataLoader
OPTIONS = {"reseed": False, "threads_per_worker": 2, "skip_errors": OSError, "max_restarts": 7}


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def ours():
    with use_in_accelerate():
        yield


def make_accelerator(**config):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))


def column(batches, name="index"):
    return joined(batch[name] for batch in batches)


def test_accelerate_swaps_in_a_stock_loader_except_during_the_call():
    def kind():
        return type(make_accelerator().prepare(DataLoader(Noisy(), 4)).base_dataloader)

    assert kind() is Stock
    with use_in_accelerate():
        with use_in_accelerate():
            assert kind() is DataLoader
        assert kind() is DataLoader
    assert kind() is Stock


@pytest.mark.parametrize("kind", [DataLoader, Stock])
@pytest.mark.parametrize("dataset", [Noisy(), Stream()], ids=["indexed", "stream"])
def test_our_workers_load_after_prepare_and_after_skipping(ours, kind, dataset):
    prepared = make_accelerator().prepare(kind(dataset, 4, num_workers=2))
    whole = rows(prepared)
    assert sorted(column(whole)) == list(range(48))
    assert all(column(whole, "ours"))
    rest = rows(skip_first_batches(prepared, 5))
    assert column(rest) == column(whole[5:])
    assert all(column(rest, "ours"))


def test_our_options_are_carried(ours):
    loader = DataLoader(Noisy(), 4, num_workers=2, **OPTIONS)
    prepared = make_accelerator().prepare(loader)
    for rebuilt in prepared, skip_first_batches(prepared, 1), skip_first_batches(loader, 1):
        assert {name: getattr(rebuilt, name) for name in OPTIONS} == OPTIONS


def test_the_calls_options_are_for_stock_loaders():
    with use_in_accelerate(max_restarts=9):
        stock, own = make_accelerator().prepare(Stock(Noisy()), DataLoader(Noisy(), max_restarts=1))
    assert (stock.max_restarts, own.max_restarts) == (9, 1)


def test_an_option_that_cannot_be_carried_is_named(ours):
    with pytest.raises(TypeError, match="not device, seed"):
        use_in_accelerate(seed=1, device="cpu")
    with pytest.warns(UserWarning, match="seed= has no effect.*set_seed"):
        assert make_accelerator().prepare(DataLoader(Noisy(), seed=1)).seed is None


def test_isinstance_still_knows_every_loader(ours):
    prepared = make_accelerator().prepare(Stock(Noisy()))
    for loader in Stock(Noisy()), DataLoader(Noisy()), prepared:
        assert isinstance(loader, Stock)
        assert isinstance(loader, accelerate.data_loader.DataLoader)
    assert not isinstance([], accelerate.data_loader.DataLoader)


def test_set_seed_gives_the_stock_order_and_the_same_noise_with_any_workers():
    def run(workers):
        set_seed(3)
        loader = make_accelerator().prepare(Stock(Noisy(), 4, shuffle=True, num_workers=workers))
        return rows(loader) + rows(loader)

    stock = run(2)
    with use_in_accelerate():
        one, two = run(1), run(2)
    assert column(two) == column(stock)
    assert one == two
    assert len(set(column(two, "noise"))) == 2 * 48


@pytest.mark.parametrize("dataset", [Noisy, Stream])
@pytest.mark.parametrize("stop", [5, 12], ids=["mid-epoch", "end of epoch"])
def test_save_state_holds_our_position(ours, tmp_path, dataset, stop):
    def prepare():
        accelerator = make_accelerator(use_stateful_dataloader=True)
        loader = DataLoader(dataset(), 4, shuffle=dataset is Noisy, num_workers=2)
        return accelerator, accelerator.prepare(loader)

    accelerator, loader = prepare()
    assert type(loader.base_dataloader) is DataLoader
    batches = iter(loader)
    for _ in range(stop):
        next(batches)
    accelerator.save_state(tmp_path)
    rest = rows(batches) or rows(loader)
    accelerator, loader = prepare()
    accelerator.load_state(tmp_path)
    assert column(rows(loader)) == column(rest)


class Sentences:
    def __len__(self):
        return 48

    def __getitem__(self, index):
        if index == 47:
            raise OSError("unreadable")
        return {"input_ids": torch.tensor([index, 1, 2]), "labels": index % 2}


class Tagged(Sentences):
    def __getitem__(self, index):
        ours = dataloader.get_worker_info() is not None
        return {"input_ids": torch.tensor([index, ours, 2]), "labels": index % 2}


def train(folder, dataset, checkpoint=None, **arguments):
    """The first two tokens of each sentence that the model was trained on, and the trainer."""

    def record(model, args, kwargs):
        if model.training:
            seen.extend(kwargs["input_ids"][:, :2].tolist())

    seen = []
    set_seed(0)
    config = transformers.BertConfig(
        vocab_size=48,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
    )
    model = transformers.BertForSequenceClassification(config)
    model.register_forward_pre_hook(record, with_kwargs=True)
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=3,
        per_device_train_batch_size=4,
        dataloader_num_workers=2,
        save_steps=16,
        disable_tqdm=True,
        **arguments,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=dataset, eval_dataset=dataset)
    trainer.train(resume_from_checkpoint=checkpoint)
    return seen, trainer


@pytest.mark.parametrize("persistent", [False, True])
def test_the_trainer_loads_with_our_workers_in_the_stock_order(tmp_path, persistent):
    stock_seen, _ = train(tmp_path / "a", Tagged(), dataloader_persistent_workers=persistent)
    with use_in_accelerate():
        seen, trainer = train(tmp_path / "b", Tagged(), dataloader_persistent_workers=persistent)
        assert trainer.predict(Tagged()).label_ids.tolist() == [0, 1] * 24
    assert seen == [[index, True] for index, _ in stock_seen]
    assert not any(ours for _, ours in stock_seen)


def test_the_trainer_resumes_in_mid_epoch(ours, tmp_path):
    whole, _ = train(tmp_path, Tagged())
    rest, _ = train(tmp_path, Tagged(), checkpoint=str(tmp_path / "checkpoint-16"))
    assert rest == whole[16 * 4 :]
    assert all(ours for _, ours in rest)


def test_the_trainer_takes_our_options_from_the_call(tmp_path):
    with use_in_accelerate(skip_errors=OSError):
        seen, _ = train(tmp_path, Sentences())
    assert sorted(index for index, _ in seen) == sorted(list(range(47)) * 3)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerate")
    torchrun(2, accelerate_ranks.__file__, folder)
    return folder


@pytest.mark.timeout(180)
class TestTwoProcesses:
    def test_they_share_each_epoch_and_draw_different_noise(self, two_ranks):
        epochs = [joined(ranks) for ranks in zip(*reports(two_ranks, "epochs"), strict=True)]
        assert [sorted(column(epoch)) for epoch in epochs] == [list(range(48))] * 2
        assert column(epochs[0]) != column(epochs[1])
        assert len(set(column(joined(epochs), "noise"))) == 2 * 48
        assert all(column(joined(epochs), "ours"))

    @pytest.mark.parametrize("name", ["dispatched", "sharded"])
    def test_they_share_a_stream(self, two_ranks, name):
        batches = joined(reports(two_ranks, name))
        assert sorted(column(batches)) == list(range(48))
        assert all(column(batches, "ours"))

    @pytest.mark.parametrize("name", ["skipped", "restored", "restored stream"])
    def test_they_resume(self, two_ranks, name):
        first, second = reports(two_ranks, name)
        for expected, rest in first, second:
            assert len(rest) == 4
            assert column(rest) == column(expected)

    @pytest.mark.parametrize(
        ("name", "advice"),
        [("one file", "register_for_checkpointing"), ("read ahead", "dispatch_batches=False")],
    )
    def test_a_state_that_cannot_be_trusted_is_refused(self, two_ranks, name, advice):
        assert [advice in message for message in reports(two_ranks, name)] == [True, True]
