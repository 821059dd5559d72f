"""Two engines scan cells. `Scan` takes them all, and `Learned` those that the router picks."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from lknn.index.engines.base import LARGEST_BATCH_BYTES, Engine, Routing, ShardSearch
from lknn.index.queries import QueryBatch, SearchParams
from lknn.kernels.blocks import CodedRows
from lknn.kernels.query_codes import prepare_queries
from lknn.kernels.routing import all_visits, nearest_centroid, visits_of
from lknn.kernels.scan import Route, scan
from lknn.kernels.topk import TopK
from lknn.learned.router import Choice
from lknn.metrics import Metric
from lknn.threads import chunks, map_in_threads

if TYPE_CHECKING:
    from lknn.index.shard import Shard

_BATCH_BYTES = 16 << 20  # of queries and their nearest rows, which every cell reads at random
_SORTED_BATCH_BYTES = 8 << 20
_LANDMARKS, _LANDMARK_AXES = 256, 32
_ROUTED_AT_ONCE = 1 << 15


class Scan(Engine):
    """This engine scans every cell, which is exact, or just the probes that the queries bring."""

    runs_on_gpu = True

    def extra_memory(self, metric: Metric, width: int) -> float:
        return 1.1 if metric.is_discrete else 0.35

    def prepare(self, shard: "Shard") -> Sequence[CodedRows]:
        return shard.coded_rows()

    def queries_at_once(self, query_bytes: int, cells: int) -> int:
        # Wide queries must still come in numbers that fill the tiles of their cells.
        wanted = max(_BATCH_BYTES // query_bytes, 24 * cells)
        return max(min(wanted, LARGEST_BATCH_BYTES // (query_bytes + cells // 4)), 1)

    def search(self, search: ShardSearch, best: TopK, work: np.ndarray) -> None:
        shard, parts = search.shard, search.prepared
        passes = [_best_cell_first(shard.span, choice) for choice in self._choose(search)]
        values = shard.metric.as_compared(search.batch.values, parts[0].rows)
        # The blocks of all an index's partitions share their coordinates.
        queries = prepare_queries(values, shard.projection.row_width, shard.metric, parts[0].blocks)
        # Every group's best cells come first, and then every group's other cells.
        scan(parts, queries, itertools.chain(*zip(*passes, strict=True)), best, work)

    def _choose(self, search: ShardSearch) -> Iterable[Choice]:
        """Choose the cells that each query visits, and the best of them to visit first."""
        shard, batch = search.shard, search.batch
        span, probes = shard.span, batch.probes
        if probes is None:
            route = Route(span.start, np.arange(len(batch)), all_visits(len(span), len(batch)))
            points = shard.projection.points(shard.metric, batch.values)
            return [Choice(route, nearest_centroid(points, shard.shapes.centroids))]
        query_ids, ranks = np.nonzero((probes >= span.start) & (probes < span.stop))
        which, firsts, visitors = np.unique(query_ids, return_index=True, return_inverse=True)
        cells = probes[query_ids, ranks] - span.start
        visits = visits_of(len(span), len(which), visitors, cells)
        return [Choice(Route(span.start, which, visits), cells[firsts])]

    def is_full(self, params: SearchParams) -> bool:
        return params.logit == -math.inf

    def choose_shards(self, routing: Routing) -> Iterable[np.ndarray]:
        probes = routing.batch.probes
        assert probes is not None
        spans = itertools.pairwise(routing.cell_edges)
        return (((probes >= first) & (probes < last)).any(axis=1) for first, last in spans)


class Learned(Scan):
    """This engine scans the cells whose score from the router reaches the query's threshold."""

    def extra_memory(self, metric: Metric, width: int) -> float:
        return 0  # It shares the full scan's blocks.

    def queries_at_once(self, query_bytes: int, cells: int) -> int:
        wanted = max(_SORTED_BATCH_BYTES // query_bytes, 8 * cells)
        return min(wanted, super().queries_at_once(query_bytes, cells))

    def visiting_order(self, shard: "Shard", batch: QueryBatch) -> np.ndarray:
        """Sort the queries by the nearest of some centroids, judged on a few leading axes."""
        projection, centroids = shard.projection, shard.shapes.centroids
        if projection.axes is not None:
            projection = replace(projection, axes=projection.axes[:, :_LANDMARK_AXES])
        landmarks = centroids[:: -(-len(centroids) // _LANDMARKS), : projection.width]

        def nearest(some: slice) -> np.ndarray:
            points = projection.points(shard.metric, batch.values[some])
            return nearest_centroid(points, landmarks).astype(np.uint8)

        keys = np.concatenate(map_in_threads(nearest, chunks(len(batch), 4096)))
        return np.argsort(keys, kind="stable")

    def _choose(self, search: ShardSearch) -> Iterable[Choice]:
        shard, _, batch, params, router = search
        assert router and params.k and batch.logits is not None
        points = shard.projection.points(shard.metric, batch.values)
        return router.route(points, batch.logits, params.k, shard.span)

    def choose_shards(self, routing: Routing) -> Iterable[np.ndarray]:
        index, batch, params = routing.index, routing.batch, routing.params
        assert index.router and params.k
        at_least, packed = params.k + (batch.row_ids is not None), []
        for start in range(0, max(len(batch), 1), _ROUTED_AT_ONCE):
            some = batch[start : start + _ROUTED_AT_ONCE]
            logits = params.logit if some.logits is None else some.logits
            points = index.encoder.project(some.values)
            masks = index.router.visitors(points, logits, at_least, routing.cell_edges)
            packed.append(np.packbits(masks, axis=1))
        return (np.unpackbits(bits, count=len(batch)) for bits in np.hstack(packed))


def _best_cell_first(span: range, choice: Choice) -> tuple[Route, Route]:
    """Split a route in two, so that a query's other cells meet the cut-off from its best one."""
    (first_cell, which, visits), best = choice
    firsts = visits_of(len(visits), len(which), np.arange(len(which)), best)
    firsts &= visits
    visits ^= firsts
    first_cell -= span.start
    return Route(first_cell, which, firsts), Route(first_cell, which, visits)
