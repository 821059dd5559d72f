"""`lknn inspect` against a brute-force self-join."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import lknn
from tests.jobs.harness import command


@pytest.mark.parametrize("partition_rows", [None, 400])
def test_changed_labels_are_found(jobs, partition_rows, monkeypatch):
    monkeypatch.setattr("lknn.search.cluster._MOST_QUERIES", 500)
    (values, labels), rng = load_digits(return_X_y=True), np.random.default_rng(0)
    values, changed = values + rng.random(values.shape), rng.random(len(labels)) < 0.03
    labels = (labels + changed * rng.integers(1, 10, len(labels))) % 10
    lknn.build(values, index := jobs.path(), label=labels, k=1, partition_rows=partition_rows)
    report = lknn.inspect(index, jobs.path())
    rows, distances = report.to_pandas(), cdist(values, values) + np.diag([np.inf] * len(values))
    assert list(rows["label"]) == list(labels)
    assert list(rows["prediction"]) == list(labels[distances.argmin(axis=1)])
    assert report["accuracy"] == pytest.approx((rows["prediction"] == labels).mean())
    np.testing.assert_allclose(rows["outlier_score"], distances.min(axis=1))
    assert roc_auc_score(changed, -rows["label_score"]) > 0.995
    assert report["suspects"]["rows"] == (rows["label_score"] < 0.1).sum()
    assert changed[[own["row"] for own in report["suspects"]["worst"]]].all()
    oddest = rows.nlargest(20, "outlier_score")["row"]
    assert [own["row"] for own in report["outliers"]["worst"]] == list(oddest)
    assert rows["duplicate_of"].isna().all()


def test_a_row_beside_copies_is_no_outlier(jobs):
    rows = lknn.inspect(jobs.build([0, 0, 0, 0.1, 0.2, 50], k=2)).to_pandas()
    assert list(rows.columns) == ["row", "outlier_score", "duplicate_of"]
    assert list(rows["outlier_score"]) == pytest.approx([0, 0, 0, 0.1, 0.15, 49.85])
    assert list(rows["duplicate_of"].fillna(-1)) == [-1, 0, 0, -1, -1, -1]


@pytest.mark.parametrize("radius", [0, 0.03])
def test_duplicates_are_grouped_across_partitions_and_blocks(jobs, radius, monkeypatch):
    monkeypatch.setattr("lknn.search.cluster._MOST_QUERIES", 70)
    rng = np.random.default_rng(0)
    values = rng.random((400, 2))[
        np.r_[rng.integers(400, size=450), np.full(40 if radius == 0 else 0, 7)]
    ]
    labels = (values[:, 0] > 0.5) ^ (rng.random(len(values)) < 0.05)
    lknn.build(values, index := jobs.path(), label=labels, partition_rows=120)
    report = lknn.inspect(index, radius=radius)
    groups = pd.Series(connected_components(cdist(values, values) <= radius)[1])
    firsts = groups.index.to_series().groupby(groups).transform("min")
    expected = firsts.where(firsts != firsts.index, -1)
    assert list(report.to_pandas()["duplicate_of"].fillna(-1)) == list(expected)
    copies, kinds = report["duplicates"], pd.Series(labels).groupby(groups).nunique()
    assert (copies["rows"], copies["conflicting"]) == ((expected >= 0).sum(), (kinds > 1).sum())
    assert copies["groups"] == (groups.value_counts() > 1).sum()
    assert copies["worst"][0]["size"] == groups.value_counts()[kinds > 1].max()


def test_a_wrong_target_and_deleted_rows_through_the_command(jobs):
    x = np.linspace(0, 1, 200)
    table = pd.DataFrame({"key": [f"k{n}" for n in range(200)], "x": x, "row": 3 * x})
    table.loc[50, "row"] = 9
    file, index = jobs.file(table), jobs.path()
    for exclude in (None, jobs.file({"key": ["k0"]})):
        lknn.build(file, index, target="row", id="key", exclude=exclude)
    done = command("inspect", index, "--out", out := jobs.path())
    assert done.returncode == 0, done.stderr
    rows = pd.read_parquet(out / "rows.parquet")
    assert list(rows["row"]) == list(range(1, 200))
    assert rows.loc[rows["label_score"].idxmin(), ["key", "input_row"]].tolist() == ["k50", 9]
    assert "Doubtful targets" in (out / "report.html").read_text()


def test_equal_targets_agree_and_inner_products_are_refused(jobs):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 3))).assign(y=0.1)
    assert lknn.inspect(jobs.build(rows, target="y")).to_pandas()["label_score"].min() > 0.999
    with pytest.raises(lknn.InputError, match="not nearest to its own copies"):
        lknn.inspect(jobs.build(rows, target="y", metric="inner_product"))
