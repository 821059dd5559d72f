"""The largest product is nearest, and the distance is minus the product."""

import numpy as np
import pytest

import lknn
from lknn.index.memory import Index
from lknn.index.queries import SearchParams
from lknn.kernels.topk import TRUE_DISTANCES
from lknn.metrics import make_metric
from lknn.search import cluster
from tests import oracle
from tests.index.searching import search_shard
from tests.samples import KINDS, awkward, clustered

NAME = "inner_product"


def of_many_lengths(count, width, seed):
    lengths = np.random.default_rng(seed).lognormal(0, 0.4, (count, 1))
    return (clustered(count, width, seed)[0] * lengths).astype(np.float32)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("width", "dtype"), [(1, np.float64), (7, np.float32), (70, np.float64)])
def test_the_scan_rules_out_no_row_that_comparing_them_all_would_keep(kind, width, dtype):
    rows, queries = np.split(awkward(kind, 1560, width, 0, dtype), [1500])
    queries = np.vstack([queries, -queries, 0 * queries[:1]])
    shard = Index.build(rows, make_metric(NAME)).shard
    everything = search_shard(shard, queries, SearchParams("scan", len(rows)))[0]
    distances, row_ids = (a.reshape(len(queries), -1) for a in everything[1:3])
    true = np.take_along_axis(oracle.distances(rows, queries, NAME), row_ids, axis=1)
    sizes = np.abs(queries, dtype=float) @ np.abs(rows, dtype=float).max(axis=0)
    assert (np.abs(distances - true) <= 1e-13 * sizes[:, None] + 1e-300).all()
    for k in (1, 10, 40):
        found = search_shard(shard, queries, SearchParams("scan", k))[0]
        np.testing.assert_array_equal(found.row_ids.reshape(-1, k), row_ids[:, :k])
    radius = np.median(distances[:, 20])
    found = search_shard(shard, queries, SearchParams("scan", radius=radius))[0]
    np.testing.assert_array_equal(found.row_ids, row_ids[distances <= radius])


@pytest.mark.parametrize("vast", [None, 9.97e36])
def test_the_tiles_rule_out_nearly_every_row(vast):
    rows, queries = of_many_lengths(8000, 40, 0), of_many_lengths(100, 40, 1)
    rows[7, 1] = vast or rows[7, 1]
    shard = Index.build(rows, make_metric(NAME)).shard
    found, work = search_shard(shard, queries, SearchParams("scan", 5))
    np.testing.assert_array_equal(found.row_ids, oracle.nearest(rows, queries, 5, NAME)[1].ravel())
    assert work[TRUE_DISTANCES] / 100 < 0.03 * len(rows)


def test_tiny_rows_are_found_beside_a_vast_one():
    rows, queries = 1e-60 * awkward("normal", 4000, 8, 0, np.float64), clustered(50, 8, 1)[0] ** 2
    rows[7] = -1e150
    found = search_shard(
        Index.build(rows, make_metric(NAME)).shard, queries, SearchParams("scan", 5)
    )
    np.testing.assert_array_equal(
        found[0].row_ids, oracle.nearest(rows, queries, 5, NAME)[1].ravel()
    )


def test_negative_distances_are_merged_across_shards(jobs, monkeypatch):
    index = jobs.build([[1, 0], [3, 0], [-5, 0]], metric=NAME, partition_rows=1, k=2)
    monkeypatch.setattr(cluster, "plan_shards", lambda *_: [(0, 1), (1, 2), (2, 3)])
    table = jobs.neighbors(index, [[1, 0]])
    assert (list(table["neighbor"]), list(table["distance"])) == ([1, 0], [-3, -1])
    assert list(jobs.neighbors(index, [[1, 0]], radius=-2)["neighbor"]) == [1]
    assert list(jobs.neighbors(index, k=1)["neighbor"]) == [1, 0, 0]


def test_a_table_is_not_scaled(jobs):
    index = jobs.build({"a": [1.5, 3.5, 2.5], "b": [9.5, 8.5, 0.5]}, metric=NAME)
    assert list(jobs.neighbors(index, {"a": [2.0], "b": [1.0]})["distance"]) == [-15.5]


def test_the_router_meets_its_recall_in_a_job_and_in_an_estimator(jobs):
    rows, queries = of_many_lengths(12_000, 24, 0), of_many_lengths(3000, 24, 1)
    truth, settings = (
        oracle.nearest(rows, queries, 5, NAME)[1],
        {"engine": "learned", "recall": 0.9},
    )
    report = lknn.neighbors(jobs.build(rows, metric=NAME, k=5, **settings), queries, jobs.path())
    assert oracle.recall(report.to_pandas()["neighbor"].to_numpy().reshape(-1, 5), truth) >= 0.9
    assert report["scanned_per_query"] < 0.1 * len(rows)
    model = lknn.NearestNeighbors(metric=NAME, **settings).fit(rows)
    assert 0.9 <= oracle.recall(model.kneighbors(queries)[1], truth) < 1


def test_distance_weights_are_refused_and_never_tried(jobs):
    rows, labels = clustered(60, 4, 0)
    with pytest.raises(lknn.InputError, match="can be zero or negative"):
        lknn.build(rows, jobs.path(), label=labels, metric=NAME, weights="distance")
    lknn.build(rows, index := jobs.path(), label=labels, metric=NAME)
    with pytest.raises(lknn.InputError, match="can be zero or negative"):
        lknn.predict(index, rows, jobs.path(), weights="distance")
    with pytest.raises(lknn.InputError, match="can be zero or negative"):
        lknn.KNeighborsClassifier(metric=NAME, weights="distance").fit(rows, labels)
    tuned = lknn.tune(rows, jobs.path(), label=labels, metric=[NAME, "cosine"], max_k=3, folds=2)
    tried = {(candidate["metric"], candidate["weights"]) for candidate in tuned["candidates"]}
    assert tried == {(m, w) for m in (NAME, "cosine") for w in ("uniform", "smooth")} | {
        ("cosine", "distance")
    }


def test_other_distances_refuse_a_negative_radius(jobs):
    with pytest.raises(lknn.InputError, match="not negative"):
        jobs.neighbors(jobs.build([1, 2]), [1], radius=-1)
