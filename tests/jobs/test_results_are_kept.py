"""A result is never lost or stale unseen, joins back to its input, and is reported honestly."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import lknn
from tests.jobs.harness import snapshot

TRAINING = "x,y\n0,a\n9,b\n"
RANDOM = np.random.default_rng(0)


@pytest.fixture
def index(jobs):
    return jobs.build(TRAINING, label="y")


def put(jobs, name, text=TRAINING):
    (path := jobs.folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def saved_report(out):
    return json.loads((out / "report.json").read_text())


@pytest.mark.parametrize("named", ["in", "in/*/data.csv"])
def test_a_results_name_follows_what_was_named_not_what_was_found(jobs, index, named):
    out = jobs.path()
    for month in ("jan", "feb"):
        shutil.rmtree(jobs.folder / "in", ignore_errors=True)
        put(jobs, f"in/{month}/data.csv")
        report = lknn.predict(index, jobs.folder / named, out)
    assert sorted(out.rglob("*.csv")) == [out / "feb/data.csv", out / "jan/data.csv"]
    assert report["earlier_results"] == [
        {"output": f"{out}/jan/data.csv", "input": f"{jobs.folder}/in/jan/data.csv"}
    ]
    assert report["attention"] == []


def test_one_inputs_result_never_replaces_anothers(jobs, index):
    january, february, out = put(jobs, "jan/data.csv"), put(jobs, "feb/data.csv"), jobs.path()
    lknn.predict(index, january, out, format="parquet")
    before = snapshot(out)
    for job, data in (
        (lknn.predict, february),
        (lknn.neighbors, january),
        (lknn.predict, pd.read_csv(february)),
    ):
        with pytest.raises(lknn.InputError, match=r"holds the result of `lknn predict` for .*jan"):
            job(index, data, out, format="parquet")
    assert snapshot(out) == before


def test_a_project_that_was_copied_elsewhere_replaces_its_own_results(jobs, index):
    lknn.predict(index, put(jobs, "old/in/a.csv"), jobs.folder / "old/out")
    shutil.copytree(jobs.folder / "old", new := jobs.folder / "new", copy_function=shutil.copy)
    assert lknn.predict(index, new / "in/a.csv", new / "out")["rows"] == 2


def test_an_edit_that_keeps_a_results_size_is_not_overwritten(jobs, index):
    lknn.predict(index, file := put(jobs, "a.csv"), out := jobs.path())
    (out / "a.csv").write_text((out / "a.csv").read_text().replace('"a"', '"b"'))
    with pytest.raises(lknn.InputError, match="changed since lknn wrote it"):
        lknn.predict(index, file, out)


@pytest.mark.parametrize("failing", ["a", "ab"])
def test_a_rerun_names_the_results_that_its_failed_inputs_left(jobs, index, failing):
    files, out = [put(jobs, f"in/{name}.csv") for name in "ab"], jobs.path()
    lknn.predict(index, files, out)
    for name in failing:
        put(jobs, f"in/{name}.csv", "z\n1\n")
    with pytest.raises(lknn.InputError):
        lknn.predict(index, files, out)
    report, page = saved_report(out), (out / "report.html").read_text()
    assert report["rows"] == 2 * (2 - len(failing))
    assert [bool(file["error"]) for file in report["files"]] == [name in failing for name in "ab"]
    left = [f"{out}/{name}.csv" for name in failing]
    assert [entry["output"] for entry in report["earlier_results"]] == left
    assert "came from an earlier run" in page
    assert "Nothing went wrong" not in page


def test_a_rerun_whose_input_is_gone_does_not_leave_the_old_report(jobs, index):
    lknn.predict(index, file := put(jobs, "a.csv"), out := jobs.path())
    file.unlink()
    with pytest.raises(lknn.InputError, match="no such file"):
        lknn.predict(index, file, out)
    assert "no such file" in saved_report(out)["error"]
    assert lknn.predict(index, put(jobs, "a.csv"), out)["attention"] == []


@pytest.mark.parametrize("form", ["csv", "pandas"])
def test_guarded_cells_come_back_as_they_were(jobs, form):
    ids = ["-abc", "'-abc", "''=1", "'plain", "-1", "'-1"]
    data = jobs.given(form, {"=key": ids, "x": np.arange(6.0), "y": "a"})
    lknn.build(data, index := jobs.path(), label="y", id="=key", k=1)
    report = lknn.predict(index, data, jobs.path(), format="csv")
    written = pd.read_csv(report["files"][0]["output"])["'=key"]
    assert list(written) == ["'-abc", "''-abc", "'''=1", "'plain", "-1", "'-1"]
    assert list(report.to_pandas()["=key"]) == ids
    assert report["notes"][0].startswith("3 cell(s)")
    assert "--format parquet" in report["notes"][0]


@pytest.mark.parametrize("labels", ["0 1", "-1 +1", "0.5 2.0", "True False", "007 8", "a 1"])
@pytest.mark.parametrize("result", ["csv", "parquet", "zarr"])
def test_predictions_and_ids_equal_what_pandas_reads_from_the_input(jobs, labels, result):
    file = jobs.file("id,x,y\n5,0,{}\n6,9,{}\n".format(*labels.split()))
    table = jobs.predict(jobs.build(file, label="y"), file, format=result)[0]
    given = pd.read_csv(file, dtype={"y": str} if "007" in labels else None)
    assert table["prediction"].dtype == given["y"].dtype
    assert table.merge(given, on="id").eval("prediction == y").tolist() == [True, True]


@pytest.mark.parametrize("form", ["parquet", "jsonl", "pandas"])
def test_typed_text_that_looks_like_numbers_stays_text(jobs, form):
    data = jobs.given(form, {"key": ["5", "6"], "x": [0, 9], "y": ["0", "1"]})
    lknn.build(data, index := jobs.path(), label="y", id="key", k=1)
    table = lknn.predict(index, data, jobs.path(), format="csv").to_pandas()
    assert (list(table["key"]), list(table["prediction"])) == (["5", "6"], ["0", "1"])


def test_a_table_of_several_results_names_each_rows_input(jobs, index):
    files = [put(jobs, f"in/{name}.csv") for name in "ab"]
    table = lknn.predict(index, files, jobs.path()).to_pandas()
    assert list(zip(table["input"], table["row"], strict=True)) == [
        (str(file), row) for file in files for row in (0, 1)
    ]


def test_a_report_does_not_give_a_later_runs_rows(jobs, index):
    first = lknn.predict(index, file := put(jobs, "a.csv"), out := jobs.path())
    lknn.predict(index, put(jobs, "a.csv", "x\n9\n"), out)
    with pytest.raises(lknn.InputError, match=f"{file.name} has been replaced"):
        first.to_pandas()


def rare_positives(separation):
    positive = RANDOM.random(6000) < 0.02
    return pd.DataFrame({"x": RANDOM.standard_normal(6000) + separation * positive, "y": positive})


@pytest.mark.parametrize("form", ["csv", "pandas"])
def test_a_class_that_is_all_but_missed_asks_for_attention(jobs, form):
    for separation, missed in ((1.5, True), (9, False)):
        table, out = rare_positives(separation), jobs.path()
        index = jobs.build(table[:3000], label="y", k=15)
        report = lknn.predict(index, jobs.given(form, table[3000:]), out)
        tuned = lknn.tune(jobs.given(form, table), jobs.path(), label="y", folds=2, max_k=15)
        for attention in (report["attention"], tuned["attention"]):
            assert any("all but missed" in problem for problem in attention) == missed
        assert ("Nothing went wrong" in (out / "report.html").read_text()) != missed


@pytest.mark.parametrize(("role", "guess"), [("label", "commonest class"), ("target", "mean")])
def test_a_score_that_is_no_better_than_a_guess_asks_for_attention(jobs, role, guess):
    table = pd.DataFrame({"x": RANDOM.random(2000), "y": (RANDOM.random(2000) < 0.35) * 1})
    index = jobs.build(table[:1000], **{role: "y"})
    tuned = lknn.tune(table, jobs.path(), folds=2, max_k=1, **{role: "y"})
    for report in (jobs.predict(index, table[1000:])[1], tuned):
        assert f"guessing the {guess}" in report["attention"][0]


@pytest.mark.parametrize("form", ["csv", "pandas"])
def test_a_label_that_no_training_row_has_is_shown_beside_its_likeness(jobs, form):
    index = jobs.build("x,y\n0,<=50K\n9,>50K\n", label="y")
    queries = jobs.given(form, {"x": [0, 1, 9], "y": ["<=50K.", "<=50K.", ">50K."]})
    (note,) = lknn.predict(index, queries, jobs.path())["notes"]
    assert "'<=50K.'" in note
    assert "'<=50K'" in note


def test_long_ids_stay_whole_beside_a_file_that_has_none(jobs):
    files = [put(jobs, "a.csv", f"id,x,y\n{2**60 + 1},0,a\n"), put(jobs, "b.csv")]
    table = lknn.predict(jobs.build(files[0], label="y"), files, jobs.path()).to_pandas()
    assert table["id"].fillna(0).tolist() == [2**60 + 1, 0, 0]


def test_a_file_that_scores_far_under_the_others_asks_for_attention(jobs, index):
    good, swapped = "x,y\n" + "0,a\n9,b\n" * 500, "x,y\n" + "0,b\n9,a\n" * 20
    report = lknn.predict(index, [jobs.file(good), jobs.file(swapped)], jobs.path())
    assert report["attention"] == ["The accuracy of 1 file is under half that of the job."]
