"""A real `dask scheduler` and `dask worker` processes that share only an S3 store."""

import io
import os
import socket
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from distributed import Client

from tests import oracle
from tests.jobs.harness import command
from tests.processes.s3 import SECRET, serving_s3
from tests.processes.watching import start, wait_for_line, worker_processes
from tests.samples import clustered

SCRIPT = Path(__file__).parents[2] / "infra" / "local-cluster.sh"


def test_a_job_on_s3_survives_a_lost_worker(tmp_path):
    rows, queries = clustered(6000, 8, 0)[0], clustered(1500, 8, 1)[0]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    with serving_s3("cluster") as s3:
        fs = s3.filesystem()
        for name, values in (("rows", rows), ("queries", queries)):
            np.save(content := io.BytesIO(), values)
            fs.pipe_file(f"cluster/{name}.npy", content.getvalue())
        path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        cluster = psutil.Popen(
            [SCRIPT, "3", "2GB", str(port)], env=os.environ | s3.environment | path, cwd=tmp_path
        )
        try:
            with Client(address, timeout=60, set_as_default=False) as client:
                client.wait_for_workers(3, timeout=60)
            options = ["--partition-rows", 1000, "--scheduler", address]
            job = start(
                "build",
                "s3://cluster/rows.npy",
                "--index",
                "s3://cluster/index",
                *options,
                environment=s3.environment,
            )
            assert wait_for_line(job, "partition: done")
            lost = worker_processes(cluster)[0]
            for process in (lost.parent(), lost):  # its nanny too, or it would be replaced
                process.kill()
            log = job.stderr.read()
            assert job.wait() == 0, log
            places = ["s3://cluster/index", "s3://cluster/queries.npy", "--out", "s3://cluster/out"]
            done = command("neighbors", *places, "--scheduler", address, **s3.environment)
            assert done.returncode == 0, done.stderr
        finally:
            cluster.terminate()
            cluster.wait(30)
        found = pd.read_parquet(io.BytesIO(fs.cat_file("cluster/out/queries.parquet")))
        np.testing.assert_array_equal(
            found["neighbor"], oracle.nearest(rows, queries, 5)[1].ravel()
        )
        stored = fs.find("cluster")
        assert not [
            key for key in stored if key.endswith("lock") or ("/ingest/" in key and "out/" in key)
        ]
        assert not any(
            SECRET.encode() in fs.cat_file(key)
            for key in stored
            if key.endswith((".json", ".html"))
        )
