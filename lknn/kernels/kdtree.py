"""This module holds a kd-tree as flat arrays, and searches it exactly.

The tree's shape follows from the row order alone: a node halves its partitions, then its cells,
then its rows. Boxes are measured from the rows, so the search is right for any order, and quick for
the one that `ordering.py` gives.
"""

import math
from typing import NamedTuple

import numpy as np

from lknn.kernels.distances import EUCLIDEAN, MANHATTAN, Rows, distance
from lknn.kernels.jit import inlined, kernel
from lknn.kernels.pairwise import squared_gap
from lknn.kernels.tags import is_eligible
from lknn.kernels.topk import CELLS_TRIED, ROWS_COMPARED, TopK, push

START, STOP, CHILD, AXIS = range(4)
LOW, HIGH = range(2)
MAX_DEPTH = 192
_SORTING_NODES = 1 << 14
_SAFETY = 1 + 1e-9  # a box's bound and a row's distance round differently


class Tree(NamedTuple):
    """A tree has its nodes in breadth-first order.

    A node covers rows START to STOP. Its children are CHILD and CHILD + 1; a leaf has CHILD 0.
    """

    nodes: np.ndarray  # (nodes, 4) int32
    edges: np.ndarray  # along AXIS, where the first child ends and the second begins
    boxes: np.ndarray  # (nodes, 2, width)
    copies: np.ndarray  # where all of a node's rows are equal, their lowest row id; else -1


def leaf_rows(width: int) -> int:
    """Choose the leaf size. Wide boxes prune less and cost more, so wide rows get larger leaves."""
    return 16 if width <= 32 else 64


def make_tree(rows: Rows, partition_cells: np.ndarray) -> Tree:
    """Build the tree. `partition_cells` has each partition's first cell, then the cell count."""
    count, width = rows.values.shape
    leaf = leaf_rows(width)
    most = 2 * (len(rows.cell_starts) + count // (leaf // 2))
    nodes = np.zeros((most, 4), np.int32)
    spans = np.zeros((most, 4), np.int32)
    _lay_out(partition_cells, rows.cell_starts, leaf, nodes, spans)
    used = np.count_nonzero(nodes[:, STOP])
    boxes = np.empty((used, 2, width), np.promote_types(rows.values.dtype, np.float32))
    tree = Tree(nodes[:used].copy(), np.zeros((used, 2)), boxes, np.empty(used, np.int64))
    _measure(rows, tree)
    return tree


def search_tree(rows: Rows, tree: Tree, queries: np.ndarray, best: TopK, work: np.ndarray) -> None:
    """Push to `best` every row that can be among a query's nearest, and add to `work`."""
    homes = np.empty(len(queries), np.uint16)
    _find_homes(tree, queries, homes)
    # Neighbouring queries read the same nodes, so taking them together keeps those in cache.
    order = np.argsort(homes, kind="stable")
    stack, gaps = np.empty(MAX_DEPTH, np.int64), np.empty(MAX_DEPTH)
    _search(rows, tree, queries, order, best, stack, gaps, work)


@kernel
def _lay_out(
    partition_cells: np.ndarray,
    cell_starts: np.ndarray,
    leaf: int,
    nodes: np.ndarray,
    spans: np.ndarray,
) -> None:
    """Fill in each node's rows and children.

    `spans` is scratch space for each node's range of partitions, then its range of cells.
    """
    nodes[0, STOP] = cell_starts[-1]
    spans[0, 1], spans[0, 3] = len(partition_cells) - 1, len(cell_starts) - 1
    node, used = 0, 1
    while node < used:
        start, stop = nodes[node, START], nodes[node, STOP]
        if stop - start > leaf:
            for side in range(2):
                for part in range(4):
                    spans[used + side, part] = spans[node, part]
            middle = (start + stop) // 2
            if spans[node, 3] - spans[node, 2] > 1:
                cell = (spans[node, 2] + spans[node, 3]) // 2
                if spans[node, 1] - spans[node, 0] > 1:
                    partition = (spans[node, 0] + spans[node, 1]) // 2
                    spans[used, 1] = spans[used + 1, 0] = partition
                    cell = partition_cells[partition]
                spans[used, 3] = spans[used + 1, 2] = cell
                middle = cell_starts[cell]
            nodes[node, CHILD] = used
            nodes[used, START], nodes[used, STOP] = start, middle
            nodes[used + 1, START], nodes[used + 1, STOP] = middle, stop
            used += 2
        node += 1


@kernel
def _measure(rows: Rows, tree: Tree) -> None:
    """Fill in the boxes, axes, edges and copies, from the leaves up.

    A node's axis is the one along which its children lie most clearly apart.
    """
    width, boxes = rows.values.shape[1], tree.boxes
    for node in range(len(tree.nodes) - 1, -1, -1):
        child = tree.nodes[node, CHILD]
        if child:
            clearest = -math.inf
            for axis in range(width):
                low = min(boxes[child, LOW, axis], boxes[child + 1, LOW, axis])
                high = max(boxes[child, HIGH, axis], boxes[child + 1, HIGH, axis])
                boxes[node, LOW, axis], boxes[node, HIGH, axis] = low, high
                end, begin = np.float64(boxes[child, HIGH, axis]), boxes[child + 1, LOW, axis]
                parting = (begin - end) / (np.float64(high) - low) if high > low else -2.0
                if parting > clearest:
                    clearest, tree.nodes[node, AXIS] = parting, axis
                    tree.edges[node, 0], tree.edges[node, 1] = end, begin
            lowest = min(tree.copies[child], tree.copies[child + 1])
        else:
            boxes[node, LOW, :], boxes[node, HIGH, :] = np.inf, -np.inf
            lowest = rows.row_ids[tree.nodes[node, START]]
            for row in range(tree.nodes[node, START], tree.nodes[node, STOP]):
                lowest = min(lowest, rows.row_ids[row])
                for axis in range(width):
                    boxes[node, LOW, axis] = min(boxes[node, LOW, axis], rows.values[row, axis])
                    boxes[node, HIGH, axis] = max(boxes[node, HIGH, axis], rows.values[row, axis])
        for axis in range(width):
            if boxes[node, LOW, axis] != boxes[node, HIGH, axis]:
                lowest = -1
        tree.copies[node] = lowest
        if lowest >= 0 and child:
            # Among copies only the row ids differ, so the search is steered to the lowest.
            towards = -np.inf if tree.copies[child + 1] == lowest else np.inf
            tree.edges[node, 0], tree.edges[node, 1] = towards, towards


@kernel
def _find_homes(tree: Tree, queries: np.ndarray, homes: np.ndarray) -> None:
    """Write to `homes` the node near the top of the tree into which each query falls."""
    for query in range(len(queries)):
        node = 0
        while 0 < tree.nodes[node, CHILD] < _SORTING_NODES:
            value = queries[query, tree.nodes[node, AXIS]]
            node = tree.nodes[node, CHILD] + (2 * value > tree.edges[node, 0] + tree.edges[node, 1])
        homes[query] = node


@inlined
def _box_is_beyond(
    rows: Rows, tree: Tree, node: int, queries: np.ndarray, query: int, limit: float
) -> bool:
    """Say whether a lower bound on the distance to the node's box exceeds `limit`."""
    summed = squared = largest = 0.0
    for axis in range(queries.shape[1]):
        value = np.float64(queries[query, axis])
        gap = max(tree.boxes[node, LOW, axis] - value, value - tree.boxes[node, HIGH, axis], 0.0)
        summed, squared, largest = summed + gap, squared + gap * gap, max(largest, gap)
    if rows.code == MANHATTAN:
        return summed > limit
    if rows.p <= 2:  # then the Euclidean gap is no larger than the true one
        return squared > limit * limit
    return largest > limit


@kernel
def _search(
    rows: Rows,
    tree: Tree,
    queries: np.ndarray,
    order: np.ndarray,
    best: TopK,
    stack: np.ndarray,
    gaps: np.ndarray,
    work: np.ndarray,
) -> None:
    """Search depth first, nearer child first, taking the queries in `order`.

    `stack` holds the farther children, and `gaps` a lower bound on the distance to each.
    """
    compared = tried = 0
    for turn in range(len(order)):
        query = np.uint64(order[turn])
        stack[0], gaps[0], depth = 0, 0.0, 1
        limit = best.distances[query, 0] * _SAFETY + 1e-150
        while depth:
            depth -= 1
            if gaps[depth] > limit:
                continue
            node = np.uint64(stack[depth])
            tried += 1
            if _box_is_beyond(rows, tree, node, queries, query, limit):
                continue
            # Without this, a tie with a million copies of one row would visit them all.
            if tree.copies[node] > best.row_ids[query, 0]:
                first = tree.nodes[node, START]
                true = distance(rows, first, queries, query, first, query)
                if true >= best.distances[query, 0]:
                    continue
            while tree.nodes[node, CHILD]:
                value = np.float64(queries[query, np.uint32(tree.nodes[node, AXIS])])
                past_first, before_second = value - tree.edges[node, 0], tree.edges[node, 1] - value
                second = past_first > before_second
                stack[depth] = tree.nodes[node, CHILD] + 1 - second
                gap = max(past_first, before_second)
                gaps[depth] = gap if gap < np.inf else 0.0
                node = np.uint64(tree.nodes[node, CHILD] + second)
                depth += 1
            start, stop = np.uint64(tree.nodes[node, START]), np.uint64(tree.nodes[node, STOP])
            compared += int(np.int64(stop - start))
            for position in range(start, stop):
                if not is_eligible(rows.tags, position, best.tags, query):
                    continue
                if rows.code == EUCLIDEAN:
                    squared = squared_gap(rows.values, position, queries, query, position, query)
                    if squared > limit * limit:
                        continue
                    true = math.sqrt(squared)
                else:
                    true = distance(rows, position, queries, query, position, query)
                if push(best, query, true, rows.row_ids[position], np.int64(position)):
                    limit = best.distances[query, 0] * _SAFETY + 1e-150
    work[ROWS_COMPARED] += compared
    work[CELLS_TRIED] += tried
