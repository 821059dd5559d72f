"""A watched folder, run after run."""

import json
import os
import time

import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier

import lknn
from lknn import pipeline
from lknn.config import PredictOptions
from lknn.pipeline import answering, watching
from lknn.runtime.job import Hooks
from lknn.stages.ingest import rows as ingest
from lknn.store.versions import writing_index
from tests.samples import clustered

ROWS, LABELS = clustered(900, 3, 0, clusters=6)
TABLE = pd.DataFrame(ROWS, columns=list("abc")).assign(y=LABELS)
ORACLE = KNeighborsClassifier(1).fit(ROWS[:300], LABELS[:300])


class Watch:
    def __init__(self, jobs):
        self.training, self.folder, self.out = jobs.file(TABLE[:300]), jobs.path(), jobs.path()
        self.index = jobs.build(self.training, label="y", scale="none")
        self.folder.mkdir()

    def drop(self, name, content, age=60):
        (path := self.folder / name).parent.mkdir(exist_ok=True)
        if isinstance(content, slice):
            content = TABLE[content].to_csv(sep="\t" if name.endswith("tsv") else ",", index=False)
        path.write_text(content)
        os.utime(path, (time.time() - age,) * 2)

    def run(self):
        """The names of the files that the run handled, and of those that it left."""
        places = map(str, (self.index, self.folder, self.out))
        run = pipeline.classify_new_files(*places, PredictOptions(), 30, Hooks())
        names = [file["input"] for file in run.files], run.waiting
        return tuple([os.path.relpath(name, self.folder) for name in some] for some in names)

    @property
    def report(self):
        return json.loads((self.out / "report.json").read_text())

    def assert_result(self, name, rows):
        assert list(pd.read_csv(self.out / name)["prediction"]) == list(ORACLE.predict(ROWS[rows]))


@pytest.fixture
def watch(jobs):
    return Watch(jobs)


def test_each_file_is_classified_once_and_again_when_it_changes(watch, monkeypatch):
    assert watch.run() == ([], [])
    watch.drop("day/a.csv", slice(300, 400))
    watch.drop("b.csv", slice(400, 450), age=0)
    assert watch.run() == (["day/a.csv"], ["b.csv"])
    with monkeypatch.context() as patch:
        patch.delattr(answering, "start_job")
        assert watch.run() == ([], ["b.csv"])
    watch.drop("b.csv", slice(400, 600))
    watch.drop("day/a.tsv", slice(600, 700))
    assert watch.run() == (["b.csv", "day/a.tsv"], [])
    watch.assert_result("day/a.csv", slice(300, 400))
    watch.assert_result("day/a.tsv.csv", slice(600, 700))

    old = lknn.info(watch.index)["version"]
    new = lknn.build(watch.training, watch.index, label="y", scale="none", k=1, recall=1)["version"]
    watch.drop("day/a.csv", slice(700, 900))
    assert watch.run() == (["day/a.csv"], [])
    watch.assert_result("day/a.csv", slice(700, 900))
    report = watch.report
    assert [file["index_version"] for file in report["files"]] == [new, old, old]
    assert report["rows"] == 500
    assert report["accuracy"] == pytest.approx(ORACLE.score(ROWS[400:], LABELS[400:]))
    assert [(run["rows"], run["recall"]["measured"]) for run in report["runs"]] == [
        (100, 1),
        (300, 1),
        (200, 1),
    ]
    page = (watch.out / "report.html").read_text()
    assert "Accuracy over time" in page
    for run in report["runs"]:
        assert (link := f"runs/{run['run']}/report.html") in page
        assert (watch.out / link).exists()


def test_a_bad_file_is_reported_and_left_until_it_changes(watch):
    watch.drop("<bad>.csv", "a,b\n1,2\n")
    assert watch.run() == (["<bad>.csv"], [])
    assert "'c'" in watch.report["files"][0]["error"]
    assert "&lt;bad&gt;.csv" in (watch.out / "report.html").read_text()
    (watch.out / "mine.csv").write_text("the user's own")
    for name in ("good.csv", "mine.csv"):
        watch.drop(name, slice(300, 350))
    assert watch.run() == (["good.csv", "mine.csv"], [])
    assert (watch.out / "mine.csv").read_text() == "the user's own"
    assert [bool(file["error"]) for file in watch.report["files"]] == [False, True, True]
    watch.drop("<bad>.csv", slice(350, 400))
    assert watch.run() == (["<bad>.csv"], [])
    watch.assert_result("<bad>.csv", slice(350, 400))
    assert [run["failed"] for run in watch.report["runs"]] == [1, 1, 0]


def test_a_runs_notes_show_while_its_answers_stand(watch):
    watch.drop("a.csv", "a,b,c,y\n1,2,3,new\n")
    watch.run()
    watch.drop("b.csv", slice(300, 310))
    watch.run()
    assert "1 rows have a label that no training row has" in (watch.out / "report.html").read_text()
    watch.drop("a.csv", slice(310, 320))
    watch.run()
    assert watch.report["notes"] == []


def test_an_empty_part_waits_for_a_file_with_rows(watch):
    def drop_part(name, rows):
        TABLE[rows].to_parquet(watch.folder / name)
        os.utime(watch.folder / name, (1, 1))

    drop_part("0.parquet", slice(0))
    assert watch.run() == ([], ["0.parquet"])
    watch.drop("bad.csv", "a,b\n1,2\n")
    assert watch.run() == (["bad.csv"], ["0.parquet"])
    drop_part("1.parquet", slice(300, 310))
    assert watch.run() == (["0.parquet", "1.parquet"], [])
    assert [len(pd.read_parquet(watch.out / f"{n}.parquet")) for n in (0, 1)] == [0, 10]
    drop_part("1.parquet", slice(0))
    assert watch.run() == (["1.parquet"], [])
    assert "is left from an earlier version" in watch.report["files"][0]["error"]


def test_files_wait_for_a_first_build_that_has_begun(watch):
    watch.drop("a.csv", slice(300, 310))
    watch.index = watch.index.with_name("later")
    with pytest.raises(lknn.InputError, match="does not exist"):
        watch.run()
    with writing_index(str(watch.index)):
        assert watch.run() == ([], ["a.csv"])
    lknn.build(watch.training, watch.index, label="y")
    assert watch.run() == (["a.csv"], [])


def test_a_refused_file_is_tried_again_once_the_index_would_take_it(watch):
    watch.drop("gap.csv", "a,b,c\n1,,3\n")
    assert [watch.run()[0] for _ in range(2)] == [["gap.csv"], []]
    lknn.build(watch.training, watch.index, label="y", missing="impute")
    assert [watch.run()[0] for _ in range(2)] == [["gap.csv"], []]
    assert watch.report["imputed"] == 1


def test_an_interrupted_run_and_a_file_that_grows_are_left_for_the_next(watch, monkeypatch):
    watch.drop("a.csv", slice(300, 400))
    with monkeypatch.context() as patch, pytest.raises(NameError):
        patch.delattr(watching, "write_history")
        watch.run()
    check = ingest.check_batch
    with monkeypatch.context() as patch:
        watch.drop("a.csv", slice(300, 450))
        patch.setattr(
            ingest, "check_batch", lambda *a: watch.drop("a.csv", slice(300, 500)) or check(*a)
        )
        assert watch.run() == ([], ["a.csv"])
    assert watch.run() == (["a.csv"], [])
    watch.assert_result("a.csv", slice(300, 500))
    assert len(watch.report["runs"]) == 1


def test_folders_that_cannot_be_watched(watch):
    watch.out = watch.folder
    with pytest.raises(lknn.InputError, match="results cannot go in"):
        watch.run()
    watch.out = watch.folder / "results"
    watch.drop("a.csv", slice(300, 310))
    assert [watch.run()[0] for _ in range(2)] == [["a.csv"], []]
    watch.folder = watch.folder.rename(watch.folder.with_name("moved"))
    watch.out = watch.folder / "results"
    assert watch.run() == ([], [])
    watch.drop("inner/a.csv", slice(300, 310))
    watch.folder /= "inner"
    with pytest.raises(lknn.InputError, match="holds the results of"):
        watch.run()
    watch.folder, watch.out = watch.folder / "absent", watch.out / "other"
    with pytest.raises(lknn.InputError, match="is not a folder"):
        watch.run()


def test_what_cannot_even_be_opened_holds_up_nothing(watch):
    watch.drop("a.csv", slice(300, 310))
    watch.drop("b.parquet.gz", "text")
    (watch.folder / "c.csv").symlink_to("nowhere.csv")
    assert [watch.run() for _ in range(2)] == [(["a.csv", "b.parquet.gz", "c.csv"], []), ([], [])]
    assert [bool(file["error"]) for file in watch.report["files"]] == [False, True, True]


def test_a_result_that_cannot_be_written_holds_up_nothing_and_is_tried_again(watch):
    watch.drop("x.csv", slice(300, 310))
    watch.run()
    (watch.folder / "x.csv").unlink()
    (watch.folder / "t" / "_delta_log").mkdir(parents=True)
    long = "n" * 250 + ".csv"
    for name in ("x.csv/part.csv", "report.html/a.csv", "t/part.csv", long):
        watch.drop(name, slice(310, 320))
    assert len(watch.run()[0]) == 4
    watch.assert_result(long, slice(310, 320))
    assert (watch.report["runs"][-1]["failed"], watch.run()) == (3, ([], []))
    (watch.out / "x.csv").unlink()
    (watch.folder / "report.html" / "a.csv").unlink()
    assert watch.run() == (["x.csv/part.csv"], [])
    watch.assert_result("x.csv/part.csv", slice(310, 320))
    (error,) = filter(None, (file["error"] for file in watch.report["files"]))
    assert "Delta Lake" in error


def test_a_way_that_is_cleared_during_the_run_is_taken_by_the_next(watch, monkeypatch):
    watch.out.mkdir()
    (mine := watch.out / "a.csv").write_text("the user's own")
    for name in ("a.csv", "b.csv"):
        watch.drop(name, slice(300, 310))
    check = ingest.check_batch
    monkeypatch.setattr(ingest, "check_batch", lambda *a: mine.unlink(True) or check(*a))
    assert [watch.run()[0] for _ in range(3)] == [["a.csv", "b.csv"], ["a.csv"], []]


def test_a_result_that_its_input_has_outlived_is_named(watch):
    for content in (slice(300, 310), "a,b\n1,2\n"):
        watch.drop("a.csv", content)
        watch.run()
    assert f"{watch.out}/a.csv is left from an earlier" in watch.report["files"][0]["error"]


def test_the_running_score_is_of_the_indexs_present_task(watch):
    for name, rows, role in (
        ("a.csv", slice(300, 400), "target"),
        ("b.csv", slice(400, 450), "label"),
    ):
        lknn.build(watch.training, watch.index, k=1, scale="none", **{role: "y"})
        watch.drop(name, rows)
        watch.run()
    assert (watch.report["rows"], watch.report["labelled"]) == (150, 50)
    assert watch.report["accuracy"] == pytest.approx(ORACLE.score(ROWS[400:450], LABELS[400:450]))


def test_another_inputs_result_is_kept_until_its_way_is_cleared(watch, jobs):
    lknn.predict(watch.index, other := jobs.file(TABLE[:5]), watch.out)
    watch.drop(other.name, slice(300, 310))
    assert [watch.run()[0] for _ in range(2)] == [[other.name], []]
    watch.assert_result(other.name, slice(5))
    (watch.out / other.name).unlink()
    assert watch.run() == ([other.name], [])
    watch.assert_result(other.name, slice(300, 310))
