"""Preparing the rows leaves the distance that the user asked for."""

import numpy as np
import pandas as pd
import pytest

import lknn
from lknn.index.memory import Index
from lknn.index.queries import SearchParams
from lknn.kernels.topk import TRUE_DISTANCES
from lknn.metrics import make_metric
from tests import oracle
from tests.index.searching import search_shard
from tests.samples import clustered

RANDOM = np.random.default_rng(0)
NETCDF_FILL = 9.96921e36


def found(jobs, training, queries, **options):
    lknn.build(training, index := jobs.path(), k=1, **options)
    return lknn.neighbors(index, queries, jobs.path()).to_pandas()


@pytest.mark.parametrize("form", ["csv", "pandas"])
def test_cosine_is_not_scaled_by_default(jobs, form):
    rows = RANDOM.standard_normal((400, 384)) * RANDOM.uniform(0.1, 3, 384) + 1
    frame = pd.DataFrame(rows).add_prefix("e")
    table = found(jobs, jobs.given(form, frame[:300]), frame[300:], metric="cosine")
    distances, numbers = oracle.nearest(rows[:300], rows[300:], 1, "cosine")
    assert list(table["neighbor"]) == list(numbers.ravel())
    np.testing.assert_allclose(table["distance"], distances.ravel())


@pytest.mark.parametrize("form", ["csv", "parquet", "pandas"])
@pytest.mark.parametrize(
    "options", [{}, {"scale": "minmax"}, {"metric": "mahalanobis", "scale": "none"}]
)
def test_a_float32_total_of_shares_adds_nothing(jobs, form, options):
    shares = RANDOM.dirichlet(np.ones(12), 600).astype(np.float32)
    frame = pd.DataFrame({"x": RANDOM.standard_normal(600), "total": sum(shares.T)})
    assert frame["total"].nunique() > 2
    table, without = (
        found(jobs, jobs.given(form, some[:500]), some[500:], **options)
        for some in (frame, frame[["x"]])
    )
    pd.testing.assert_frame_equal(table, without)


@pytest.mark.parametrize("values", [1.7e9 + np.arange(8) / 8, 51.5 + np.arange(8) / 1e5])
def test_small_real_differences_are_kept(jobs, values):
    file = jobs.file({"x": values})
    assert list(found(jobs, file, file)["neighbor"]) == list(range(8))


@pytest.mark.parametrize("spare_columns", [0, 1])
@pytest.mark.parametrize("form", ["array", "table"])
def test_mahalanobis_after_pca_keeps_a_column_in_small_units(jobs, form, spare_columns):
    usual = RANDOM.standard_normal((600, 2 + spare_columns))
    rows = usual * [1e8, 1, 1e-6][: 2 + spare_columns]
    data = rows if form == "array" else pd.DataFrame(rows).add_prefix("x")
    table = found(jobs, data[:500], data[500:], metric="mahalanobis", pca=2, scale="none")
    distances, numbers = oracle.nearest(usual[:500, :2], usual[500:, :2], 1, "mahalanobis")
    assert list(table["neighbor"]) == list(numbers.ravel())
    np.testing.assert_allclose(table["distance"], distances.ravel(), rtol=1e-5)


TIMES = 1_700_000_000_000_000_000 + 10 * np.arange(60)


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet", "pandas"])
@pytest.mark.parametrize("sign", [1, -1])
def test_nanosecond_times_are_told_apart(jobs, form, sign):
    rows, queries = (jobs.given(form, {"t": sign * (TIMES + gap), "x": 0.5}) for gap in (0, 3))
    table = found(jobs, rows, queries, scale="none")
    assert (list(table["neighbor"]), set(table["distance"])) == (list(range(60)), {3})
    assert list(found(jobs, rows, queries)["neighbor"]) == list(range(60))


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_nanosecond_times_in_vectors_and_estimators(jobs, dtype):
    rows = np.column_stack([TIMES, np.ones(60, int)]).astype(dtype)
    for data in (rows, pd.DataFrame({"v": list(rows)})):
        assert set(found(jobs, data, rows + dtype(0))["distance"]) == {0}
        assert list(found(jobs, data, rows)["neighbor"]) == list(range(60))
    distances, numbers = lknn.NearestNeighbors(n_neighbors=2).fit(rows).kneighbors(rows[:1])
    assert (distances.tolist(), numbers.tolist()) == ([[0, 10]], [[0, 1]])


def test_cosine_keeps_the_origin_of_long_integers(jobs):
    rows = np.column_stack([TIMES[:3] // [1, 2, 4], TIMES[:3]])
    table = found(jobs, rows, queries := rows // [[3, 2]], metric="cosine")
    np.testing.assert_allclose(
        table["distance"], oracle.nearest(rows, queries, 1, "cosine")[0].ravel()
    )


@pytest.mark.parametrize("name", ["euclidean", "manhattan"])
@pytest.mark.parametrize("odd_rows", [slice(7, 8), slice(None, None, 997)])
def test_a_vast_value_costs_the_other_queries_no_work(name, odd_rows):
    rows, queries = clustered(24_000, 12, 0)[0], clustered(200, 12, 1)[0]

    def true_distances():
        shard = Index.build(rows, make_metric(name)).shard
        answer, work = search_shard(shard, queries, SearchParams("scan", 5))
        distances, numbers = (part.reshape(-1, 5) for part in (answer.distances, answer.row_ids))
        oracle.assert_nearest(distances, numbers, rows, queries, name)
        return work[TRUE_DISTANCES]

    clean, rows[odd_rows, 1] = true_distances(), NETCDF_FILL
    assert true_distances() < 2 * clean


@pytest.mark.parametrize("options", [{}, {"pca": 2}])
def test_a_vast_value_does_not_flatten_its_column(jobs, options):
    frame = pd.DataFrame(RANDOM.standard_normal((3000, 2)), columns=["a", "b"])
    frame["y"] = frame["a"] > 0
    frame.loc[5, "a"] = NETCDF_FILL
    built = lknn.build(frame[:2500], index := jobs.path(), label="y", **options)
    assert "9.96921e+36 in column 'a'" in built["notes"][0]
    assert lknn.predict(index, frame[2500:], jobs.path())["accuracy"] > 0.97


@pytest.mark.parametrize(("count", "fills"), [(30, 1), (1000, 200)])
def test_vast_values_in_few_rows_or_in_many(jobs, count, fills):
    frame = pd.DataFrame({"a": np.arange(count) % 25 == 0, "b": RANDOM.random(count)}).astype(float)
    frame["y"], frame.loc[count - fills :, "a"] = frame["a"], NETCDF_FILL
    index = jobs.build(frame, label="y")
    assert list(jobs.predict(index, {"a": [0, 1], "b": 0.5})[0]["prediction"]) == [0, 1]
