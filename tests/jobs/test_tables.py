"""Real tables: ids, text, categories, gaps, many files, and the report's figures."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from sklearn import metrics
from sklearn.datasets import load_diabetes, load_digits
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import lknn
from lknn.io import read_result
from tests import oracle
from tests.reports.browser import open_in_chromium
from tests.samples import clustered

ROWS, LABELS = clustered(600, 3, 0, clusters=5)
FRAME = pd.DataFrame(ROWS.astype(float), columns=list("abc")).assign(y=LABELS)


def test_labels_and_ids_come_back_as_spelled(jobs):
    rows = "key,x,y\n001,0,007\n002,10,NA\n003,20,no\n004,30,café\n005,40,=1+1\n"
    index = jobs.build(rows, label="y", id="key")
    table, report = jobs.predict(index, rows)
    assert list(table.columns) == ["row", "key", "prediction", "confidence"]
    assert list(table["prediction"]) == ["007", "NA", "no", "café", "=1+1"]
    assert "'=1+1" in Path(report["files"][0]["output"]).read_text(encoding="utf-8")
    assert list(table["key"]) == ["001", "002", "003", "004", "005"]
    assert report["accuracy"] == 1
    assert list(jobs.neighbors(index, "x\n11\n")["neighbor_id"]) == ["002"]


def test_training_files_whose_id_types_disagree_give_text(jobs):
    pd.DataFrame({"key": [1], "x": [0.0], "y": [7]}).to_parquet(first := jobs.path(".parquet"))
    lknn.build(
        [first, jobs.file("key,x,y\nA17,9,007\n")], index := jobs.path(), label="y", id="key", k=1
    )
    assert list(jobs.neighbors(index, "x\n0\n9\n")["neighbor_id"]) == ["1", "A17"]


def test_categories_and_flags_are_encoded_and_an_unseen_one_matches_nothing(jobs):
    rows = "colour,ripe,x\n" + "red,yes,0\ngreen,no,0\n" * 10
    table = jobs.neighbors(
        jobs.build(rows, scale="none"), "colour,ripe,x\nred,no,0\nblue,yes,0\n", k=20
    )
    assert sorted(set(table[table["row"] == 0]["distance"] ** 2)) == pytest.approx([1, 2])
    assert sorted(set(table[table["row"] == 1]["distance"] ** 2)) == pytest.approx([1, 2])
    table = jobs.neighbors(jobs.build(rows, metric="hamming"), "colour,ripe,x\nblue,yes,7\n", k=20)
    assert list(table["distance"]) == [2] * 10 + [3] * 10


def test_features_and_ignore_choose_the_columns(jobs):
    expected = oracle.nearest(ROWS[:, :2], ROWS[:5, :2] + 0.25, 1)[1].ravel()
    for choice in ({"features": "a,b"}, {"ignore": ["c", "y"]}):
        index = jobs.build(FRAME, scale="none", **choice)
        assert list(jobs.neighbors(index, FRAME[:5] + 0.25)["neighbor"]) == list(expected)


def test_dropped_rows_keep_their_numbers_and_their_places(jobs):
    index = jobs.build("x,z,y\n0,0,a\n,0,b\n5,0,\n10,0,c\n", label="y", missing="drop")
    assert (lknn.info(index)["rows"], lknn.info(index)["dropped"]) == (2, 2)
    queries = "x,z,y\n9,0,c\nNA,0,a\n1,0,\n"
    table, report = jobs.predict(index, queries)
    assert table["prediction"].fillna("").tolist() == ["c", "", "a"]
    assert list(table["status"]) == ["ok", "missing value", "ok"]
    assert (report["rows"], report["unanswered"], report["labelled"]) == (2, 1, 1)
    assert jobs.neighbors(index, queries)["neighbor"].fillna(-1).tolist() == [3, -1, 0]
    assert list(jobs.neighbors(index)["row"]) == [0, 3]


@pytest.mark.parametrize("engine", ["scan", "learned"])
def test_a_file_with_no_answerable_row(jobs, engine):
    index = jobs.build(FRAME, label="y", missing="drop", engine=engine)
    table, report = jobs.predict(index, "a,b,c\n1,,3\nNA,2,3\n", proba=True)
    assert table["prediction"].isna().tolist() == [True, True]
    assert (report["rows"], report["unanswered"]) == (0, 2)


def test_imputing_fills_with_the_training_mean(jobs):
    index = jobs.build("x,z\n0,1\n,1\n12,1\n3,1\n", missing="impute", scale="none")
    report = lknn.neighbors(index, jobs.file("x,z\n,1\n5.5,1\n"), jobs.path())
    assert report.to_pandas()[["neighbor", "distance"]].values.tolist() == [[1, 0], [1, 0.5]]
    assert report["imputed"] == lknn.info(index)["imputed"] == 1


def test_class_figures_are_summed_over_files_as_scikit_learn_would(jobs):
    digits, folder = load_digits(as_frame=True).frame, jobs.path()
    (folder / "deep").mkdir(parents=True)
    digits[1000:1100].to_csv(folder / "a.csv", index=False)
    digits[1100:1700].astype(float).to_parquet(folder / "deep" / "a.parquet")
    digits[1700:].drop(columns="target").to_csv(folder / "unlabelled.csv", index=False)
    index, out = jobs.build(digits[:1000], label="target", k=5), jobs.path()
    report = lknn.predict(index, folder, out)
    assert [f["output"] for f in report["files"]] == [
        str(out / name) for name in ("a.csv", "deep/a.parquet", "unlabelled.csv")
    ]
    predicted, truth = (
        report.to_pandas()["prediction"].astype(int)[:700],
        digits["target"][1000:1700],
    )
    assert (report["rows"], report["labelled"]) == (797, 700)
    assert report["accuracy"] == pytest.approx(metrics.accuracy_score(truth, predicted))
    assert report["files"][0]["accuracy"] == pytest.approx(
        metrics.accuracy_score(truth[:100], predicted[:100])
    )
    assert report["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(truth, predicted)
    )
    np.testing.assert_allclose(
        [c["f1"] for c in report["classes"]], metrics.f1_score(truth, predicted, average=None)
    )
    assert json.loads((out / "report.json").read_text()) == dict(report)
    page = open_in_chromium(out / "report.html")
    assert "797" in page.first_screen
    assert not page.console_errors
    assert not page.requests


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_regression_is_scikit_learns(jobs, weights):
    frame = load_diabetes(as_frame=True).frame
    index = jobs.build(frame[:300], target="target", k=7, weights=weights, partition_rows=100)
    files = [jobs.file(frame[300:320]), jobs.file(frame[320:])]
    report = lknn.predict(index, files, jobs.path())
    rows, truth = frame.drop(columns="target"), frame["target"]
    model = make_pipeline(StandardScaler(), KNeighborsRegressor(7, weights=weights))
    expected = model.fit(rows[:300], truth[:300]).predict(rows[300:])
    np.testing.assert_allclose(report.to_pandas()["prediction"], expected)
    assert report["rmse"] == pytest.approx(metrics.root_mean_squared_error(truth[300:], expected))
    assert report["mae"] == pytest.approx(metrics.mean_absolute_error(truth[300:], expected))
    assert report["r2"] == pytest.approx(metrics.r2_score(truth[300:], expected))


def saved_as(form, path):
    if form == "parquet":
        FRAME.to_parquet(path)
    elif form == "npz":
        np.savez(path, X=ROWS, y=LABELS)
    else:
        group = zarr.open_group(path, mode="w")
        group["X"], group["y"] = ROWS, LABELS
    return path


@pytest.mark.parametrize(
    ("form", "result"), [("parquet", "csv"), ("npz", "zarr"), ("zarr", "parquet")]
)
def test_formats_in_and_out(jobs, form, result):
    path = saved_as(form, jobs.path(f".{form}"))
    report = lknn.predict(jobs.build(path, label="y"), path, jobs.path(), format=result)
    assert report["files"][0]["output"].endswith(result)
    assert read_result(report["files"][0]["output"])["prediction"].to_pylist() == list(LABELS)
