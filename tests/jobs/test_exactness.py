"""Stored indexes against the oracle, however they are partitioned and wherever they run."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import lknn
from lknn.search import cluster
from lknn.stages.ingest import blocks
from tests import oracle
from tests.jobs.harness import Harness
from tests.samples import awkward, clustered, problems


def answer(table, k):
    return (table[name].to_numpy().reshape(-1, k) for name in ("distance", "neighbor"))


@pytest.fixture
def sharded(monkeypatch):
    """As if only one partition at a time fitted a worker."""

    def one_each(budget, layout):
        return [(at, at + 1) for at in range(len(layout.partitions))]

    monkeypatch.setattr(cluster, "plan_shards", one_each)


@settings(max_examples=20)
@given(problem=problems(400), partitions=st.integers(1, 5), metric=st.sampled_from(oracle.METRICS))
def test_exact_engines_equal_the_oracle_and_the_serial_index(
    client, tmp_path_factory, problem, partitions, metric
):
    jobs, (_, rows, queries, k), (name, p) = Harness(tmp_path_factory.mktemp("p")), problem, metric
    index = jobs.build(rows, k=k, metric=name, p=p, partition_rows=-(-len(rows) // partitions))
    serial = lknn.NearestNeighbors(n_neighbors=k, metric=name, p=p).fit(rows).kneighbors(queries)[1]
    for engine in ["scan", "kdtree"] if name in oracle.TREE_METRICS else ["scan"]:
        distances, numbers = answer(jobs.neighbors(index, queries, engine=engine), k)
        oracle.assert_nearest(distances, numbers, rows, queries, name, p)
        np.testing.assert_array_equal(numbers, serial)


@pytest.mark.parametrize("kind", ["normal", "duplicates", "constant", "singular", "offset", "tiny"])
def test_mahalanobis_equals_the_formula(jobs, kind):
    values = awkward(kind, 330, 5, 0) if kind != "offset" else awkward("normal", 330, 5, 0) + 1e7
    if kind == "singular":
        values[:300, 4] = values[:300, 0] - 2 * values[:300, 1]
    index = jobs.build(values[:300], metric="mahalanobis", k=4, partition_rows=100)
    for engine in ("scan", "kdtree"):
        found = answer(jobs.neighbors(index, values[300:], engine=engine), 4)
        oracle.assert_nearest(*found, values[:300], values[300:], "mahalanobis")


@pytest.mark.parametrize(
    ("scale", "scaler"), [("zscore", StandardScaler), ("minmax", MinMaxScaler)]
)
@pytest.mark.parametrize("pca", [None, 3, 0.8])
def test_preprocessing_across_blocks_is_scikit_learns(jobs, monkeypatch, scale, scaler, pca):
    monkeypatch.setattr(blocks, "BATCH_VALUES", 600)
    values = (
        awkward("normal", 540, 6, 0) @ awkward("normal", 6, 6, 1) * [1, 10, 100, 1, 1e-3, 5] + 77
    )
    reduced = scaler().fit(values[:500]).transform(values)
    if pca:
        reduced = PCA(pca, svd_solver="full").fit(reduced[:500]).transform(reduced)
    index = jobs.build(values[:500], scale=scale, pca=pca, k=3, partition_rows=200)
    distances, numbers = answer(jobs.neighbors(index, values[500:]), 3)
    expected = oracle.nearest(reduced[:500], reduced[500:], 3)
    np.testing.assert_array_equal(numbers, expected[1])
    np.testing.assert_allclose(distances, expected[0], rtol=1e-8)


@pytest.mark.parametrize("engine", ["scan", "kdtree"])
def test_an_index_searched_shard_by_shard(jobs, sharded, engine):
    rows, queries = awkward("integers", 900, 4, 0), awkward("integers", 60, 4, 1)
    named = {"name": [f"r{n}" for n in range(900)], **dict(zip("abcd", rows.T, strict=True))}
    index = jobs.build(named, id="name", scale="none", k=7, partition_rows=250, engine=engine)
    table = jobs.neighbors(index, queries)
    assert list(table["neighbor"]) == list(oracle.nearest(rows, queries, 7)[1].ravel())
    assert list(table["neighbor_id"]) == [f"r{n}" for n in table["neighbor"]]

    within = jobs.neighbors(index, queries, radius=1)
    expected = np.argwhere(oracle.distances(rows, queries) <= 1)
    assert sorted(zip(within["row"], within["neighbor"], strict=True)) == list(map(tuple, expected))

    joined, others = jobs.neighbors(index), oracle.distances(rows, rows) + np.diag([np.inf] * 900)
    assert list(joined["neighbor"]) == list(np.argsort(others, kind="stable")[:, :7].ravel())
    assert list(joined["name"]) == [f"r{n}" for n in np.repeat(range(900), 7)]


def test_case_21_worker_processes_and_blocks_that_do_not_line_up(jobs):
    rows = clustered(30_011, 9, 0)[0]
    (folder := jobs.path()).mkdir()
    for number, part in enumerate(np.split(rows, [1, 7001, 7002, 19_999])):
        np.save(folder / f"{number}.npy", part)
    index = jobs.build(folder, partition_rows=7001, workers=4, memory="1GB")
    table = jobs.neighbors(index, rows, workers=2)
    assert list(table["neighbor"]) == list(range(len(rows)))
    assert not table["distance"].any()
    assert table.equals(jobs.neighbors(jobs.build(rows), rows))
