"""Two engines scan cells. `Scan` takes them all, and `Learned` those that the router picks."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lknn.index.codes import BLOCKS, LEADING, SIGNS, codes_for
from lknn.index.engines.base import LARGEST_BATCH_BYTES, Engine, Routing, ShardSearch, query_bytes
from lknn.index.queries import QueryBatch, SearchParams
from lknn.kernels.parts import Part, Route
from lknn.kernels.query_codes import prepare_queries
from lknn.kernels.routing import all_visits, nearest_centroid, visits_of
from lknn.kernels.scan import scan
from lknn.kernels.screen import screened_routes
from lknn.kernels.sign_codes import encode_queries
from lknn.kernels.sign_scan import scan_signs
from lknn.kernels.topk import TopK
from lknn.learned.router import Choice
from lknn.metrics import Metric
from lknn.preprocessing.projection import Projection
from lknn.threads import chunks, map_in_threads

if TYPE_CHECKING:
    from lknn.index.shard import Shard

_BATCH_BYTES = 16 << 20  # of queries and their nearest rows, which every cell reads at random
_SORTED_BATCH_BYTES = 8 << 20
_LANDMARKS, _LANDMARK_AXES = 256, 32
_FEWEST_SCREENED = 16  # Fewer queries leave most of the screen's lanes empty.
_ROUTED_AT_ONCE = 1 << 15


class _Prepared(NamedTuple):
    parts: Sequence[Part[Any]]  # with the code that is scanned
    leading: Sequence[Part[Any]]  # for the screen, if it may be used


class Scan(Engine):
    """This engine scans every cell, or just the probes that the queries bring.

    That is exact, unless the search's parameters ask for short codes.
    """

    runs_on_gpu = True

    def row_bytes(self, metric: Metric, projection: Projection) -> float:
        return sum(code.row_bytes(metric, projection) for code in codes_for(metric, projection))

    def prepare(self, shard: "Shard", params: SearchParams) -> _Prepared:
        parts = shard.parts(BLOCKS) if params.short is None else shard.parts(SIGNS)
        return _Prepared(parts, shard.parts(LEADING) if params.screen_axes else ())

    def queries_at_once(self, shard: "Shard", params: SearchParams) -> int:
        size, cells = query_bytes(shard, params), len(shard.span)
        # Wide queries must still come in numbers that fill the tiles of their cells.
        wanted = max(_BATCH_BYTES // size, 24 * cells)
        routing = 7 * cells if params.screen_axes else cells // 4
        return max(min(wanted, LARGEST_BATCH_BYTES // (size + routing)), 1)

    def search(self, search: ShardSearch, best: TopK, work: np.ndarray) -> None:
        shard, (parts, leading), batch, params, _ = search
        metric, projection = shard.metric, shard.projection
        values = metric.as_compared(batch.values, parts[0].rows)
        # The codes of all an index's partitions share their coordinates.
        if params.short is not None:
            short = params.short
            margins = np.where(batch.logits == -math.inf, short.full_margin, short.margin)
            coded = encode_queries(values, metric, parts[0].codes, margins)
            scan_signs(parts, coded, self._routes(search), short.guests, best, work)
            return
        queries = prepare_queries(values, projection.row_width, metric, parts[0].codes)
        routes: Iterable[Route]
        if leading and len(batch) >= _FEWEST_SCREENED:
            points = projection.for_screen(params.screen_axes).points(metric, batch.values)
            routes = screened_routes(leading, points, projection.scale, queries, best, work)
        else:
            routes = self._routes(search)
        scan(parts, queries, routes, best, work)

    def _routes(self, search: ShardSearch) -> list[Route]:
        """Give every group's best cells first, and then every group's other cells."""
        shard = search.shard
        routes = [
            r for choice in self._choose(search) for r in _best_cell_first(shard.span, choice)
        ]
        for first, _, visits, _ in routes if shard.has_tags else ():
            closed = np.flatnonzero(shard.eligible_rows == 0) - first
            visits[closed[(closed >= 0) & (closed < len(visits))]] = 0
        return sorted(routes, key=lambda route: not route.is_first)

    def _choose(self, search: ShardSearch) -> Iterable[Choice]:
        """Choose the cells that each query visits, and the best of them to visit first."""
        shard, batch = search.shard, search.batch
        span, probes = shard.span, batch.probes
        if probes is None:
            route = Route(span.start, np.arange(len(batch)), all_visits(len(span), len(batch)))
            points = shard.projection.points(shard.metric, batch.values)
            return [Choice(route, nearest_centroid(points, shard.first_centroids))]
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

    def row_bytes(self, metric: Metric, projection: Projection) -> float:
        return 0  # It shares the full scan's codes.

    def queries_at_once(self, shard: "Shard", params: SearchParams) -> int:
        if params.short:
            # Each batch reads the rows' bytes again, so the largest is best. A query has its codes
            # and its point, a shortlist beside its nearest rows, and a few bits for each cell.
            codes, lists = 5 * shard.projection.row_width // 4 + 1024, 72 * (params.k or 1)
            return max(LARGEST_BATCH_BYTES // (codes + lists + len(shard.span) // 2), 1)
        wanted = max(_SORTED_BATCH_BYTES // query_bytes(shard, params), 8 * len(shard.span))
        return min(wanted, super().queries_at_once(shard, params))

    def visiting_order(self, shard: "Shard", batch: QueryBatch) -> np.ndarray:
        """Sort the queries by the nearest of some centroids, judged on a few leading axes."""
        projection, centroids = shard.projection, shard.first_centroids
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

    def has_second_round(self, params: SearchParams, has_tags: bool) -> bool:
        return has_tags and not self.is_full(params)

    def choose_shards(self, routing: Routing) -> Iterable[np.ndarray]:
        """Follow the router. Queries whose cells held under k eligible rows then go everywhere."""
        index, batch, params = routing.index, routing.batch, routing.params
        assert index.router and params.k
        if routing.cutoffs is not None:
            was_routed = (params.logit if batch.logits is None else batch.logits) > -math.inf
            return [was_routed & np.isinf(routing.cutoffs)] * (len(routing.cell_edges) - 1)
        at_least, packed = params.k + (batch.row_ids is not None), []
        for start in range(0, max(len(batch), 1), _ROUTED_AT_ONCE):
            some = batch[start : start + _ROUTED_AT_ONCE]
            logits = params.logit if some.logits is None else some.logits
            points = index.encoder.project(some.values)
            masks = index.router.visitors(points, logits, at_least, routing.cell_edges)
            packed.append(np.packbits(masks, axis=1))
        return (np.unpackbits(bits, count=len(batch)) for bits in np.hstack(packed))


def _best_cell_first(span: range, choice: Choice) -> tuple[Route, ...]:
    """Split a route in two, so that a query's other cells meet the cut-off from its best one."""
    (first_cell, which, visits, _), best = choice
    first_cell -= span.start
    if best is None:
        return (Route(first_cell, which, visits),)
    firsts = visits_of(len(visits), len(which), np.arange(len(which)), best)
    firsts &= visits
    visits ^= firsts
    return Route(first_cell, which, firsts, is_first=True), Route(first_cell, which, visits)
