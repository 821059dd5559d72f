"""These kernels compare every row with every query, and need nothing to have been prepared."""

import numpy as np

from lknn.kernels.distances import Rows, distance
from lknn.kernels.jit import kernel
from lknn.kernels.sparse_distances import (
    Measured,
    overlap,
    overlap_bound,
    rounding_slack,
    running_sums,
    scales_of,
    sparse_distance,
)
from lknn.kernels.topk import TopK, push

_AHEAD = 8  # rows, which are fetched from memory meanwhile
_SLOTS = 4096


@kernel
def compare_all(rows: Rows, queries: np.ndarray, best: TopK) -> None:
    """Push every row to `best`, at its true distance from each query."""
    for row in range(len(rows.values)):
        for query in range(len(queries)):
            later = min(row + _AHEAD, len(rows.values) - 1)
            found = distance(rows, row, queries, query, later, query)
            push(best, query, found, rows.row_ids[row], row)


def compare_all_sparse(rows: Measured, queries: Measured, best: TopK) -> None:
    """Do the same for sparse rows, but pass over those that plainly share too little."""
    longest, largest = int(np.diff(rows.starts).max()), np.empty(_SLOTS)
    _compare_sparse(rows, scales_of(rows), longest, queries, largest, running_sums(), best)


@kernel
def _compare_sparse(
    rows: Measured,
    scales: np.ndarray,
    longest: int,
    queries: Measured,
    largest: np.ndarray,
    sums: np.ndarray,
    best: TopK,
) -> None:
    """`largest` is a hash table, with the query's largest magnitude among each slot's columns."""
    for query in range(len(queries.sizes)):
        largest[:] = 0
        for own in range(queries.starts[query], queries.starts[query + 1]):
            slot = queries.columns[own] & (_SLOTS - 1)
            largest[slot] = max(largest[slot], abs(np.float64(queries.values[own])))
        size, slack = queries.sizes[query], rounding_slack(queries, query, longest)
        slope, floor = overlap_bound(rows.code, best.distances[query, 0], size, slack)
        for row in range(len(rows.sizes)):
            most = 0.0
            for at in range(rows.starts[row], rows.starts[row + 1]):
                y = largest[np.uint64(rows.columns[np.uint64(at)] & (_SLOTS - 1))]
                most += overlap(rows.code, abs(np.float64(rows.values[np.uint64(at)])), y)
            if most >= slope * scales[row] + floor:
                found = sparse_distance(rows, row, queries, query, sums)[0]
                if push(best, query, found, rows.row_ids[row], row):
                    slope, floor = overlap_bound(rows.code, best.distances[query, 0], size, slack)
