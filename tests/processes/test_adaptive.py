"""A cluster that starts and stops its workers as its scheduler's backlog demands."""

import time

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster, get_worker

import lknn
from lknn.search.view import StoredView
from tests import oracle
from tests.jobs.harness import Harness
from tests.processes.watching import wait_until
from tests.samples import clustered

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}


@pytest.fixture
def cluster():
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),
        LocalCluster(n_workers=0, threads_per_worker=1, processes=False, **LOOPBACK) as cluster,
        Client(cluster),
    ):
        yield cluster


def test_a_cluster_grows_from_no_worker_to_three_and_back(cluster, tmp_path, monkeypatch):
    rows, queries = clustered(300, 6, 0)[0], clustered(40_000, 6, 1)[0]
    jobs, match, searchers = Harness(tmp_path), StoredView.search_shard, set()

    def slow_match(*arguments):
        """Stands for a large index: a search takes long until three workers have shared it."""
        searchers.add(get_worker().address)
        time.sleep(0 if len(searchers) >= 3 else 1)
        return match(*arguments)

    cluster.adapt(minimum=0, maximum=3, interval="100ms", target_duration="2s")
    index = jobs.build(rows, k=2)
    wait_until(lambda: not cluster.scheduler.workers)
    monkeypatch.setattr(StoredView, "search_shard", slow_match)
    found = jobs.neighbors(index, queries)["neighbor"]
    assert len(searchers) >= 3
    np.testing.assert_array_equal(found, oracle.nearest(rows, queries, 2)[1].ravel())
    wait_until(lambda: not cluster.scheduler.workers and not cluster.scheduler.tasks)


def test_a_job_gives_up_only_if_no_worker_has_been_asked_for(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("lknn.runtime.dask_workers.WAIT_FOR_WORKERS", 0.1)
    rows = clustered(50, 3, 0)[0]
    with pytest.raises(lknn.LknnError, match="has had no worker"):
        Harness(tmp_path).build(rows)
    wait_until(lambda: not cluster.scheduler.tasks)

    # A batch queue holds the request for a second.
    monkeypatch.setattr(LocalCluster, "requested", {"a queued job"})
    cluster.loop.add_callback(cluster.loop.call_later, 1, cluster.scale, 1)
    assert lknn.build(rows, tmp_path / "index")["rows"] == 50
