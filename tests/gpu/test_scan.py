"""The GPU's answers are the oracle's, and the CPU's to the last bit."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import lknn
from lknn.errors import DamagedStoreError, LknnError
from lknn.gpu.rows import RowSource
from lknn.index.cells import Cells
from lknn.index.memory import Index
from lknn.index.probing import nearest_cells
from lknn.index.queries import SearchParams
from lknn.index.shard import Shard, _make_scanner
from lknn.kernels.topk import LEFT_TO_CPU, ROWS_COMPARED
from lknn.learned.linear import CellShapes
from lknn.metrics import make_metric, narrowest_for
from lknn.store.stored_shard import StoredShard
from lknn.store.versions import open_index
from tests import oracle
from tests.index.searching import search_shard
from tests.samples import KINDS, awkward, clustered, problems


def make_shard(rows, metric="euclidean"):
    return Index.build(rows, make_metric(metric, narrow=narrowest_for(rows))).shard


def on_both(shard, queries, search, router=None, probes=None):
    """The GPU's neighbours and work, once they are seen to be the CPU's neighbours."""
    found, work = search_shard(shard, queries, replace(search, on_gpu=True), router, probes)
    for ours, theirs in zip(
        found, search_shard(shard, queries, search, router, probes)[0], strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)
    return found, work


@pytest.fixture
def small_slabs(monkeypatch):
    for module in ("section", "shortlist", "scanner"):
        monkeypatch.setattr(f"lknn.gpu.{module}.SLAB", 256)


@settings(max_examples=16, phases=[Phase.generate])  # shrinking would take the interpreter minutes
@given(problems(widths=(3, 21, 140)), st.sampled_from(["euclidean", "cosine"]))
def test_awkward_rows(problem, metric):
    _, rows, queries, k = problem
    queries, k = queries[:6], min(k, 21)
    found, _ = on_both(make_shard(rows, metric), queries, SearchParams("scan", k))
    lists = found.distances.reshape(-1, k), found.row_ids.reshape(-1, k)
    oracle.assert_nearest(*lists, rows, queries, metric)


@pytest.mark.parametrize("kind", KINDS)
def test_no_bound_exceeds_the_true_distance(kind, small_slabs):
    from lknn.gpu import streams
    from lknn.gpu.section import TILE, Section, Visits, make_vectors

    rows, queries = np.split(awkward(kind, 520, 21, 0), [512])
    queries = np.vstack([queries, rows[:4], rows[:4] * 1e4])
    rows[256:] = rows[256:] * 1e-4 + rows.max()  # a slab with a scale of its own
    shard = make_shard(rows)
    section = Section(RowSource.of(shard.rows._replace(values=rows)), range(512))
    query_ids, starts = (part.ravel() for part in np.mgrid[:16, :512:TILE].astype(np.int32))
    visits = Visits(*map(streams.upload, (query_ids, starts, starts + TILE)))
    bounds = section.bound_rows(make_vectors(streams.upload(queries), section.code), visits)
    bounds = np.sqrt(bounds.cpu().numpy().astype(float).clip(0)).reshape(16, 512) / section.scale
    true = oracle.distances(rows, queries)
    assert (bounds <= true).all()
    assert kind == "outliers" or np.median(bounds[true > 0] / true[true > 0]) > 0.99


@pytest.mark.parametrize("offset", [0, 1e9])
def test_ordinary_rows_need_no_cpu(offset, small_slabs):
    rows, queries = (clustered(n, 21, n)[0] + np.float64(offset) for n in (4000, 8))
    _, work = on_both(make_shard(rows), queries, SearchParams("scan", 2))
    assert (work[LEFT_TO_CPU], work[ROWS_COMPARED]) == (0, 8 * 4000)


@pytest.mark.parametrize("width", [8, 95, 96, 104, 4000])
def test_the_lowest_bounds_are_kept_over_a_true_floor(width):
    from lknn.gpu import streams
    from lknn.gpu.shortlist import _keep_lowest

    bounds = np.random.default_rng(width).integers(200, size=(50, width)).astype(np.float32)
    bounds[:10, 2:] = np.inf
    kept, columns, floors = (t.cpu().numpy() for t in _keep_lowest(streams.upload(bounds), 3))
    np.testing.assert_array_equal(np.sort(kept), np.sort(bounds)[:, :3])
    np.testing.assert_array_equal(kept, np.take_along_axis(bounds, columns, 1))
    assert all(len(set(own)) == 3 for own in columns)
    np.testing.assert_array_equal(floors, kept.max(axis=1))


@pytest.mark.parametrize(("unit", "dtype"), [(1, np.uint8), (1 / 64, np.float16)])
def test_rows_that_are_kept_in_a_narrow_type(unit, dtype):
    rows, queries = np.split(np.random.default_rng(0).integers(256, size=(305, 100)) * unit, [300])
    shard = make_shard(rows)
    assert shard.cells.values.dtype == dtype
    on_both(shard, queries, SearchParams("scan", 3))


@pytest.mark.parametrize(("copies", "left"), [(60, 0), (2500, 1)])
def test_ties_get_a_longer_shortlist_and_then_the_cpu(copies, left):
    rows = np.vstack([awkward("normal", 200, 3, 0), np.full((copies, 3), 9.0)])
    found, work = on_both(
        make_shard(rows), np.array([[8.0] * 3, [0.0] * 3]), SearchParams("scan", 2)
    )
    assert (found.row_ids[:2].tolist(), work[LEFT_TO_CPU]) == ([200, 201], left)


def test_rows_and_queries_stream_through_a_small_card(small_slabs, monkeypatch):
    import torch

    from lknn.gpu import scanner

    class Cramped(scanner.Section):
        def __init__(self, rows, span):
            if len(span) > room:
                raise torch.OutOfMemoryError
            super().__init__(rows, span)

        def distances(self, queries, positions):
            if len(positions) > 3:
                raise torch.OutOfMemoryError
            return super().distances(queries, positions)

    monkeypatch.setattr(scanner, "Section", Cramped)
    shard, queries, room = make_shard(clustered(1100, 21, 0)[0]), clustered(7, 21, 1)[0], 600
    assert on_both(shard, queries, SearchParams("scan", 4))[1][ROWS_COMPARED] == 7 * 1100
    room = 0
    with pytest.raises(LknnError, match="too little free memory"):
        on_both(shard, queries, SearchParams("scan", 4))


def test_stored_rows_reach_the_card_in_sections_with_no_copy_in_main_memory(small_slabs, tmp_path):
    rows, queries = clustered(1100, 21, 0)[0], clustered(3, 21, 1)[0]
    lknn.build(rows, tmp_path / "index", partition_rows=400, engine="scan", device="cpu")
    layout = open_index(str(tmp_path / "index")).layout
    shard = StoredShard(layout, 0, len(layout.partitions))
    shard.prepared(_make_scanner).section_rows = 512
    found, _ = on_both(shard, queries, SearchParams("scan", 4))
    oracle.assert_nearest(found.distances.reshape(3, 4), found.row_ids.reshape(3, 4), rows, queries)
    assert shard.is_mapped

    stored = next(Path(layout.partitions[1].location, "values", "c").rglob("*/*"))
    stored.write_bytes(stored.read_bytes().replace(stored.read_bytes()[400:404], b"lknn", 1))
    with pytest.raises(DamagedStoreError):
        search_shard(shard, queries, SearchParams("scan", 4, on_gpu=True))


def test_probes_in_part_of_an_index():
    whole, queries = make_shard(clustered(3000, 21, 0)[0]), clustered(16, 21, 1)[0]
    cells = whole.cells
    own = slice(cells.starts[5], cells.starts[15])
    shapes = CellShapes(*(array[5:15] for array in cells.shapes))
    part = Cells(cells.values[own], cells.row_ids[own], shapes, {})
    probes = nearest_cells(
        cells.shapes.centroids, whole.projection.points(whole.metric, queries), 2
    )
    shard = Shard(whole.metric, whole.projection, part, [5, 15])
    found, _ = on_both(shard, queries, SearchParams("scan", 3), probes=probes)
    assert set(found.counts) == {0, 3}


@pytest.mark.card
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("width", "metric"), [(21, "euclidean"), (100, "euclidean"), (140, "cosine")]
)
def test_many_awkward_rows(kind, width, metric):
    rows, queries = np.split(awkward(kind, 42_000, width, 0, np.float32), [40_000])
    on_both(make_shard(rows, metric), np.vstack([queries, rows[:50]]), SearchParams("scan", 10))


@pytest.mark.card
def test_a_card_that_really_runs_out_of_memory():
    import torch

    shard, queries = make_shard(clustered(600_000, 140, 0)[0]), clustered(20_000, 140, 1)[0]
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 0.5e9
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        on_both(shard, queries, SearchParams("scan", 10))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert shard.prepared(_make_scanner).section_rows < 600_000
