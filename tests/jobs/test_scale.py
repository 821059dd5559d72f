"""Inputs and indexes that are too large, or too many, to take whole."""

import contextlib
import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster

import lknn
from benchmarks import sizing
from lknn.estimators import NearestNeighbors
from lknn.index.planner import Planner
from lknn.index.shard import Shard
from lknn.pipeline import answering
from lknn.preprocessing.splits import fit_splits
from lknn.runtime.budget import Budget
from lknn.runtime.dispatch import Dispatch
from lknn.search import cluster
from lknn.search.view import StoredView
from lknn.stages import query
from lknn.stages.ingest import file_parts
from lknn.stages.ingest import rows as ingest
from lknn.store.versions import open_index
from tests import oracle
from tests.samples import clustered


def test_case_23_ten_times_the_queries_take_the_same_memory(jobs, monkeypatch):
    # Blocks are as large as memory allows, and not cut finer for a cluster that might grow.
    monkeypatch.setattr(cluster, "_BLOCKS_TO_GROW_BY", 1)
    index, peaks = jobs.build(clustered(200, 8, 0)[0], k=50), []
    # One thread: with two, the peak depends on whether their blocks happen to coincide.
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **local) as dask:
        options = {"scheduler": dask.scheduler_address, "memory": "600MiB"}
        # The first job loads the libraries. The others have two blocks and twenty, of one size.
        size = cluster.fitting_queries(Budget(600 << 20, 1), open_index(index).layout, 50)
        for count in (100, 2 * size, 20 * size):
            file = jobs.file(clustered(count, 8, 1)[0])
            tracemalloc.start()
            report = lknn.neighbors(index, file, jobs.path(), **options)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
            assert report["rows"] == count
    # Dask's records and uncollected garbage add a few megabytes, which vary from run to run. To
    # keep anything of each further neighbour, even a row id of four bytes, would add far more.
    assert peaks[2] - peaks[1] < 18 * size * 50 * 2
    assert peaks[2] < 20 * size * 50 * 24 / 2  # the neighbours alone, had they been held at once


@pytest.mark.parametrize(("engine", "width"), [("kdtree", 2), ("learned", 16)])
def test_a_query_is_sent_only_to_the_shards_that_it_needs(jobs, monkeypatch, engine, width):
    rows, queries = clustered(8000, width, 0)[0], clustered(2000, width, 1)[0]
    lknn.build(rows, index := jobs.path(), id=range(8000), k=3, partition_rows=1000, engine=engine)
    sent, match = [], StoredView.search_shard

    def watched(view, span, capacity, batch, params, columns):
        sent.append(len(batch) * (params.engine == engine and columns == ("ids",)))
        return match(view, span, capacity, batch, params, columns)

    monkeypatch.setattr(cluster, "plan_shards", lambda *_: [(at, at + 1) for at in range(8)])
    monkeypatch.setattr(cluster, "_MOST_QUERIES", 700)
    with monkeypatch.context() as patch:
        patch.setattr(StoredView, "search_shard", watched)
        table = jobs.neighbors(index, queries)
    assert 1 <= sum(sent) / len(queries) < 2.5
    found, truth = table["neighbor"].to_numpy().reshape(-1, 3), oracle.nearest(rows, queries, 3)[1]
    assert oracle.recall(found, truth) >= (1 if engine == "kdtree" else 0.99)
    monkeypatch.undo()
    assert table.equals(jobs.neighbors(index, queries))


def test_a_sharded_job_resumes_from_every_step(jobs, monkeypatch):
    rows, queries = clustered(1200, 5, 0)[0], clustered(300, 5, 1)[0]
    index, file = jobs.build(rows, k=3, partition_rows=400, engine="kdtree"), jobs.file(queries)
    monkeypatch.setattr(cluster, "plan_shards", lambda *_: [(at, at + 1) for at in range(3)])
    monkeypatch.setattr(cluster, "_MOST_QUERIES", 100)
    out, run, done = jobs.path(), Dispatch.run, []

    def one_task_then_stop(self, on_done):
        if self.name != "query" or not self.tasks:
            return run(self, on_done)
        done.append(self.tasks[0].arguments[1])
        run(Dispatch(self._workers, "query", self.tasks[:1], gpu=False), on_done)
        raise KeyboardInterrupt

    monkeypatch.setattr(Dispatch, "run", one_task_then_stop)
    while not (out / "report.json").exists():
        with contextlib.suppress(KeyboardInterrupt):
            report = lknn.neighbors(index, file, out)
    assert len(done) == len(set(done)) > 12
    assert list(report.to_pandas()["neighbor"]) == list(oracle.nearest(rows, queries, 3)[1].ravel())


def test_partitions_are_even_and_keep_clusters_whole():
    (sample, _), (rows, clusters) = (clustered(30_000, 48, seed, 300) for seed in (0, 1))
    numbers = np.arange(len(rows))
    homes = fit_splits(sample, numbers, 8, False).assign(rows, numbers)
    assert np.bincount(homes).max() < 1.1 * len(rows) / 8
    assert pd.crosstab(clusters, homes).max(axis=1).sum() > 0.95 * len(rows)


@pytest.mark.parametrize("form", ["plain", "titled", "broken lines", "jsonl"])
def test_one_large_text_file_is_split_among_tasks(jobs, monkeypatch, form):
    rows, pieces, read = clustered(900, 3, 0)[0].astype(float), [], ingest._read
    names = [f"a\n{n}\n\n\nb" if form == "broken lines" else f"é,{n}" for n in range(900)]
    table = pd.DataFrame(rows, columns=list("xyz")).assign(name=names)
    if form == "jsonl":
        table.to_json(
            file := jobs.path(".jsonl"), orient="records", lines=True, double_precision=15
        )
    elif form == "titled":
        file = jobs.file("Export\r\n" + table.to_csv(None, sep=";", decimal=",", index=False))
    else:
        file = jobs.file(table)
    monkeypatch.setattr(file_parts, "PART_BYTES", 2003 if form == "broken lines" else 15_000)
    monkeypatch.setattr(ingest, "_read", lambda p, *rest: pieces.append(p) or read(p, *rest))
    found = jobs.neighbors(jobs.build(file, id="name", scale="none"), rows)
    assert list(found["neighbor_id"]) == names
    assert list(found["neighbor"]) == list(range(900))
    assert found["distance"].max() < 1e-13
    own = [piece for piece in pieces if piece.file.location == str(file)]
    assert len(own) > 3
    assert any(piece.is_whole for piece in own) == (form == "broken lines")


def test_a_fault_deep_in_a_split_file_is_given_its_true_line(jobs, monkeypatch):
    monkeypatch.setattr(file_parts, "PART_BYTES", 40_000)
    lines = ["a,b", *(f"{n}.5,{n}" for n in range(12_000))]
    index, lines[11_000] = jobs.build("a,b\n1,2\n"), "oops,1"
    with pytest.raises(lknn.InputError, match="line 11001, column 'a'"):
        jobs.neighbors(index, "\n".join(lines))


def test_a_file_that_changes_while_it_is_read_is_refused(jobs, monkeypatch):
    file, check = jobs.file("a,b\n1,2\n3,4\n"), ingest.check_batch
    monkeypatch.setattr(ingest, "check_batch", lambda *a: os.utime(file, (1, 1)) or check(*a))
    with pytest.raises(lknn.InputError, match="changed while it was being read"):
        jobs.build(file)


def test_small_files_are_batched(jobs, monkeypatch):
    rows, count = clustered(600, 4, 0)[0], 300
    (folder := jobs.path()).mkdir()
    for number, part in enumerate(np.split(rows, count)):
        np.save(folder / f"{number}.npy", part)
    blocks, write = [], ingest.write_block
    monkeypatch.setattr(ingest, "write_block", lambda *a: blocks.append(a[0]) or write(*a))
    report = lknn.neighbors(jobs.build(folder), folder, out := jobs.path())
    assert len(blocks) == 2 * count / 100
    assert list(report.to_pandas()["neighbor"]) == list(range(600))
    assert len(json.loads((out / "report.json").read_text())["files"]) == count


def test_the_sizing_guide_is_the_planners_and_matches_a_real_job(jobs, monkeypatch):
    rows, memory = clustered(60_000, sizing.WIDTH, 0)[0], 800 << 20
    monkeypatch.setattr(Budget, "worker", 16 << 20)
    index, blocks, finish = jobs.build(rows, engine="scan", memory=memory), [], query.total_tally
    layout, budget = open_index(str(index)).layout, Budget(memory, 2)
    projected = sizing.project(layout, len(rows), budget)
    assert projected.partitions == len(layout.partitions) > 5
    for partition in layout.partitions:
        assert partition.bytes == pytest.approx(projected.partition_bytes, rel=0.2)
    assert projected.cells == pytest.approx(layout.partition_cells[-1], rel=0.05)
    assert 0.5 < projected.shards / len(cluster.plan_shards(budget, layout)) < 2
    monkeypatch.setattr(answering, "total_tally", lambda a: blocks.extend(a) or finish(a))
    lknn.neighbors(index, rows[:2500], jobs.path(), k=sizing.K, memory=memory)
    assert len(blocks) == -(-2500 // projected.block) > 1
    monkeypatch.undo()
    assert (
        sizing.sizing_table(layout)
        in (Path(__file__).parents[2] / "docs/operations.md").read_text()
    )


def test_training_queries_are_labelled_alike_on_one_shard_and_on_several(jobs, monkeypatch):
    # At this k, the probed training queries and the held-out ones have the same search parameters.
    monkeypatch.setattr(Planner, "label_probes", lambda *_, gpu: 4)
    rows, queries = jobs.file(clustered(2000, 16, 0)[0]), jobs.file(clustered(800, 16, 1)[0])
    options = {"k": 32, "partition_rows": 500, "cell_rows": 50, "train_steps": 20}
    whole = lknn.info(jobs.build(rows, train_queries=queries, **options))
    monkeypatch.setattr(cluster, "plan_shards", lambda *_: [(at, at + 1) for at in range(4)])
    sharded = lknn.info(jobs.build(rows, train_queries=queries, **options))
    assert sharded["router"] == whole["router"]


def test_an_exact_search_does_not_load_the_router(jobs, monkeypatch):
    rows = clustered(500, 8, 0)[0]
    index = jobs.build(rows, engine="learned", train_steps=5)
    monkeypatch.delattr("lknn.search.view.load_hosting_router")
    assert list(jobs.neighbors(index, rows, engine="scan")["neighbor"]) == list(range(500))


def test_a_radius_search_in_memory_searches_each_query_once(monkeypatch):
    rows, sizes, search = clustered(500, 8, 0)[0], [], Shard.search
    fitted = NearestNeighbors().fit(rows)

    def watched(shard, batch, *rest, **options):
        sizes.append(len(batch))
        return search(shard, batch, *rest, **options)

    monkeypatch.setattr(Shard, "search", watched)
    fitted.radius_neighbors(rows[:10])
    assert sizes == [10]
