"""One writer at a time on S3, whatever becomes of its requests."""

import io
import subprocess
import sys
import threading
import time

import pandas as pd
import pytest
from moto.s3.models import s3_backends

import lknn
from lknn import paths
from lknn.errors import LockLostError
from lknn.pipeline import answering
from lknn.store import locks, pins
from lknn.store.workspace import clear_workspace
from tests.processes.s3 import serving_s3, using_s3
from tests.processes.watching import wait_until
from tests.samples import clustered

ROWS = clustered(100, 8, 0)[0]
LEASE = 2.0
FOLDER, LOCK = "s3://own/index", "own/index/lock"
# A job in another process, with this file's short lease.
RIVAL = f"""
import sys, lknn.cli, lknn.store.locks
lknn.store.locks.LEASE_SECONDS = {LEASE}
lknn.cli.main()
"""


@pytest.fixture
def s3(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", LEASE)
    with serving_s3("own") as s3, using_s3(s3.environment, monkeypatch):
        yield s3


def once(fault, method):
    """A fault in only the next request of this kind."""
    pending = [fault]
    return lambda own, path: pending.pop() if own == method and pending else None


def test_a_lock_is_refused_while_held_and_taken_over_once_dead(s3):
    with locks.locked(FOLDER), pytest.raises(lknn.InputError, match="Another lknn job"):
        locks.locked(FOLDER).__enter__()
    s3.filesystem().pipe_file(LOCK, b"left by a job that died")
    with locks.locked(FOLDER):
        paths.write_json(f"{FOLDER}/written", 1)
    assert s3.filesystem().find("own") == ["own/index/written"]


def test_a_write_whose_reply_is_lost_is_not_taken_for_another_jobs(s3):
    with s3.proxy.failing(once("lost reply", "PUT")), locks.locked(FOLDER):
        assert len(s3.proxy.writes_since(0)) >= 2  # botocore sent it again
        with s3.proxy.failing(once("lost reply", "PUT")):
            wait_until(lambda: len(s3.proxy.writes_since(0)) >= 5)
        paths.write_json(f"{FOLDER}/written", 1)
    assert s3.filesystem().find("own") == ["own/index/written"]


@pytest.mark.parametrize("held", ["lock", "pin"])
def test_renewal_goes_on_after_connections_have_failed(s3, monkeypatch, held):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("lknn.s3.S3.retries", 1)
    monkeypatch.setattr(pins, "PIN_SECONDS", 12)
    with locks.locked(FOLDER) if held == "lock" else pins.pinned(FOLDER, "a version"):
        with s3.proxy.failing("cut"):
            time.sleep(LEASE / 2)
        count = len(s3.proxy.forwarded)
        wait_until(lambda: len(s3.proxy.writes_since(count)) >= 2, 20)
    assert not s3.filesystem().find("own")


def test_an_outage_longer_than_the_lease_is_survived_if_nobody_took_over(s3):
    with locks.locked(FOLDER):
        back_at = time.monotonic() + 1.2 * LEASE
        with s3.proxy.failing(lambda *_: "cut" if time.monotonic() < back_at else None):
            paths.write_json(f"{FOLDER}/written", 1)
    assert s3.filesystem().find("own") == ["own/index/written"]


def test_a_write_that_is_retried_after_the_lock_was_lost_is_not_sent(s3):
    fs, taken = s3.filesystem(), threading.Event()

    def fail_once_taken_over(method, path):
        if path.endswith("written") and not taken.is_set():
            taken.set()
            fs.pipe_file(LOCK, b"another job's")
            time.sleep(LEASE / 4)  # as that job would wait
            return "error"
        return None

    with locks.locked(FOLDER), s3.proxy.failing(fail_once_taken_over), pytest.raises(LockLostError):
        paths.write_json(f"{FOLDER}/written", 1)
    assert fs.find("own") == [LOCK]
    assert fs.cat_file(LOCK) == b"another job's"


def test_a_lock_that_changes_hands_as_it_is_released_is_not_deleted(s3):
    def take_over_first(method, path):
        if method == "DELETE":
            s3.filesystem().pipe_file(LOCK, b"another job's")

    with s3.proxy.failing(take_over_first), locks.locked(FOLDER):
        pass
    assert s3.filesystem().cat_file(LOCK) == b"another job's"


def test_a_job_that_was_cut_off_leaves_its_successors_results_alone(s3, tmp_path, monkeypatch):
    """The worker is a process of its own, so it has only the fence that came with its task."""
    lknn.build(ROWS, index := tmp_path / "index", k=1)
    pd.DataFrame(ROWS).to_csv(queries := tmp_path / "queries.csv", index=False, header=False)
    fs, write, found = s3.filesystem(), answering.write, {}

    def write_after_an_outage(*arguments):
        scratch = fs.cat(fs.find("own/out/.lknn/parts"))
        line = "neighbors", index, queries, "--out", "s3://own/out", "-k", "3"
        with s3.proxy.failing("cut"), monkeypatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", s3.direct["AWS_ENDPOINT_URL"])
            subprocess.run([sys.executable, "-c", RIVAL, *line], check=True)
            fs.pipe_file("own/out/.lknn/lock", b"a third job's")
            found.update(fs.cat(fs.find("own")))
        # The successor cleared the scratch data, without which this job would fail anyway.
        fs.pipe(scratch)
        found.update(scratch)
        return write(*arguments)

    monkeypatch.setattr(answering, "write", write_after_an_outage)
    with pytest.raises(LockLostError, match="took over"):
        lknn.neighbors(index, queries, "s3://own/out", workers=1)
    assert fs.cat(fs.find("own")) == found
    assert len(pd.read_csv(io.BytesIO(found["own/out/queries.csv"]))) == 3 * len(ROWS)


def test_scratch_data_is_deleted_a_thousand_keys_at_a_time(s3):
    (backend,) = (regions["aws"] for regions in s3_backends.values())
    for part in range(60):
        for key in (".json", *(f"-a/values/c/{chunk}" for chunk in range(40))):
            backend.put_object("own", f"[i]/parts/trees/{part}{key}", b"")
    clear_workspace("s3://own/[i]/parts", {"s3://own/[i]/parts/trees/1-a"})
    assert len(s3.proxy.writes_since(0)) == 1 + 3
    assert len(s3.proxy.forwarded) < 20
    left = s3.filesystem().find("own")
    assert left == sorted(f"own/[i]/parts/trees/1-a/values/c/{chunk}" for chunk in range(40))
