"""The inverted index gives the dense scan's answers to the last bit, and the oracle's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lknn.index.memory import Index
from lknn.index.queries import QueryBatch, SearchParams
from lknn.kernels.tags import HIDDEN
from lknn.kernels.topk import TRUE_DISTANCES
from lknn.metrics import make_metric
from tests import oracle
from tests.index.searching import search_shard
from tests.samples import KINDS, awkward

METRICS = ["euclidean", "manhattan", "cosine", "inner_product", "jaccard"]


def thinned(kind, count, width, seed, share):
    """Awkward rows of which the first columns are common, the last rare, and some rows empty."""
    rng = np.random.default_rng(seed)
    values = awkward(kind if kind in KINDS else "normal", count, width, seed)
    values *= rng.random((count, width)) < share / np.sqrt(np.arange(1, width + 1))
    if kind == "unit":
        values /= np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-9)
    return values * (10.0 ** rng.choice([-170, -160, 0], values.shape) if kind == "faint" else 1)


def shards(rows, metric):
    return [Index.build(rows, make_metric(metric, narrow=n)).shard for n in ("sparse", "floats")]


def assert_same(found, expected):
    for ours, theirs in zip(found[:3], expected[:3], strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("metric", METRICS)
@settings(max_examples=40)
@given(
    kind=st.sampled_from([*KINDS, "unit", "faint"]),
    count=st.sampled_from([1, 7, 300, 9000]),
    width=st.sampled_from([5, 24, 77]),
    share=st.sampled_from([0.03, 0.3, 1]),
    k=st.sampled_from([1, 10, 60]),
    seed=st.integers(0, 99),
)
def test_the_answers_are_those_of_dense_rows(metric, kind, count, width, share, k, seed):
    values = thinned(kind, count + 20, width, seed, share)
    rows, queries, k = values[:count], values[max(count - 3, 0) :], min(k, count)
    queries = np.vstack([queries, awkward("normal", 2, width, seed)])  # These have no zeros.
    sparse, dense = shards(rows, metric)
    expected = search_shard(dense, queries, SearchParams("direct", k))[0]
    for engine in ("inverted", "direct"):
        assert_same(search_shard(sparse, queries, SearchParams(engine, k))[0], expected)
    if kind != "faint":  # There the oracle's own squares underflow.
        true = np.sort(oracle.distances(rows, queries, metric))[:, :k].ravel()
        np.testing.assert_allclose(expected.distances, true, 1e-9, 1e-12 * abs(true).max() + 1e-13)
    radius = float(np.median(expected.distances))
    within, expected = (
        search_shard(shard, queries, SearchParams(engine, None, radius))[0]
        for shard, engine in ((sparse, "inverted"), (dense, "direct"))
    )
    assert_same(within, expected)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["normal", "bits"])
def test_only_eligible_rows_are_found_whatever_the_order_of_their_ids(kind, metric):
    rows, queries = np.split(thinned(kind, 20_030, 24, 0, 0.6), [20_000])
    rng, (sparse, _) = np.random.default_rng(1), shards(rows, metric)
    sparse.cells.row_ids[:] = row_ids = rng.permutation(len(rows))
    keys, asked = (
        rng.choice([HIDDEN, 0, 1, 2], len(rows), p=[0.2, 0.7, 0.099, 0.001]),
        np.arange(30) % 3,
    )
    batch = QueryBatch(sparse.metric.encode_queries(queries), tags=asked[:, None])
    found = sparse.with_tags(keys[:, None]).search(batch, SearchParams("inverted", 5)).neighbors
    for query, ours in enumerate(found.row_ids.reshape(-1, 5)):
        eligible = np.flatnonzero(keys == asked[query])
        distances = oracle.distances(rows[eligible], queries[[query]], metric)[0].round(12)
        order = np.lexsort((row_ids[eligible], distances))[:5]
        if metric == "cosine":  # The oracle's rounding breaks ties in a way of its own.
            np.testing.assert_allclose(
                found.distances[5 * query :][:5], distances[order], atol=1e-9
            )
        else:
            np.testing.assert_array_equal(ours, row_ids[eligible][order])


@pytest.mark.parametrize("metric", METRICS)
def test_the_ties_of_one_hot_rows_cost_no_true_distances(metric):
    codes = np.random.default_rng(0).integers([2, 3, 400], size=(20_020, 3)) + np.array([0, 2, 5])
    np.put_along_axis(values := np.zeros((20_020, 405), np.float32), codes, 1, axis=1)
    sparse = Index.build(values[20:], make_metric(metric, narrow="sparse")).shard
    found, work = search_shard(sparse, values[:20], SearchParams("inverted", 20))
    np.testing.assert_array_equal(
        found.row_ids.reshape(-1, 20), oracle.nearest(values[20:], values[:20], 20, "manhattan")[1]
    )
    assert work[TRUE_DISTANCES] / 20 < 300  # A sixth of the rows tie with each last neighbour.
