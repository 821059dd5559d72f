import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

import lknn

CANCER, DIABETES = load_breast_cancer(as_frame=True).frame, load_diabetes(as_frame=True).frame


def assert_same_scores(report, out, frame, model, scoring, ks, sign=1):
    folds = pd.read_parquet(out / "folds.parquet")["fold"].fillna(-1)
    steps = [("scale", StandardScaler()), ("pca", PCA(4, svd_solver="full")), ("knn", model)]
    grid = {
        "knn__n_neighbors": ks,
        "knn__weights": ["uniform", "distance"],
        "knn__metric": ["euclidean", "manhattan"],
    }
    search = GridSearchCV(
        Pipeline(steps), grid, scoring=scoring, cv=PredefinedSplit(folds), refit=False
    )
    results = search.fit(frame.drop(columns="target"), frame["target"]).cv_results_
    ours = {
        (c["metric"], c["k"], c["weights"]): c
        for c in report["candidates"]
        if c["class_weight"] == "none"
    }
    for at, params in enumerate(results["params"]):
        candidate = ours[params["knn__metric"], params["knn__n_neighbors"], params["knn__weights"]]
        assert sign * candidate["score"] == pytest.approx(results["mean_test_score"][at])
        assert candidate["spread"] == pytest.approx(results["std_test_score"][at])


def test_accuracy_is_a_grid_searchs_with_preprocessing_inside_each_fold(jobs):
    options = {
        "metric": "euclidean,manhattan",
        "pca": 4,
        "folds": 3,
        "partition_rows": 200,
        "max_k": 30,
    }
    report = lknn.tune(jobs.file(CANCER), out := jobs.path(), label="target", **options)
    # Odd k, since scikit-learn breaks tied votes another way.
    assert_same_scores(report, out, CANCER, KNeighborsClassifier(), "accuracy", [1, 3, 11, 29])
    assert len(report["candidates"]) == 2 * 30 * 3 * 2
    assert report["best"]["score"] == max(c["score"] for c in report["candidates"])


def test_a_holdout_for_regression(jobs):
    options = {"metric": ["euclidean", "manhattan"], "pca": 4, "holdout": 0.3, "max_k": 12}
    report = lknn.tune(jobs.file(DIABETES), out := jobs.path(), target="target", **options)
    assert_same_scores(
        report, out, DIABETES, KNeighborsRegressor(), "neg_root_mean_squared_error", [1, 2, 12], -1
    )
    assert report["best"]["score"] == min(c["score"] for c in report["candidates"])
    assert pd.read_parquet(out / "folds.parquet")["fold"].count() in (132, 133)


def test_k_auto_builds_with_what_tune_finds(jobs):
    file, options = jobs.file(CANCER), {"label": "target", "metric": "chebyshev,manhattan"}
    best, built = (
        lknn.tune(file, jobs.path(), **options)["best"],
        lknn.info(jobs.build(file, k="auto", **options)),
    )
    assert {name: built[name] for name in ("k", "weights", "metric")} == {
        name: best[name] for name in ("k", "weights", "metric")
    }


def test_regions_of_two_features_are_drawn_in_their_own_units(jobs):
    x = np.random.default_rng(0).uniform(100, 200, (300, 2))
    frame = pd.DataFrame(
        {"east": x[:, 0], "north": x[:, 1], "side": np.where(x[:, 0] < 150, "l", "r")}
    )
    regions = lknn.tune(frame, jobs.path(), label="side")["regions"]
    assert regions["axes"] == ["east", "north"]
    np.testing.assert_allclose(regions["extent"], [95, 205, 95, 205], atol=2)
    values = np.array(regions["maps"][0]["values"])
    assert (values[:, :30] == 0).all()
    assert (values[:, -30:] == 1).all()


def test_regions_of_two_features_are_those_of_all_the_rows(jobs):
    labels = (np.arange(10_000) < 60).astype(int)
    rows = np.random.default_rng(0).normal(size=(10_000, 2)) + 12 * labels[:, None]
    regions = lknn.tune(rows, out := jobs.path(), label=labels, folds=2)["regions"]
    trained = (pd.read_parquet(out / "folds.parquet")["fold"] == 0).to_numpy()
    edges = [np.linspace(*ends, 97) for ends in np.reshape(regions["extent"], (2, 2))]
    grid = np.dstack(np.meshgrid(*((e[1:] + e[:-1]) / 2 for e in edges))).reshape(-1, 2)
    for drawn in regions["maps"]:
        model = KNeighborsClassifier(drawn["k"]).fit(rows[trained], labels[trained])
        shares = model.predict_proba(grid)[:, 1]
        expected = np.where(shares == 0.5, -1, shares > 0.5)
        assert (expected == 1).any()
        np.testing.assert_array_equal(np.ravel(drawn["values"]), expected)


def test_rare_classes_are_spread_over_the_folds_across_blocks(jobs, monkeypatch):
    monkeypatch.setattr("lknn.stages.ingest.rows.block_rows", lambda schema: 40)
    monkeypatch.setattr("lknn.stages.folds._RUN_ROWS", 70)
    labels = np.random.default_rng(0).permutation(np.arange(150) % 50)
    report = lknn.tune(labels[:, None] * 1.0, out := jobs.path(), label=labels, folds=3, max_k=1)
    assert (pd.crosstab(labels, pd.read_parquet(out / "folds.parquet")["fold"]) == 1).all(axis=None)
    assert report["best"]["score"] == 1
