import pytest

from tests.helpers import eventually, is_gone
from tests.integration.launching import joined, reports, torchrun
from tests.integration.programs import ranks
from tests.integration.programs.ranks import BATCH_SIZE, KILLED_AFTER, SIZE, STEPS

pytestmark = pytest.mark.timeout(240)
ALL = list(range(SIZE))
each_loader = pytest.mark.parametrize("name", ["plain", "torch", "pipe", "torch pipe"])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    killed = torchrun(2, ranks.__file__, "train", folder, check=False)
    assert "SIGKILL" in killed.stdout, killed.stdout
    torchrun(3, ranks.__file__, "train", folder)
    return folder


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    torchrun(2, ranks.__file__, "share", folder)
    return folder


@pytest.mark.parametrize("name", ["plain", "torch"])
def test_two_ranks_that_are_killed_resume_as_three(trained, name):
    killed, resumed = reports(trained, "killed"), reports(trained, "resumed")
    assert [len(rank[name][1]) for rank in killed] == [KILLED_AFTER * BATCH_SIZE] * 2
    assert [len(rank[name][1]) for rank in resumed] == [24] * 3
    for epoch in range(3):
        assert sorted(joined(rank[name][epoch] for rank in killed + resumed)) == ALL


def test_the_workers_of_killed_ranks_end(trained):
    workers = joined(reports(trained, "workers"))
    assert len(workers) >= 8
    eventually(lambda: all(map(is_gone, workers)))


@each_loader
def test_a_peek_on_one_rank_does_not_change_what_the_ranks_share(shared, name):
    def shares(run):
        by_rank = [rank[run] for rank in reports(shared, "shared")]
        return [[[index for index, _ in rank[epoch]] for rank in by_rank] for epoch in range(2)]

    first, second = shares(f"{name}, peek")
    assert sorted(joined(first)) == sorted(joined(second)) == ALL
    assert first != second
    assert [first, second] == shares(name)


@each_loader
def test_ranks_draw_different_noise(shared, name):
    rows = joined(joined(rank[name]) for rank in reports(shared, "shared"))
    assert len({noise for _, noise in rows}) == 2 * SIZE


def test_a_repeated_pipe_ends_on_the_same_step_on_every_rank(shared):
    expected = {workers: [2 * BATCH_SIZE] * STEPS for workers in "023"}
    assert reports(shared, "steps") == [expected] * 2


def test_without_padding_each_sample_is_evaluated_once(shared):
    assert sorted(joined(reports(shared, "evaluated"))) == list(range(SIZE + 1))
