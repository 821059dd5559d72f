"""Every kernel must keep to the rows that tags allow, and lose none of them to a shortcut."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lknn.index.check import Request
from lknn.index.memory import Index
from lknn.index.queries import QueryBatch, SearchParams
from lknn.kernels.keys import group_by_key
from lknn.kernels.tags import HIDDEN
from lknn.kernels.topk import TRUE_DISTANCES
from lknn.metrics import make_metric
from tests import oracle
from tests.samples import clustered, embeddings, problems


def filtered(index, tags):
    return index.filtered(tags.reshape(len(tags), -1)[index.shard.cells.row_ids])


def eligible(row_tags, query_tags):
    equal = query_tags[:, None] == row_tags
    return equal[..., 0] & ~equal[..., 1:].any(axis=2)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "inner_product"])
@settings(max_examples=60)
@given(problem=problems(2500, (2, 7, 21)), data=st.data())
def test_a_search_equals_one_of_each_querys_eligible_rows(metric, problem, data):
    (_, rows, queries, k), rng = problem, np.random.default_rng(data.draw(st.integers(0, 99)))
    rows, queries = rows.astype(np.float64), queries.astype(np.float64)
    counts = [data.draw(st.sampled_from([1, 2, 9, 60])), *[3] * data.draw(st.integers(0, 1))]
    row_tags, query_tags = (
        rng.integers(counts, size=(len(a), len(counts))) for a in (rows, queries)
    )
    row_tags[rng.random(len(rows)) < data.draw(st.sampled_from([0, 0.05, 0.6, 0.99])), 0] = HIDDEN
    index = Index.build(rows, make_metric(metric))
    engine = data.draw(st.sampled_from(["scan"] + ["kdtree"] * (metric in oracle.TREE_METRICS)))
    batch = QueryBatch(queries, tags=query_tags)
    found = filtered(index, row_tags).shard.search(batch, SearchParams(engine, k)).neighbors
    # Other tests compare the unfiltered search with brute force. Its order settles every tie.
    every = index.shard.search(QueryBatch(queries), SearchParams("scan", len(rows))).neighbors
    allowed = every.keep(eligible(row_tags, query_tags)[every.query_ids, every.row_ids])
    for own, expected in zip(found, allowed.keep(allowed.ranks < k), strict=True):
        np.testing.assert_array_equal(own, expected)


@pytest.mark.parametrize("engine", ["scan", "kdtree"])
def test_hidden_copies_do_not_outnumber_eligible_ones(engine):
    index = Index.build(np.ones((20_000, 4)), make_metric("euclidean"), cell_rows=20_000)
    index.shard.search(batch := QueryBatch(np.zeros((1, 4))), params := SearchParams(engine, 3))
    found, _, work = filtered(index, -1 * (np.arange(20_000) < 5000)).shard.search(batch, params)
    assert list(found.row_ids) == [5000, 5001, 5002]
    assert work[TRUE_DISTANCES] < 1000


@pytest.mark.parametrize("wide", [False, True])
def test_routed_queries_get_the_recall_and_all_k_among_the_eligible_rows(wide):
    values = embeddings(14_000, 192, 0) if wide else clustered(14_000, 16, 0)[0]
    rows, queries = values[:10_000], values[10_000:]
    index = Index.build(rows, make_metric("euclidean"), 10, "learned", 0.95, cell_rows=40)
    for kept in (np.arange(len(rows)) % 2 == 0, rows[:, 0] > np.quantile(rows[:, 0], 0.7)):
        some, batch = filtered(index, kept - 1), QueryBatch(queries)
        plan = some.plan(batch, Request(10, engine="learned", recall=0.95))
        found = some.search(batch, plan).neighbors.row_ids.reshape(-1, 10)
        truth = np.flatnonzero(kept)[oracle.nearest(rows[kept], queries, 10)[1]]
        assert plan.params.logit > -np.inf and kept[found].all()
        assert oracle.recall(found, truth) >= 0.95
        # At this threshold a query visits one cell, which holds under 30 eligible rows.
        narrow = replace(plan.params, k=30, logit=20.0)
        assert (some.shard.search(batch[:200], narrow, some.router).neighbors.counts == 30).all()


@pytest.mark.parametrize("distinct", [1, 50, 40_000])
def test_items_are_grouped_by_key(distinct):
    keys = np.random.default_rng(0).integers(-1, distinct, 60_000) * 2**40
    keys[keys < 0] = HIDDEN
    grouped = group_by_key(keys)
    assert sorted(grouped.keys) == sorted(set(keys) - {HIDDEN})
    assert sorted(grouped.order) == list(np.flatnonzero(keys != HIDDEN))
    np.testing.assert_array_equal(keys[grouped.order], np.repeat(grouped.keys, grouped.counts))
