"""Weighted votes and every score are scikit-learn's, on one partition and on many."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.datasets import make_classification, make_regression
from sklearn.neighbors import NearestNeighbors
from sklearn.utils.class_weight import compute_sample_weight

import lknn
from lknn.reports import shares
from lknn.reports.shares import ShareCounts


def uneven(classes, count=900):
    sizes = {2: [0.9], 3: [0.7, 0.22]}[classes]
    values, labels = make_classification(
        count, 6, n_informative=4, n_classes=classes, weights=sizes, random_state=0
    )
    return pd.DataFrame(values).add_prefix("x").assign(y=labels)


def features(frame):
    return frame.filter(like="x").to_numpy()


def votes(rows, queries, k, weights, row_weights=1.0):
    """Each neighbour's position among the rows, and its weight."""
    distances, near = (
        NearestNeighbors(n_neighbors=k).fit(features(rows)).kneighbors(features(queries))
    )
    spread = (distances - distances[:, :1]) / np.ptp(distances, axis=1, keepdims=True).clip(1e-300)
    own = {"uniform": 1 + 0 * distances, "distance": 1 / distances, "smooth": np.exp(-2.5 * spread)}
    return near, own[weights] * np.broadcast_to(row_weights, len(rows))[near]


def class_shares(rows, queries, *vote):
    near, weights = votes(rows, queries, *vote)
    totals = np.einsum("qk,qkc->qc", weights, pd.get_dummies(rows["y"]).to_numpy(float)[near])
    return totals / totals.sum(axis=1, keepdims=True)


def scores(truth, predicted, proba):
    is_true = pd.get_dummies(truth).to_numpy()
    judged = slice(1, None) if proba.shape[1] == 2 else slice(None)  # The rarer class, of two.
    return {
        "accuracy": metrics.accuracy_score(truth, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, predicted),
        "f1_macro": metrics.f1_score(truth, predicted, average="macro"),
        "roc_auc": metrics.roc_auc_score(is_true[:, judged], proba[:, judged]),
        "average_precision": metrics.average_precision_score(is_true[:, judged], proba[:, judged]),
        "log_loss": metrics.log_loss(truth, proba),
    }


@pytest.mark.parametrize(
    ("classes", "weights", "class_weight", "partition_rows"),
    [
        (2, "uniform", "balanced", None),
        (3, "distance", "none", 100),
        (3, "smooth", "balanced", 250),
    ],
)
def test_a_reports_scores(jobs, monkeypatch, classes, weights, class_weight, partition_rows):
    if partition_rows:
        monkeypatch.setattr("lknn.search.cluster._MOST_QUERIES", 70)
    rows, queries = (table := uneven(classes))[:600], table[600:]
    options = {"weights": weights, "class_weight": class_weight, "partition_rows": partition_rows}
    index = jobs.build(rows, label="y", k=7, scale="none", **options)
    result, report = jobs.predict(index, queries, proba=True)
    proba = result.filter(like="proba_").to_numpy()
    balance = compute_sample_weight("balanced" if class_weight == "balanced" else None, rows["y"])
    np.testing.assert_allclose(proba, class_shares(rows, queries, 7, weights, balance))
    expected = scores(queries["y"], result["prediction"], proba)
    assert {name: report[name] for name in expected} == pytest.approx(expected)

    rarest, curve = classes - 1, report["curves"][0]
    assert report["classes"][rarest]["roc_auc"] == pytest.approx(
        metrics.roc_auc_score(queries["y"] == rarest, proba[:, rarest])
    )
    own = int(curve["label"])
    every = metrics.roc_curve(queries["y"] == own, proba[:, own], drop_intermediate=False)[:2]
    drawn = np.round([curve["false_positive_rate"], curve["recall"]], 9)
    assert set(map(tuple, drawn.T)) <= set(map(tuple, np.round(every, 9).T))
    right, bins = result["prediction"] == queries["y"].to_numpy(), report["calibration"]
    tenths = (result["confidence"] * 10 + 1e-9).astype(int).clip(upper=9)
    assert bins["accuracy"] == pytest.approx(list(right.groupby(tenths).mean()))
    assert bins["confidence"] == pytest.approx(list(result["confidence"].groupby(tenths).mean()))
    assert report["coverage"]["accuracy"][-1] == pytest.approx(right.mean())


def test_counts_of_many_distinct_shares_are_bounded_however_they_are_split(monkeypatch):
    monkeypatch.setattr(shares, "_MOST_KEYS", 2000)
    rng = np.random.default_rng(0)
    truth = (rng.random(20_000) < (share := rng.random(20_000))).astype(int)
    classes, both = np.tile([0, 1], (len(truth), 1)), np.c_[1 - share, share]
    whole = ShareCounts.of(classes, both, truth)
    parts = (ShareCounts.of(classes[p], both[p], truth[p]) for p in np.split(np.arange(20_000), 40))
    merged = sum(parts, ShareCounts())
    assert len(whole.keys) <= 2000
    np.testing.assert_array_equal([merged.keys, merged.counts], [whole.keys, whole.counts])
    assert whole.rankings().roc_auc[1] == pytest.approx(metrics.roc_auc_score(truth, share), 1e-3)


@pytest.mark.parametrize("scoring", ["balanced_accuracy", "f1_macro", "roc_auc", "log_loss"])
def test_tuning_scores_each_fold_as_scikit_learn_does(jobs, scoring):
    table, options = uneven(3, 500), {"scale": "none", "folds": 2, "partition_rows": 100}
    report = lknn.tune(table, out := jobs.path(), label="y", scoring=scoring, max_k=9, **options)
    folds = pd.read_parquet(out / "folds.parquet")["fold"].to_numpy()
    tried = [c for c in report["candidates"] if c["k"] == 9 and c["weights"] != "uniform"]
    assert len(tried) == 4
    for candidate in tried:
        for fold, score in enumerate(candidate["scores"]):
            rows, queries = table[folds != fold], table[folds == fold]
            kind = "balanced" if candidate["class_weight"] == "balanced" else None
            balance = compute_sample_weight(kind, rows["y"])
            proba = class_shares(rows, queries, 9, candidate["weights"], balance)
            assert score == pytest.approx(scores(queries["y"], proba.argmax(1), proba)[scoring])
    best = (min if scoring == "log_loss" else max)(c["score"] for c in report["candidates"])
    assert report["best"]["score"] == best


def test_one_build_finds_a_rare_class(jobs):
    rng = np.random.default_rng(0)
    labels = rng.random(6000) < 0.03
    table = pd.DataFrame(rng.normal(size=(6000, 2)) + 1.5 * labels[:, None]).assign(y=labels)
    plain = jobs.predict(jobs.build(table[:3000], label="y", k="auto"), table[3000:])[1]
    index = jobs.build(table[:3000], label="y", k="auto", scoring="balanced_accuracy")
    built, report = lknn.info(index), jobs.predict(index, table[3000:])[1]
    assert built["class_weight"] == report["class_weight"] == "balanced"
    assert built["k"] > 30
    assert report["balanced_accuracy"] > 0.78 > 0.7 > plain["balanced_accuracy"]
    assert report["attention"] == []
    by_area = lknn.tune(table[:1000], label="y", scoring="roc_auc", max_k=9)
    assert by_area["best"]["class_weight"] == "balanced"
    assert jobs.predict(index, table[3000:], class_weight="none")[1]["balanced_accuracy"] < 0.7


def test_class_weights_follow_the_rows_that_an_index_has_now(jobs):
    first, second = (
        jobs.file({"x": x, "y": list(y)}) for x, y in (([0, 1, 2], "aab"), ([3, 4, 5], "bbb"))
    )
    options = {"label": "y", "k": 3, "class_weight": "balanced", "scale": "none", "numbers": "x"}
    shares = []
    for files in ([first], [first, second]):
        built = lknn.build(files, jobs.folder / "index", **options)
        shares.append(jobs.predict(built["path"], {"x": [0.1]}, proba=True)[0]["proba_a"][0])
    assert built["change"]["kind"] != "full"
    assert shares == pytest.approx([0.5, 0.8])


@pytest.mark.parametrize("form", ["csv", "parquet", "pandas"])
def test_row_weights_weigh_a_regressors_mean(jobs, form):
    values, targets = make_regression(300, 3, random_state=0)
    table = pd.DataFrame(values).add_prefix("x").assign(y=targets, w=np.arange(300) % 4 / 2)
    rows, queries = table[:200], table[200:].drop(columns="w")
    options = {"target": "y", "row_weight": "w", "scale": "none", "partition_rows": 64}
    index = lknn.build(jobs.given(form, rows), jobs.path(), k=9, **options)["path"]
    assert lknn.info(index)["columns"] == 3
    result, report = jobs.predict(index, queries, weights="smooth")
    near, weights = votes(rows, queries, 9, "smooth", rows["w"].to_numpy())
    expected = np.average(rows["y"].to_numpy()[near], 1, weights)
    np.testing.assert_allclose(result["prediction"], expected)
    assert report["mae"] == pytest.approx(metrics.mean_absolute_error(queries["y"], expected))
    # A row of no weight still answers if it is the only neighbour.
    assert jobs.predict(index, rows[:1], k=1)[0]["prediction"][0] == pytest.approx(targets[0])


@pytest.mark.parametrize("weight", ["-1", "", "heavy", "inf"])
def test_a_bad_row_weight_is_named_or_dropped(jobs, weight):
    text, options = (
        f"x,y,w\n0.5,a,+1\n2.5,b,{weight}\n1.5,b,2e0\n",
        {"label": "y", "row_weight": "w"},
    )
    with pytest.raises(
        lknn.InputError, match=r"data row 1 .* the weight 'w' is not a number from 0"
    ):
        jobs.build(text, **options)
    assert lknn.info(jobs.build(text, missing="drop", **options))["dropped"] == 1


def patients():
    """Each patient's rows are all but copies, and the label is pure chance."""
    rng = np.random.default_rng(0)
    own = np.repeat(np.arange(150), rng.integers(2, 7, 150))
    values = rng.normal(size=(150, 3))[own] + rng.normal(0, 0.01, (len(own), 3))
    table = pd.DataFrame(values).add_prefix("x").assign(y=rng.integers(2, size=150)[own])
    return table.assign(patient=[f"p{number}" for number in own]).sample(frac=1, random_state=0)


@pytest.mark.parametrize("split", [{"folds": 4}, {"holdout": 0.25}])
def test_rows_of_one_group_share_a_fold(jobs, split):
    table, out = patients(), jobs.path()
    report = lknn.tune(jobs.file(table), out, label="y", group="patient", max_k=3, **split)
    folds = pd.read_parquet(out / "folds.parquet")["fold"].fillna(-1).to_numpy()
    assert (table.assign(fold=folds).groupby("patient")["fold"].nunique() == 1).all()
    for _, own in table.groupby("y"):
        assert (folds[table["y"] == own["y"].iloc[0]] == 0).mean() == pytest.approx(0.25, abs=0.02)
    leaky = lknn.tune(table, label="y", ignore="patient", max_k=3, **split)
    assert report["best"]["score"] < 0.7 < 0.95 < leaky["best"]["score"]


def test_abstaining_and_inspecting_hold_out_a_rows_whole_group(jobs):
    index = jobs.build(table := patients(), label="y", group="patient")
    assert lknn.inspect(index)["accuracy"] < 0.7
    report = lknn.predict(index, table.drop(columns="patient")[:20], abstain=0.95)
    assert report["abstain"]["answered"] < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "y", "class_weight": "balanced"}, "classes of a --label"),
        ({"label": "y", "scoring": "mae", "k": "auto"}, "predictions of a --target"),
        ({"target": "y", "scoring": "roc_auc", "k": "auto"}, "predictions of a --label"),
        ({"label": "y", "scoring": "f1_macro"}, "Add -k auto"),
        ({"row_weight": "y"}, "votes for a --label or --target"),
        ({"label": "y", "group": "site"}, r"no column named 'site' \(--group\)"),
        ({"label": "y", "group": "y", "k": "auto"}, "5 folds need as many groups, and there are 2"),
        ({"metric": "learned"}, "needs --label or --target"),
    ],
)
def test_options_that_cannot_go_together(jobs, options, message):
    with pytest.raises(lknn.InputError, match=message):
        jobs.build(uneven(2, 50), **options)
