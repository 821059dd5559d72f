"""A partition's rows are arranged in cells, and each cell's rows in a kd-tree's leaves.

A cell is what FAISS calls an inverted list. One order of the rows serves every engine.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lknn.index.encoder import Encoder
from lknn.index.ranges import HOSTS, ROW_IDS
from lknn.kernels.kdtree import leaf_rows
from lknn.kernels.ordering import (
    cell_moments,
    cluster,
    order_within_cells,
    permute_rows,
    split_into_cells,
)
from lknn.learned.linear import CellShapes
from lknn.metrics import Metric
from lknn.threads import chunks, map_in_threads

_PLAIN_COLUMNS = 3  # up to here refined cells would gain a router little
TREE_COLUMNS = 12  # past here the kd-tree never beats the scan
_AXIS_COLUMNS = 6
_REFINED_ROWS = 8  # smaller cells are too few rows for a centroid to move


@dataclass(frozen=True)
class Cells:
    """This holds rows in cell order. Cell c is `values[starts[c]:starts[c + 1]]`."""

    values: np.ndarray
    row_ids: np.ndarray
    shapes: CellShapes
    payload: dict[str, np.ndarray]  # further columns of the rows, such as `targets` and `ids`

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray], shapes: CellShapes) -> "Cells":
        """Make cells from the rows' arrays, under their stored names."""
        payload = {name: arrays[name] for name in arrays if name not in ("values", ROW_IDS)}
        return cls(arrays["values"], arrays[ROW_IDS], shapes, payload)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return np.r_[0, np.cumsum(self.shapes.sizes)]

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """Return every array that has an entry for each row, under its stored name."""
        return {"values": self.values, ROW_IDS: self.row_ids, **self.payload}

    @classmethod
    def joined(cls, parts: Sequence["Cells"]) -> "Cells":
        """Join the cells of several partitions end to end."""
        if len(parts) == 1:
            return parts[0]
        arrays = {n: np.concatenate([part.arrays[n] for part in parts]) for n in parts[0].arrays}
        return cls.of(arrays, CellShapes.joined([part.shapes for part in parts]))


def default_cell_rows(rows: int, projected_width: int) -> int:
    """Choose how many rows a cell should hold.

    Routing costs grow with the number of cells, and scanning with their size. A narrow row is
    scanned so quickly that a visit's fixed cost calls for a larger cell.
    """
    balanced = 4 * np.sqrt(rows / np.clip(projected_width, 16, 128))
    return int(max(1, min(np.clip(balanced, 128, 4096), rows // 16)))


def suits_tree(metric: Metric, width: int, engine: str) -> bool:
    """Say whether the kd-tree is the likely exact engine, so that cuts should follow the axes."""
    few = engine != "learned" and width <= _AXIS_COLUMNS
    return metric.has_tree and (few or engine == "kdtree")


def may_use_tree(metric: Metric, width: int) -> bool:
    """Say whether the kd-tree has any chance of being the quicker exact engine."""
    return metric.has_tree and width <= TREE_COLUMNS


def has_own_tree_order(width: int) -> bool:
    """Say whether the kd-tree keeps a copy of the rows in an order of its own.

    The boxes of cells that k-means has refined overlap, which slows the tree. Rows this narrow are
    cheap to copy.
    """
    return _PLAIN_COLUMNS < width <= TREE_COLUMNS


def make_cells(
    arrays: Mapping[str, np.ndarray],
    encoder: Encoder,
    cell_rows: int,
    engine: str,
    seed: int,
    in_place: bool = False,
) -> Cells:
    """Arrange one partition's rows in cells. `arrays` holds them under their stored names.

    Rows that have `HOSTS` get a cell for each host.
    With `in_place`, the values are reordered where they are, which saves a copy of them.
    """
    values, metric = arrays["values"], encoder.metric
    if metric.is_sparse:
        return as_given(arrays, encoder.projection.width)
    points, width, refines = encoder.project(values), values.shape[1], cell_rows >= _REFINED_ROWS
    # Where the kd-tree will be used, the cells stay its own subtrees and are not refined.
    for_tree = suits_tree(metric, width, engine) and (width <= _PLAIN_COLUMNS or engine == "kdtree")
    plain_tree = for_tree or (metric.has_tree and not refines)
    count = -(-len(values) // cell_rows)
    if HOSTS in arrays:
        order = np.argsort(arrays[HOSTS], kind="stable")
        starts = np.r_[np.unique(arrays[HOSTS][order], return_index=True)[1], len(order)]
    elif refines and not plain_tree:
        order, starts = cluster(points, count, np.random.default_rng(seed))
    else:
        order, starts = split_into_cells(values if plain_tree else points, count)
    # The kd-tree can be asked to search any order, but on wide rows no order makes it quick.
    if may_use_tree(metric, width) or (metric.has_tree and engine == "kdtree"):
        order_within_cells(values, order, starts, leaf_rows(width))
    centroids, spreads = cell_moments(points, order, starts)
    del points
    ordered = {name: array[order] for name, array in arrays.items() if name != "values"}
    ordered["values"] = permute_rows(values, order) if in_place else _taken(values, order)
    return Cells.of(ordered, CellShapes(centroids, np.diff(starts), spreads))


def as_given(arrays: Mapping[str, np.ndarray], width: int, cell_rows: int | None = None) -> Cells:
    """Leave rows in their order, as one cell or in runs. The cells' shapes then say nothing."""
    count = len(arrays["values"])
    sizes = np.diff(np.r_[0 : count : cell_rows or count, count])
    centroids = np.zeros((len(sizes), width), np.float32)
    return Cells.of(arrays, CellShapes(centroids, sizes, np.ones(len(sizes))))


def _taken(array: np.ndarray, order: np.ndarray) -> np.ndarray:
    out = np.empty(array.shape, array.dtype)
    # NumPy writes straight to `out` only if it need not check the positions.
    map_in_threads(
        lambda some: array.take(order[some], 0, out[some], "clip"), chunks(len(out), 1 << 15)
    )
    return out
