"""A `LazyIndex` prepares its rows no further than its searches so far would have repaid.

One query is quickest on the rows as they are, and a few hundred on codes of them. Only more repay
cells or a tree. Every stage is exact, so the answers never show which one gave them.
"""

import threading
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from lknn.errors import GpuFullError
from lknn.index.cells import Cells, as_given, has_own_tree_order, suits_tree
from lknn.index.check import Request
from lknn.index.encoder import Encoder
from lknn.index.engines import ENGINES
from lknn.index.memory import Index
from lknn.index.planner import Costs, Planner
from lknn.index.queries import QueryBatch, SearchParams
from lknn.index.ranges import ROW_IDS
from lknn.index.shard import Shard
from lknn.index.survey import UNSURVEYED, Survey
from lknn.index.thresholds import Plan
from lknn.kernels.kdtree import leaf_rows
from lknn.kernels.neighbors import Neighbors, in_query_order
from lknn.kernels.ordering import order_within_cells
from lknn.learned.calibration import Calibration
from lknn.learned.linear import CellShapes
from lknn.learned.router import Router
from lknn.limits import MAX_COLUMNS
from lknn.metrics import Metric, make_metric, narrowest_for
from lknn.preprocessing.projection import fit_projection, no_projection
from lknn.threads import chunks, map_in_threads, using_threads

_RUN_ROWS = 4096  # in each cell of rows that are not arranged
# A caller who comes back is likely to go on, so each later call counts as at least so many queries.
_LATER_CALL = 32
_QUERIES_FOR_POSTINGS = 12
_TREE_QUERIES = 4096  # at once, whose lists then stay in the cache
_TREE_QUERY = 1000.0  # nanoseconds, among few columns


class _Stage(IntEnum):
    AS_GIVEN, CODED, ARRANGED = range(3)


@dataclass(frozen=True)
class Routed:
    """This is all of an index with a router that its rows do not quickly give again."""

    encoder: Encoder
    row_ids: np.ndarray
    shapes: CellShapes
    partition_cells: np.ndarray
    survey: Survey
    router: Router
    calibration: Calibration


@dataclass(frozen=True)
class Recipe:
    """This says how to index some rows."""

    k: int
    engine: str
    seed: int
    routed: Routed | None = None


class LazyIndex:
    """This holds transformed rows, which must not change. Threads can share it."""

    def __init__(self, rows: np.ndarray, metric: Metric, recipe: Recipe) -> None:
        self._rows, self._metric, self._recipe = rows, metric, recipe
        self._lock, self._queries = threading.Lock(), 0
        self._stage = _Stage.AS_GIVEN
        self.index: Index | None = None
        if routed := recipe.routed:
            metric, projection = routed.encoder.metric, routed.encoder.projection
            cells = Cells(
                metric.encode_rows(rows)[routed.row_ids], routed.row_ids, routed.shapes, {}
            )
            shard = Shard(metric, projection, cells, routed.partition_cells.tolist())
            self.index = Index(shard, routed.survey, routed.router, routed.calibration)
            self._stage = _Stage.ARRANGED

    @property
    def recipe(self) -> Recipe:
        """Return the recipe by which the same rows would give the same answers."""
        if not (index := self.index) or not (index.router and index.calibration):
            return self._recipe
        shard, learned = index.shard, (index.survey, index.router, index.calibration)
        arranged = shard.cells.row_ids, shard.shapes, shard.partition_cells
        encoder = Encoder.of(shard.metric, shard.projection)
        return replace(self._recipe, routed=Routed(encoder, *arranged, *learned))

    def build(self, recall: float, threads: int, device: str) -> None:
        """Index the rows in full now, with a router if the recall and the engine call for one."""
        if self._rows.shape[1] <= MAX_COLUMNS or self._metric.is_sparse:
            recipe = self._recipe
            settings = recipe.k, recipe.engine, recall, recipe.seed, device, threads
            self.index = Index.build(self._rows, self._narrowed(), *settings)
            self._stage = _Stage.ARRANGED

    def search(
        self,
        queries: np.ndarray | None,
        request: Request,
        threads: int,
        device: str,
        radii: np.ndarray | None = None,
    ) -> Neighbors:
        """Search for transformed queries, or for the rows themselves, each among the others.

        `radii` has one for each query, and then the result may hold rows a rounding beyond them.
        """
        count = len(self._rows if queries is None else queries)
        with self._lock, using_threads(threads):
            self._queries += max(count, _LATER_CALL) if self._queries else count
            self._advance(threads, device)
            index, stage = self.index, self._stage
        assert index is not None
        if queries is None:  # In the cells' order, consecutive rows visit the same cells.
            row_ids = index.shard.cells.row_ids
            batch = QueryBatch(index.shard.cells.values, row_ids)
            batch = replace(batch, radii=None if radii is None else radii[row_ids])
        else:
            batch = QueryBatch(index.shard.metric.encode_queries(queries), radii=radii)
        if stage == _Stage.AS_GIVEN:
            radius = np.inf if request.radius is None else request.radius
            return _answer(index, batch, Plan(SearchParams("direct", request.k, radius)), threads)
        try:
            return _answer(index, batch, index.plan(batch, request, threads, device), threads)
        except GpuFullError:
            # The caller's own model may have filled a card that the caller never offered to lknn.
            if device == "cuda":
                raise
        return _answer(index, batch, index.plan(batch, request, threads, "cpu"), threads)

    def _advance(self, threads: int, device: str) -> None:
        """Move on to the stage that the queries call for."""
        if device == "cuda" and self._stage != _Stage.ARRANGED:
            self.build(1.0, threads, device)
        stage, rows = self._wanted_stage(), self._rows
        if self.index and stage <= self._stage:
            return
        has_tree = suits_tree(self._metric, rows.shape[1], "auto") and self._recipe.engine == "auto"
        if stage == _Stage.ARRANGED and not has_tree:
            self.build(1.0, threads, device)
            return
        # Looking for a narrower type takes longer than a query.
        is_quick = stage == _Stage.AS_GIVEN and rows.dtype.kind == "f"
        metric = self._metric if is_quick else self._narrowed()
        arrays = {"values": metric.encode_rows(rows), ROW_IDS: np.arange(len(rows))}
        projection, survey, cell_rows = no_projection(rows.shape[1]), UNSURVEYED, None
        if stage != _Stage.AS_GIVEN:
            projection = fit_projection(metric, arrays["values"], self._recipe.seed, rough=True)
        if stage == _Stage.CODED:
            survey, cell_rows = Survey(Costs(self._scan_cost(), None)), _RUN_ROWS
        elif stage == _Stage.ARRANGED:
            arrays, survey = _in_tree_order(arrays), Survey(Costs(np.inf, _TREE_QUERY))
        cells = as_given(arrays, projection.width, cell_rows)
        self.index, self._stage = Index(Shard(metric, projection, cells), survey), stage

    def _wanted_stage(self) -> _Stage:
        """Take each stage once the queries have cost, in the one before, what it costs to make.

        The costs are in nanoseconds, as the planner's are.
        """
        (count, width), queries = self._rows.shape, self._queries
        if self._metric.is_sparse:
            return _Stage.ARRANGED if queries >= _QUERIES_FOR_POSTINGS else _Stage.AS_GIVEN
        if width > MAX_COLUMNS:  # The scan's sums of bytes would overflow.
            return _Stage.AS_GIVEN
        if self._recipe.engine != "auto":
            return _Stage.ARRANGED
        if queries * count * (2 + width / 8) < 3e5 + count * (30 + width):
            return _Stage.AS_GIVEN
        arranging = 4e6 + 1e5 * width + count * (500 + 10 * width)
        pays = queries * self._scan_cost() > arranging or suits_tree(self._metric, width, "auto")
        return _Stage.ARRANGED if pays else _Stage.CODED

    def _scan_cost(self) -> float:
        count, width = self._rows.shape
        width = width // 32 + 1 if self._metric.is_packed else width
        return Planner(self._metric, width, width, count, count // _RUN_ROWS + 1).full_scan(1)

    def _narrowed(self) -> Metric:
        metric = self._metric
        if metric.is_sparse or self._rows.shape[1] > MAX_COLUMNS:
            return metric
        return make_metric(metric.name, metric.p, narrowest_for(self._rows))


def _answer(index: Index, batch: QueryBatch, plan: Plan, threads: int) -> Neighbors:
    """Search as planned, and return the neighbours in the order of the caller's queries."""
    if batch.row_ids is None:
        return index.search(batch, plan, threads).neighbors
    with using_threads(threads):
        return in_query_order(_self_join(index, batch, plan, threads), batch.row_ids)


def _self_join(index: Index, rows: QueryBatch, plan: Plan, threads: int) -> list[Neighbors]:
    """Find the neighbours of consecutive runs of an index's own rows."""
    if plan.params.engine != "kdtree":
        return [index.search(rows, plan, threads).neighbors]
    # Copying the lists takes a good part of the tree's time, so the threads share that too.
    ENGINES["kdtree"].prepare(index.shard, plan.params)
    runs = chunks(len(rows), _TREE_QUERIES)
    return map_in_threads(lambda some: index.search(rows[some], plan).neighbors, runs)


def _in_tree_order(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Arrange rows as one cell of a kd-tree, unless the engine will do that for itself."""
    values, order = arrays["values"], arrays[ROW_IDS]
    if has_own_tree_order(width := values.shape[1]):
        return arrays
    order_within_cells(values, order, np.array([0, len(order)]), leaf_rows(width))
    return {"values": values.take(order, axis=0), ROW_IDS: order}
