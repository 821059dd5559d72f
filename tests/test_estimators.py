import pickle
import subprocess
import sys

import numpy as np
import pytest
from sklearn import neighbors as reference
from sklearn.cluster import DBSCAN
from sklearn.datasets import load_diabetes, load_wine
from sklearn.manifold import Isomap
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import lknn
from tests import oracle
from tests.samples import awkward, clustered

ROWS, QUERIES = awkward("normal", 400, 6, 0), awkward("normal", 50, 6, 1)
LABELS = np.array(list("abc"))[np.random.default_rng(0).integers(3, size=400)]


@parametrize_with_checks(
    [
        lknn.NearestNeighbors(),
        lknn.KNeighborsClassifier(),
        lknn.KNeighborsRegressor(),
        lknn.KNeighborsTransformer(),
    ]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda d: np.exp(-d)])
@pytest.mark.parametrize(
    "metric",
    [
        {},
        {"p": 1},
        {"p": 3.5},
        {"p": np.inf},
        {"metric": "cosine"},
        {"metric": "cityblock", "algorithm": "kd_tree"},
        {"metric": "mahalanobis", "metric_params": {"VI": np.diag(np.arange(1.0, 7))}},
    ],
)
def test_the_answers_are_scikit_learns(metric, weights):
    options = {"n_neighbors": 4, "weights": weights, **metric}
    ours, theirs = (m.KNeighborsClassifier(**options).fit(ROWS, LABELS) for m in (lknn, reference))
    for queries in (QUERIES, None):
        np.testing.assert_array_equal(ours.predict(queries), theirs.predict(queries))
        np.testing.assert_allclose(ours.predict_proba(queries), theirs.predict_proba(queries))
        np.testing.assert_allclose(ours.kneighbors(queries), theirs.kneighbors(queries))
    ours, theirs = (
        m.KNeighborsRegressor(**options).fit(ROWS, ROWS[:, :2]) for m in (lknn, reference)
    )
    np.testing.assert_allclose(ours.predict(QUERIES), theirs.predict(QUERIES))


@pytest.mark.parametrize("metric", ["euclidean", "hamming"])
@pytest.mark.parametrize("own", [False, True])
def test_radius_graphs_are_scikit_learns(metric, own):
    rows, queries = np.round(ROWS), None if own else np.round(QUERIES)
    radius = 1.5 if metric == "euclidean" else 2 / 6
    ours, theirs = (
        m.NearestNeighbors(radius=radius, metric=metric).fit(rows) for m in (lknn, reference)
    )
    for mode in ("connectivity", "distance"):
        graphs = [
            model.radius_neighbors_graph(queries, mode=mode).toarray() for model in (ours, theirs)
        ]
        np.testing.assert_allclose(*graphs)
    found, expected = (model.radius_neighbors(queries)[1] for model in (ours, theirs))
    assert [sorted(row) for row in found] == [sorted(row) for row in expected]


def test_mahalanobis_with_columns_in_very_different_units():
    mixed = ROWS @ awkward("normal", 6, 6, 2) * [1e-4, 1, 1e5, 1, 1e7, 1e-6]
    options = {
        "metric": "mahalanobis",
        "metric_params": {"VI": np.linalg.inv(np.cov(mixed.T))},
        "p": None,
    }
    ours, theirs = (
        m.NearestNeighbors(**options).fit(mixed).kneighbors() for m in (lknn, reference)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_in_a_pipeline_and_a_grid_search():
    grid = {"kneighborsclassifier__n_neighbors": [1, 5, 15], "kneighborsclassifier__p": [1, 2]}
    ours, theirs = (
        GridSearchCV(
            make_pipeline(StandardScaler(), m.KNeighborsClassifier(weights="distance")), grid
        )
        .fit(*load_wine(return_X_y=True))
        .cv_results_["mean_test_score"]
        for m in (lknn, reference)
    )
    np.testing.assert_allclose(ours, theirs)


def test_the_transformer_feeds_estimators_that_take_a_graph():
    rows, targets = load_diabetes(return_X_y=True)

    def fitted(module):
        def after_graph(estimator):
            return make_pipeline(module.KNeighborsTransformer(n_neighbors=12), estimator)

        regressor = reference.KNeighborsRegressor(10, metric="precomputed")
        embedding = Isomap(n_neighbors=10, metric="precomputed", eigen_solver="dense")
        return [
            after_graph(regressor).fit(rows[:300], targets[:300]).predict(rows[300:]),
            after_graph(DBSCAN(0.08, metric="precomputed")).fit_predict(rows),
            abs(after_graph(embedding).fit_transform(rows)),
        ]

    for ours, theirs in zip(fitted(lknn), fitted(reference), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-8)


def test_a_learned_estimator_pickles_and_keeps_its_recall():
    rows, queries = clustered(8000, 16, 0)[0], clustered(2000, 16, 1)[0]
    model = lknn.NearestNeighbors(engine="learned", recall=0.9, random_state=1, n_jobs=2).fit(rows)
    found = model.kneighbors(queries, return_distance=False)
    assert 0.9 <= oracle.recall(found, oracle.nearest(rows, queries, 5)[1]) < 1
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).kneighbors(queries)[1], found)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"algorithm": "ball_tree"}, "algorithm"),
        ({"leaf_size": 10}, "leaf_size"),
        ({"metric": "precomputed"}, "precomputed"),
        ({"metric": lambda a, b: 0}, "callable metric"),
        ({"metric_params": {"w": np.ones(6)}}, "metric_params"),
        ({"p": 0.5}, "p must"),
        ({"weights": "cubic"}, "weights"),
        ({"n_neighbors": 0}, "n_neighbors"),
        ({"recall": 1.5}, "recall"),
        ({"algorithm": "brute", "engine": "kdtree"}, "disagree"),
    ],
)
def test_an_unsupported_parameter_is_refused_by_name(options, named):
    with pytest.raises(ValueError, match=named):
        lknn.KNeighborsClassifier(**options).fit(ROWS, LABELS)


def test_importing_lknn_and_searching_load_nothing_heavy():
    script = (
        "import sys, lknn\n"
        "assert not {'numba', 'torch', 'dask', 'prefect'} & set(sys.modules)\n"
        "lknn.NearestNeighbors(n_neighbors=1).fit([[0.0], [1.0]]).kneighbors()\n"
        "assert not {'torch', 'dask', 'prefect', 'zarr'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_parameters_that_are_set_late_or_left_out():
    rows, labels = np.arange(6.0)[:, None], np.arange(6) % 2
    model = lknn.KNeighborsClassifier().fit(rows, labels).set_params(weights="Uniform")
    with pytest.raises(lknn.InputError, match="weights='Uniform'"):
        model.predict(rows)
    searcher = lknn.NearestNeighbors(n_neighbors=None, radius=1).fit(rows)
    assert list(searcher.radius_neighbors([[0]], return_distance=False)[0]) == [0, 1]
    with pytest.raises(lknn.InputError, match="sparse y"):
        lknn.KNeighborsClassifier().fit(rows, searcher.radius_neighbors_graph())
