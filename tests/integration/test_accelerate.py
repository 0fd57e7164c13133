import itertools

import accelerate
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import set_seed

from dataloader.torch import DataLoader, use_in_accelerate
from tests.integration.launching import joined, reports, torchrun
from tests.integration.programs import accelerate_ranks
from tests.integration.programs.accelerate_ranks import Stream, make_pipe, rows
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
    with pytest.raises(ValueError, match=r"cannot have a seed.*set_seed"):
        make_accelerator().prepare(DataLoader(Noisy(), seed=1))


def test_a_subclasses_own_attributes_are_not_taken_for_our_options(ours):
    loader = type("Own", (Stock,), {"seed": 1, "backend": "mine"})(Noisy(), 4)
    assert column(rows(make_accelerator().prepare(loader))) == list(range(48))


@pytest.mark.parametrize("seed", [None, 4])
@pytest.mark.parametrize("dispatch", [None, False])
def test_a_prepared_pipe_is_shuffled_anew_and_skips_what_it_gave(ours, dispatch, seed):
    def prepare(global_seed):
        set_seed(global_seed)
        loader = DataLoader(make_pipe(), 4, shuffle=True, num_workers=2, seed=seed)
        return make_accelerator(dispatch_batches=dispatch).prepare(loader)

    loader = prepare(0)
    first, second = column(rows(loader)), column(rows(loader))
    assert sorted(first) == sorted(second) == list(range(48)) and first != second
    loader = prepare(0)
    torch.rand(1)
    loader.set_epoch(1)
    if (skipping := skip_first_batches(loader, 5)).iteration != 1:  # as in old releases
        with pytest.raises(RuntimeError, match="forgets the epoch"):
            rows(skipping)
        skipping.set_epoch(1)
    assert column(rows(skipping)) == second[20:]
    assert (column(rows(prepare(1))) == first) == (seed is not None)


def test_a_prepared_pipe_that_is_left_early_moves_on_unless_its_epoch_is_set(ours):
    def head(loader):
        return rows(itertools.islice(loader, 2))

    loader = make_accelerator().prepare(DataLoader(make_pipe().shuffle().repeat(), 4))
    first, second = head(loader), head(loader)
    assert column(first) != column(second) and column(first, "noise") != column(second, "noise")
    loader.set_epoch(1)
    assert column(head(loader)) == column(second)


def test_it_undoes_itself_after_an_error():
    with pytest.raises(KeyError), use_in_accelerate():
        raise KeyError
    assert type(make_accelerator().prepare(DataLoader(Noisy())).base_dataloader) is Stock


def test_a_prepared_pipe_goes_on_from_its_state(ours):
    def prepare():
        return make_accelerator().prepare(DataLoader(make_pipe(), 4, True, num_workers=2))

    whole, resumed = prepare(), prepare()
    rows(whole)
    batches = iter(whole)
    next(batches)
    resumed.load_state_dict(whole.state_dict())
    assert rows(resumed) + rows(resumed) == rows(batches) + rows(whole)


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

    @pytest.mark.parametrize("name", ["dispatched", "sharded", "dispatched pipe", "sharded pipe"])
    def test_they_share_a_stream(self, two_ranks, name):
        batches = joined(reports(two_ranks, name))
        assert sorted(column(batches)) == list(range(48))
        assert all(column(batches, "ours"))

    @pytest.mark.parametrize("name", ["skipped", "restored", "restored stream", "restored pipe"])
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
