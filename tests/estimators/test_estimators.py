import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
from sklearn import neighbors as reference
from sklearn.base import clone
from sklearn.cluster import DBSCAN
from sklearn.datasets import load_diabetes, load_wine
from sklearn.manifold import Isomap
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import lknn.estimators
from tests import oracle
from tests.samples import awkward, clustered

ROWS, QUERIES = awkward("normal", 400, 6, 0), awkward("normal", 50, 6, 1)
LABELS = np.array(list("abc"))[np.random.default_rng(0).integers(3, size=400)]


CLASSES = [getattr(lknn, name) for name in lknn.estimators.__all__ if name[0].isupper()]


@parametrize_with_checks([*(kind() for kind in CLASSES), lknn.LocalOutlierFactor(novelty=True)])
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
        {"metric": "correlation"},
        {"metric": "sqeuclidean"},
        {"metric": "seuclidean", "metric_params": {"V": np.arange(1.0, 7)}},
        {"p": 3.5, "metric_params": {"w": np.arange(6.0)}},
        {"metric": "canberra"},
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


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "hamming"])
@pytest.mark.parametrize("own", [False, True])
def test_radius_graphs_are_scikit_learns(metric, own):
    rows, queries = np.round(ROWS), None if own else np.round(QUERIES)
    radius = {"euclidean": 1.5, "sqeuclidean": 2, "hamming": 2 / 6}[metric]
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


class OnlyPublicNames(pickle.Unpickler):
    def find_class(self, module, name):
        assert module == "lknn" or module.split(".")[0] in ("numpy", "scipy", "builtins"), module
        return super().find_class(module, name)


def through_pickle(model):
    return OnlyPublicNames(io.BytesIO(pickle.dumps(model))).load()


def test_a_learned_estimator_pickles_and_keeps_its_recall():
    rows, queries = clustered(8000, 16, 0)[0], clustered(2000, 16, 1)[0]
    model = lknn.NearestNeighbors(engine="learned", recall=0.9, random_state=1, n_jobs=2).fit(rows)
    found = model.kneighbors(queries, return_distance=False)
    assert 0.9 <= oracle.recall(found, oracle.nearest(rows, queries, 5)[1]) < 1
    np.testing.assert_array_equal(through_pickle(model).kneighbors(queries)[1], found)


@pytest.mark.parametrize("metric", ["mahalanobis", "chebyshev", "correlation", "sparse"])
def test_a_pickle_names_nothing_of_lknn_but_its_public_class(metric):
    rows = (
        ROWS if metric != "sparse" else scipy.sparse.csr_array(awkward("normal", 400, 900, 0) > 2)
    )
    model = lknn.KNeighborsClassifier(metric=metric.replace("sparse", "cosine")).fit(rows, LABELS)
    expected, loaded = model.predict_proba(rows), through_pickle(model)
    np.testing.assert_array_equal(loaded.predict_proba(rows), expected)
    with pytest.raises(lknn.InputError, match="has format 2, and this lknn reads format 1"):
        loaded.__setstate__(model.__getstate__() | {"lknn_format": 2})


def test_a_grid_over_the_hints_has_one_score():
    grid = {"algorithm": ["auto", "ball_tree", "kd_tree", "brute"], "leaf_size": [1, 30, 500]}
    for metric in ("minkowski", "cosine"):
        search = GridSearchCV(lknn.KNeighborsClassifier(metric=metric), grid, error_score="raise")
        assert len(set(search.fit(np.round(ROWS), LABELS).cv_results_["mean_test_score"])) == 1


@pytest.mark.parametrize("kind", ["normal", "integers", "offset", "outliers"])
@pytest.mark.parametrize(("width", "metric"), [(3, "euclidean"), (5, "manhattan"), (21, "cosine")])
def test_the_answers_do_not_change_as_more_queries_repay_an_index(kind, width, metric):
    rows, queries = np.split(awkward(kind, 52_000, width, 0), [40_000])
    model, stages = lknn.NearestNeighbors(metric=metric, n_jobs=2).fit(rows), set()
    first = model.kneighbors(queries[:5])
    oracle.assert_nearest(*first, rows, queries[:5], metric)
    for count in (0, 100, 12_000):
        stages.add(model._index._stage)
        found = model.kneighbors(queries[: 5 + count])
        np.testing.assert_array_equal([own[:5] for own in found], first)
    assert len(stages | {model._index._stage}) == (2 if width < 7 else 3)


def test_the_caller_may_change_its_arrays_after_the_fit():
    rows, targets = ROWS.copy(), ROWS[:, 0].copy()
    model = lknn.KNeighborsRegressor().fit(rows, targets)
    rows[:], targets[:] = 0, 0
    expected = reference.KNeighborsRegressor().fit(ROWS, ROWS[:, 0]).predict(QUERIES)
    np.testing.assert_allclose(model.predict(QUERIES), expected)


@pytest.mark.parametrize("metric", ["euclidean", "canberra", lambda a, b: abs(a - b).sum()])
def test_each_query_may_have_its_own_radius(metric):
    model = lknn.NearestNeighbors(metric=metric).fit([[0.0], [1], [2], [3]])
    found = model.radius_neighbors([[0.0], [0]], [0.5, 2.5], return_distance=False)
    assert list(map(len, found)) == [1, 4 if metric == "canberra" else 3]
    with pytest.raises(lknn.InputError, match="one for each of the 2 queries"):
        model.radius_neighbors([[0.0], [0]], [1, 2, 3])


@pytest.mark.parametrize("width", [2, 6])
def test_the_fitted_rows_may_each_have_a_radius_too(width):
    rows, radii = awkward("normal", 3000, width, 0), np.linspace(0, width / 4, 3000)
    graph = lknn.NearestNeighbors().fit(rows).radius_neighbors_graph(radius=radii).toarray()
    within = oracle.distances(rows, rows) <= radii[:, None]
    np.testing.assert_array_equal(graph, within & ~np.eye(3000, dtype=bool))


@pytest.mark.parametrize("kind", [lknn.KNeighborsClassifier, lknn.RadiusNeighborsClassifier])
def test_an_infinite_weight_gives_the_label_of_the_row_that_the_query_equals(kind):
    model = kind(3, weights=lambda d: 1 / d).fit([[0.0], [0.1], [0.2]], ["a", "b", "b"])
    assert list(model.predict([[0.0], [0.14]])) == ["a", "b"]
    assert model.predict_proba([[0.0]]).tolist() == [[1, 0]]


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_the_results_have_scikit_learns_types(form, metric, weights):
    rows, targets = form(ROWS.astype(np.float32)), ROWS[:, 0].astype(np.float32)

    def types(module):
        options = {"metric": metric, "weights": weights}
        near = module.KNeighborsRegressor(**options).fit(rows, targets)
        within = module.RadiusNeighborsRegressor(0.3, **options).fit(rows, targets)
        graphs = [near.kneighbors_graph(mode="distance"), within.radius_neighbors_graph()]
        results = [near.predict(rows), *near.kneighbors(rows), *graphs]
        results += [own[0] for own in within.radius_neighbors(rows)]
        return [(type(result), result.dtype) for result in results]

    assert types(lknn) == types(reference)
    for kind in (lknn.KNeighborsRegressor, lknn.RadiusNeighborsRegressor):
        assert kind(3).fit(rows, targets).predict(rows).dtype == np.float32


def test_a_query_with_no_neighbour_gets_nan_even_from_whole_targets():
    model = lknn.RadiusNeighborsRegressor(1).fit([[0], [1]], [4, 7])
    with pytest.warns(UserWarning, match="predicting NaN"):
        np.testing.assert_array_equal(model.predict([[0], [9]]), [5.5, np.nan])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"algorithm": "cover_tree"}, "algorithm"),
        ({"metric_params": {"w": -np.ones(6)}}, "metric_params"),
        ({"metric": "seuclidean", "metric_params": {"V": np.ones(5)}}, "metric_params"),
        ({"metric": "canberra", "engine": "learned"}, "engine learned"),
        ({"metric": "cosine", "engine": "kdtree"}, "kd-tree"),
        ({"weights": "cubic"}, "weights"),
        ({"n_neighbors": 0}, "n_neighbors"),
        ({"recall": 1.5}, "recall"),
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


def test_a_fit_that_fails_leaves_the_model_as_it_was():
    expected = (model := lknn.KNeighborsClassifier().fit(ROWS, LABELS)).predict(QUERIES)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(ROWS[:, :3] * np.nan, LABELS[::-1])
    np.testing.assert_array_equal(model.predict(QUERIES), expected)


def test_rows_on_the_edge_of_a_weighted_radius_are_within_it():
    rows, weights = np.round(ROWS), np.array([3, 3, 3, 2, 5, 7])
    model = lknn.NearestNeighbors(radius=3, metric_params={"w": weights}).fit(rows)
    within = (rows[:, None] - rows) ** 2 @ weights <= 9
    np.testing.assert_array_equal(model.radius_neighbors_graph(rows).toarray(), within)


def test_a_tree_in_place_of_the_rows_keeps_its_metric():
    tree = reference.BallTree(ROWS, metric="manhattan")
    found = lknn.NearestNeighbors().fit(tree).kneighbors(QUERIES)
    oracle.assert_nearest(*found, ROWS, QUERIES, "manhattan")


def test_a_subclass_keeps_its_own_parameters_and_its_own_search():
    class Wider(lknn.RadiusNeighborsRegressor):
        def __init__(self, random_state=None):
            self.random_state = random_state
            super().__init__(0.1)

        def radius_neighbors(self, X):
            return super().radius_neighbors(X, 5)

    model = clone(Wider(random_state=7)).fit([[0], [1]], [2, 4])
    assert (model.random_state, model.predict([[0]]).tolist()) == (7, [3])


@pytest.mark.parametrize(
    "weights", [lambda d: d < 1.2, lambda d: [[5, 4, 3, 2, 1]], lambda d: None]
)
def test_a_regressor_takes_the_weights_functions_that_scikit_learns_does(weights):
    with np.errstate(invalid="ignore"):
        ours, theirs = (
            m.KNeighborsRegressor(weights=weights).fit(ROWS, ROWS[:, :2]).predict(QUERIES)
            for m in (lknn, reference)
        )
    np.testing.assert_allclose(ours, theirs)


@pytest.mark.parametrize("engine", ["auto", "scan"])
def test_rows_too_wide_for_the_scan_are_searched_all_the_same(engine):
    rows = np.repeat(np.array([[0], [255], [254]], np.uint8), 600_000, axis=1)
    found = lknn.NearestNeighbors(n_neighbors=2, engine=engine).fit(rows).kneighbors()
    np.testing.assert_allclose(found[0] / 600_000**0.5, [[254, 255], [1, 255], [1, 254]])
