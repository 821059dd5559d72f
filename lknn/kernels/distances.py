"""This module computes exact distances, and the bounds by which the scan rules rows out.

A distance with a kernel of its own has a code, a branch in `distance`, and one in `reach` or in
`count_bound`. The inner product is not bounded by any ball round the query, so its bound is in
`query_tile`. Everything else about a distance is in `lknn.metrics`.
"""

import math
from typing import NamedTuple

import numpy as np

from lknn.kernels.arguments import Fixed
from lknn.kernels.jit import inlined, kernel
from lknn.kernels.pairwise import (
    gap_and_product,
    largest_gap,
    popcount,
    products,
    squared_gap,
    summed_gap,
    unequal_count,
)
from lknn.kernels.tags import NO_TAGS
from lknn.kernels.tiles import SHARED_BITS

EUCLIDEAN, MANHATTAN, CHEBYSHEV, MINKOWSKI, COSINE, TANIMOTO = range(6)
HAMMING, HAMMING_BITS, JACCARD, INNER_PRODUCT = range(6, 10)


class Rows(NamedTuple):
    """These are rows in cell order, with their metric as kernels read it."""

    values: np.ndarray
    row_ids: np.ndarray
    cell_starts: np.ndarray
    first_position: int  # of these rows in their shard, of which they may be only a part
    code: Fixed
    tile_kind: Fixed
    p: float
    tags: np.ndarray = NO_TAGS


@inlined
def distance(
    rows: Rows, row: int, queries: np.ndarray, query: int, later_row: int, later_query: int
) -> float:
    """Compute the float64 distance by which every engine ranks a row for a query.

    Meanwhile a later pair is fetched from memory.
    """
    values, p = rows.values, rows.p
    pair = values, row, queries, query, later_row, later_query
    if rows.code == EUCLIDEAN:
        return math.sqrt(squared_gap(*pair))
    if rows.code == MANHATTAN:
        return summed_gap(*pair)
    if rows.code == COSINE:
        xy, xx, yy = products(*pair)
        return cosine(xy, xx, yy)
    if rows.code == INNER_PRODUCT:
        return 0.0 - products(*pair)[0]
    if rows.code == TANIMOTO:
        gap, xy = gap_and_product(*pair)
        return gap / (gap + xy) if gap > 0 else 0.0
    if rows.code == HAMMING:
        return unequal_count(*pair)
    width = values.shape[1]
    if rows.tile_kind == SHARED_BITS:
        differing = either = 0
        for word in range(width):
            x, y = np.int64(values[row, word]), np.int64(queries[query, word])
            foreign = np.int64(queries[query, width + word]) if queries.shape[1] > width else 0
            differing += popcount((x ^ y) | foreign)
            either += popcount(x | y)
        return differing / max(either, 1) if rows.code == JACCARD else float(differing)
    largest = largest_gap(*pair)
    if rows.code == CHEBYSHEV or largest == 0:
        return largest
    # Dividing by a power of two is exact, so ties stay ties; only a huge p needs the gap itself.
    unit = 2.0 ** math.ceil(math.log2(largest)) if p <= 512 else largest
    total = 0.0
    for column in range(width):
        total += (abs(np.float64(values[row, column]) - queries[query, column]) / unit) ** p
    return unit * total ** (1 / p)


@inlined
def cosine(xy: float, xx: float, yy: float) -> float:
    """Give the cosine distance from a row's and a query's products. A zero vector's is 1."""
    if xx == 0 or yy == 0:
        return 1.0
    # In this order nothing overflows, and equal vectors give exactly 0.
    return min(max(1 - xy / xx * (math.sqrt(xx) / math.sqrt(yy)), 0.0), 2.0)


@inlined
def reach(code: int, cutoff: float, size: float) -> float:
    """Bound how far a row within `cutoff` lies from the query, as vectors in the tile's norm.

    `size` is the query's entry in `Metric.sizes`. The small terms cover rounding and underflow in
    `distance`.
    """
    if code == COSINE:
        return math.sqrt(2 * cutoff + 1e-10)
    if code == TANIMOTO:
        # This follows from x.y <= |y| (|y| + |x - y|).
        t = cutoff + 1e-10
        if t >= 1:
            return math.inf
        return (size + 1e-158) * (t + math.sqrt(t * (4 - 3 * t))) / (2 - 2 * t) + 1e-158
    return cutoff + 1e-158


@inlined
def count_bound(code: int, cutoff: float, size: float) -> tuple[float, float, float]:
    """Return (a, b, c) such that a row within `cutoff` has a * count + b * row_size <= c.

    `count` is the number of bits or words that it shares with the query, whose size is `size`.
    """
    if code == JACCARD:
        t = min(cutoff, 1.0) + 1e-6
        return t - 2, 1 - t, (t - 1) * size + 0.05
    if code == HAMMING_BITS:
        return -2.0, 1.0, cutoff - size + 0.5
    return -1.0, 0.0, cutoff - size + 0.5


@kernel
def measure_lengths(rows: np.ndarray, lengths: np.ndarray) -> None:
    """Write each row's Euclidean length to `lengths`."""
    for row in range(len(rows)):
        lengths[row] = math.sqrt(products(rows, row, rows, row, row, row)[0])


@kernel
def measure_products(
    rows: np.ndarray, which: np.ndarray, other: np.ndarray, out: np.ndarray
) -> None:
    """Write to `out` the product of each of `rows[which]` with the one row of `other`."""
    for at in range(len(which)):
        out[at] = products(rows, which[at], other, 0, which[at], 0)[0]
