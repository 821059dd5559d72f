"""Workers and schedulers that come and go in the middle of a job."""

import os
import signal
import subprocess
import sys
import time

import pytest
from distributed import Client

import lknn
from lknn.config import RunOptions
from lknn.runtime.cluster import connect
from lknn.runtime.dask_workers import DaskWorkers
from lknn.runtime.placement import start_workers
from lknn.runtime.workers import Call
from tests.processes.watching import free_ports

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def run(workers, function, *arguments):
    return workers.run("query", [Call(function, arguments)], False, lambda: None)[0]


def die_once(mark):
    if not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return "done"


def test_the_only_workers_task_goes_to_its_successor(tmp_path):
    with start_workers(RunOptions(workers=1, device="cpu"), "", ()) as workers:
        assert run(workers, die_once, tmp_path / "died") == "done"


def test_a_worker_that_joins_late_is_inspected_too(tmp_path, monkeypatch):
    monkeypatch.setattr("lknn.runtime.dask_workers.REFRESH_SECONDS", 0.05)
    with Client(processes=False, n_workers=1, protocol="tcp://", **LOOPBACK) as client:
        (workers := DaskWorkers(client)).require([str(tmp_path)])
        monkeypatch.setattr("lknn.runtime.dask_workers.VERSION", "9.9")
        assert run(workers, abs, -1) == 1
        client.cluster.scale(2)
        client.wait_for_workers(2)
        time.sleep(0.1)
        with pytest.raises(lknn.LknnError, match=r"and this job 9\.9") as raised:
            run(workers, abs, -1)
    assert not isinstance(raised.value, lknn.InputError)


def test_a_lost_scheduler_is_named():
    (port,) = free_ports(1)
    line = [sys.executable, "-m", "dask", "scheduler", "--host", "127.0.0.1", "--port", str(port)]
    with (
        subprocess.Popen([*line, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]) as server,
        pytest.raises(lknn.LknnError, match=f"scheduler at .*{port} was lost"),
    ):
        try:
            with connect(f"tcp://127.0.0.1:{port}") as client:
                waiting = client.submit(abs, -1)
                server.kill()
                waiting.result()
        finally:
            server.kill()
