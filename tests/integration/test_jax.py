"""JAX runs in a process of its own: once it has started, it objects to every fork."""

import pytest

from tests.helpers import run_python
from tests.integration.launching import reports
from tests.integration.programs import jax_arrays

each_run = pytest.mark.parametrize(
    "run", ["inline", "inline arrays", "spawn", "spawn arrays", "persistent", "forkserver"]
)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    run_python("-W", "error", jax_arrays.__file__, folder)
    return reports(folder, "jax")[0]


@each_run
def test_device_put_copies_no_array_of_32_kb_or_more(results, run):
    assert set(results[run]["copied"]) <= {"small"}


@each_run
def test_its_arrays_outlast_later_batches_and_the_loader(results, run):
    assert results[run]["changed"] == []


@each_run
def test_a_computation_under_way_reads_its_own_batch(results, run):
    assert results[run]["totals"] == list(range(3, 240, 4))


def test_torch_is_not_imported(results):
    assert not results["torch"]
