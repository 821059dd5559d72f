"""Jobs are killed, starved of disk and cut off from S3 at random points, then run again.

`make chaos` sets LKNN_CHAOS_FAULTS for a long run.
"""

import collections
import contextlib
import io
import itertools
import os
import random
import resource
import subprocess
import time

import numpy as np
import pandas as pd
import psutil
import pytest

from lknn import paths
from lknn.store import locks
from tests import oracle
from tests.processes.s3 import serving_s3, using_s3
from tests.processes.watching import is_running, start, wait_for_line, wait_until, worker_processes
from tests.samples import clustered

FAULTS = int(os.environ.get("LKNN_CHAOS_FAULTS", 3))
ROWS, QUERIES = clustered(12_000, 12, 0)[0], clustered(3000, 12, 1)[0]
BUILD = ["ingest", "preprocess", "partition", "trees", "survey", "labels", "train", "calibrate"]
UPDATE = ["ingest", "delete", "preprocess", "partition", "trees"]
COMPACT = ["partition", "trees", "survey", "labels", "train", "calibrate"]
ANSWER = ["ingest", "check", "query", "audit", "write", "report"]


class Chaos:
    """Runs a command until it succeeds, with a fault in each of some stages on the way."""

    def __init__(self, rng, s3, disk):
        self.rng, self.s3, self.disk = rng, s3, disk
        self.struck, self.losses = collections.Counter(), random.Random(1)

    def run(self, arguments, stages, kinds, budget):
        chosen = sorted(self.rng.sample(range(len(stages)), min(budget, len(stages))))
        for stage in chosen:
            if self._attempt(arguments, stages, stage, self.rng.choice(kinds)):
                return
        job = start(*arguments, environment=self.s3.environment)
        log = job.stderr.read()
        assert job.wait() == 0, log

    def _attempt(self, arguments, stages, stage, kind):
        options = ["--workers", 2] if kind == "worker" else []
        before = {"build": "--index", "compact": "compact"}.get(arguments[0], "--out")
        place = arguments[arguments.index(before) + 1]
        self.locked_folder = f"{place}/.lknn" if before == "--out" else place
        job = start(*arguments, *options, environment=self.s3.environment)
        earlier = []
        if stage and not wait_for_line(job, f"{stages[stage - 1]}: done", earlier):
            assert job.wait() == 0, "".join(earlier)
            return True
        time.sleep(self.rng.uniform(0, 0.02) if stage else self.rng.uniform(0.35, 0.6))
        if kind == "outage" and not stage:  # the job must have a lock to lose
            wait_until(lambda: paths.exists(f"{self.locked_folder}/lock") or not is_running(job))
        log = ""
        self.struck[kind, stages[stage]] += is_running(job)
        with contextlib.suppress(psutil.NoSuchProcess), getattr(self, f"_{kind}")(job):
            log = job.stderr.read()
        status = job.wait()
        # A worker's death may stop a job only before its cluster has formed.
        survived = (1,) if "cluster did not start" in log else (0,)
        expected = {"driver": (0, -9), "worker": survived, "replies": (0,)}
        assert status in expected.get(kind, (0, 1)), log
        return status == 0

    @contextlib.contextmanager
    def _driver(self, job):
        children = job.children(recursive=True)
        job.kill()
        yield
        wait_until(lambda: not any(map(is_running, children)))

    @contextlib.contextmanager
    def _worker(self, job):
        wait_until(lambda: worker_processes(job) or not is_running(job))
        for worker in worker_processes(job)[:1]:
            worker.kill()
        yield

    @contextlib.contextmanager
    def _disk(self, job):
        if self.disk is None:
            job.rlimit(resource.RLIMIT_FSIZE, (100, 100))  # every write but the smallest fails
            yield
            return
        with contextlib.suppress(OSError), open(self.disk / "ballast", "wb", 0) as ballast:
            while ballast.write(bytes(1 << 20)):
                pass
        yield
        (self.disk / "ballast").unlink()

    @contextlib.contextmanager
    def _s3(self, job):
        with self.s3.proxy.failing("error"):
            time.sleep(self.rng.uniform(0.2, 4))
        yield

    @contextlib.contextmanager
    def _replies(self, job):
        """Requests still reach S3, but a tenth of their replies are lost until the job ends."""
        with self.s3.proxy.failing(lambda *_: "lost reply" if self.losses.random() < 0.1 else None):
            yield

    @contextlib.contextmanager
    def _outage(self, job):
        """The job is cut off for longer than its lease, and another takes its folder meanwhile."""
        with contextlib.ExitStack() as rival:
            with self.s3.proxy.failing("cut"):
                rival.enter_context(locks.locked(self.locked_folder))
                count = len(self.s3.proxy.forwarded)
            yield
            late = [path for _, path in self.s3.proxy.writes_since(count) if "readers" not in path]
            assert not late
            # The rival can still write. Its file must go, because the job may have been cut off
            # before it marked the folder as an index, and lknn refuses a folder of other files.
            paths.write_json(written := f"{self.locked_folder}/parts/start/rival.json", None)
            paths.remove(written)


@pytest.fixture
def small_disk(tmp_path):
    """A file system that can really be filled, where this user may mount one."""
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        yield None
        return
    yield disk
    subprocess.run(["umount", disk], check=True)


def test_results_after_faults_are_those_of_an_undisturbed_job(tmp_path, small_disk, monkeypatch):
    rng, truth = random.Random(0), oracle.nearest(ROWS, QUERIES, 5)
    # The index is built with some wrong rows, which an update then replaces by the first ones.
    parts = {"first": ROWS[:300], "rows": ROWS[300:], "wrong": QUERIES[:200], "queries": QUERIES}
    for name, values in parts.items():
        np.save(tmp_path / f"{name}.npy", values)
    with serving_s3("chaos") as s3, using_s3(s3.direct, monkeypatch):
        chaos, fs = Chaos(rng, s3, small_disk), s3.filesystem()
        for number in itertools.count():
            if (left := FAULTS - chaos.struck.total()) <= 0:
                break
            on_s3 = number % 4 == 3
            root = f"s3://chaos/{number}" if on_s3 else f"{small_disk or tmp_path}/{number}"
            kinds = (
                ["s3", "replies", "outage"] if on_s3 else ["driver"] * 5 + ["disk"] * 3 + ["worker"]
            )
            options = ["--engine", "learned", "--recall", 0.95, "--partition-rows", 4000]
            for names, stages in ((("rows", "wrong"), BUILD), (("first", "rows"), UPDATE)):
                files = [tmp_path / f"{name}.npy" for name in names]
                arguments = ["build", *files, "--index", f"{root}/index", *options]
                chaos.run(arguments, stages, kinds, -(-left // 4))
            if number % 3 == 1:
                chaos.run(["compact", f"{root}/index"], COMPACT, kinds, -(-left // 4))
            for recall in (1, 0.95):
                places = [f"{root}/index", tmp_path / "queries.npy", "--out", f"{root}/{recall}"]
                stages = [stage for stage in ANSWER if recall < 1 or stage != "audit"]
                chaos.run(["neighbors", *places, "--recall", recall], stages, kinds, -(-left // 4))
                result = f"{root}/{recall}/queries.parquet"
                table = pd.read_parquet(io.BytesIO(fs.cat_file(result)) if on_s3 else result)
                found = table["neighbor"].to_numpy().reshape(-1, 5)
                assert oracle.recall(found, truth[1]) >= recall
                if recall == 1:
                    np.testing.assert_array_equal(found, truth[1])
                    np.testing.assert_allclose(table["distance"], truth[0].ravel(), rtol=1e-14)
                if not on_s3:
                    assert sorted(os.listdir(f"{root}/{recall}")) == [
                        ".lknn",
                        "queries.parquet",
                        "report.html",
                        "report.json",
                    ]
                    assert "parts" not in os.listdir(f"{root}/{recall}/.lknn")
            print(chaos.struck.total(), "faults:", sorted(chaos.struck.items()))
