import gc
import multiprocessing
import signal
from multiprocessing import forkserver, resource_sharer

import pytest
from hypothesis import HealthCheck, settings

from shm import system
from tests.helpers import START_METHODS, Resources, eventually

pytest_plugins = ["tests.flaky_plugin"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--start-method", choices=START_METHODS, help="in place of Python's default")


def pytest_sessionstart(session):
    session.names_before = Resources.now().names


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session):
    def left_behind():
        return Resources.now().names - session.names_before

    if session.config.getoption("numprocesses") and not eventually(
        lambda: not left_behind(), fail=False
    ):
        print(f"\nFAILED: shared-memory names were left behind: {left_behind()}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_runtest_setup(item):
    if system.IS_PORTABLE and item.get_closest_marker("linux"):
        pytest.skip("the portable calls cannot do this")
    method = "fork" if item.get_closest_marker("forks") else item.config.option.start_method
    multiprocessing.set_start_method(method, force=True)


@pytest.fixture(scope="session", autouse=True)
def multiprocessing_helpers():
    """These stay for the life of a program, so they start before anything is counted."""
    multiprocessing.set_forkserver_preload(["dataloader", "pytest", "hypothesis"])
    forkserver.ensure_running()
    multiprocessing.Value("i")  # opens the heap of shared values


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background jobs ignore SIGINT, and the tests' programs would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_leaks():
    """Fails a test that leaves a process, a descriptor or a shared-memory name behind."""
    before = Resources.now()
    yield
    resource_sharer.stop()  # started by multiprocessing when a descriptor crosses a queue

    def left_behind():
        if Resources.now().beyond(before):
            gc.collect()
        return Resources.now().beyond(before)

    eventually(lambda: not left_behind(), fail=False)
    assert not left_behind()


@pytest.fixture(params=START_METHODS)
def start_method(request):
    return request.param
