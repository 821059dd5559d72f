"""Doing only what is not yet done, and keeping only what is still needed."""

import json
import shutil
from pathlib import Path
from threading import current_thread, main_thread

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import r2_score

import lknn
from lknn.pipeline import steps
from lknn.runtime.dask_workers import DaskWorkers
from lknn.runtime.dispatch import Dispatch
from tests import oracle
from tests.samples import clustered

ROWS = clustered(2000, 8, 0)[0]
LEARNED = {"engine": "learned", "partition_rows": 500, "train_steps": 20}


@pytest.fixture
def ran(monkeypatch):
    """The stages that sent any task to a worker."""
    stages, run = set(), Dispatch.run

    def watched(self, on_done):
        stages.update([self.name] if self.tasks else [])
        return run(self, on_done)

    monkeypatch.setattr(Dispatch, "run", watched)
    return stages


def test_an_interrupted_build_keeps_its_finished_parts(jobs, ran, monkeypatch):
    file, index = jobs.file(ROWS), jobs.path()

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(steps, "train", interrupt)
        lknn.build(file, index, **LEARNED)
    with pytest.raises(lknn.InputError, match="has not finished"):
        lknn.info(index)
    with pytest.raises(lknn.InputError, match="mistyped"):
        lknn.build(jobs.folder / "mistyped.npy", index, **LEARNED)
    shutil.copytree(index, copy := jobs.path())
    ran.clear()
    lknn.build(file, index, **LEARNED)
    assert ran == {"train", "calibrate"}
    lknn.build(file, copy, **LEARNED)
    shutil.rmtree(index)
    lknn.verify(copy)


def test_a_change_redoes_only_what_depends_on_it_and_old_versions_go(jobs, ran):
    file, index = jobs.file(ROWS), jobs.path()

    def rebuilt(**changes):
        ran.clear()
        return lknn.build(file, index, **LEARNED | changes)["version"], set(ran)

    first = rebuilt()[0]
    assert rebuilt() == (first, set())
    version, stages = rebuilt(recall=0.9)
    assert version != first
    assert stages == set()
    assert rebuilt(k=9)[1] == {"survey", "labels", "train", "calibrate"}
    for shift in (1, 2):
        np.save(file, ROWS + shift)
        assert "ingest" in rebuilt()[1]
    assert len(list(index.glob("versions/*"))) == 2
    assert len(list(index.glob("parts/trees/*"))) == 2 * 4
    assert not list(index.glob("parts/partition")) + list(index.glob("parts/*/*.json"))
    assert list(jobs.neighbors(index, ROWS[:3] + 2, k=1, recall=1)["distance"]) == [0, 0, 0]


def test_a_job_keeps_its_version_through_any_number_of_rebuilds(jobs, monkeypatch):
    file, index, check = jobs.file(ROWS), jobs.path(), steps.check
    first = lknn.build(file, index, k=1)["version"]

    def rebuild_twice(*arguments):
        for shift in (1, 2):
            np.save(file, ROWS + shift)
            lknn.build(file, index, k=1)
        return check(*arguments)

    monkeypatch.setattr(steps, "check", rebuild_twice)
    report = lknn.neighbors(index, ROWS[:3], jobs.path())
    assert not report.to_pandas()["distance"].any()
    written = pq.read_schema(report["files"][0]["output"]).metadata[b"index_version"]
    assert report["index"]["version"] == written.decode() == first != lknn.info(index)["version"]

    (index / "readers" / "dead.json").write_text(json.dumps({"version": first, "until": 0}))
    lknn.build(file, index, k=2)
    assert len(list(index.glob("versions/*"))) == 2
    assert not list(index.glob("readers/*"))


def test_an_index_under_its_floor_is_not_made_current_nor_built_again(jobs, ran):
    rows, labels = clustered(600, 8, 0, clusters=4)
    table = pd.DataFrame(rows).add_prefix("x").assign(y=labels)
    file, index = jobs.file(table[:400]), jobs.path()
    options = {"label": "y", "validate": jobs.file(table[400:]), "floor": 0.9}
    good = lknn.build(file, index, **options)
    report = lknn.predict(index, options["validate"], jobs.path())
    assert good["validation"] == {"scoring": "accuracy", "score": report["accuracy"], "rows": 200}

    table[:400].assign(y=labels[200:]).to_csv(file, index=False)
    for stages in ({"trees", "query"}, set()):
        ran.clear()
        with pytest.raises(lknn.BelowFloorError, match=r"accuracy 0\.\d+ .* floor of 0\.9"):
            lknn.build(file, index, **options)
        assert ran & {"trees", "query"} == stages
        assert lknn.info(index)["version"] == good["version"]
    assert len(list(index.glob("parts/trees/*"))) == 1
    assert lknn.build(file, index, **options | {"floor": 0.1})["changed"]

    with pytest.raises(lknn.InputError, match="is a training file too"):
        lknn.build([file, options["validate"]], index, **options)

    fit = lknn.build(file, jobs.path(), target="x0", ignore="y", validate=options["validate"])
    predicted = jobs.predict(fit["path"], options["validate"])[0]["prediction"]
    assert fit["validation"]["score"] == pytest.approx(r2_score(table["x0"][400:], predicted))


def test_a_worker_with_another_version_or_no_view_of_the_store_is_named(jobs, client, monkeypatch):
    monkeypatch.setattr("lknn.runtime.dask_workers.VERSION", "9.9")
    with pytest.raises(
        lknn.InputError, match=r"Worker tcp://127\.0\.0\.1:\d+ has lknn .* and this job 9\.9"
    ):
        jobs.build(ROWS)
    monkeypatch.undo()
    monkeypatch.setattr("lknn.paths.exists", lambda _: current_thread() is main_thread())
    with pytest.raises(
        lknn.InputError, match=r"Worker tcp://127\.0\.0\.1:\d+ cannot see /unshared"
    ):
        DaskWorkers(client).require(["/unshared"])


def test_an_index_of_format_1_opens_whole(jobs):
    """The index under tests/stored was written by the first release. Never build it again."""
    stored = Path(__file__).parents[1] / "stored"
    shutil.copytree(stored / "format-1", index := jobs.path())
    lknn.verify(index)
    expected = json.loads((stored / "format-1.json").read_text())
    for engine in ("scan", "kdtree", "learned"):
        table = jobs.neighbors(index, expected["queries"], engine=engine, recall=0.99)
        assert list(table["neighbor_id"]) == expected["neighbor_id"]
        np.testing.assert_allclose(table["distance"], expected["distance"])
    assert list(jobs.predict(index, expected["queries"])[0]["prediction"]) == expected["prediction"]
    report = lknn.neighbors(index, jobs.file(expected["queries"]), jobs.path(), threshold=0.05)
    assert report["scanned_per_query"] == pytest.approx(expected["scanned_at_threshold"])


def test_the_papers_model_is_one_row_a_cell(jobs):
    rng = np.random.default_rng(0)
    rows, training, queries = (rng.standard_normal((count, 10)) for count in (300, 30_000, 500))
    options = {
        "cell_rows": 1,
        "train_queries": jobs.file(training),
        "router_layers": 3,
        "router_width": 16,
    }
    index = jobs.build(rows, **options)
    report = lknn.neighbors(index, queries, jobs.path(), threshold=0.001)
    assert (report["engine"], report["index"]["cells"]) == ("learned", 300)
    assert (
        report.to_pandas()["neighbor"] == oracle.nearest(rows, queries, 1)[1].ravel()
    ).mean() > 0.99
    assert report["scanned_per_query"] < 60
    with pytest.raises(lknn.InputError, match=r"Use --cell-rows \d+ or more"):
        jobs.build(np.zeros((200_000, 2)), cell_rows=1, engine="learned", memory="730MiB")
