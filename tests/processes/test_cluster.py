"""A real `dask scheduler` and `dask worker` processes that share only an S3 store."""

import contextlib
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster, Security

from tests import oracle
from tests.jobs.harness import command
from tests.processes.s3 import SECRET, put, serving_s3
from tests.processes.watching import (
    INFRA,
    local_services,
    start,
    wait_for_line,
    worker_processes,
)
from tests.samples import clustered

ROWS, QUERIES = clustered(6000, 8, 0)[0], clustered(1500, 8, 1)[0]
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def survives_a_lost_worker(s3, scheduler):
    fs, cluster = s3.filesystem(), ("--scheduler", scheduler)
    put(fs, "cluster/rows.npy", ROWS)
    put(fs, "cluster/queries.npy", QUERIES)
    build = "build", "s3://cluster/rows.npy", "--index", "s3://cluster/index"
    job = start(*build, "--partition-rows", 1000, *cluster, environment=s3.environment)
    assert wait_for_line(job, "partition: done")
    lost = worker_processes(psutil.Process())[0]
    for process in (lost.parent(), lost):  # its nanny too, or it would be replaced
        process.kill()
    log = job.stderr.read()
    assert job.wait() == 0, log
    places = "s3://cluster/index", "s3://cluster/queries.npy", "--out", "s3://cluster/out"
    done = command("neighbors", *places, *cluster, **s3.environment)
    assert done.returncode == 0, done.stderr

    found = pd.read_parquet(io.BytesIO(fs.cat_file("cluster/out/queries.parquet")))
    np.testing.assert_array_equal(found["neighbor"], oracle.nearest(ROWS, QUERIES, 5)[1].ravel())
    stored = fs.find("cluster")
    assert not [key for key in stored if key.endswith("lock") or "out/.lknn/parts" in key]
    texts = (fs.cat_file(key) for key in stored if key.endswith((".json", ".html")))
    assert not any(SECRET.encode() in text for text in texts)


def test_a_job_on_s3_survives_a_lost_worker(tmp_path):
    services = "scheduler", "worker", "worker", "worker"
    with (
        serving_s3("cluster") as s3,
        local_services(ENVIRONMENT | s3.environment, tmp_path, *services) as scheduler,
    ):
        survives_a_lost_worker(s3, scheduler)


@pytest.fixture
def hosts():
    """Three network namespaces on a bridge of this machine's own, which leads nowhere else."""
    if not os.environ.get("LKNN_TEST_NAMESPACES") or not shutil.which("ip"):
        pytest.skip("changes this machine's network: as root, set LKNN_TEST_NAMESPACES=1")
    with contextlib.ExitStack() as undo:

        def ip(line, undoing=None):
            subprocess.run(["ip", *line.split()], check=True)
            if undoing:
                undo.callback(ip, undoing)

        ip("link add lknn0 up type bridge", "link delete lknn0")
        ip("address add 10.231.77.1/29 dev lknn0")
        for host in (2, 3, 4):
            ip(f"netns add lknn{host}", f"netns delete lknn{host}")
            ip(f"link add lknn{host} up master lknn0 type veth peer eth0 netns lknn{host}")
            ip(f"-n lknn{host} address add 10.231.77.{host}/29 dev eth0")
            for device in ("eth0", "lo"):
                ip(f"-n lknn{host} link set {device} up")
        yield "10.231.77.1", {f"lknn{host}": f"10.231.77.{host}" for host in (2, 3, 4)}


def test_workers_on_hosts_of_their_own(hosts, tmp_path):
    bridge, namespaces = hosts
    scheduler = f"tcp://{bridge}:8786"
    with serving_s3("cluster", bridge) as s3, contextlib.ExitStack() as stack:

        def service(name, host, *wrapper):
            own = {"LKNN_HOST": host, "DASK_SCHEDULER_ADDRESS": scheduler} | s3.environment
            line = [*wrapper, INFRA / "service.sh", name]
            process = stack.enter_context(
                subprocess.Popen(line, env=ENVIRONMENT | own, cwd=tmp_path)
            )
            stack.callback(process.terminate)

        service("scheduler", bridge)
        for name, address in namespaces.items():
            service("worker", address, "ip", "netns", "exec", name)
        with Client(scheduler, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(3, timeout=60)
            workers = client.scheduler_info()["workers"].values()
            assert {worker["host"] for worker in workers} == set(namespaces.values())
        survives_a_lost_worker(s3, scheduler)


def test_dasks_tls_settings_are_honoured(tmp_path):
    security = Security.temporary()
    (pem := tmp_path / "own.pem").write_text(security.tls_client_key + security.tls_client_cert)
    settings = {
        f"DASK_DISTRIBUTED__COMM__TLS__{key}": str(pem) for key in ("CA_FILE", "CLIENT__CERT")
    }
    np.save(tmp_path / "rows.npy", ROWS[:100])
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tls://"}
    with LocalCluster(n_workers=1, processes=False, security=security, **local) as cluster:
        build = "build", "rows.npy", "--index", "index", "--scheduler", cluster.scheduler_address
        refused, done = (command(*build, cwd=tmp_path, **given) for given in ({}, settings))
    assert (refused.returncode, done.returncode) == (2, 0), refused.stderr + done.stderr
    assert "Cannot reach the Dask scheduler" in refused.stderr
