"""The kd-tree engine is exact, and skips the boxes that lie beyond a query's k-th neighbour."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lknn.errors import InputError
from lknn.index.cells import has_own_tree_order
from lknn.index.engines.base import LARGEST_BATCH_BYTES, Engine, Routing, ShardSearch, query_bytes
from lknn.index.queries import SearchParams
from lknn.kernels.distances import Rows
from lknn.kernels.kdtree import Tree, leaf_rows, make_tree, search_tree
from lknn.kernels.neighbors import Neighbors
from lknn.kernels.ordering import order_within_cells
from lknn.kernels.topk import TopK
from lknn.metrics import Metric
from lknn.preprocessing.projection import Projection

if TYPE_CHECKING:
    from lknn.index.shard import Shard


class _OrderedTree(NamedTuple):
    """This is a kd-tree with the rows in the order that it expects."""

    rows: Rows
    tree: Tree
    positions: np.ndarray | None  # of those rows among the shard's, if they are a copy


class KdTree(Engine):
    """This engine searches one kd-tree for each shard, and suits rows with few columns."""

    def require_suits(self, metric: Metric) -> None:
        if not metric.has_tree:
            raise InputError(
                f"The kd-tree cannot bound the {metric.name} distance. "
                "Use the engine scan, learned or auto."
            )

    def row_bytes(self, metric: Metric, projection: Projection) -> float:
        width = projection.row_width
        return (8 * width + 16) * (metric.has_tree and has_own_tree_order(width))

    def prepare(self, shard: "Shard", params: SearchParams) -> _OrderedTree:
        return shard.prepared(_prepare)

    def queries_at_once(self, shard: "Shard", params: SearchParams) -> int:
        return max(LARGEST_BATCH_BYTES // query_bytes(shard, params), 1)

    def search(self, search: ShardSearch, best: TopK, work: np.ndarray) -> None:
        rows, tree, _ = search.prepared
        queries = search.shard.metric.as_compared(search.batch.values, rows)
        search_tree(rows, tree, queries, best, work)

    def located(self, search: ShardSearch, found: Neighbors) -> Neighbors:
        order = search.prepared.positions
        return found if order is None else found._replace(positions=order[found.positions])

    def is_full(self, params: SearchParams) -> bool:
        return False

    def has_second_round(self, params: SearchParams, has_tags: bool) -> bool:
        return params.k is not None

    def choose_shards(self, routing: Routing) -> Iterator[np.ndarray]:
        """Send a query to its nearest shard, and then to the others that could hold nearer rows."""
        batch, params, cutoffs = routing.batch, routing.params, routing.cutoffs
        columns = np.ascontiguousarray(batch.values.T, np.float64)

        def gaps(boxes: np.ndarray) -> np.ndarray:
            """Return each query's gap to the nearest box, along the column where it is widest.

            No Minkowski distance to a row in the box can be under that.
            """
            nearest = np.full(len(batch), np.inf)
            for low, high in boxes[..., None]:
                gap = np.maximum(low - columns, columns - high).max(axis=0)
                np.minimum(nearest, gap, out=nearest)
            return nearest

        homes, least = np.full(len(batch), -1), np.full(len(batch), np.inf)
        every = [routing.boxes(shard) for shard in range(len(routing.cell_edges) - 1)]
        for shard, boxes in enumerate(every if params.k else ()):
            homes[(own := gaps(boxes)) < least] = shard
            np.minimum(least, own, out=least)
        radius = routing.index.encoder.metric.kernel_radius(params.radius)
        limit = radius if cutoffs is None else cutoffs
        for shard, boxes in enumerate(every):
            if params.k and cutoffs is None:
                yield homes == shard
            else:
                # The small terms cover rounding and underflow in a distance.
                yield (gaps(boxes) <= limit * (1 + 1e-9) + 1e-150) & (homes != shard)


def _prepare(shard: "Shard") -> _OrderedTree:
    rows, (count, width) = shard.rows, shard.rows.values.shape
    if not has_own_tree_order(width):
        return _OrderedTree(rows, make_tree(rows, shard.partition_cells - shard.span.start), None)
    order, whole = np.arange(count), np.array([0, count])
    order_within_cells(rows.values, order, whole, leaf_rows(width))
    rows = rows._replace(values=rows.values[order], row_ids=rows.row_ids[order], cell_starts=whole)
    rows = rows._replace(tags=rows.tags[order]) if len(rows.tags) else rows
    return _OrderedTree(rows, make_tree(rows, np.array([0, 1])), order)
