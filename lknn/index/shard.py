"""A shard is some consecutive partitions of an index, loaded together to be searched."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lknn.errors import InputError
from lknn.index.cells import Cells
from lknn.index.engines import ENGINES
from lknn.index.engines.base import ShardSearch
from lknn.index.queries import QueryBatch, SearchParams
from lknn.kernels import topk
from lknn.kernels.distances import Rows
from lknn.kernels.jit import plain
from lknn.kernels.topk import LEFT_TO_CPU, NO_ROW, Neighbors
from lknn.learned.router import Router
from lknn.limits import MAX_RADIUS_NEIGHBORS
from lknn.metrics import Metric
from lknn.preprocessing.projection import Projection
from lknn.tasks import T
from lknn.threads import allowed_threads, map_in_threads

if TYPE_CHECKING:
    from lknn.gpu.scanner import Scanner

_MOST_PAIRS = 1 << 21  # listed at once by a radius search
_Found = tuple[Neighbors, np.ndarray]


class SearchResult(NamedTuple):
    """This holds a batch's neighbours, their value in each column, and the counted work."""

    neighbors: Neighbors
    columns: dict[str, np.ndarray]
    work: np.ndarray  # see `kernels.topk`


class Shard:
    """A shard holds rows in memory. Searching does not change them, so threads can share it."""

    def __init__(
        self, metric: Metric, projection: Projection, cells: Cells, edges: Sequence[int] = ()
    ) -> None:
        """Take the cells of some partitions, by default of an index that has only one.

        `edges` gives each partition's first cell, and then the end of the last partition. Cells are
        numbered among those of the whole index.
        """
        self.metric, self.projection, self.cells = metric, projection, cells
        self.partition_cells = np.array(edges or [0, len(cells.starts) - 1])
        self.span = range(self.partition_cells[0], self.partition_cells[-1])
        arrays = plain(cells.values), plain(cells.row_ids, np.int64), plain(cells.starts, np.int64)
        self.rows = Rows(*arrays, metric.code, metric.tile_kind, metric.p)
        self._lock, self._prepared = threading.Lock(), dict[Any, Any]()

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
        return self.span.start + np.searchsorted(self.cells.starts, positions, side="right") - 1

    def search(
        self,
        batch: QueryBatch,
        params: SearchParams,
        router: Router | None = None,
        columns: Sequence[str] = (),
    ) -> SearchResult:
        """Find a batch's neighbours, and fetch those of the `columns` that the rows have.

        The distances are the kernel's, and not yet finished by the metric. A query with a row id is
        left out of its own answer.
        """
        k, logits = params.k, batch.logits
        if batch.row_ids is not None and k:
            params = replace(params, k=k + 1)
        logits = np.full(len(batch), params.logit) if logits is None else logits
        search = self._search_on_gpu if params.on_gpu else self._search_on_cpus
        found, work = search(replace(batch, logits=logits), params, router)
        if batch.row_ids is not None:
            found = found.without(batch.row_ids, k)
        fetched = {n: c[found.positions] for n, c in self.cells.payload.items() if n in columns}
        if "cells" in columns:
            fetched["cells"] = self.cell_of(found.positions).astype(np.int32)
        return SearchResult(found, fetched, work)

    def _as_compared(self, queries: np.ndarray) -> np.ndarray:
        """Give queries one of few types, since each pair of types compiles the kernels again."""
        wide = np.float64 in (self.rows.values.dtype, queries.dtype)
        return plain(queries, None if self.metric.is_packed else np.float64 if wide else np.float32)

    def _search_on_gpu(
        self, batch: QueryBatch, params: SearchParams, router: Router | None
    ) -> _Found:
        """Search on the GPU, and then on CPUs for the queries that it could not settle."""
        from lknn.gpu.scanner import GpuSearch

        assert params.k is not None and batch.logits is not None
        routed = batch.probes is None and (batch.logits > -np.inf).any()
        router_used = router if routed else None
        search = GpuSearch(
            self._as_compared(batch.values), params.k, router_used, batch.logits, batch.probes
        )
        answers, left, work = self.prepared(_make_scanner).search(search)
        if len(left):
            found = self._search_on_cpus(batch[left], params, router)[0]
            answers.row_ids[left], work[LEFT_TO_CPU] = NO_ROW, len(left)
            for array, settled in zip(answers.arrays[:3], found[1:], strict=True):
                array[left[found.query_ids], found.ranks] = settled
        return topk.from_lists(*answers.arrays[:3]), work

    def _search_on_cpus(
        self, batch: QueryBatch, params: SearchParams, router: Router | None
    ) -> _Found:
        """Cut a batch into pieces that suit the engine, and share them among the threads."""
        engine, threads = ENGINES[params.engine], allowed_threads.get()
        engine.prepare(self)  # Done here, this can use all the threads too.
        query_bytes = 4 * batch.values.shape[1] + 24 * (params.k or 1) + 64
        parts = -(-len(batch) // engine.queries_at_once(query_bytes, len(self.span)))
        parts = max(parts, min(-(-parts // threads) * threads, -(-len(batch) // 256)), 1)
        edges = np.arange(parts + 1) * len(batch) // parts

        def answer(part: int) -> _Found:
            return self._answer(batch[edges[part] : edges[part + 1]], params, router)

        return _joined(map_in_threads(answer, range(parts)))

    def _answer(self, batch: QueryBatch, params: SearchParams, router: Router | None) -> _Found:
        """Run the engine on one piece of a batch.

        A radius search that finds more rows than it has room for is run again with enough.
        """
        batch, engine = (
            replace(batch, values=self._as_compared(batch.values)),
            ENGINES[params.engine],
        )
        radius = self.metric.kernel_radius(params.radius)
        room = 0 if params.k else 32 * len(batch) + 1024
        while True:
            best, work = topk.make_top_k(len(batch), params.k or 1, radius, room), topk.no_work()
            if len(batch):
                engine.search(ShardSearch(self, batch, params, router), best, work)
            if not best.overflowed:
                found = engine.located(self, topk.collected(best))
                _require_few_enough(found.counts.max(initial=0), params)
                return found, work
            room = int(best.listed_count[0])
            _require_few_enough(room / len(batch), params)
            if room > _MOST_PAIRS:
                count = min(len(batch), 2 * room // _MOST_PAIRS)
                parts = np.array_split(np.arange(len(batch)), count)
                return _joined(self._answer(batch[part], params, router) for part in parts)


def _make_scanner(shard: Shard) -> "Scanner":
    from lknn.gpu.scanner import Scanner  # Importing torch takes seconds.

    return Scanner(shard.rows, shard.projection, shard.span)


def _require_few_enough(neighbors: float, params: SearchParams) -> None:
    if neighbors > MAX_RADIUS_NEIGHBORS:
        raise InputError(
            f"More than {MAX_RADIUS_NEIGHBORS:,} rows lie within {params.radius:g} of a query. "
            "Use a smaller radius, or -k."
        )


def _joined(answers: Iterable[_Found]) -> _Found:
    neighbors, work = zip(*answers, strict=True)
    return topk.concatenate(neighbors), np.sum(work, axis=0)
