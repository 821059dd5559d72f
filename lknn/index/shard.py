"""A shard is some consecutive partitions of an index, loaded together to be searched."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lknn.errors import InputError
from lknn.gpu.rows import RowSource
from lknn.index.cells import Cells
from lknn.index.codes import CODES, SIGNS, Code
from lknn.index.eligible import search_eligible
from lknn.index.engines import ENGINES
from lknn.index.engines.base import ShardSearch
from lknn.index.queries import QueryBatch, SearchParams
from lknn.index.selection import eligible_rows
from lknn.kernels import topk
from lknn.kernels.columns import as_floats
from lknn.kernels.distances import Rows
from lknn.kernels.jit import plain
from lknn.kernels.keys import Keys, group_by_key
from lknn.kernels.neighbors import NO_ROW, Neighbors, concatenate, in_query_order
from lknn.kernels.parts import Codes, Part
from lknn.kernels.sign_codes import encode_queries
from lknn.kernels.sign_estimates import estimate_pairs
from lknn.kernels.tags import NO_TAGS
from lknn.kernels.topk import LEFT_TO_CPU
from lknn.learned.linear import CellShapes
from lknn.learned.router import Router
from lknn.limits import MAX_RADIUS_NEIGHBORS
from lknn.metrics import Metric
from lknn.preprocessing.projection import Projection
from lknn.tasks import T
from lknn.threads import allowed_threads, map_in_threads

if TYPE_CHECKING:
    from lknn.gpu.scanner import Scanner

_MOST_PAIRS = 1 << 21  # listed at once by a radius search
_CENTROID_ROWS = 32
_Found = tuple[Neighbors, np.ndarray]


class SearchResult(NamedTuple):
    """This holds a batch's neighbours, their value in each column, and the counted work."""

    neighbors: Neighbors
    columns: dict[str, np.ndarray]
    work: np.ndarray  # see `kernels.topk`

    def merged(self, other: "SearchResult", k: int | None) -> "SearchResult":
        """Keep each query's k nearest, or all, of what it found in two shards."""
        found, kept = topk.merge_lists([self.neighbors, other.neighbors], k)
        columns = {n: np.concatenate([c, other.columns[n]])[kept] for n, c in self.columns.items()}
        return SearchResult(found, columns, self.work + other.work)


class Shard:
    """A shard holds rows to search. Searching does not change them, so threads can share it."""

    def __init__(
        self,
        metric: Metric,
        projection: Projection,
        cells: Cells,
        edges: Sequence[int] = (),
        tags: np.ndarray = NO_TAGS,
    ) -> None:
        """Take the cells of some partitions, by default of an index that has only one.

        `edges` gives each partition's first cell, and then the end of the last partition. Cells are
        numbered among those of the whole index.
        """
        self.cells, self.tags = cells, tags
        self._set_up(metric, projection, cells.shapes, edges or [0, len(cells.shapes.sizes)])

    def _set_up(
        self, metric: Metric, projection: Projection, shapes: CellShapes, edges: Sequence[int]
    ) -> None:
        self.metric, self.projection, self.shapes = metric, projection, shapes
        self.partition_cells, self.span = np.array(edges), range(edges[0], edges[-1])
        self.cell_starts = np.r_[0, np.cumsum(shapes.sizes)]
        # A full scan begins in the nearest of these, which must hold enough rows for a cut-off.
        self.first_centroids = shapes.centroids
        self._lock, self._prepared = threading.RLock(), dict[Any, Any]()

    @property
    def rows(self) -> Rows:
        return self.metric.rows(
            self.cells.values, self.cells.row_ids, self.cell_starts, 0, self.tags
        )

    def row_source(self) -> RowSource:
        return RowSource.of(self.rows)

    @property
    def has_tags(self) -> bool:
        return len(self.tags) > 0

    @property
    def is_on_gpu(self) -> bool:
        return _make_scanner in self._prepared

    def with_tags(self, tags: np.ndarray) -> "Shard":
        """Return a shard with these tags, which shares the rows and the codes made so far."""
        tagged = Shard(
            self.metric, self.projection, self.cells, self.partition_cells.tolist(), tags
        )
        for code in (code for code in CODES if code.make in self._prepared):
            codes = self._prepared[code.make]
            tagged._prepared[code.make] = codes._replace(**code.recount(codes, tagged.rows))
        return tagged

    @property
    def keys(self) -> Keys:
        """Return the positions of the rows that are not hidden, by their keys."""
        return self.prepared(_group_rows)

    @property
    def eligible_rows(self) -> np.ndarray:
        """Count each cell's rows that are not hidden."""
        return self.prepared(_count_eligible)

    @contextlib.contextmanager
    def rows_holding(self, positions: np.ndarray) -> Iterator[tuple[Rows, np.ndarray]]:
        """Yield one array of rows that has those at some positions, and their places in it."""
        yield self.rows, positions

    def subset(self, positions: np.ndarray, cell_starts: np.ndarray) -> "Shard":
        """Make a shard of copies of some rows that have one key in each of its cells.

        A centroid only decides where a scan begins, so it is the mean of a few rows' cells' own.
        """
        sizes = np.diff(cell_starts)
        sampled = (
            cell_starts[:-1, None] + sizes[:, None] * np.arange(_CENTROID_ROWS) // _CENTROID_ROWS
        )
        parents = self.cell_of(positions[sampled]) - self.span.start
        centroids, spreads = (
            a[parents].mean(axis=1) for a in (self.shapes.centroids, self.shapes.spreads)
        )
        with self.rows_holding(positions) as (rows, places):
            copies = rows.values.take(places, axis=0), rows.row_ids[places]
        cells = Cells(*copies, CellShapes(centroids, sizes, spreads), {})
        tags = self.tags[positions] if self.tags.shape[1] > 1 else NO_TAGS
        return Shard(self.metric, self.projection, cells, tags=tags)

    def parts(self, code: Code[Codes]) -> Sequence[Part[Codes]]:
        """Return all the rows with one of their codes, in one or more runs of consecutive cells."""
        codes = self.prepared(code.make)
        return [Part(self.rows, codes)]

    def payload_at(self, names: Sequence[str], positions: np.ndarray) -> dict[str, np.ndarray]:
        """Fetch the values at some positions, for those of the named columns that the rows have."""
        return {n: column[positions] for n, column in self.cells.payload.items() if n in names}

    def __reduce__(self) -> tuple[Any, ...]:
        # What the engines prepare suits one CPU only, so it is made again after unpickling.
        return Shard, (self.metric, self.projection, self.cells, self.partition_cells.tolist())

    def prepared(self, prepare: Callable[["Shard"], T]) -> T:
        """Return `prepare(self)`, an engine's own form of the rows, which is made only once."""
        with self._lock:
            if prepare not in self._prepared:
                self._prepared[prepare] = prepare(self)
            return self._prepared[prepare]

    def cell_of(self, positions: np.ndarray) -> np.ndarray:
        """Return the cell, among the whole index's, of the row at each position in this shard."""
        return self.span.start + np.searchsorted(self.cell_starts, positions, side="right") - 1

    def search(
        self,
        batch: QueryBatch,
        params: SearchParams,
        router: Router | None = None,
        columns: Sequence[str] = (),
    ) -> SearchResult:
        """Find a batch's neighbours, and fetch those of the `columns` that the rows have.

        The distances are the kernel's, and not yet finished by the metric. A query with a row id is
        left out of its own answer. Some columns are computed: each neighbour's `cells`,
        and from the short codes its `estimates` and `second_cells`, which come together.
        """
        k, logits = params.k, batch.logits
        if batch.row_ids is not None and k:
            params = replace(params, k=k + 1)
        logits = np.full(len(batch), params.logit) if logits is None else logits
        has_subsets = self.has_tags and not self.metric.is_sparse
        on_cpus = self._search_eligible if has_subsets else self._search_on_cpus
        search = self._search_on_gpu if params.on_gpu else on_cpus
        found, work = search(replace(batch, logits=logits), params, router)
        if batch.row_ids is not None:
            found = found.without(batch.row_ids, k)
        fetched = self.payload_at(columns, found.positions)
        if "cells" in columns:
            fetched["cells"] = self.cell_of(found.positions).astype(np.int32)
        if "estimates" in columns:
            parts = self.parts(SIGNS)
            values = self.metric.as_compared(batch.values, parts[0].rows)
            queries = encode_queries(values, self.metric, parts[0].codes)
            estimates, seconds = estimate_pairs(parts, queries, found.query_ids, found.positions)
            fetched["estimates"] = estimates
            fetched["second_cells"] = (self.span.start + seconds).astype(np.int32)
        return SearchResult(found, fetched, work)

    def _search_on_gpu(
        self, batch: QueryBatch, params: SearchParams, router: Router | None
    ) -> _Found:
        """Search on the GPU, and then on CPUs for the queries that it could not settle."""
        from lknn.gpu.scanner import GpuSearch

        assert params.k is not None and batch.logits is not None
        routed = batch.probes is None and (batch.logits > -np.inf).any()
        router_used, scanner = router if routed else None, self.prepared(_make_scanner)
        search = GpuSearch(
            as_floats(self.metric.as_compared(batch.values, scanner.outline)),
            params.k,
            router_used,
            batch.logits,
            batch.probes,
        )
        answers, left, work = scanner.search(search)
        if len(left):
            found = self._search_on_cpus(batch[left], params, router)[0]
            answers.row_ids[left], work[LEFT_TO_CPU] = NO_ROW, len(left)
            for array, settled in zip(answers.arrays[:3], found[1:], strict=True):
                array[left[found.query_ids], found.ranks] = settled
        return topk.from_lists(*answers.arrays[:3]), work

    def _search_eligible(
        self, batch: QueryBatch, params: SearchParams, router: Router | None
    ) -> _Found:
        if batch.probes is not None or not len(batch):
            return self._search_on_cpus(batch, params, router)
        search = functools.partial(self._search_on_cpus, params=params, router=router)
        is_whole = router is not None and len(self.span) == router.cells
        answers = search_eligible(self, batch, params, search, is_whole)
        return _joined((own[1:] for own in answers), np.concatenate([a.queries for a in answers]))

    def _search_on_cpus(
        self, batch: QueryBatch, params: SearchParams, router: Router | None
    ) -> _Found:
        """Cut a batch into pieces that suit the engine, and share them among the threads."""
        engine, threads = ENGINES[params.engine], allowed_threads.get()
        prepared = engine.prepare(self, params)  # Done here, this can use all the threads too.
        parts = -(-len(batch) // engine.queries_at_once(self, params))
        parts = max(parts, min(-(-parts // threads) * threads, -(-len(batch) // 256)), 1)
        edges = np.arange(parts + 1) * len(batch) // parts
        order = engine.visiting_order(self, batch) if parts > 1 else None

        def answer(part: int) -> _Found:
            own = slice(edges[part], edges[part + 1])
            piece = batch[own if order is None else order[own]]
            return _answer(ShardSearch(self, prepared, piece, params, router))

        return _joined(map_in_threads(answer, range(parts)), order)


def _answer(search: ShardSearch) -> _Found:
    """Run the engine on one piece of a batch.

    A radius search that finds more rows than it has room for is run again with enough.
    """
    shard, _, batch, params, _ = search
    # With a k, the radius is left to `SearchTask.complete`, so that a short list always means that
    # the query has met too few rows.
    radius = params.radius if batch.radii is None else batch.radii[:, None]
    radius = np.inf if params.k else shard.metric.kernel_radius(radius)
    engine, room = ENGINES[params.engine], 0 if params.k else 32 * len(batch) + 1024
    tags = plain(batch.keys[:, None] if batch.tags is None else batch.tags)
    assert tags.shape[1] >= shard.tags.shape[1]
    while True:
        best, work = topk.make_top_k(len(batch), params.k or 1, radius, room), topk.no_work()
        if len(batch):
            engine.search(search, best._replace(tags=tags), work)
        if not best.overflowed:
            found = engine.located(search, topk.collected(best))
            _require_few_enough(found.counts.max(initial=0), params)
            return found, work
        room = int(best.listed_count[0])
        _require_few_enough(room / len(batch), params)
        if room > _MOST_PAIRS:
            count = min(len(batch), 2 * room // _MOST_PAIRS)
            parts = np.array_split(np.arange(len(batch)), count)
            return _joined(_answer(search._replace(batch=batch[part])) for part in parts)


def _count_eligible(shard: Shard) -> np.ndarray:
    return eligible_rows(shard.tags, shard.cell_starts)


def _group_rows(shard: Shard) -> Keys:
    return group_by_key(shard.tags[:, 0])


def _make_scanner(shard: Shard) -> "Scanner":
    from lknn.gpu.scanner import Scanner  # Importing torch takes seconds.

    return Scanner(shard.row_source(), shard.projection, shard.span)


def _require_few_enough(neighbors: float, params: SearchParams) -> None:
    if neighbors > MAX_RADIUS_NEIGHBORS:
        raise InputError(
            f"More than {MAX_RADIUS_NEIGHBORS:,} rows lie within {params.radius:g} of a query. "
            "Use a smaller radius, or -k."
        )


def _joined(answers: Iterable[_Found], order: np.ndarray | None = None) -> _Found:
    """Join the answers to consecutive pieces of a batch, whose queries may have been reordered."""
    neighbors, work = zip(*answers, strict=True)
    found = concatenate(neighbors) if order is None else in_query_order(neighbors, order)
    return found, np.sum(work, axis=0)
