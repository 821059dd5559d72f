"""The learned engine on stored indexes: what it delivers, and what it reports."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lknn
from lknn.index import grouping, planner
from lknn.learned import schedule
from lknn.search import cluster
from tests import oracle
from tests.jobs.harness import Harness
from tests.samples import clustered

ROWS, LABELS = clustered(16_000, 16, 0)
OPTIONS = {"k": 10, "engine": "learned", "recall": 0.95, "partition_rows": 4000, "cell_rows": 50}


@pytest.fixture(scope="module")
def index(client, tmp_path_factory):
    return Harness(tmp_path_factory.mktemp("learned")).build(ROWS, **OPTIONS)


def run(jobs, index, queries, **options):
    report = lknn.neighbors(index, jobs.file(queries), jobs.path(), **options)
    found = report.to_pandas()["neighbor"].to_numpy().reshape(len(queries), -1)
    return oracle.recall(found, oracle.nearest(ROWS, queries, found.shape[1])[1]), report


def test_the_report_tells_the_recall_that_was_delivered(jobs, index):
    recall, report = run(jobs, index, clustered(4000, 16, 1)[0])
    assert report["engine"] == "learned"
    assert 0.95 <= recall < 1
    assert report["recall"]["low"] <= recall <= report["recall"]["high"]
    assert report["recall"]["sample"] == 1000
    assert report["scanned_per_query"] < 0.04 * len(ROWS)
    assert not report["files"][0]["far"]


def test_strange_queries_are_flagged_and_still_get_their_recall(jobs, index):
    recall, report = run(jobs, index, 2 * np.random.default_rng(0).standard_normal((4000, 16)))
    assert recall >= 0.95
    assert report["recall"]["widened"]
    assert report["files"][0]["far"]


def test_a_small_job_is_checked_and_audited_whole(jobs, index):
    recall, report = run(jobs, index, clustered(40, 16, 2)[0], recall=0.99, k=3)
    assert report["recall"]["measured"] == pytest.approx(recall)
    assert recall >= 0.99
    assert run(jobs, index, clustered(40, 16, 2)[0], engine="auto")[1]["engine"] != "learned"


def test_a_threshold_replaces_the_target(jobs, index):
    queries = clustered(600, 16, 3)[0]
    (loose, narrow), (exact, _) = (run(jobs, index, queries, threshold=t) for t in (0.2, 0))
    assert narrow["recall"]["target"] is None
    assert narrow["threshold"] == pytest.approx(0.2)
    assert narrow["recall"]["measured"] == pytest.approx(loose)
    assert loose < 0.9
    assert exact == run(jobs, index, queries, recall=1)[0] == 1


def test_a_self_join_meets_its_recall(jobs, index):
    found = jobs.neighbors(index)["neighbor"].to_numpy().reshape(-1, 10)[:3000]
    assert oracle.recall(found, oracle.nearest(ROWS, ROWS[:3000], 11)[1][:, 1:]) >= 0.95


def test_gates_shards_and_wide_labels(jobs, monkeypatch):
    monkeypatch.setattr(schedule, "_GROUP_CELLS", 100)
    monkeypatch.setattr(planner.Planner, "label_probes", lambda *_, gpu: 12)
    monkeypatch.setattr(cluster, "plan_shards", lambda budget, layout: [(0, 1), (1, 3), (3, 4)])
    index = jobs.build(ROWS, **OPTIONS)
    assert 0.9 < lknn.info(index)["router"]["label_recall"] <= 1
    recall, report = run(jobs, index, clustered(3000, 16, 4)[0])
    assert recall >= 0.95
    assert report["scanned_per_query"] < 0.05 * len(ROWS)


def test_training_queries_teach_the_router_other_places(jobs, index):
    strange = 2 * np.random.default_rng(1).standard_normal((23_000, 16))
    taught = jobs.build(ROWS, **OPTIONS, train_queries=jobs.file(strange[3000:]))
    (recall, report), (_, untaught) = (run(jobs, at, strange[:3000]) for at in (taught, index))
    assert recall >= 0.95
    assert report["scanned_per_query"] < untaught["scanned_per_query"]


def test_an_index_with_no_router_trains_one_for_the_job(jobs):
    index = jobs.build(ROWS[:3000], k=5)
    assert lknn.info(index)["router"] is None
    report = lknn.neighbors(index, ROWS[3000:3500], jobs.path(), engine="learned")
    assert report["engine"] == "learned"
    assert "trained for this job" in report["notes"][0]


USUAL = clustered(40_000, 16, 5)[0]
DRIFTED = {
    "noise": 2 * np.random.default_rng(2).standard_normal((150, 16)),
    # No one of these lies far from the rows: only the file as a whole shows its drift.
    "shrunk": USUAL[:150] / 2,
    "between": (USUAL[:150] + USUAL[150:300]) / 2,
}


def run_files(jobs, index, files):
    """The true recall of the files that are named by words, and the report."""
    (folder := jobs.path()).mkdir()
    for name, queries in files.items():
        np.save(folder / f"{name}.npy", queries.astype(np.float32))
    report, recalls = lknn.neighbors(index, folder, jobs.path(), recall=0.99), {}
    for file in report["files"]:
        if (name := Path(file["input"]).stem).isalpha():
            found = pd.read_parquet(file["output"])["neighbor"].to_numpy().reshape(-1, 10)
            truth = oracle.nearest(ROWS, files[name].astype(np.float32), 10)[1]
            recalls[name] = oracle.recall(found, truth), file["recall"]
    return recalls, report


@pytest.mark.parametrize(("usual_files", "shards"), [(1, 1), (200, 1), (20, 3)])
def test_each_file_meets_the_recall_at_little_cost_to_the_others(
    jobs, index, monkeypatch, usual_files, shards
):
    if shards > 1:
        monkeypatch.setattr(cluster, "plan_shards", lambda *_: [(0, 1), (1, 3), (3, 4)])
    usual = dict(enumerate(np.array_split(USUAL, usual_files)))
    (recalls, report), (_, alone) = (run_files(jobs, index, usual | more) for more in (DRIFTED, {}))
    for true, reported in recalls.values():
        assert true >= 0.985
        assert (reported["measured"], reported["sample"]) == (pytest.approx(true), 150)
    assert report["scanned_per_query"] < 1.25 * alone["scanned_per_query"]
    audited = [file["recall"]["sample"] for file in report["files"] if file["recall"]]
    assert sum(audited) < 2000


def test_drifted_queries_inside_a_large_file_are_searched_more_widely(jobs, index, monkeypatch):
    monkeypatch.setattr(grouping, "_MEASURED_QUERIES", 10_000)
    strange = 3 * np.random.default_rng(3).standard_normal((600, 16))
    reports = [lknn.neighbors(index, q, jobs.path()) for q in (np.r_[USUAL, strange], USUAL)]
    found = reports[0].to_pandas()["neighbor"].to_numpy().reshape(-1, 10)[-600:]
    assert oracle.recall(found, oracle.nearest(ROWS, strange, 10)[1]) > 0.94
    assert reports[0]["scanned_per_query"] < 1.25 * reports[1]["scanned_per_query"]


def test_in_a_job_that_is_checked_whole_each_file_meets_the_recall(jobs, index):
    recalls, _ = run_files(jobs, index, {"usual": USUAL[:900], "few": DRIFTED["noise"][:9]})
    assert min(true for true, _ in recalls.values()) >= 0.99


def test_many_files_that_each_lie_in_one_place_meet_the_recall(jobs, index):
    rng, names = np.random.default_rng(4), map("".join, itertools.product("abcdefghij", repeat=2))
    places = zip(names, USUAL, strict=False)
    files = {name: place + 0.1 * rng.standard_normal((150, 16)) for name, place in places}
    recalls, _ = run_files(jobs, index, {0: USUAL[:10_000]} | files)
    assert min(true for true, _ in recalls.values()) > 0.97
