"""lknn handles its own chunks, so what it stores is checked here against Zarr's library."""

import os
from dataclasses import replace

import numpy as np
import pandas as pd
import psutil
import pytest
import zarr

import lknn
from lknn.index.codes import BLOCKS
from lknn.io import TEXT
from lknn.runtime import cache
from lknn.store import arrays, codes, stored_shard
from lknn.store.groups import Group, write_group
from tests import oracle
from tests.samples import clustered

RNG = np.random.default_rng(0)
ARRAYS = {
    "matrix": RNG.standard_normal((3001, 37)).astype(np.float32),
    "cube": RNG.integers(-9, 9, (50, 3, 32), np.int32),
    "mask": RNG.random(1000) < 0.5,
    "bytes": RNG.integers(256, size=(1, 5), dtype=np.uint8),
    "strided": np.arange(2000.0)[::2],
    "text": np.array([f"név {n}" * (n % 3) for n in range(1001)], TEXT),
}


@pytest.fixture(params=["whole", "in chunks"])
def group(request, tmp_path, monkeypatch):
    for name, size in (("_PAGE_BYTES", 1000), ("_CHUNK_BYTES", 5000), ("_TEXTS_IN_CHUNK", 300)):
        monkeypatch.setattr(arrays, name, size)
    monkeypatch.setattr(arrays, "_WRITTEN_BYTES", 8000)
    with monkeypatch.context() as patch:
        if request.param == "in chunks":  # as on S3
            local = arrays.paths.filesystem("")
            patch.setattr(arrays.paths, "filesystem", lambda _: local)
            patch.setattr(arrays.paths, "is_remote", lambda _: True)
        write_group(str(tmp_path), ARRAYS)
    return Group(str(tmp_path))


@pytest.mark.parametrize("name", ARRAYS)
def test_zarr_reads_what_was_written_and_lknn_any_range_of_it(group, name):
    written = ARRAYS[name]
    np.testing.assert_array_equal(zarr.open_group(group.location, mode="r")[name][:], written)
    for start, stop in np.sort(RNG.integers(len(written) + 1, size=(20, 2))).tolist():
        np.testing.assert_array_equal(group.read(name, start, stop), written[start:stop])


def test_an_array_that_is_spent_is_stored_whole(tmp_path):
    values = np.arange(5 << 20)
    write_group(str(tmp_path), {"values": values[3:-3]}, spend=True)
    np.testing.assert_array_equal(Group(str(tmp_path)).read("values"), np.arange(5 << 20)[3:-3])
    assert [*values[:3], values[-1]] == [0, 1, 2, (5 << 20) - 1]


def far_apart(count, seed):
    """Two clusters, such that a search in one never has to look at the other."""
    rows = clustered(count, 64, seed)[0]
    rows[count // 2 :] += 1000
    return rows


@pytest.mark.parametrize("array", ["values", "codes.words"])
def test_a_search_reads_only_the_cells_it_needs_and_names_damage_in_those(jobs, array, monkeypatch):
    monkeypatch.setattr(arrays, "_PAGE_BYTES", 4096)
    index, queries = jobs.build(rows := far_apart(20_000, 0), k=3), far_apart(1000, 1)
    (file,) = (path for path in index.glob(f"parts/trees/*/{array}/c/**/*") if path.is_file())
    file.write_bytes(b"\xff" * 4000 + file.read_bytes()[4000:])
    outcomes = []
    for some in (queries[:500], queries[500:]):
        try:
            found = jobs.neighbors(index, some, engine="scan")["neighbor"]
            outcomes.append(list(found) == list(oracle.nearest(rows, some, 3)[1].ravel()))
        except lknn.DamagedStoreError as error:
            outcomes.append(str(error).startswith(str(file)) and "named")
    assert sorted(outcomes, key=str) == [True, "named"]


def test_codes_from_another_kind_of_cpu_are_made_again(jobs, monkeypatch):
    rows, queries = clustered(3000, 20, 0)[0], clustered(30, 20, 1)[0]
    with monkeypatch.context() as patch:
        patch.setattr(codes, "codes_for", lambda *_: [replace(BLOCKS, layout="another")])
        index = jobs.build(rows, k=3, partition_rows=1000)
    for file in index.glob("parts/trees/*/codes.words/c/0/0/0"):
        file.unlink()
    cache.clear()
    found = jobs.neighbors(index, queries)["neighbor"]
    np.testing.assert_array_equal(found, oracle.nearest(rows, queries, 3)[1].ravel())


def test_a_worker_keeps_no_file_mapped_once_a_job_is_over(jobs):
    index = jobs.build(clustered(3000, 20, 0)[0], k=3)
    jobs.neighbors(index, clustered(3000, 20, 1)[0])
    assert not [m.path for m in psutil.Process().memory_maps() if m.path.startswith(str(index))]


def test_ids_are_fetched_in_runs_from_a_folder_of_any_name(jobs, monkeypatch):
    monkeypatch.setattr(stored_shard, "_PAYLOAD_ROWS", 70)
    rows, queries = clustered(3000, 20, 0)[0], clustered(40, 20, 1)[0]
    table = pd.DataFrame(rows).add_prefix("x").assign(name=[f"row {n}" for n in range(len(rows))])
    index = jobs.build(table, id="name", k=3, scale="none", partition_rows=1100)
    index = index.rename(jobs.folder / os.fsdecode(b"caf\xe9"))
    for some in (queries[:2], queries):
        expected = [f"row {n}" for n in oracle.nearest(rows, some, 3)[1].ravel()]
        assert list(jobs.neighbors(index, some)["neighbor_id"]) == expected
