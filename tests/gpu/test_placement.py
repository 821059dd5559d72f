"""Which worker does what, on a cluster of one CPU worker and one that declares a GPU."""

import collections
import json

import numpy as np
import pytest
from distributed import Client, get_worker

import lknn
from lknn.gpu.devices import Device, is_interpreted
from lknn.index.gpu_costs import GpuCosts
from tests import oracle
from tests.jobs.harness import Harness, command
from tests.samples import clustered

ROWS, QUERIES = clustered(2000, 21, 0)[0], clustered(10, 21, 1)[0]
SEARCHER = "Triton's interpreter" if is_interpreted() else "cuda"


@pytest.fixture
def cluster():
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with Client(processes=False, n_workers=1, threads_per_worker=1, **local) as client:
        yield client.cluster


@pytest.fixture
def jobs(cluster, tmp_path):
    add_gpu_worker(cluster, "gpu", 2)
    return Harness(tmp_path)


def add_gpu_worker(cluster, name, threads):
    options = cluster.new_spec["options"] | {"resources": {"GPU": 1}, "nthreads": threads}
    cluster.worker_spec[name] = {"cls": cluster.new_spec["cls"], "options": options}
    cluster.scale(len(cluster.worker_spec))
    cluster.wait_for_workers(len(cluster.worker_spec))


def stages_run(cluster):
    ran = collections.defaultdict(set)
    for name, worker in cluster.workers.items():
        ran[name] = {entry[0].split("-")[0] for entry in worker.state.log} - {"look", "free"}
        worker.state.log.clear()
    return ran


def blind_card(work):
    return Device(problem="torch sees no GPU")


def card_by_name(work):
    return blind_card(work) if get_worker().name == "blind" else Device("cuda")


def test_searches_go_to_the_gpu_worker_and_file_work_does_not(cluster, jobs):
    index = jobs.build(ROWS, engine="learned", recall=0.9, partition_rows=500, device="cpu")
    assert not stages_run(cluster)["gpu"]
    for engine, on_gpu in (("scan", {"query"}), ("learned", {"check", "query", "audit"})):
        options = {"k": 3, "engine": engine, "device": "cuda"}
        report = lknn.neighbors(index, jobs.file(QUERIES), jobs.path(), **options)
        found = report.to_pandas()["neighbor"].to_numpy().reshape(-1, 3)
        recall = oracle.recall(found, oracle.nearest(ROWS, QUERIES, 3)[1])
        assert recall == pytest.approx(report["recall"]["measured"])
        assert recall >= 0.9
        ran = stages_run(cluster)
        assert ran["gpu"] == on_gpu == {s for s, d in report["devices"].items() if d == SEARCHER}
        assert {"ingest", "write"} <= ran[0]
    jobs.neighbors(index, QUERIES)
    assert not stages_run(cluster)["gpu"]  # So small a search would not repay the GPU.


@pytest.fixture
def costless_gpu(monkeypatch):
    """Even the searches that the interpreter has time for are then quicker on the GPU."""
    monkeypatch.setattr("lknn.gpu.pool.START", 0)
    for name in ("scan", "query"):
        monkeypatch.setattr(GpuCosts, name, lambda *_: 0.0)
    monkeypatch.setattr(GpuCosts, "loading", 0)


def test_auto_searches_on_the_gpu_worker_where_that_is_quicker(cluster, jobs, costless_gpu):
    index = jobs.build(ROWS, recall=1, device="cpu")
    report = lknn.neighbors(index, jobs.file(QUERIES), jobs.path(), k=3)
    assert (report["devices"]["query"], stages_run(cluster)["gpu"]) == (SEARCHER, {"query"})
    assert list(report.to_pandas()["neighbor"]) == list(oracle.nearest(ROWS, QUERIES, 3)[1].ravel())
    for options in ({"device": "cpu"}, {"engine": "kdtree"}, {"radius": 1.0}):
        report = lknn.neighbors(index, jobs.file(QUERIES), jobs.path(), **options)
        assert (report["devices"]["query"], stages_run(cluster)["gpu"]) == ("cpu", set())


def test_auto_validates_on_the_gpu_worker_as_on_cpus(jobs, costless_gpu):
    values, labels = clustered(40, 21, 0)
    rows = jobs.file({f"x{at}": column for at, column in enumerate(values.T)} | {"y": labels % 2})
    on_gpu, on_cpus = (
        lknn.tune(rows, jobs.path(), label="y", max_k=3, folds=2, device=device)
        for device in ("auto", "cpu")
    )
    assert (on_gpu["devices"]["validate"], on_cpus["devices"]["validate"]) == (SEARCHER, "cpu")
    assert on_gpu["candidates"] == on_cpus["candidates"]


def test_auto_stays_on_cpus_if_the_gpu_then_fails(jobs, costless_gpu, monkeypatch):
    monkeypatch.setattr("lknn.gpu.pool.inspect_gpu", blind_card)
    report = lknn.neighbors(jobs.build(ROWS, recall=1), jobs.file(QUERIES), jobs.path())
    assert report["devices"]["query"] == "cpu"
    assert report["notes"] == ["Work stayed on CPUs, since on the GPU worker torch sees no GPU."]


def test_other_distances_stay_on_cpus_and_the_report_says_so(cluster, jobs):
    index = jobs.build(ROWS, metric="manhattan")
    report = lknn.neighbors(index, jobs.file(QUERIES), jobs.path(), device="cuda")
    assert set(report["devices"].values()) == {"cpu"}
    assert "no GPU kernel for the manhattan distance" in report["notes"][0]
    assert not stages_run(cluster)["gpu"]


def test_filters_and_deleted_rows_stay_on_cpus_and_the_report_says_so(cluster, jobs):
    rows = jobs.file({"x": np.arange(100) / 2, "key": range(100)})
    lknn.build(rows, index := jobs.path(), id="key", k=1, engine="scan")
    filtered = lknn.neighbors(
        index, jobs.file({"x": [0]}), jobs.path(), where="key>5", device="cuda"
    )
    lknn.build(rows, index, id="key", k=1, engine="scan", exclude=jobs.file({"key": range(6)}))
    deleted = lknn.neighbors(index, jobs.file({"x": [0]}), jobs.path(), device="cuda")
    for report, cause in ((filtered, "a filter"), (deleted, "deleted or added rows")):
        assert list(report.to_pandas()["neighbor"]) == [6]
        assert f"no GPU kernel for {cause}" in report["notes"][0]


def test_a_gpu_worker_whose_torch_sees_no_card(cluster, jobs, monkeypatch):
    monkeypatch.setattr("lknn.gpu.pool.inspect_gpu", blind_card)
    with pytest.raises(lknn.InputError, match="on the GPU worker torch sees no GPU"):
        jobs.build(ROWS, device="cuda")
    index = jobs.build(ROWS, engine="learned", partition_rows=500)
    ran = stages_run(cluster)
    assert ran["gpu"] == {"train"}
    assert {"ingest", "trees", "labels"} <= ran[0]
    assert "train" not in ran[0]
    assert set(lknn.info(index)["devices"].values()) == {"cpu"}
    report = lknn.neighbors(jobs.build(ROWS), jobs.file(QUERIES), jobs.path(), engine="learned")
    assert "Work stayed on CPUs" in report["notes"][1]


def test_every_gpu_worker_is_inspected(cluster, jobs, monkeypatch):
    add_gpu_worker(cluster, "blind", 2)
    monkeypatch.setattr("lknn.gpu.pool.inspect_gpu", card_by_name)
    with pytest.raises(lknn.InputError, match="torch sees no GPU"):
        jobs.build(ROWS, device="cuda")


def test_cuda_with_no_gpu_worker_is_refused(cluster, tmp_path):
    with pytest.raises(lknn.InputError, match="no Dask worker has a GPU resource"):
        Harness(tmp_path).build(ROWS, device="cuda")


@pytest.mark.card
def test_an_index_moves_between_the_card_and_cpus(tmp_path):
    rows, queries = clustered(60_000, 21, 0)[0], clustered(3000, 21, 1)[0]
    np.save(tmp_path / "rows.npy", rows)
    np.save(tmp_path / "queries.npy", queries)
    truth = oracle.nearest(rows, queries, 5)[1]
    for builder, searcher in (("cuda", "cpu"), ("cpu", "cuda")):
        options = "--index", builder, "--engine", "learned", "--recall", 0.95, "--device", builder
        done = command("build", "rows.npy", *options, "--workers", 2, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        devices = lknn.info(tmp_path / builder)["devices"]
        assert [devices[stage] for stage in ("trees", "labels", "train")] == ["cpu", *[builder] * 2]
        positions = builder, "queries.npy", "--out", "out"
        done = command("neighbors", *positions, "--device", searcher, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        report = lknn.Report(json.loads((tmp_path / "out/report.json").read_text()))
        assert report["devices"]["query"] == searcher
        found = report.to_pandas()["neighbor"].to_numpy().reshape(-1, 5)
        assert oracle.recall(found, truth) >= 0.95
