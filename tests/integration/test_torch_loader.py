"""The drop-in beside torch's own loader."""

import collections
import copy
import inspect
import multiprocessing
import random

import numpy as np
import pytest
import torch
import torch.utils.data as stock
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data.datapipes.iter import IterableWrapper

import dataloader
import dataloader.torch as ours
import shm
from tests.dataloader import test_faults, test_pipes, test_seeding
from tests.helpers import assert_same, flat, run_python, write_script
from tests.resuming import check_resuming

Pair = collections.namedtuple("Pair", "a b")


class Tagged(torch.Tensor):
    pass


LEAVES = [
    lambda t: t,
    lambda t: t.bfloat16(),
    lambda t: t > 2,
    lambda t: t.to(torch.complex64).conj(),
    lambda t: t.permute(list(range(t.ndim))[::-1]),
    lambda t: t.clone().requires_grad_(),
    lambda t: t.as_subclass(Tagged),
    lambda t: t.numpy(),
    lambda t: t.numpy().astype(np.uint8),
    lambda t: t.numpy().astype(np.int64 if t.sum() % 2 else np.float32),
    lambda t: t.sum().item(),
    lambda t: int(t.sum()),
    lambda t: bool(t.sum() % 2),
    lambda t: np.float32(t.sum().item()),
    lambda t: str(t.sum().item()),
    lambda t: str(t.sum().item()).encode(),
]


def random_sample(layout, index, depth=0):
    if depth == 2 or layout.random() < 0.4:
        shape = layout.choice([(), (0, 2), (3,), (2, 3), (100, 120)])
        values = torch.arange(int(np.prod(shape)), dtype=torch.float32).reshape(shape) % 7
        return layout.choice(LEAVES)(values + index)
    a, b = (random_sample(layout, index, depth + 1) for _ in range(2))
    return layout.choice(
        [(a, b), [a, b], {"a": a, "b": b}, Pair(a, b), collections.OrderedDict(a=a)]
    )


class Nested(stock.Dataset):
    def __init__(self, layout, length):
        self.layout, self.length = layout, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return random_sample(random.Random(self.layout), index)


class EagerSampler:
    def __iter__(self):
        return iter(torch.randperm(4).tolist())


def random_options(rng, length):
    generator = torch.Generator().manual_seed(1) if rng.random() < 0.5 else None
    samples = range(length)
    options = rng.choice(
        [
            {},
            {"shuffle": True},
            {"shuffle": True},
            {"sampler": stock.RandomSampler(samples, True, 37, generator)},
            {"sampler": stock.RandomSampler(samples, False, rng.randrange(1, 30), generator)},
            {"sampler": stock.SubsetRandomSampler([0, 3, 2], generator)},
            {"sampler": stock.WeightedRandomSampler(samples, 3, rng.random() < 0.5, generator)},
            {"sampler": stock.DistributedSampler(samples, 3, 1, drop_last=rng.random() < 0.5)},
            {"sampler": EagerSampler()},
        ]
    )
    options |= {"generator": generator, "batch_size": rng.choice([None, 1, 2, 5])}
    return options | {"drop_last": bool(options["batch_size"]) and rng.random() < 0.3}


def observe(module, dataset, seed, stop, **extra):
    """Two epochs, and the state of the generators after each."""
    options = random_options(random.Random(seed), len(dataset))
    torch.manual_seed(seed)
    loader, batches, states = module.DataLoader(dataset, **options | extra), [], []
    for _ in range(2):
        for step, batch in enumerate(loader):
            batches.append(batch)
            if step == stop:
                break
        states += [g.get_state() for g in (torch.default_generator, options["generator"]) if g]
    return batches, states


@pytest.mark.parametrize(("method", "cases"), [("fork", 150), ("spawn", 3), ("forkserver", 3)])
def test_batches_and_draws_are_torchs(method, cases):
    for seed in range(cases):
        rng = random.Random(f"{method}{seed}")
        dataset, stop = Nested(seed, rng.randrange(4, 20)), rng.choice([None, None, 0, 2])
        workers = {"num_workers": rng.randint(1, 2), "persistent_workers": rng.random() < 0.5}
        extra = workers if method != "fork" or rng.random() < 0.6 else {}
        indices, states = observe(
            stock, range(len(dataset)), seed, stop, collate_fn=copy.copy, **extra
        )
        convert = [stock.default_convert, lambda picked: stock.default_collate(picked)]
        expected = [
            convert[1]([dataset[n] for n in at])
            if isinstance(at, list)
            else convert[0](dataset[at])
            for at in indices
        ]
        context = {"multiprocessing_context": method} if extra else {}
        assert_same(observe(ours, dataset, seed, stop, **extra, **context), (expected, states))


def test_it_is_a_torch_loader_with_torchs_signature_and_attributes():
    theirs = inspect.signature(stock.DataLoader.__init__).parameters
    mine = inspect.signature(ours.DataLoader.__init__).parameters
    assert [(p.name, p.kind, p.default) for p in theirs.values()] == [
        (p.name, p.kind, p.default) for p in list(mine.values())[: len(theirs)]
    ]
    one, other = (m.DataLoader(range(4), 2, num_workers=1) for m in (ours, stock))
    assert isinstance(one, stock.DataLoader)
    for name in theirs.keys() - {"self", "shuffle", "sampler", "batch_sampler"}:
        assert getattr(one, name) == getattr(other, name)
    assert type(one.sampler) is type(other.sampler) and one.batch_sampler.sampler is one.sampler


def test_training_ends_with_bit_identical_weights():
    def train(module):
        torch.manual_seed(0)
        data = stock.TensorDataset(torch.randn(200, 64), torch.randint(3, (200,)))
        model = torch.nn.Sequential(
            torch.nn.Linear(64, 16), torch.nn.Dropout(), torch.nn.Linear(16, 3)
        )
        optimizer = torch.optim.Adam(model.parameters())
        loader = module.DataLoader(stock.random_split(data, [0.9, 0.1])[0], 16, True, num_workers=2)
        for _ in range(3):
            for inputs, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
        return list(model.state_dict().values())

    assert_same(train(ours), train(stock))


@pytest.mark.filterwarnings("ignore:Sparse", "ignore:.*quantiz")
def test_odd_tensors_cross_as_they_are(start_method):
    base = torch.arange(40_000.0).reshape(200, 200)
    samples = [
        base[:3].to_sparse(),
        base.to_sparse_csc(),
        base[5].as_subclass(Tagged),
        torch.nn.Parameter(base),
        base.T,
    ]
    loader = ours.DataLoader(samples, None, num_workers=1, multiprocessing_context=start_method)
    assert_same(list(loader), samples)
    with pytest.raises(RuntimeError, match="sparse"):
        list(ours.DataLoader(samples[:1]))
    with pytest.raises(RuntimeError, match=r"sample 0 has shape \(2,\), sample 1 has shape \(1,\)"):
        list(ours.DataLoader([torch.ones(2), torch.ones(1)], 2))


@pytest.mark.parametrize("kind", [torch.Tensor, float, tuple])
def test_entries_in_the_collate_map_are_used(monkeypatch, kind):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, collate_fn_map: len(batch))
    table = stock.TensorDataset(torch.ones(4, 10_000))
    for dataset in (table, [(0.5, np.ones(10_000))] * 4):
        expected = list(stock.DataLoader(dataset, 2))
        assert_same(list(ours.DataLoader(dataset, 2, num_workers=1)), expected)


def test_stock_datasets_and_default_collate_take_the_fast_path(monkeypatch):
    def collate(samples):
        (batch,) = stock.default_collate(samples)
        return batch, batch.is_shared()

    dataset = stock.Subset(stock.TensorDataset(torch.rand(8, 10_000)), [5, 1, 2, 0])
    loader = ours.DataLoader(dataset, 2, num_workers=1, collate_fn=collate)
    batches, expected = list(loader), list(stock.DataLoader(dataset, 2))
    assert not any(shared for _, shared in batches) and loader.stats().shared_bytes > 160_000
    monkeypatch.setattr(torch, "stack", None)  # a gather never stacks
    assert_same(list(ours.DataLoader(dataset, 2)), expected)


def test_a_library_that_collates_as_torch_does_writes_straight_into_the_batch():
    def collate(samples):
        batch = torch.utils.data._utils.collate.collate_tensor_fn(samples)
        return batch, batch.is_shared()

    data = torch.arange(40.0)[:, None].expand(40, 10_000)
    batches, shared = zip(*ours.DataLoader(data, 2, num_workers=1, collate_fn=collate), strict=True)
    assert torch.equal(torch.cat(batches), data) and not any(shared)


def test_the_weighted_sampler_goes_beyond_2_to_the_24():
    weights = torch.zeros(2**24 + 2)
    weights[-1] = 1
    assert list(ours.WeightedRandomSampler(weights, 2)) == [2**24 + 1] * 2
    sampler = stock.WeightedRandomSampler(weights, 1)
    assert flat(ours.DataLoader(range(len(weights)), sampler=sampler)) == [2**24 + 1]


@pytest.mark.parametrize("workers", [0, 2])
def test_torchs_datapipes_work_unchanged(workers):
    def run(module):
        torch.manual_seed(0)
        pipe = IterableWrapper(range(30)).shuffle().set_shuffle(False).sharding_filter().map(abs)
        loader = module.DataLoader(pipe, 4, True, num_workers=workers)
        return [flat(loader), flat(loader), torch.rand(1).item()]

    assert run(ours) == run(stock)


class Split(stock.IterableDataset):
    def __iter__(self):
        info = stock.get_worker_info()
        assert info.dataset is self and info.seed == torch.initial_seed()
        assert torch.get_num_threads() == 1
        return iter(range(info.id, 8, info.num_workers))


@pytest.mark.parametrize("module", [ours, dataloader])
def test_torchs_worker_info_is_right(module, start_method):
    loader = module.DataLoader(Split(), num_workers=2, multiprocessing_context=start_method)
    assert flat(loader) == list(range(8))


def test_worker_info_is_right_for_a_stream_that_imports_torch_late(tmp_path):
    script = """
        import dataloader as dl
        class Late:
            def __iter__(self):
                import torch
                yield torch.utils.data.get_worker_info().id
        print(list(dl.DataLoader(Late(), None, num_workers=2)))
    """
    assert run_python(write_script(tmp_path, script)).stdout == "[0, 1]\n"


class Holder:
    def __init__(self):
        self.private, self.shared = torch.arange(10_000), torch.zeros(1).share_memory_()
        self.alias, self.ours = self.private.numpy(), shm.zeros(2)
        self.consumer = torch.from_dlpack(self.ours)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        for tensor in (self.private, self.shared, self.consumer):
            tensor += 1
        return int(self.alias[0]), self.ours[0].item()


def test_a_users_tensors_are_not_moved_and_shared_ones_stay_shared(start_method):
    held = Holder()
    address = held.private.data_ptr()
    loader = ours.DataLoader(held, None, num_workers=1, multiprocessing_context=start_method)
    assert list(loader) == [[1, 1.0]]
    assert held.private.data_ptr() == address and not held.private.is_shared()
    assert (held.alias[0], held.shared.item(), held.consumer[0].item()) == (0, 1, 0)
    held.ours[1] = 5
    assert held.consumer[1] == 5 and held.ours.is_shared()


def add_up(queue, results):
    results.put([batch.sum().item() for batch in queue.get()])


@pytest.mark.parametrize("width", [4, 20_000])
def test_a_batch_that_is_shared_queued_or_converted_stays_intact(width):
    data = torch.arange(60.0)[:, None].expand(60, width)
    context = multiprocessing.get_context("fork")
    queue, results = context.SimpleQueue(), context.SimpleQueue()
    other = context.Process(target=add_up, args=(queue, results))
    other.start()
    batches = iter(ours.DataLoader(data, 1, num_workers=1, prefetch_factor=1))
    shared, queued, converted = (next(batches) for _ in range(3))
    aliases = [shared.numpy(), queued.numpy(), converted.numpy()]
    shared.share_memory_(), queue.put([shared, queued])
    assert results.get() == [0, width]
    del shared, queued, converted
    assert len([batch.sum() for batch in batches]) == 57
    other.join(), queue.close(), results.close()
    assert [np.unique(alias).tolist() for alias in aliases] == [[0], [1], [2]]
    del aliases
    torch.multiprocessing.reductions.shared_cache.free_dead_references()  # in 2.6 they hold on


HIDDEN = ({"rng": torch.Generator().manual_seed(3)},)


class Noisy:
    def __init__(self):
        self.rng = torch.Generator().manual_seed(0)

    def __len__(self):
        return 7

    def __getitem__(self, index):
        rngs = None, self.rng, HIDDEN[0]["rng"]
        return torch.cat([torch.rand(1, generator=rng, dtype=torch.float64) for rng in rngs])


def test_torchs_generators_are_reseeded(start_method):
    options = {"num_workers": 2, "multiprocessing_context": start_method, "seed": 0}
    with ours.DataLoader(Noisy(), 2, True, persistent_workers=True, **options) as loader:
        values = flat(loader) + flat(loader)
    inline, before = ours.DataLoader(Noisy(), 2, True, seed=0), torch.get_rng_state()
    assert len(np.unique(values)) == 42 and flat(inline) + flat(inline) == values
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_resuming_with_a_generator_or_a_seed(workers, persistent):
    options = {"num_workers": workers, "persistent_workers": persistent, "shuffle": True}
    data = Noisy() if workers else range(7)
    check_resuming(lambda: ours.DataLoader(Noisy(), 3, seed=1, **options))
    check_resuming(
        lambda: ours.DataLoader(data, 3, generator=torch.Generator().manual_seed(1), **options)
    )


def test_resuming_on_the_global_generator_finishes_the_epoch_and_loads_safely(tmp_path):
    loader = ours.DataLoader(Noisy(), 2, True, num_workers=2)
    batches = iter(loader)
    next(batches)
    torch.save(loader.state_dict(), tmp_path / "state")
    rest, loader = flat(batches), ours.DataLoader(Noisy(), 2, True, num_workers=1)
    loader.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    assert flat(loader) == rest


def test_torchdatas_stateful_samplers_are_asked_for_their_state():
    from torchdata.stateful_dataloader.sampler import BatchSampler, RandomSampler

    def make():
        sampler = RandomSampler(range(7), generator=torch.Generator().manual_seed(0))
        return ours.DataLoader(range(7), batch_sampler=BatchSampler(sampler, 2, False))

    first, second = make(), make()
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert flat(second) == flat(batches)


def test_the_plain_loader_keeps_each_array_type():
    sample = torch.ones(2, dtype=torch.bfloat16), np.ones(2), shm.ones(2), 1
    (batch,) = dataloader.DataLoader([sample], num_workers=1)
    assert list(map(type, batch)) == [torch.Tensor, np.ndarray, shm.Tensor, np.ndarray]
    padded = dataloader.pad_collate(3)([sample[0], sample[0][:1]])
    assert_same(tuple(padded), (torch.tensor([[1, 1], [1, 3]]).bfloat16(), torch.tensor([2, 1])))


def test_the_profiler_sees_the_drop_in_and_says_what_it_misses_of_torchs(tmp_path):
    script = """
        import torch, dataloader.torch
        for module in (torch.utils.data, dataloader.torch):
            list(module.DataLoader(range(9), num_workers=1))
    """
    said = run_python("-m", "dataloader.bottleneck", write_script(tmp_path, script)).stdout
    assert said.count("Verdict") == 1 and "are not seen" in said


def test_subclasses_keep_their_own_attributes_and_torchs_back_door(monkeypatch):
    class Custom(ours.DataLoader):
        def __init__(self):
            self.seed = "mine"
            super().__init__(range(4), 2)
            self.device = "meta"
            self._DataLoader__initialized = False
            self.batch_sampler = [[3], [1]]

    assert flat(Custom()) == [3, 1] and Custom().seed == "mine"
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "2")
    assert flat(ours.DataLoader(IterableWrapper(range(4)).sharding_filter())) == [0, 1, 2, 3]


class TestThePlainLoadersTests:
    """Those whose expectations do not depend on the type of the batches."""

    @pytest.fixture(autouse=True)
    def loader_class(self, monkeypatch):
        monkeypatch.setattr(dataloader, "DataLoader", ours.DataLoader)
        return ours.DataLoader

    @pytest.fixture
    def start_method(self):
        return "fork"


for module, names in {
    test_pipes: ["life_cycle_in_a_loader", "shuffle_rules"],
    test_seeding: [
        "nothing_repeats_and_a_second_run_is_the_same",
        "twins_stay_twins_and_the_users_seed_matters",
        "a_stream_that_splits_itself_gives_each_sample_once",
    ],
    test_faults: [
        name.removeprefix("test_")
        for name in vars(test_faults)
        if name.startswith("test_") and "travel" not in name and "dev_shm" not in name
    ],
}.items():
    for name in names:
        setattr(
            TestThePlainLoadersTests, f"test_{name}", staticmethod(getattr(module, f"test_{name}"))
        )
