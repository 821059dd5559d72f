"""Whole jobs on wide rows: short codes, float16, and an index that streams through its workers."""

import shutil

import numpy as np
import pandas as pd
import psutil
import pytest
import zarr

import lknn
from lknn.index.planner import Planner
from lknn.index.queries import QueryBatch, SearchParams
from lknn.index.shard import Shard
from lknn.runtime import cache
from lknn.search import cluster
from lknn.store import codes, stored_shard
from lknn.store.versions import open_index
from lknn.threads import using_threads
from tests import oracle
from tests.jobs.harness import Harness
from tests.samples import embeddings

ROWS = embeddings(24_000, 192, 0).astype(np.float16)
QUERIES = embeddings(3000, 192, 1)
TRUTH = oracle.nearest(ROWS, QUERIES, 10)
OPTIONS = {"k": 10, "engine": "learned", "recall": 0.95, "partition_rows": 2000, "cell_rows": 64}


@pytest.fixture(scope="module")
def index(client, tmp_path_factory):
    return Harness(tmp_path_factory.mktemp("embeddings")).build(ROWS, **OPTIONS)


@pytest.fixture(autouse=True)
def cheap_signs(monkeypatch):
    """So few and so narrow rows would be scanned about as quickly on bytes."""
    cost = Planner.short_cost
    monkeypatch.setattr(Planner, "short_cost", lambda *given: cost(*given) / 10)


@pytest.fixture
def small_workers(monkeypatch):
    """Leave a worker room for a few partitions, and list the span of each shard that it opens."""
    opened, open_shard = [], stored_shard.StoredShard.__init__

    def watched(shard, layout, first, last, streams):
        opened.append((first, last, streams))
        open_shard(shard, layout, first, last, streams)

    monkeypatch.setattr(stored_shard.StoredShard, "__init__", watched)
    monkeypatch.setattr(cluster, "_SHARD_SHARE", 0.6 * 16e6 / 440e6)
    cache.clear()
    return opened


def run(jobs, index, queries=QUERIES, **options):
    report = lknn.neighbors(index, queries, jobs.path(), **options)
    table = report.to_pandas()
    return table["neighbor"].to_numpy().reshape(-1, 10), table["distance"].to_numpy(), report


def test_a_job_on_short_codes_meets_its_recall_with_true_distances(jobs, index):
    found, distances, report = run(jobs, index)
    assert (report["engine"], report["short_codes"]) == ("learned", True)
    assert 0.95 <= (recall := oracle.recall(found, TRUTH[1])) < 1
    assert report["recall"]["low"] <= recall <= report["recall"]["high"]
    gaps = ROWS[found].astype(np.float64) - QUERIES[:, None]
    np.testing.assert_allclose(distances, np.linalg.norm(gaps, axis=2).ravel(), rtol=1e-12)
    curve = report["index"]["curve"]
    expected = np.interp(np.log(report["threshold"]), np.log(curve["threshold"]), curve["recall"])
    assert expected == pytest.approx(recall, abs=0.015)
    again = run(jobs, index, threshold=report["threshold"])[0]
    assert oracle.recall(again, TRUTH[1]) == pytest.approx(recall, abs=0.005)


def test_float16_rows_are_stored_as_they_came_and_searched_exactly(jobs, index):
    stored = [zarr.open_group(part, mode="r") for part in index.glob("parts/trees/*/")]
    values, row_ids = (
        np.concatenate([g[name][:] for g in stored]) for name in ("values", "numbers")
    )
    assert values.dtype == np.float16
    np.testing.assert_array_equal(values, ROWS[row_ids])
    np.testing.assert_array_equal(run(jobs, index, recall=1)[0], TRUTH[1])


def test_one_file_of_float32_keeps_all_the_rows_wide(jobs):
    (folder := jobs.path()).mkdir()
    np.save(folder / "a.npy", ROWS[:500])
    np.save(folder / "b.npy", QUERIES[:1])
    assert jobs.neighbors(jobs.build(folder), QUERIES[:1])[
        ["neighbor", "distance"]
    ].to_numpy().tolist() == [[500, 0]]


def test_a_self_join_on_short_codes_leaves_each_row_out(jobs, index):
    found, _, report = run(jobs, index, None)
    assert report["short_codes"]
    assert (found != np.arange(len(ROWS))[:, None]).all()
    assert oracle.recall(found[:2000], oracle.nearest(ROWS, ROWS[:2000], 11)[1][:, 1:]) >= 0.95


def test_codes_that_were_not_stored_are_made_on_several_threads(jobs, monkeypatch):
    monkeypatch.setattr(codes.StoredCodes, "of", lambda *_: None)  # as on S3
    index = jobs.build(ROWS, k=10)
    shard = stored_shard.StoredShard(open_index(str(index)).layout, 0, 1)
    with using_threads(2):
        found = shard.search(QueryBatch(QUERIES[:50]), SearchParams("scan", 10, screen_axes=32))
    np.testing.assert_array_equal(found.neighbors.row_ids, TRUTH[1][:50].ravel())


def test_shards_meet_the_recall_on_short_codes(jobs, index, monkeypatch):
    monkeypatch.setattr(cluster, "plan_shards", lambda *_: [(0, 1), (1, 5), (5, 12)])
    found, _, report = run(jobs, index)
    assert report["short_codes"]
    assert oracle.recall(found, TRUTH[1]) >= 0.95


def test_an_index_many_times_a_workers_room_is_one_shard(jobs, index, small_workers, monkeypatch):
    resident, search = [], Shard.search

    def watched(shard, *arguments):
        mappings = [shard.parts(code) for code in codes.CODES]  # This keeps them mapped.
        result, maps = search(shard, *arguments), psutil.Process().memory_maps()
        resident.append(sum(m.rss for m in maps if m.path.startswith(f"{index}/parts/trees")))
        return mappings and result

    monkeypatch.setattr(Shard, "search", watched)
    found, _, report = run(jobs, index, memory="1GB", workers=None)
    assert small_workers == [(0, 12, True)]
    assert report["short_codes"]
    assert oracle.recall(found, TRUTH[1]) >= 0.95
    assert min(resident) < 0.1 * ROWS.nbytes


def test_a_worker_that_cannot_read_the_codes_takes_a_partition_at_a_time(
    jobs, small_workers, monkeypatch
):
    names = [f"row {n}" for n in range(len(ROWS))]
    table = pd.DataFrame({"vector": list(ROWS), "name": names})
    index = jobs.build(jobs.given("parquet", table), id="name", k=10, partition_rows=2000)
    monkeypatch.setattr(stored_shard.StoredShard, "is_mapped", False)
    small_workers.clear()
    result = jobs.neighbors(index, QUERIES[:100], memory="1GB")
    assert (11, 12, False) in small_workers
    assert list(result["neighbor_id"]) == [names[n] for n in TRUTH[1][:100].ravel()]


@pytest.mark.parametrize(
    "array",
    ["values", "signs.signs", "signs.entries", "signs.words", "signs.terms", "leading.words"],
)
def test_damage_to_any_code_is_named(jobs, index, array):
    shutil.copytree(index, copy := jobs.path())
    file = next(path for path in copy.glob(f"parts/trees/*/{array}/c/**/*") if path.is_file())
    file.write_bytes(np.random.default_rng(0).bytes(file.stat().st_size))
    with pytest.raises(lknn.DamagedStoreError, match=f"{array}/c/.* is damaged"):
        run(jobs, copy)
