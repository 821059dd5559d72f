"""These kernels give every pair of a row and a query its true distance, and prepare nothing."""

import numpy as np

from lknn.kernels.distances import Rows, distance
from lknn.kernels.jit import kernel
from lknn.kernels.sparse_distances import Measured, sparse_distance
from lknn.kernels.topk import TopK, push

_AHEAD = 8  # rows, which are fetched from memory meanwhile


@kernel
def compare_all(rows: Rows, queries: np.ndarray, best: TopK) -> None:
    for row in range(len(rows.values)):
        for query in range(len(queries)):
            later = min(row + _AHEAD, len(rows.values) - 1)
            found = distance(rows, row, queries, query, later, query)
            push(best, query, found, rows.row_ids[row], row)


@kernel
def compare_all_sparse(rows: Measured, queries: Measured, sums: np.ndarray, best: TopK) -> None:
    for row in range(len(rows.sizes)):
        for query in range(len(queries.sizes)):
            found = sparse_distance(rows, row, queries, query, sums)[0]
            push(best, query, found, rows.row_ids[row], row)
