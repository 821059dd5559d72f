"""Arranging a partition's rows into cells and leaves. One order serves every engine."""

from dataclasses import dataclass

import numpy as np

from lknn.core.kdtree import leaf_rows
from lknn.core.metrics import Metric
from lknn.core.ordering import cell_centroids, order_within_cells, refine_cells, split_into_cells
from lknn.core.sketch import Sketch

_PLAIN_TREE_COLUMNS = 3  # up to here refined cells would gain a router little
TREE_COLUMNS = 12  # past here the kd-tree never beats the scan
_AXIS_COLUMNS = 6
_REFINED_CELL_ROWS = 8  # smaller cells are too few rows for a centroid to move


@dataclass(frozen=True)
class Cells:
    """Rows in cell order. Cell c is `values[starts[c]:starts[c + 1]]`."""

    values: np.ndarray
    numbers: np.ndarray
    starts: np.ndarray
    centroids: np.ndarray  # in the sketch


def default_cell_rows(rows: int, sketch_width: int) -> int:
    """Routing costs grow with the number of cells, and scanning with their size.

    A narrow row is scanned so quickly that a visit's fixed cost wants a larger cell.
    """
    balanced = 4 * np.sqrt(rows / np.clip(sketch_width, 16, 128))
    return int(max(1, min(np.clip(balanced, 128, 4096), rows // 16)))


def keeps_plain_tree(metric: Metric, width: int, engine: str) -> bool:
    """Whether cells stay the kd-tree's own subtrees, unrefined."""
    return suits_tree(metric, width, engine) and (
        width <= _PLAIN_TREE_COLUMNS or engine == "kdtree"
    )


def suits_tree(metric: Metric, width: int, engine: str) -> bool:
    """Whether the kd-tree is the likely exact engine. Partitions are then cut along the columns."""
    few = engine != "learned" and width <= _AXIS_COLUMNS
    return metric.has_tree and (few or engine == "kdtree")


def has_own_tree_order(width: int) -> bool:
    """Refined cells' boxes overlap. Rows this narrow are cheap to copy in the tree's own order."""
    return _PLAIN_TREE_COLUMNS < width <= TREE_COLUMNS


def arrange(
    values: np.ndarray,
    numbers: np.ndarray,
    metric: Metric,
    sketch: Sketch,
    cell_rows: int,
    plain_tree: bool,
    rng: np.random.Generator,
) -> tuple[Cells, np.ndarray]:
    """The cells, and for each of their rows its position in `values`."""
    points = sketch.points(metric, values)
    plain_tree = plain_tree or (metric.has_tree and cell_rows < _REFINED_CELL_ROWS)
    order, starts = split_into_cells(values if plain_tree else points, -(-len(values) // cell_rows))
    if not plain_tree and cell_rows >= _REFINED_CELL_ROWS:
        order, starts = refine_cells(points, order, starts, rng)
    if metric.has_tree:
        order_within_cells(values, order, starts, leaf_rows(values.shape[1]))
    return Cells(
        values[order], numbers[order], starts, cell_centroids(points, order, starts)
    ), order
