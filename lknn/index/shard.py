"""Consecutive partitions, loaded together, and the three engines that search them."""

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lknn.core.dense import all_visits, nearest_centroid, visits_of
from lknn.core.jit import plain
from lknn.core.kdtree import Tree, leaf_rows, make_tree, search_tree
from lknn.core.metrics import Metric, Rows
from lknn.core.nearest import (
    LEFT_TO_CPU,
    NO_ROW,
    Collector,
    Neighbors,
    collected,
    concatenate,
    from_lists,
    make_collector,
    no_work,
)
from lknn.core.ordering import order_within_cells
from lknn.core.panels import Panels, make_panels, make_queries
from lknn.core.scan import Route, scan
from lknn.core.sketch import Sketch
from lknn.errors import InputError
from lknn.index.cells import Cells, has_own_tree_order
from lknn.learned.router import Choice, Router
from lknn.limits import MAX_RADIUS_NEIGHBORS

if TYPE_CHECKING:
    from lknn.gpu.scanner import Scanner

_BLOCK_BYTES = 16 << 20  # of queries and their heaps, which every cell reads at random
_LARGEST_BLOCK_BYTES = 48 << 20
_MOST_PAIRS = 1 << 21  # listed at once by a radius search


@dataclass(frozen=True)
class Search:
    """What to find: the k nearest rows, or all within a radius."""

    engine: str
    k: int | None = None
    radius: float = np.inf
    logit: float = -np.inf  # the learned engine's threshold
    on_gpu: bool = False

    def placed(self, metric: Metric, gpu: bool) -> "Search":
        """On the GPU, if there is one and it has a kernel for this search."""
        suits = metric.runs_on_gpu and self.k is not None and self.engine != "kdtree"
        return replace(self, on_gpu=gpu and suits)


class _OrderedTree(NamedTuple):
    rows: Rows
    tree: Tree
    places: np.ndarray | None  # of those rows among the shard's, if they are a copy


class Shard:
    """Searching changes nothing in a shard, so threads can share it."""

    def __init__(
        self, metric: Metric, sketch: Sketch, cells: Cells, partition_cells: Sequence[int] = ()
    ) -> None:
        """`partition_cells` numbers, among the whole index's cells, each partition's first cell
        and then the cell after the last."""
        self.metric, self.sketch, self.cells = metric, sketch, cells
        self.partition_cells = np.array(partition_cells or [0, len(cells.starts) - 1])
        self.span = range(self.partition_cells[0], self.partition_cells[-1])
        arrays = plain(cells.values), plain(cells.numbers, np.int64), plain(cells.starts, np.int64)
        self._rows = Rows(*arrays, metric.code, metric.tile, metric.p)
        self._lock = threading.Lock()
        self._panels: Panels | None = None
        self._tree: _OrderedTree | None = None
        self._scanner: Scanner | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Panels suit one CPU only, so they are made again after unpickling.
        return Shard, (self.metric, self.sketch, self.cells, self.partition_cells.tolist())

    @property
    def panels(self) -> Panels:
        with self._lock:
            if self._panels is None:
                self._panels = make_panels(self._rows, self.metric)
            return self._panels

    @property
    def tree(self) -> _OrderedTree:
        with self._lock:
            if self._tree is None:
                self._tree = self._make_tree()
            return self._tree

    def _make_tree(self) -> _OrderedTree:
        rows, (count, width) = self._rows, self._rows.values.shape
        if not has_own_tree_order(width):
            return _OrderedTree(rows, make_tree(rows, self.partition_cells - self.span.start), None)
        order, whole = np.arange(count), np.array([0, count])
        order_within_cells(rows.values, order, whole, leaf_rows(width))
        rows = rows._replace(
            values=rows.values[order], numbers=rows.numbers[order], cell_starts=whole
        )
        return _OrderedTree(rows, make_tree(rows, np.array([0, 1])), order)

    @property
    def scanner(self) -> "Scanner":
        from lknn.gpu.scanner import Scanner

        with self._lock:
            if self._scanner is None:
                self._scanner = Scanner(self._rows, self.sketch, self.span)
            return self._scanner

    def cell_of(self, places: np.ndarray) -> np.ndarray:
        return self.span.start + np.searchsorted(self.cells.starts, places, side="right") - 1

    def search(
        self,
        queries: np.ndarray,
        search: Search,
        router: Router | None = None,
        probes: np.ndarray | None = None,
        threads: int = 1,
        logits: np.ndarray | None = None,
    ) -> tuple[Neighbors, np.ndarray]:
        """The neighbours of encoded queries, and the work that was counted (see `core.nearest`).

        With `probes`, the scan looks only in the cells listed for each query, nearest first.
        With `logits`, each query has that threshold in place of the search's.
        """
        logits = np.full(len(queries), search.logit) if logits is None else logits
        if not self.metric.is_packed:
            # Few pairs of types, since each compiles the kernels again.
            wide = np.float64 in (self._rows.values.dtype, queries.dtype)
            queries = queries.astype(np.float64 if wide else np.float32, copy=False)
        if search.on_gpu:
            return self._search_on_gpu(queries, search, router, probes, threads, logits)
        most = self._block_size(queries.shape[1], search)
        blocks = max(-(-len(queries) // most), min(threads, -(-len(queries) // 256)), 1)
        edges = np.arange(blocks + 1) * len(queries) // blocks

        def answer(block: int) -> tuple[Neighbors, np.ndarray]:
            some = slice(edges[block], edges[block + 1])
            listed = None if probes is None else probes[some]
            return self._answer(plain(queries[some]), search, router, listed, logits[some])

        if threads > 1:
            with ThreadPoolExecutor(threads) as pool:
                return _joined(pool.map(answer, range(blocks)))
        return _joined(map(answer, range(blocks)))

    def _search_on_gpu(
        self,
        queries: np.ndarray,
        search: Search,
        router: Router | None,
        probes: np.ndarray | None,
        threads: int,
        logits: np.ndarray,
    ) -> tuple[Neighbors, np.ndarray]:
        from lknn.gpu.scanner import Order

        assert search.k is not None
        routed = probes is None and search.engine == "learned" and (logits > -np.inf).any()
        order = Order(queries, search.k, router if routed else None, logits, probes)
        answers, left, work = self.scanner.search(order)
        if len(left):
            rest, on_cpu = order.only(left), replace(search, on_gpu=False)
            found = self.search(rest.queries, on_cpu, router, rest.probes, threads, rest.logits)[0]
            answers.numbers[left], work[LEFT_TO_CPU] = NO_ROW, len(left)
            for array, settled in zip(answers.arrays[:3], found[1:], strict=True):
                array[left[found.owners], found.ranks] = settled
        return from_lists(*answers.arrays[:3]), work

    def _block_size(self, width: int, search: Search) -> int:
        query_bytes, cells = 4 * width + 24 * (search.k or 1) + 64, len(self.span)
        if search.engine == "kdtree":
            return max(_LARGEST_BLOCK_BYTES // query_bytes, 1)
        # Wide queries must still come in numbers that fill the tiles of their cells.
        wanted = max(_BLOCK_BYTES // query_bytes, 24 * cells)
        return max(min(wanted, _LARGEST_BLOCK_BYTES // (query_bytes + cells // 4)), 1)

    def _answer(
        self,
        queries: np.ndarray,
        search: Search,
        router: Router | None,
        probes: np.ndarray | None,
        logits: np.ndarray,
    ) -> tuple[Neighbors, np.ndarray]:
        room = 0 if search.k else 32 * len(queries) + 1024
        while True:
            best = make_collector(len(queries), search.k or 1, search.radius, room)
            work = no_work()
            if len(queries):
                self._collect(queries, search, router, probes, logits, best, work)
            if not best.overflowed:
                found = collected(best)
                if search.engine == "kdtree" and self.tree.places is not None:
                    found = found._replace(places=self.tree.places[found.places])
                _require_few_enough(found.counts.max(initial=0), search)
                return found, work
            room = int(best.listed_count[0])
            _require_few_enough(room / len(queries), search)
            if room > _MOST_PAIRS:
                parts = np.array_split(queries, min(len(queries), 2 * room // _MOST_PAIRS))
                return _joined(self._answer(part, search, None, None, logits[:0]) for part in parts)

    def _collect(
        self,
        queries: np.ndarray,
        search: Search,
        router: Router | None,
        probes: np.ndarray | None,
        logits: np.ndarray,
        best: Collector,
        work: np.ndarray,
    ) -> None:
        if search.engine == "kdtree":
            rows, tree, _ = self.tree
            search_tree(rows, tree, queries, best, work)
            return
        choices: Iterable[Choice]
        if probes is not None:
            choices = [self._probe(probes)]
        elif search.engine == "learned":
            assert router is not None and search.k is not None
            points = self.sketch.points(self.metric, queries)
            choices = router.route(points, logits, search.k, self.span)
        else:
            everyone = np.arange(len(queries))
            route = Route(self.span.start, everyone, all_visits(len(self.span), len(queries)))
            points = self.sketch.points(self.metric, queries)
            choices = [Choice(route, nearest_centroid(points, self.cells.centroids))]
        passes = [self._two_passes(choice) for choice in choices]
        prepared = make_queries(queries, self.sketch.row_width, self.metric, self.panels)
        for routes in zip(*passes, strict=True):
            for route in routes:
                scan(self._rows, self.panels, prepared, route, best, work)

    def _probe(self, probes: np.ndarray) -> Choice:
        owners, ranks = np.nonzero((probes >= self.span.start) & (probes < self.span.stop))
        which, firsts, visitors = np.unique(owners, return_index=True, return_inverse=True)
        cells = probes[owners, ranks] - self.span.start
        visits = visits_of(len(self.span), len(which), visitors, cells)
        return Choice(Route(self.span.start, which, visits), cells[firsts])

    def _two_passes(self, choice: Choice) -> tuple[Route, Route]:
        """Each query's best cell, then its others, which then meet a tight cut-off."""
        (first_cell, which, visits), best = choice
        firsts = visits_of(len(visits), len(which), np.arange(len(which)), best)
        firsts &= visits
        visits ^= firsts
        start = max(first_cell, self.span.start)
        ours = slice(start - first_cell, self.span.stop - first_cell)
        start -= self.span.start
        return Route(start, which, firsts[ours]), Route(start, which, visits[ours])


def _require_few_enough(neighbors: float, search: Search) -> None:
    if neighbors > MAX_RADIUS_NEIGHBORS:
        raise InputError(
            f"More than {MAX_RADIUS_NEIGHBORS:,} rows lie within {search.radius:g} of a query. "
            "Use a smaller radius, or -k."
        )


def _joined(answers: Iterable[tuple[Neighbors, np.ndarray]]) -> tuple[Neighbors, np.ndarray]:
    neighbors, work = zip(*answers, strict=True)
    return concatenate(neighbors), np.sum(work, axis=0)
