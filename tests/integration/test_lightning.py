import lightning
import psutil
import pytest
import torch

from dataloader.pipes import IterableWrapper
from dataloader.torch import DataLoader
from tests.helpers import run_python
from tests.integration.launching import joined, reports
from tests.integration.programs import lightning_fit
from tests.integration.programs.common import Noisy
from tests.integration.programs.lightning_fit import Recorder, make_trainer

pytestmark = [
    pytest.mark.filterwarnings("ignore:The '.*dataloader' does not have many workers"),
    pytest.mark.filterwarnings("ignore:You defined a `validation_step` but have no"),
    pytest.mark.filterwarnings("ignore:.*isinstance.treespec, LeafSpec.*is deprecated"),
    pytest.mark.filterwarnings("ignore:Checkpoint directory .* exists and is not empty"),
    pytest.mark.filterwarnings("ignore:GPU available but not used"),
]


def fit(folder, loader, checkpoint=None, **options):
    model = Recorder()
    make_trainer(folder, **options).fit(model, loader, ckpt_path=checkpoint)
    return model.steps


def column(steps, name, epoch):
    return joined(step[name] for step in steps if step["epoch"] == epoch)


def test_fit_sees_each_sample_once_in_each_epoch_with_new_noise(tmp_path, workers):
    steps = fit(tmp_path, DataLoader(Noisy(), 4, shuffle=True, num_workers=workers))
    orders = [column(steps, "index", epoch) for epoch in range(3)]
    assert [sorted(order) for order in orders] == [list(range(48))] * 3
    assert orders[0] != orders[1] != orders[2]
    assert len(set(joined(step["noise"] for step in steps))) == 3 * 48
    assert set(joined(step["ours"] for step in steps)) == {workers > 0}


def test_the_order_is_that_of_the_stock_loader(tmp_path):
    def order(kind):
        torch.manual_seed(0)
        loader = kind(Noisy(), 4, shuffle=True, num_workers=2)
        return [step["index"] for step in fit(tmp_path, loader)]

    assert order(DataLoader) == order(torch.utils.data.DataLoader)


OPTIONS = {
    "inline": {"seed": 5},
    "workers": {"seed": 5, "num_workers": 2},
    "persistent": {"seed": 5, "num_workers": 2, "persistent_workers": True},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("step", [4, 12, 16], ids=["first epoch", "end of epoch", "second epoch"])
def test_a_resumed_fit_gives_exactly_the_rest(tmp_path, options, step):
    whole = fit(tmp_path, DataLoader(Noisy(), 4, shuffle=True, **options), save_every=4)
    loader = DataLoader(Noisy(), 4, shuffle=True, **options)
    rest = fit(tmp_path, loader, checkpoint=tmp_path / f"step={step}.ckpt", save_every=4)
    assert rest == whole[step:]


def test_without_a_seed_the_saved_epoch_is_completed(tmp_path, workers):
    whole = fit(tmp_path, DataLoader(Noisy(), 4, shuffle=True, num_workers=workers), save_every=16)
    loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=workers)
    rest = fit(tmp_path, loader, checkpoint=tmp_path / "step=16.ckpt", save_every=16)
    assert column(rest, "index", 1) == column(whole[16:], "index", 1)
    assert sorted(column(rest, "index", 2)) == list(range(48))


@pytest.mark.parametrize("step", [4, 12, 16], ids=["first epoch", "end of epoch", "second epoch"])
def test_a_fit_on_a_pipe_resumes_exactly(tmp_path, step):
    def make():
        pipe = IterableWrapper(range(48)).shuffle(buffer_size=8).map(Noisy().__getitem__)
        return DataLoader(pipe, 4, num_workers=2, seed=5)

    whole = fit(tmp_path, make(), save_every=4)
    rest = fit(tmp_path, make(), checkpoint=tmp_path / f"step={step}.ckpt", save_every=4)
    assert [batch["index"] for batch in rest] == [batch["index"] for batch in whole[step:]]


def test_a_checkpoint_passes_a_weights_only_load(tmp_path):
    fit(tmp_path, DataLoader(Noisy(), 4, shuffle=True, num_workers=2), save_every=5, max_epochs=1)
    saved = torch.load(tmp_path / "step=5.ckpt", weights_only=True)
    [state] = saved["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=2)
    loader.load_state_dict(state)
    assert sum(1 for _ in loader) == 12 - 5


@pytest.mark.parametrize("persistent", [False, True])
def test_a_limit_on_batches_starts_each_epoch_afresh(tmp_path, persistent):
    loader = DataLoader(Noisy(), 4, num_workers=2, persistent_workers=persistent)
    steps = fit(tmp_path, loader, limit_train_batches=2)
    assert joined(step["index"] for step in steps) == list(range(8)) * 3


def test_lightnings_seeding_hook_repeats_no_noise(tmp_path, monkeypatch):
    class TorchNoise(Noisy):
        def __getitem__(self, index):
            return {"noise": torch.rand((), dtype=torch.float64)}

    def noise():
        lightning.seed_everything(1, workers=True)
        steps = fit(tmp_path, DataLoader(TorchNoise(), 4, num_workers=2))
        return joined(step["noise"] for step in steps)

    for name in "PL_GLOBAL_SEED", "PL_SEED_WORKERS":  # so that they are removed afterwards
        monkeypatch.setenv(name, "0")
    first = noise()
    assert len(set(first)) == 3 * 48
    assert noise() == first


def test_persistent_workers_last_for_the_fit_and_end_at_teardown(tmp_path):
    def children():
        return {child.pid for child in psutil.Process().children(recursive=True)} - before

    class Watcher(Recorder):
        def on_train_epoch_end(self):
            alive.append(children())

    before, alive = set(), []
    before = children()
    loaders = [DataLoader(Noisy(), 4, num_workers=2, persistent_workers=True) for _ in range(2)]
    trainer = make_trainer(tmp_path)
    trainer.fit(Watcher(), *loaders)
    assert len(alive[0]) == 4
    assert alive == [alive[0]] * 3
    assert not children()  # though the trainer and the loaders are still held


@pytest.mark.timeout(180)
def test_two_processes_share_the_samples_keep_our_options_and_resume(tmp_path):
    run_python(lightning_fit.__file__, tmp_path, timeout=170)
    whole, resumed = reports(tmp_path, "whole"), reports(tmp_path, "resumed")
    rebuilt = {"new": True, "sampler": "DistributedSampler", "options": [5, 7, True]}
    assert [rank["loader"] for rank in whole + resumed] == [rebuilt] * 4
    steps = joined(rank["steps"] for rank in whole)
    orders = [column(steps, "index", epoch) for epoch in range(3)]
    assert [sorted(order) for order in orders] == [list(range(48))] * 3
    assert orders[0] != orders[1] != orders[2]
    assert len(set(joined(step["noise"] for step in steps))) == 3 * 48
    assert [rank["steps"] for rank in resumed] == [rank["steps"][8:] for rank in whole]
    assert reports(tmp_path, "pipe") == [[0, 4, 8] * 2, [12] * 6]
