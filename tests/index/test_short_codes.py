"""The scan on sign codes, against the oracle, and the recall that the check promises under it."""

from dataclasses import replace

import numpy as np
import pytest

from lknn.index.check import Request
from lknn.index.memory import Index
from lknn.index.planner import Planner
from lknn.index.queries import QueryBatch, SearchParams
from lknn.kernels.topk import ESTIMATES, TRUE_DISTANCES
from lknn.learned.calibration import LABEL_COLUMNS, Reach, ShortScan
from lknn.metrics import make_metric, narrowest_for
from tests import oracle
from tests.index.searching import points, search_shard
from tests.samples import awkward, embeddings

WIDTH = 200
ROWS, QUERIES = embeddings(20_000, WIDTH, 0), embeddings(5000, WIDTH, 1)
WIDE = ShortScan(4.5)


def build(rows, name="euclidean", **options):
    return Index.build(rows, make_metric(name, 2, narrowest_for(rows)), **options)


def scan_all(index, queries, k, short=WIDE):
    found, work = search_shard(index.shard, queries, SearchParams("scan", k, short=short))
    return found.distances.reshape(-1, k), found.row_ids.reshape(-1, k), work / len(queries)


@pytest.fixture(scope="module")
def index():
    return build(ROWS, k=10, engine="learned", recall=0.95, cell_rows=64)


@pytest.mark.parametrize("name", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_wide_margin_finds_the_true_neighbours(name, dtype):
    rows = (ROWS[:5000] * np.linspace(0.9, 1.1, 5000)[:, None]).astype(dtype)
    index = build(rows, name, partition_rows=2000)
    for k, guests in ((1, True), (10, False), (10, True), (70, True)):
        distances, row_ids, work = scan_all(index, QUERIES[:50], k, replace(WIDE, guests=guests))
        true_distances, true_ids = oracle.nearest(rows, QUERIES[:50], k, name)
        np.testing.assert_array_equal(row_ids, true_ids)
        np.testing.assert_allclose(distances, true_distances, rtol=1e-12, atol=1e-14)
        assert work[ESTIMATES] < (0.5 if k > 10 else 0.25) * len(rows)
        assert work[TRUE_DISTANCES] < 1.5 * k + 2


@pytest.mark.parametrize("name", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize("kind", ["one hot", "copies", "offset", "wild", "tiny", "few"])
def test_awkward_rows_get_the_exact_scans_answer(name, kind):
    rng, values = np.random.default_rng(0), embeddings(2040, WIDTH, 2).astype(np.float64)
    if kind == "one hot":
        values = np.eye(WIDTH)[rng.integers(WIDTH, size=2040)] * rng.random((2040, 1))
    elif kind == "copies":  # So many tie that the shortlist fills, and is re-ranked early.
        values = values[rng.integers(2, size=60_000)]
    elif kind == "offset":
        values[::2] += 1e3
    elif kind == "wild":
        values[::17] *= 10.0 ** np.arange(-60, 60)[:, None]
        values[[1, 100]] = 0
    elif kind == "tiny":
        values *= 1e-100
    rows = values[40 : 46 if kind == "few" else None]
    index = build(rows, name, cell_rows=50)
    exact = search_shard(index.shard, values[:40], SearchParams("scan", 6))[0]
    for guests in (False, True):
        distances, row_ids, _ = scan_all(index, values[:40], 6, replace(WIDE, guests=guests))
        np.testing.assert_array_equal(row_ids.ravel(), exact.row_ids)
        np.testing.assert_array_equal(distances.ravel(), exact.distances)


@pytest.mark.parametrize("width", [160, 256, 300, 700])
@pytest.mark.parametrize("kind", ["embeddings", "sparse"])
def test_the_signs_errors_are_as_large_as_the_scan_assumes(width, kind):
    rng, values = np.random.default_rng(0), embeddings(1300, width, 0)
    if kind == "sparse":
        values = values * (rng.random(values.shape) < 3 / width) * 30
    shard = build(values[300:]).shard
    result = shard.search(QueryBatch(values[:300]), SearchParams("scan", 1000), None, LABEL_COLUMNS)
    own, own_error, guest, guest_error, score = result.columns["estimates"].T
    for errors in ((own - score) / own_error, (guest - score) / guest_error):
        assert 0.85 < errors.std() < 1.15
        assert (errors > 2.5).mean() < 0.012
    assert (result.columns["second_cells"] != result.columns["cells"]).all()


@pytest.mark.parametrize("guests", [False, True])
@pytest.mark.parametrize("margin", [0.0, 1.0, 2.5])
def test_the_calibration_counts_the_signs_misses(index, guests, margin):
    short, queries = ShortScan(margin, guests), QUERIES[:1000]
    exact = index.shard.search(QueryBatch(queries), SearchParams("scan", 11), None, LABEL_COLUMNS)
    known = {n: exact.neighbors.padded(column, 11, 0) for n, column in exact.columns.items()}
    counted = (Reach.of(index.router, points(index, queries), known).under(short, 10) > -5).mean()
    params = SearchParams("learned", 10, logit=-5.0, short=short)
    found = search_shard(index.shard, queries, params, index.router)[0].row_ids.reshape(-1, 10)
    recall = oracle.recall(found, truth := oracle.nearest(ROWS, queries, 10)[1])
    assert counted - 0.002 < recall < counted + (0.003 if margin > 2 else 0.25)
    routed = search_shard(index.shard, queries, replace(params, short=None), index.router)[0]
    lost = oracle.recall(routed.row_ids.reshape(-1, 10), truth) - recall
    assert guests or (lost > 0.004) == (margin < 2)
    assert (np.diff(np.sort(found)) > 0).all()  # No row comes twice, though it has two cells.


DRIFTED = {
    "usual": QUERIES,
    "noise": awkward("normal", 5000, WIDTH, 0, np.float32) / np.float32(WIDTH**0.5),
    "between": (QUERIES + QUERIES[::-1]) / 2,
    "moved": QUERIES + ROWS[0] - ROWS[1],
    "a few turned": np.vstack([QUERIES[:4800], -QUERIES[4800:]]),
}


@pytest.mark.parametrize("drift", DRIFTED)
@pytest.mark.parametrize(("k", "target"), [(10, 0.95), (1, 0.99), (60, 0.9)])
def test_the_recall_is_met_under_every_code_however_the_queries_drift(
    index, monkeypatch, drift, k, target
):
    batch, cost = QueryBatch(DRIFTED[drift]), Planner.learned_cost
    truth = oracle.nearest(ROWS, batch.values[::8], k)[1]
    for guests in (None, False, True):  # None stands for the scan on bytes.

        def favouring(planner, *given, guests=guests):
            return cost(planner, *given) + 1e9 * ((given[-1] and given[-1].guests) is not guests)

        monkeypatch.setattr(Planner, "learned_cost", favouring)
        plan = index.plan(batch, Request(k, None, "learned", target))
        assert (plan.params.short and plan.params.short.guests) is guests
        found = index.search(batch, plan).neighbors.row_ids.reshape(-1, k)[::8]
        assert oracle.recall(found, truth) >= target


def test_an_answer_does_not_depend_on_the_other_queries(index):
    params = SearchParams("learned", 10, logit=-6.0, short=ShortScan(0.5, True))
    whole, some = (
        search_shard(index.shard, q, params, index.router)[0] for q in (QUERIES, QUERIES[::71])
    )
    np.testing.assert_array_equal(whole.row_ids.reshape(-1, 10)[::71].ravel(), some.row_ids)


def test_second_cells_reach_the_recall_in_fewer_visits(index):
    ways = [ShortScan(2.5, guests) for guests in (False, True)]
    alone, guests = (
        index.calibration.work(index.calibration.threshold(0.98, 10, way))[1] for way in ways
    )
    assert guests < 0.7 * alone


def test_the_planner_takes_signs_for_wide_embeddings():
    index = build(embeddings(30_000, 512, 0), k=10, recall=0.95)
    plan = index.plan(QueryBatch(embeddings(20_000, 512, 1)), Request(10, recall=0.95))
    assert plan.params.short


def test_the_planner_keeps_to_bytes_where_signs_rule_out_too_little():
    """Beside these clusters' distance from each other, the gaps within them are too fine."""
    rows = np.vstack([ROWS[:6000] + offset for offset in (0, 300, -200)])
    index, batch = build(rows, k=10, engine="learned", recall=0.95), QueryBatch(QUERIES + 300)
    plan = index.plan(batch, Request(10, None, "learned", 0.95))
    assert plan.params.short is None
    found = index.search(batch, plan).neighbors.row_ids.reshape(-1, 10)[:500]
    assert oracle.recall(found, oracle.nearest(rows, batch.values[:500], 10)[1]) >= 0.94
