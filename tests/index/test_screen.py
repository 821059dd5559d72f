"""An exact search that first bounds each cell on leading axes, against the oracle."""

import numpy as np
import pytest

from lknn.index.memory import Index
from lknn.index.queries import SearchParams
from lknn.kernels.topk import ROWS_COMPARED
from lknn.metrics import make_metric
from tests import oracle
from tests.index.searching import search_shard
from tests.samples import awkward, embeddings

ROWS, QUERIES = embeddings(6000, 170, 0), embeddings(70, 170, 1)


def screened(rows, queries, name="euclidean", k=7, radius=np.inf, **options):
    """Search on each number of axes, check that the screen changes nothing, and give the last."""
    shard = Index.build(rows, make_metric(name), **{"cell_rows": 60, **options}).shard
    plain = search_shard(shard, queries, SearchParams("scan", k, radius))[0]
    for axes in range(32, shard.projection.screen_axes.shape[1] + 1, 32):
        found, work = search_shard(
            shard, queries, SearchParams("scan", k, radius, screen_axes=axes)
        )
        for own, expected in zip(found, plain, strict=True):
            np.testing.assert_array_equal(own, expected)
    return found, work[ROWS_COMPARED] / len(queries) / len(rows)


@pytest.mark.parametrize("name", ["euclidean", "cosine", "tanimoto"])
def test_the_screen_spares_most_cells_and_changes_no_answer(name):
    found, scanned = screened(ROWS, QUERIES, name)
    answer = found.distances.reshape(-1, 7), found.row_ids.reshape(-1, 7)
    oracle.assert_nearest(*answer, ROWS, QUERIES, name)
    assert scanned < 0.5 or name == "tanimoto"  # Its ball round a query is a wide one.


@pytest.mark.parametrize("scale", [1e-120, 1, 1e120])
@pytest.mark.parametrize("offset", [0, 1e7])
def test_the_bound_holds_where_it_is_tight(scale, offset):
    """These rows have nothing off the leading axes, and many lie at exactly equal distances."""
    rng = np.random.default_rng(0)
    values = (rng.integers(-2, 3, (3100, 5)) @ rng.integers(-3, 4, (5, 200)) + offset) * scale
    found, _ = screened(values[100:], values[:100])
    if scale == 1:
        truth = oracle.nearest(values[100:], values[:100], 7)[1]
        np.testing.assert_array_equal(found.row_ids, truth.ravel())
    radius = np.median(found.distances[6::7])
    assert len(screened(values[100:], values[:100], k=None, radius=radius)[0].row_ids) > 300


@pytest.mark.parametrize("name", ["euclidean", "cosine"])
def test_wild_rows_and_queries_lose_no_neighbour(name):
    rows = ROWS.astype(np.float64)
    rows[::500] *= 10.0 ** np.arange(-60, 120, 15)[:, None]
    rows[7] = 0
    far = QUERIES[:40] * 10.0 ** np.arange(-60, 100, 4)[:, None]
    queries = np.vstack([rows[::500], far, awkward("normal", 20, 170, 0), rows[7:8]])
    assert len(screened(rows, queries, name, partition_rows=2000)[0].row_ids) == 7 * len(queries)


def test_more_neighbours_than_a_cell_has_rows():
    found, _ = screened(ROWS, QUERIES, k=300)
    np.testing.assert_array_equal(found.row_ids, oracle.nearest(ROWS, QUERIES, 300)[1].ravel())


def test_the_planner_screens_only_where_the_spectrum_allows():
    assert Index.build(
        embeddings(20_000, 400, 0), make_metric("euclidean")
    ).survey.costs.screen_axes
    flat = Index.build(awkward("normal", 3000, 200, 0), make_metric("euclidean"))
    assert (flat.survey.costs.screen_axes, flat.shard.projection.screen_axes) == (0, None)
