"""The Ray back end, on a real cluster of two nodes."""

import os
import pickle
import socket
import threading
import time

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster

import dataloader as dl
import shm
from dataloader.pipes import IterableWrapper
from dataloader.ray import RayOptions
from tests.dataloader.test_faults import Faulty, PickyError, kill, raise_picky
from tests.dataloader.test_seeding import Curriculum, Everywhere, PermuteThenSplit
from tests.helpers import ROOT, assert_same, eventually, flat, is_gone, run_python, write_script
from tests.resuming import through_json

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    pytest.skip("Ray must see only loopback: use tools/loopback-only", allow_module_level=True)

pytestmark = [
    pytest.mark.timeout(180),
    # Ray's own processes and files.
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::FutureWarning:ray"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


@pytest.fixture(autouse=True)
def no_leaks():
    """A cluster starts processes as it sees fit, so here it is the actors that are counted."""
    yield
    if ray.is_initialized():
        eventually(
            lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 30
        )


def test_it_starts_a_local_ray_and_stops_only_that(tmp_path):
    script = """
        import signal, ray, dataloader as dl
        with dl.DataLoader(range(2), None, num_workers=1, backend="ray") as loader:
            print(list(loader), ray.is_initialized(), signal.getsignal(signal.SIGTERM))
        print(ray.is_initialized())
        ray.init(address="local", include_dashboard=False)
        with loader:
            print(list(loader))
        print(ray.is_initialized())
    """
    said = run_python(write_script(tmp_path, script), timeout=150).stdout
    assert said.splitlines() == ["[0, 1] True 0", "False", "[0, 1]", "True"]


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        head = {"num_cpus": 1, "include_dashboard": False, "object_store_memory": 200 << 20}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        cluster.second = cluster.add_node(num_cpus=1, object_store_memory=200 << 20)
        ray.init(cluster.address)
        yield cluster
        ray.shutdown()
        cluster.shutdown()


def remote(dataset, batch_size=2, backend="ray", **options):
    return dl.DataLoader(dataset, batch_size, num_workers=2, backend=backend, **options)


def test_batches_equal_local_ones_and_checkpoints_move_between_them(cluster):
    dataset = dl.StackDataset(Everywhere(), shm.ones(6, 10_000), np.ones((6, 10_000)))
    local = dl.DataLoader(dataset, 2, True, num_workers=2, seed=3)
    expected = [*local, *local]
    with remote(dataset, shuffle=True, seed=3, persistent_workers=True) as loader:
        batches = [*loader, next(iter(loader))]
        local.load_state_dict(through_json(loader.state_dict()))
        batches.append(next(iter(local)))
        loader.load_state_dict(through_json(local.state_dict()))
        assert_same([*batches, *loader], expected)
        assert loader.stats().batches == 5 and batches[0][2].flags.writeable


def test_streams_hooks_and_persistent_workers(cluster):
    assert sorted(flat(remote(PermuteThenSplit(), 16))) == list(range(160))
    dataset = Curriculum()

    def hook(worker):
        dl.get_worker_info().dataset.order += 0  # the dataset's arrays are writable
        os.environ["HOOKED"] = f"{worker} {os.getpid()}"

    def collate(samples):
        return samples[0][0], os.environ["HOOKED"]

    with remote(
        dataset, worker_init_fn=hook, collate_fn=collate, persistent_workers=True
    ) as loader:
        dataset.set_epoch(1)
        first = list(loader)
        dataset.set_epoch(2)
        assert list(loader) == [(2, who) for _, who in first]
    assert [who[0] for _, who in first] == ["0", "1"]
    eventually(lambda: all(is_gone(int(who.split()[1])) for _, who in first), 30)


def test_errors_and_a_lost_actor(cluster, tmp_path):
    batches = iter(remote(Faulty(raise_picky)))
    with pytest.raises(PickyError, match="sample 5"):
        list(batches)
    assert flat(batches) == list(range(6, 12))
    with pytest.warns(dl.WorkerRestartWarning, match="was lost"):
        assert flat(remote(Faulty(kill, tmp_path / "once"))) == list(range(12))
    with pytest.raises(pickle.PicklingError, match=r"dataset\.fault"):
        list(remote(Faulty(threading.Lock())))
    with pytest.raises(dl.WorkerTimeoutError):
        list(remote(Faulty(lambda: time.sleep(60)), sampler=[5], timeout=1))


def test_actors_that_cannot_be_placed_are_an_error(cluster):
    with pytest.raises(dl.WorkerError, match=r"room for 0 of the 2 workers.*'TPU': 1"):
        iter(remote(range(4), backend=RayOptions(resources={"TPU": 1})))
    with pytest.raises(dl.WorkerError, match="found no place in 1 seconds"):
        list(
            remote(range(4), backend=RayOptions(num_gpus=1, autoscaling=True, placement_timeout=1))
        )


@pytest.mark.parametrize("as_pipe", [False, True])
def test_a_node_removed_in_mid_epoch_loses_nothing(cluster, as_pipe):
    table, seen = np.repeat(np.arange(300)[:, None], 20_000, 1), []
    dataset = IterableWrapper(table).shuffle(buffer_size=9) if as_pipe else table
    with pytest.warns(dl.WorkerRestartWarning):
        for step, batch in enumerate(remote(dataset, shuffle=True, prefetch_factor=2)):
            seen += batch[:, -1].tolist()
            if step == 10:
                cluster.remove_node(cluster.second, allow_graceful=False)
    cluster.second = cluster.add_node(num_cpus=1, object_store_memory=200 << 20)
    assert sorted(seen) == list(range(300))
