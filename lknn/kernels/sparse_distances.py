"""This module computes exact distances between sparse rows.

Terms are added in the order that `pairwise` adds them, in which a zero changes no sum. So a pair
has the same distance, to the last bit, whether its rows are kept sparse or dense.
"""

import math
from typing import NamedTuple

import numpy as np

from lknn.kernels.arguments import Fixed
from lknn.kernels.distances import COSINE, EUCLIDEAN, INNER_PRODUCT, JACCARD, MANHATTAN, cosine
from lknn.kernels.jit import inlined, kernel, plain
from lknn.kernels.sparse_rows import SparseRows
from lknn.kernels.tags import NO_TAGS

SPARSE_CODES = EUCLIDEAN, MANHATTAN, COSINE, INNER_PRODUCT, JACCARD
# `pairwise` deals the columns to 16 running sums, up to the last multiple of 8. The others are the
# tail, whose terms it adds one by one to the total of those sums.
_SUMS, _TAIL = 16, 8
_ROUNDING = 2.3e-16  # of a sum, for each of its terms
_UNEVEN = 4  # times as many values
_NO_COLUMN = 1 << 40


class Measured(NamedTuple):
    """These are sparse rows or queries as kernels read them. A size is a row's own `overlap`."""

    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    sizes: np.ndarray
    tail_start: int  # the first column of the tail
    code: Fixed
    row_ids: np.ndarray
    tags: np.ndarray


def measure(
    rows: SparseRows, code: int, row_ids: np.ndarray | None = None, tags: np.ndarray = NO_TAGS
) -> Measured:
    arrays = rows.starts, rows.columns, rows.values, np.empty(len(rows))
    named = plain(np.zeros(0) if row_ids is None else row_ids, np.int64), plain(tags)
    measured = Measured(*arrays, rows.width & -_TAIL, code, *named)
    _measure(measured, running_sums())
    return measured


def running_sums() -> np.ndarray:
    """Make the scratch space of `sparse_distance`, which leaves it zeroed."""
    return np.zeros(_SUMS + _TAIL)


@inlined
def overlap(code: int, x: float, y: float) -> float:
    """Give what one column brings two rows together by. It is zero unless both have a value."""
    if code == JACCARD:
        return 1.0 if (x != 0) & (y != 0) else 0.0
    if code == MANHATTAN:
        return min(abs(x), abs(y)) if (x > 0) == (y > 0) else 0.0
    return x * y


@inlined
def add_term(rows: Measured, sums: np.ndarray, column: int, term: float) -> None:
    # The tail never fills its last place, which so can take any columns past the width.
    place = min(column - rows.tail_start, _TAIL - 1)
    sums[np.uint64(column & (_SUMS - 1) if place < 0 else _SUMS + place)] += term


@inlined
def _total(sums: np.ndarray) -> float:
    for lane in range(4):
        sums[lane] = (sums[lane] + sums[lane + 8]) + (sums[lane + 4] + sums[lane + 12])
    total = (sums[0] + sums[2]) + (sums[1] + sums[3])
    for lane in range(_SUMS, _SUMS + _TAIL):
        total += sums[lane]
    for lane in range(_SUMS + _TAIL):
        sums[lane] = 0
    return total


@kernel
def _measure(rows: Measured, sums: np.ndarray) -> None:
    for row in range(len(rows.sizes)):
        for at in range(rows.starts[row], rows.starts[row + 1]):
            x = np.float64(rows.values[np.uint64(at)])
            add_term(rows, sums, rows.columns[np.uint64(at)], overlap(rows.code, x, x))
        rows.sizes[row] = _total(sums)


@inlined
def _term(code: int, x: float, y: float) -> float:
    if code == EUCLIDEAN:
        return (x - y) * (x - y)
    return abs(x - y) if code == MANHATTAN else overlap(code, x, y)


@inlined
def finished(rows: Measured, row: int, queries: Measured, query: int, sums: np.ndarray) -> float:
    """Turn the running sums of a pair's terms into its distance, and zero them."""
    total, size, other = _total(sums), rows.sizes[row], queries.sizes[query]
    if rows.code == EUCLIDEAN:
        return math.sqrt(total)
    if rows.code == COSINE:
        return cosine(total, size, other)
    if rows.code == JACCARD:
        return (size + other - 2 * total) / max(size + other - total, 1.0)
    return 0.0 - total if rows.code == INNER_PRODUCT else total


@inlined
def sparse_distance(
    rows: Measured, row: int, queries: Measured, query: int, sums: np.ndarray
) -> tuple[float, bool]:
    """Compute a pair's float64 distance, and say whether the two have a value in one column."""
    length = rows.starts[row + 1] - rows.starts[row]
    other = queries.starts[query + 1] - queries.starts[query]
    if length > _UNEVEN * other:
        shares = _merge_uneven(rows, row, queries, query, sums)
    elif other > _UNEVEN * length:
        shares = _merge_uneven(queries, query, rows, row, sums)
    else:
        shares = _merge_even(rows, row, queries, query, sums)
    return finished(rows, row, queries, query, sums), shares


@inlined
def _merge_even(rows: Measured, row: int, queries: Measured, query: int, sums: np.ndarray) -> bool:
    """Add the term of each column that either has, in order. Say whether they share one."""
    at, end = np.uint64(rows.starts[row]), np.uint64(rows.starts[row + 1])
    own, stop = np.uint64(queries.starts[query]), np.uint64(queries.starts[query + 1])
    shares = False
    while (at < end) | (own < stop):
        left = np.int64(rows.columns[at]) if at < end else _NO_COLUMN
        right = np.int64(queries.columns[own]) if own < stop else _NO_COLUMN
        # Products stand in for choices here, since a branch on the order would be mispredicted.
        x = (np.float64(rows.values[at]) if at < end else 0.0) * np.float64(left <= right)
        y = (np.float64(queries.values[own]) if own < stop else 0.0) * np.float64(right <= left)
        add_term(rows, sums, min(left, right), _term(rows.code, x, y))
        shares |= left == right
        at += np.uint64(left <= right)
        own += np.uint64(right <= left)
    return shares


@inlined
def _merge_uneven(long: Measured, row: int, short: Measured, other: int, sums: np.ndarray) -> bool:
    """Do the same for a row that has runs of values between each two of the other's."""
    at, end, shares = np.uint64(long.starts[row]), np.uint64(long.starts[row + 1]), False
    stop = short.starts[other + 1]
    for own in range(short.starts[other], stop + 1):
        column = np.int64(short.columns[own]) if own < stop else _NO_COLUMN
        while at < end and long.columns[at] < column:
            if long.code == EUCLIDEAN or long.code == MANHATTAN:
                x = np.float64(long.values[at])
                add_term(long, sums, long.columns[at], _term(long.code, x, 0.0))
            at += np.uint64(1)
        if own < stop:
            is_shared = bool(at < end and long.columns[at] == column)
            x = np.float64(long.values[at] if is_shared else 0.0)
            add_term(long, sums, column, _term(long.code, x, np.float64(short.values[own])))
            shares |= is_shared
            at += np.uint64(is_shared)
    return shares


def scales_of(rows: Measured) -> np.ndarray:
    """Give the rows' sizes as `overlap_bound` takes them."""
    return np.sqrt(rows.sizes) if rows.code in (COSINE, INNER_PRODUCT) else rows.sizes


@inlined
def rounding_slack(queries: Measured, query: int, longest: int) -> float:
    """Give a share of the sizes that covers all rounding, beside a row of `longest` values."""
    return _ROUNDING * (queries.starts[query + 1] - queries.starts[query] + longest + 32)


@inlined
def overlap_bound(code: int, cutoff: float, size: float, slack: float) -> tuple[float, float]:
    """Return (a, b) such that a row within `cutoff` has overlap >= a * its scale + b.

    `size` is the query's, and `slack` comes from `rounding_slack`. The tiny terms allow for squares
    that underflow.
    """
    if cutoff == math.inf or (code == COSINE and size < 1e-290):
        return 0.0, -math.inf
    if code == COSINE:
        return (1 - cutoff - slack) * math.sqrt(size), -1e-150 * math.sqrt(size)
    if code == INNER_PRODUCT:
        return -(slack * math.sqrt(size) + 1e-150), -cutoff - 1e-150 * (math.sqrt(size) + 1e-150)
    if code == JACCARD:
        share = (1 - min(cutoff, 1.0)) / (2 - min(cutoff, 1.0)) - slack
        return share, share * size
    gap = cutoff * cutoff if code == EUCLIDEAN else cutoff
    return (1 - slack) / 2, (size * (1 - slack) - gap * (1 + slack)) / 2 - 1e-300
