import os

import pytest

# Read when the libraries are imported, and inherited by the programs that tests start.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    GLOO_SOCKET_IFNAME="lo",
    JAX_PLATFORMS="cpu",
)


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:This DataLoader will create")  # on 2 cores


@pytest.fixture(params=[0, 2], ids="{}-workers".format)
def workers(request):
    return request.param
