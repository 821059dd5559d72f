"""The embedded cluster's GPU workers, as real processes, on a machine that lists two cards."""

import json
import os
import signal

import numpy as np
import pytest
from distributed import Future, get_worker

import lknn
from lknn.config import RunOptions
from lknn.gpu.devices import is_interpreted
from lknn.runtime.placement import start_workers
from lknn.runtime.workers import Call
from tests import oracle
from tests.jobs.harness import command
from tests.samples import clustered


@pytest.fixture
def two_cards(monkeypatch):
    monkeypatch.setattr("lknn.runtime.placement.visible_gpus", lambda: ["3", "5"])


def card_after_dying(deaths, folder):
    if len(os.listdir(folder)) < deaths:
        (folder / str(os.getpid())).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return get_worker().name, os.environ["CUDA_VISIBLE_DEVICES"]


def run_on_cards(workers, count, deaths, folder):
    tasks = [Call(card_after_dying, (deaths, folder))] * count
    return workers.run("train", tasks, True, lambda: None)


def test_each_card_has_a_worker_that_sees_it_alone(two_cards, tmp_path):
    with start_workers(RunOptions(device="cuda"), "", ()) as workers:
        assert len(workers.threads()) == 1
        assert run_on_cards(workers, 2, 0, tmp_path) in (
            [("gpu-3", "3"), ("gpu-5", "5")],
            [("gpu-5", "5"), ("gpu-3", "3")],
        )


def test_training_alone_starts_no_process(two_cards):
    with start_workers(RunOptions(), "", ()) as workers:
        assert len(workers.with_gpu()) == 1
        assert workers.run("train", [Call(os.getpid, ())], True, lambda: None) == [os.getpid()]


def test_a_killed_gpu_workers_task_waits_for_the_next_and_not_for_ever(
    two_cards, tmp_path, monkeypatch
):
    monkeypatch.setattr("lknn.runtime.dispatch.RETRIES", 1)
    with start_workers(RunOptions(workers=1), "", ()) as workers:
        assert run_on_cards(workers, 1, 1, tmp_path) == [("gpu-3", "3")]
        with pytest.raises(lknn.LknnError, match="kept dying in the train stage"):
            run_on_cards(workers, 1, 9, tmp_path)


def test_a_result_that_dies_with_its_gpu_worker_is_made_again(two_cards, monkeypatch):
    fetch, killed = Future.result, []

    def kill_then_fetch(future, timeout):
        if not killed:
            killed.append(fetch(future))
            os.kill(killed[0], signal.SIGKILL)
        return fetch(future, timeout)

    monkeypatch.setattr("lknn.runtime.dispatch._FETCH_SECONDS", 2)
    monkeypatch.setattr(Future, "result", kill_then_fetch)
    with start_workers(RunOptions(workers=1), "", ()) as workers:
        (maker,) = workers.run("train", [Call(os.getpid, ())], True, lambda: None)
    assert [maker] != killed
    assert isinstance(maker, int)


@pytest.mark.skipif(not is_interpreted(), reason="the real cards have a test of their own")
def test_a_command_finds_the_cards_and_searches_on_them(tmp_path):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A'; echo 'GPU 1: B'\n")
    tool.chmod(0o755)
    rows, queries = clustered(300, 21, 0)[0], clustered(5, 21, 1)[0]
    np.save(tmp_path / "queries.npy", queries)
    lknn.build(rows, tmp_path / "index")
    line = "neighbors", "index", "queries.npy", "--out", "out", "--device", "cuda"
    done = command(*line, cwd=tmp_path, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert done.returncode == 0, done.stderr
    report = lknn.Report(json.loads((tmp_path / "out/report.json").read_text()))
    assert report["devices"]["query"] == "Triton's interpreter"
    assert list(report.to_pandas()["neighbor"]) == list(oracle.nearest(rows, queries, 5)[1].ravel())
