import pytest
from distributed import Client

from tests.jobs.harness import Harness


@pytest.fixture(scope="module")
def client():
    """The caller's own Dask client, which lknn's functions pick up."""
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with Client(processes=False, n_workers=1, threads_per_worker=2, **local) as opened:
        yield opened


@pytest.fixture
def jobs(client, tmp_path):
    return Harness(tmp_path)
