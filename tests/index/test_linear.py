"""The router with no network, and when `auto` trains one instead."""

import subprocess
import sys

import numpy as np
import pytest

import lknn
from lknn.index import learning
from lknn.index.check import Request
from lknn.index.memory import Index
from lknn.index.planner import Costs, Planner
from lknn.index.probing import probe_ranks
from lknn.index.queries import QueryBatch, SearchParams
from lknn.index.survey import survey
from lknn.learned.calibration import safe_threshold
from lknn.metrics import make_metric
from tests import oracle
from tests.index.searching import points, search_shard
from tests.samples import KINDS, awkward, clustered

EUCLIDEAN = make_metric("euclidean")


def linear_router(index, k=10):
    searcher = index.searcher()
    return learning.fit_linear(searcher, survey(searcher, k, 0.95, 0)[1])


def test_it_scans_fewer_rows_than_the_nearest_centroids_where_cells_differ_in_spread():
    rng = np.random.default_rng(0)
    values = rng.standard_normal((21_000, 24)) * rng.lognormal(0, 0.4, (21_000, 1))
    index, queries = Index.build(values[1000:], EUCLIDEAN, engine="scan"), values[:1000]
    router, shapes, projected = (
        linear_router(index),
        index.shard.cells.shapes,
        points(index, queries),
    )
    true = search_shard(index.shard, queries, SearchParams("scan", 10))[0]
    cells = index.shard.cell_of(true.positions).reshape(-1, 10)
    ours = router.count_work(projected, safe_threshold(router.needed(projected, cells), 0.95, 0), 1)
    probes = np.quantile(probe_ranks(shapes.centroids, projected, cells), 0.95)
    nearest = oracle.nearest(shapes.centroids, projected, int(probes))[1]
    assert ours[0] < 0.9 * shapes.sizes[nearest].sum(axis=1).mean()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [2, 40, 3000])
def test_its_weights_are_finite_whatever_the_rows(kind, count):
    router = linear_router(Index.build(awkward(kind, count, 9, 0, np.float64), EUCLIDEAN), 1)
    assert np.isfinite(router.cell_weights).all() and np.isfinite(router.cell_biases).all()


def test_auto_meets_the_recall_with_no_network_and_with_any_number_of_threads():
    rows, queries = clustered(100_000, 24, 0)[0], clustered(5000, 24, 1)[0]
    answers = []
    for threads in (1, 3):
        index = Index.build(rows, EUCLIDEAN, 10, recall=0.95, threads=threads)
        plan = index.plan(batch := QueryBatch(queries), Request(10, None, "auto", 0.95), threads)
        assert (plan.params.engine, index.router.code) == ("learned", None)
        answers.append(index.search(batch, plan, threads).neighbors.row_ids.reshape(-1, 10))
    np.testing.assert_array_equal(*answers)
    assert oracle.recall(answers[0][:1000], oracle.nearest(rows, queries[:1000], 10)[1]) >= 0.95


def test_a_build_that_needs_no_network_never_imports_torch():
    code = """
import sys, lknn
from tests.samples import clustered
model = lknn.NearestNeighbors(recall=0.95).fit(clustered(100_000, 24, 0)[0])
assert model._index.index.router and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("rows", "cells", "routed", "pays"),
    [(30_000, 240, 3000, False), (5 * 10**6, 4500, 6000, False), (10**9, 244_000, 300_000, True)],
)
def test_a_network_is_trained_where_its_saving_outweighs_its_training(rows, cells, routed, pays):
    planner = Planner(EUCLIDEAN, 64, 64, rows, cells)
    assert planner.network_pays(Costs(0.36 * rows, None), routed) == pays


@pytest.mark.parametrize(("apart", "columns"), [(0, 32), (1000, 0)])
def test_it_works_in_bytes_unless_that_would_blur_the_cells(apart, columns):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((9000, 33)) + apart * rng.standard_normal((3, 33)).repeat(3000, 0)
    index = Index.build(values, EUCLIDEAN, engine="scan")
    router, queries = linear_router(index), points(index, values[::20] + 0.1)
    assert router.rounded_columns == columns
    assert index.shard.shapes.sizes.max() < 600

    # The calibration's thresholds must be those at which the kernel really visits each cell.
    cells = np.tile(np.arange(len(router.cell_sizes)), (len(queries), 1))
    needed = router.needed(queries, cells)
    visited = router.visitors(queries, -4.0, 1, np.arange(cells.shape[1] + 1)).T
    assert apart or (visited == (needed >= -4))[abs(needed + 4) > 1e-3].all()


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize(("metric", "steps"), [("euclidean", 75), ("inner_product", 300)])
def test_auto_trains_only_while_held_out_queries_show_a_gain(
    metric, steps, in_memory, tmp_path, monkeypatch
):
    """There is nothing to learn in normal rows, but for the lengths that decide inner products."""
    from lknn.learned import training

    taken, run = [], training._Trainer.run
    monkeypatch.setattr(training._Trainer, "run", lambda *a: taken.append(a[2]) or run(*a))
    monkeypatch.setattr(Planner, "router_pays", lambda *_: True)
    monkeypatch.setattr(Planner, "network_pays", lambda *_: True)
    monkeypatch.setattr(Planner, "step_price", lambda *_: 6e-4)
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((12_000, 16), np.float32)
    if metric == "inner_product":
        rows *= rng.lognormal(0, 0.5, (len(rows), 1))
    if in_memory:
        assert Index.build(rows, make_metric(metric), 10, recall=0.95).router.code
    else:
        lknn.build(rows, tmp_path / "index", metric=metric, k=10, recall=0.95)
    assert taken[-1] == steps
