"""Doing only what is not yet done, and keeping only what is still needed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lknn
from lknn.pipeline import steps
from lknn.runtime.workers import Workers
from lknn.stages import searching
from tests import oracle
from tests.samples import clustered

ROWS = clustered(2000, 8, 0)[0]
LEARNED = {"engine": "learned", "partition_rows": 500, "train_steps": 20}


@pytest.fixture
def ran(monkeypatch):
    """The stages that sent any task to a worker."""
    stages, run = set(), Workers.run

    def watched(self, name, tasks, *arguments):
        stages.update([name] if tasks else [])
        return run(self, name, tasks, *arguments)

    monkeypatch.setattr(Workers, "run", watched)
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


def test_case_23_ten_times_the_queries_come_in_blocks_of_the_same_size(jobs, monkeypatch):
    index, sizes, match = jobs.build(ROWS[:200], k=100), [], searching._match

    def watched(layout, errand, asked, *arguments):
        sizes.append(len(asked.values))
        return match(layout, errand, asked, *arguments)

    monkeypatch.setattr(searching, "_match", watched)
    largest = []
    for count in (4000, 40_000):
        sizes.clear()
        lknn.neighbors(index, clustered(count, 8, 1)[0], jobs.path(), memory="730MiB")
        largest.append(max(sizes))
        assert sum(sizes) == count
    assert largest[1] <= 1.2 * largest[0] < 4000


def test_a_worker_with_another_version_or_no_view_of_the_store_is_named(jobs, client, monkeypatch):
    monkeypatch.setattr("lknn.runtime.workers.VERSION", "9.9")
    with pytest.raises(
        lknn.InputError, match=r"Worker tcp://127\.0\.0\.1:\d+ has lknn .* and this job 9\.9"
    ):
        jobs.build(ROWS)
    monkeypatch.undo()
    with pytest.raises(lknn.InputError, match=r"Worker tcp://127\.0\.0\.1:\d+ cannot see /nowhere"):
        Workers(client).check(["/nowhere"])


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
