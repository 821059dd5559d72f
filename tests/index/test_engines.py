"""The exact engines, in memory, against the oracle."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lknn.errors import InputError
from lknn.index.check import Request
from lknn.index.memory import Index
from lknn.index.queries import QueryBatch, SearchParams
from lknn.metrics import make_metric, narrowest_for
from tests import oracle
from tests.index.searching import search_shard
from tests.samples import awkward, clustered, problems


def build(rows, name="euclidean", p=2, **options):
    return Index.build(rows, make_metric(name, p, narrowest_for(rows)), **options)


def search(index, queries, engine, k=None, radius=np.inf):
    return search_shard(index.shard, queries, SearchParams(engine, k, radius))[0]


def engines(name):
    return ["scan", "kdtree"] if name in oracle.TREE_METRICS else ["scan"]


@pytest.mark.parametrize(("name", "p"), oracle.METRICS)
@settings(max_examples=60)
@given(problem=problems(), cell_rows=st.sampled_from([1, 5, 40, 200, 1000]))
def test_every_distance_equals_the_oracle(name, p, problem, cell_rows):
    kind, rows, queries, k = problem
    index = build(rows, name, p, cell_rows=cell_rows)
    # With every row asked for, no bound can have ruled one out.
    unfiltered = search(index, queries, "scan", len(rows)).row_ids.reshape(len(queries), -1)
    for engine in engines(name):
        found = search(index, queries, engine, k)
        distances, row_ids = found.distances.reshape(-1, k), found.row_ids.reshape(-1, k)
        oracle.assert_nearest(distances, row_ids, rows, queries, name, p)
        np.testing.assert_array_equal(row_ids, unfiltered[:, :k])
        if kind in ("integers", "bits") and name in ("euclidean", "manhattan", "hamming"):
            np.testing.assert_array_equal(row_ids, oracle.nearest(rows, queries, k, name)[1])


@pytest.mark.parametrize(("name", "p"), oracle.METRICS)
@settings(max_examples=15)
@given(problem=problems(), share=st.sampled_from([0, 0.02, 0.5]))
def test_a_radius_holds_exactly_the_rows_within_it(name, p, problem, share):
    _, rows, queries, _ = problem
    index = build(rows, name, p, cell_rows=100)
    every = search(index, queries, "scan", len(rows))
    radius = np.quantile(every.distances, share, method="lower")
    for engine in engines(name):
        found, expected = (
            search(index, queries, engine, radius=radius),
            every.keep(every.distances <= radius),
        )
        np.testing.assert_array_equal(found.starts, expected.starts)
        np.testing.assert_array_equal(found.row_ids, expected.row_ids)


@pytest.mark.parametrize("p", [1, 2, 7.5, 400, 1e6])
@pytest.mark.parametrize("scale", [1e-140, 1, 1e140])
def test_minkowski_neither_overflows_nor_underflows(p, scale):
    rows, queries = awkward("normal", 300, 5, 0), awkward("normal", 20, 5, 1)
    gaps = np.abs(queries[:, None] - rows)
    largest = gaps.max(axis=2)
    expected = np.sort(largest * ((gaps / largest[..., None]) ** p).sum(axis=2) ** (1 / p))[:, :4]
    index = build(rows * scale, "minkowski", p, cell_rows=100)
    for engine in ("scan", "kdtree"):
        found = search(index, queries * scale, engine, 4)
        np.testing.assert_allclose(found.distances / scale, expected.ravel(), rtol=1e-12)


@pytest.mark.parametrize("name", ["euclidean", "manhattan", "cosine", "tanimoto"])
def test_queries_far_beyond_the_rows(name):
    rows = awkward("normal", 500, 9, 0, np.float32)
    queries = awkward("normal", 40, 9, 1) * 10.0 ** np.arange(-60, 100, 4)[:, None]
    index = build(rows, name, cell_rows=100)
    every = search(index, queries, "scan", len(rows)).row_ids.reshape(40, -1)
    for engine in engines(name):
        np.testing.assert_array_equal(
            search(index, queries, engine, 3).row_ids, every[:, :3].ravel()
        )


@pytest.mark.parametrize(("name", "p"), oracle.METRICS[:-1])
def test_wide_rows_of_small_whole_numbers_are_kept_as_bytes(name, p):
    values = np.random.default_rng(0).choice([0, 3, 128, 255], (640, 100)).astype(np.float32)
    rows, queries = values[:600], values[600:] - np.float32(0.5) * (np.arange(100) % 2 == 0)
    index = build(rows, name, p, cell_rows=100)
    assert index.shard.cells.values.dtype == np.uint8
    for engine in engines(name):
        found = search(index, queries, engine, 5)
        answer = found.distances.reshape(-1, 5), found.row_ids.reshape(-1, 5)
        oracle.assert_nearest(*answer, rows, queries, name, p)


@pytest.mark.parametrize(("name", "p"), [*oracle.METRICS[:3], *oracle.METRICS[4:6]])
def test_wide_rows_that_float16_holds_are_kept_so(name, p):
    # The scales reach from the smallest numbers that float16 has to nearly its largest.
    scales = 2.0 ** np.random.default_rng(0).integers(-22, 13, (640, 1))
    values = awkward("normal", 640, 101, 0) * scales
    rows, queries = values[:600].astype(np.float16), values[600:]
    index = build(rows.astype(np.float32), name, p, cell_rows=100)
    assert index.shard.cells.values.dtype == np.float16
    for engine in engines(name):
        found = search(index, queries, engine, 5)
        answer = found.distances.reshape(-1, 5), found.row_ids.reshape(-1, 5)
        oracle.assert_nearest(*answer, rows, queries, name, p)


def test_just_the_values_that_float16_holds_pass_for_halves():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)].astype(np.float32).reshape(-1, 128)
    assert narrowest_for(halves) == "halves"
    for odd in (65536, 2049, 2.0**-25, 3 * 2.0**-25, 1 + 2.0**-11, 0.1):
        assert narrowest_for(np.vstack([halves, np.full((1, 128), odd)])) == "floats"


@pytest.mark.parametrize("width", [96, 131])
def test_queries_of_bytes_get_the_same_distances_as_any_others(width):
    values = np.random.default_rng(0).choice([0, 3, 128, 255], (640, width)).astype(np.float32)
    index, fractional = build(values[:600], cell_rows=100), values[-1:] + 0.5
    alone = search(index, values[600:], "scan", 5)
    mixed = search(index, np.vstack([values[600:], fractional]), "scan", 5)
    np.testing.assert_array_equal(alone.distances, mixed.distances[:-5])
    answer = alone.distances.reshape(-1, 5), alone.row_ids.reshape(-1, 5)
    oracle.assert_nearest(*answer, values[:600], values[600:])


def test_a_distant_query_scans_only_the_outer_rows_of_a_cell():
    rng = np.random.default_rng(0)
    values = rng.standard_normal((30, 64)).repeat(700, 0) + 0.7 * rng.standard_normal((21_000, 64))
    queries, rows = np.split(rng.permutation(values), [320])
    shard = build(rows, engine="scan", cell_rows=700).shard
    found, _, work = shard.search(QueryBatch(queries), SearchParams("scan", 10))
    np.testing.assert_array_equal(found.row_ids, oracle.nearest(rows, queries, 10)[1].ravel())
    assert work[0] < 0.7 * len(rows) * len(queries)


def test_hamming_on_bits_counts_a_query_value_that_is_no_bit():
    rows, queries = awkward("bits", 400, 70, 0), awkward("integers", 30, 70, 1)
    found = search(build(rows, "hamming"), queries, "scan", 5)
    np.testing.assert_array_equal(
        found.row_ids, oracle.nearest(rows, queries, 5, "hamming")[1].ravel()
    )


@pytest.mark.parametrize(("name", "p"), oracle.METRICS)
def test_the_tiles_rule_out_nearly_every_row(name, p):
    rows = np.round(clustered(8000, 40, 0)[0])
    index = build(rows, name, p)
    _, work = search_shard(index.shard, rows[:100], SearchParams("scan", 5))
    assert work[2] / 100 < 0.04 * len(rows)


def test_the_kd_tree_refuses_a_distance_it_cannot_bound():
    with pytest.raises(InputError, match="kd-tree cannot bound the cosine"):
        build(awkward("normal", 50, 3, 0), "cosine", engine="kdtree")


def test_case_10_copies_do_not_slow_the_tree():
    index = build(np.repeat([7.0, 8.0], 150_000)[:, None])
    found, work = search_shard(index.shard, np.array([[7.9]]), SearchParams("kdtree", 1))
    assert found.row_ids.tolist() == [150_000]
    assert work[0] < 200
    assert search(index, np.array([[7.9]]), "scan", 1).row_ids.tolist() == [150_000]


@pytest.mark.parametrize("name", ["euclidean", "hamming"])
def test_case_10_copies_do_not_slow_the_scan(name):
    index = build(np.repeat([[7.0] * 20, [8.0] * 20], 50_000, axis=0), name)
    found, work = search_shard(index.shard, np.full((1, 20), 8.0), SearchParams("scan", 3))
    assert found.row_ids.tolist() == [50_000, 50_001, 50_002]
    assert work[2] < 300
    assert len(search(index, np.full((1, 20), 8.0), "scan", radius=0).row_ids) == 50_000


def test_a_few_vast_cells_of_copies_are_quantized_too():
    rows = np.repeat(awkward("normal", 2, 200, 0, np.float32) + 50, 25_000, axis=0)
    found, work = search_shard(build(rows).shard, rows[-1:], SearchParams("scan", 2))
    assert found.row_ids.tolist() == [25_000, 25_001]
    assert work[2] < 300


@pytest.mark.parametrize("engine", ["scan", "kdtree", "learned"])
def test_case_24_four_threads_give_the_serial_answer(engine):
    rows, queries = clustered(6000, 12, 0)[0], clustered(2000, 12, 1)[0]
    index = build(rows, engine=engine, recall=0.9)
    plan = index.plan(queries := QueryBatch(queries), Request(5, None, engine, 0.9))
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: index.search(queries, plan).neighbors.row_ids, range(8)))
    for row_ids in [*answers, index.search(queries, plan, threads=4).neighbors.row_ids]:
        np.testing.assert_array_equal(row_ids, index.search(queries, plan).neighbors.row_ids)


def test_auto_picks_the_tree_for_few_columns_and_the_scan_for_many():
    assert build(awkward("normal", 50_000, 2, 0)).survey.costs.engine == "kdtree"
    assert build(awkward("normal", 20_000, 20, 0)).survey.costs.engine == "scan"
    assert build(awkward("normal", 2000, 20, 0), recall=0.9).router is None


PORTABLE = """
import numpy as np
from lknn.kernels import simd
from tests import oracle
from tests.index.test_engines import build, search
from tests.index import test_screen, test_short_codes
from tests.samples import awkward

assert simd.LANES == 16 and simd.HAS_AVX2 == {avx2}
for name, p in oracle.METRICS[:6]:
    for kind in ("normal", "outliers"):
        values = awkward(kind, 2040, 21, 0, np.float32)
        found = search(build(values[40:], name, p, engine="scan"), values[:40], "scan", 7)
        answer = (part.reshape(-1, 7) for part in (found.distances, found.row_ids))
        oracle.assert_nearest(*answer, values[40:], values[:40], name, p)
test_short_codes.test_a_wide_margin_finds_the_true_neighbours("euclidean", np.float16)
test_screen.test_the_screen_spares_most_cells_and_changes_no_answer("euclidean")
"""


@pytest.mark.parametrize("avx2", [False, True])
def test_cpus_with_fewer_instructions(avx2):
    from lknn.kernels import simd

    if avx2 and not simd.HAS_AVX2:
        pytest.skip("this CPU has no AVX2")
    cpu = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma" if avx2 else ""}
    subprocess.run(
        [sys.executable, "-c", PORTABLE.format(avx2=avx2)], env=os.environ | cpu, check=True
    )
