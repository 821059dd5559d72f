"""Programs that were written for scikit-learn, with only their import changed."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from imblearn.under_sampling import CondensedNearestNeighbour
from sklearn import neighbors as reference
from sklearn.datasets import load_wine
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import lknn

RNG = np.random.default_rng(0)
TOPICS = RNG.integers(4, size=1500)
TEXTS = [" ".join(f"w{n * (1 + t * (n > 5))}" for n in RNG.zipf(1.3, 12) % 900) for t in TOPICS]


def assert_agree_but_for_ties(make, inputs, labels):
    """The distances are equal, and so is each vote whose last neighbour ties with no other."""
    ours, theirs = (make(m).fit(inputs[:1000], labels[:1000]) for m in (lknn, reference))
    queries = theirs[0].transform(inputs[1000:])
    assert scipy.sparse.issparse(queries)
    near, expected = (model[-1].kneighbors(queries, 6)[0] for model in (ours, theirs))
    np.testing.assert_allclose(near, expected, atol=1e-7)
    is_clear = expected[:, 5] - expected[:, 4] > 1e-7
    assert is_clear.sum() > 30
    shares, expected = (model.predict_proba(inputs[1000:]) for model in (ours, theirs))
    np.testing.assert_allclose(shares[is_clear], expected[is_clear])
    return ours[-1]


@pytest.mark.parametrize("metric", ["minkowski", "cosine", "manhattan"])
def test_texts_through_tf_idf(metric):
    def make(module):
        # scikit-learn's own Manhattan distance is wrong on the unsorted rows that TF-IDF gives.
        sorts = module is reference and metric == "manhattan"
        step = FunctionTransformer(lambda rows: rows.sorted_indices()) if sorts else None
        return make_pipeline(TfidfVectorizer(), step, module.KNeighborsClassifier(metric=metric))

    assert assert_agree_but_for_ties(make, TEXTS, TOPICS)._distance.is_sparse


@pytest.mark.parametrize(("values", "stays_sparse"), [(8, False), (150, True)])
def test_categories_through_one_hot(values, stays_sparse):
    def make(module):
        return make_pipeline(OneHotEncoder(handle_unknown="ignore"), module.KNeighborsClassifier())

    table = np.random.default_rng(1).zipf(1.3, (1500, 6)) % values
    assert assert_agree_but_for_ties(make, table, TOPICS)._distance.is_sparse == stays_sparse


def test_imbalanced_learn_condenses_with_our_classifier():
    rows, labels = load_wine(return_X_y=True)
    ours, theirs = (
        CondensedNearestNeighbour(n_neighbors=m.KNeighborsClassifier(1), random_state=0)
        for m in (lknn, reference)
    )
    for sampler in (ours, theirs):
        sampler.fit_resample(rows, labels)
    assert isinstance(ours.estimators_[0], lknn.KNeighborsClassifier)
    np.testing.assert_array_equal(ours.sample_indices_, theirs.sample_indices_)


@pytest.mark.parametrize("width", [2, 5000])
def test_an_empty_row_is_at_1_under_cosine(width):
    rows = scipy.sparse.csr_array(([1.0, 2.0], ([0, 1], [0, 0])), (3, width))
    model = lknn.NearestNeighbors(n_neighbors=3, metric="cosine").fit(rows)
    for _ in range(2):  # The second call has an index.
        assert [own.tolist() for own in model.kneighbors(rows[:1])] == [[[0, 0, 1]], [[0, 1, 2]]]


def test_memory_follows_the_stored_values_and_not_the_width():
    columns = np.random.default_rng(0).integers(400, size=60_000) * 5_000_000
    entries = np.ones(60_000), (np.arange(60_000) // 10, columns)
    rows, model = scipy.sparse.coo_array(entries, (6000, 2**31 - 1)), lknn.NearestNeighbors()
    model.fit(rows).kneighbors()  # This loads the kernels.
    tracemalloc.start()
    found = model.fit(rows).kneighbors()[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * rows.nnz
    narrow = scipy.sparse.coo_array((entries[0], (entries[1][0], columns // 5_000_000)))
    np.testing.assert_allclose(found, reference.NearestNeighbors().fit(narrow).kneighbors()[0])


def test_the_callers_matrix_is_left_as_it_was():
    parts = np.array([1.0, 0, 2, 3]), np.array([700, 5, 700, 1]), np.array([0, 3, 4])
    rows = scipy.sparse.csr_matrix(parts, (2, 1000), copy=True)
    queries = np.zeros((1, 1000))
    found = lknn.NearestNeighbors(n_neighbors=2, metric="manhattan").fit(rows).kneighbors(queries)
    assert found[0].tolist() == [[3, 3]]
    np.testing.assert_equal((rows.data, rows.indices, rows.indptr), parts)


@pytest.mark.parametrize("metric", ["chebyshev", "correlation", "mahalanobis"])
def test_wide_sparse_rows_are_refused_by_a_distance_that_would_fill_them(metric):
    with pytest.raises(lknn.InputError, match=f"{metric}.*sparse rows"):
        lknn.NearestNeighbors(metric=metric).fit(scipy.sparse.eye(1000))
