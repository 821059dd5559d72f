"""An inverted index finds the exact nearest among sparse rows.

For each column it lists the rows that have a value there, which are its postings. Every distance
follows from the two rows' sizes and their overlap, so the postings of a query's columns give an
estimate for each row that it shares one with. A row gets its true distance unless the estimate,
less the most that rounding can have added, rules it out. The rows that share no column come last.
"""

import math
from typing import NamedTuple

import numpy as np

from lknn.kernels.distances import EUCLIDEAN, INNER_PRODUCT, JACCARD, MANHATTAN
from lknn.kernels.jit import aligned_zeros, inlined, kernel
from lknn.kernels.postings import BY_SIZE, RUN, Postings, are_exact
from lknn.kernels.simd import F64, I64, Array, Code, Value, Variable, lowest_bit, vectorized
from lknn.kernels.sparse_distances import (
    Measured,
    add_term,
    finished,
    overlap,
    overlap_bound,
    rounding_slack,
    running_sums,
    sparse_distance,
)
from lknn.kernels.tags import is_eligible
from lknn.kernels.topk import ROWS_COMPARED, TRUE_DISTANCES, TopK, is_wanted, push

_TILE = 8192  # rows whose overlaps are summed at once, so that those stay in the cache
_FEW_POSTINGS = _TILE // 5
# An overlap starts as minus zero, which has these bits. Adding any term changes them, even if the
# sum is zero. So they mark the rows that share no column with the query.
_UNTOUCHED = -(1 << 63)


class _Batch(NamedTuple):
    """This holds how far each query value has come in its postings, and some scratch space."""

    earlier: np.ndarray  # where its cursor stood before the present tile
    cursors: np.ndarray
    ends: np.ndarray
    ties_are_known: np.ndarray  # for each query
    places: np.ndarray  # as the rows have them; a column that no row has gets the place after all
    spread: np.ndarray  # one query's values, each at its place
    # Each query's values in the common columns, from its start on, and those columns' lines.
    common_starts: np.ndarray
    common_lines: np.ndarray
    common_values: np.ndarray
    overlaps: np.ndarray
    sums: np.ndarray


def search_postings(
    rows: Measured, postings: Postings, queries: Measured, best: TopK, work: np.ndarray
) -> None:
    """Push to `best` every row that may be among a query's nearest."""
    places = postings.columns.searchsorted(queries.columns)
    is_known = np.r_[postings.columns, -1][places] == queries.columns
    cursors, ends = postings.starts[places], postings.starts[places + is_known]
    places[~is_known] = len(postings.columns)
    spread = np.zeros(len(postings.columns) + 1)
    is_common = (lines := postings.lines[places]) >= 0
    common_starts = np.r_[0, np.cumsum(is_common)][queries.starts]
    common = common_starts, lines[is_common], queries.values[is_common].astype(np.float64)
    overlaps = aligned_zeros((_TILE,), np.float64)
    overlaps[:] = -0.0
    known = are_exact(queries) & postings.ties_are_known
    batch = _Batch(
        cursors.copy(), cursors, ends, known, places, spread, *common, overlaps, running_sums()
    )
    _search(rows, postings, queries, batch, best, work)


@kernel
def _search(
    rows: Measured,
    postings: Postings,
    queries: Measured,
    batch: _Batch,
    best: TopK,
    work: np.ndarray,
) -> None:
    # All the queries visit a tile in turn, so the postings of common columns are still cached.
    for first in range(0, len(rows.sizes), _TILE):
        for query in range(len(queries.sizes)):
            count = _sum_overlaps(postings, queries, query, first, batch)
            has_common = batch.common_starts[query] < batch.common_starts[query + 1]
            if count == 0 and not has_common:
                continue
            _spread(queries, query, batch, 1.0)
            if has_common or count > _FEW_POSTINGS:
                _push_by_runs(rows, postings, queries, query, first, batch, best, work)
            else:
                _push_by_postings(rows, postings, queries, query, first, batch, best, work)
            _spread(queries, query, batch, 0.0)
    for query in range(len(queries.sizes)):
        if rows.code in (EUCLIDEAN, JACCARD) and queries.starts[query] == queries.starts[query + 1]:
            _push_for_empty(rows, query, best)
        else:
            _spread(queries, query, batch, 1.0)
            _push_others(rows, postings, queries, query, batch, best, work)
            _spread(queries, query, batch, 0.0)
    work[ROWS_COMPARED] += len(rows.sizes) * len(queries.sizes)


@inlined
def _sum_overlaps(
    postings: Postings, queries: Measured, query: int, first: int, batch: _Batch
) -> int:
    """Add up a query's overlap with each row of a tile from its postings, and count those."""
    count, overlaps = 0, batch.overlaps
    start, stop = np.uint64(first), np.uint32(first + _TILE)
    for entry in range(queries.starts[query], queries.starts[query + 1]):
        at, end = np.uint64(batch.cursors[entry]), np.uint64(batch.ends[entry])
        y = np.float64(queries.values[entry])
        while at < end and postings.rows[at] < stop:
            row = np.uint64(postings.rows[at]) - start
            # Adding zero turns a product that has underflowed to minus zero into a plain one.
            overlaps[row] += overlap(queries.code, np.float64(postings.values[at]), y) + 0.0
            at += np.uint64(1)
        count += np.int64(at) - batch.cursors[entry]
        batch.earlier[entry], batch.cursors[entry] = batch.cursors[entry], at
    return count


@inlined
def _spread(queries: Measured, query: int, batch: _Batch, factor: float) -> None:
    """Put a query's values in `batch.spread`, or with a factor of zero take them out."""
    if queries.code not in BY_SIZE:
        for entry in range(queries.starts[query], queries.starts[query + 1]):
            batch.spread[np.uint64(batch.places[entry])] = queries.values[entry] * factor


@inlined
def _distance(
    rows: Measured, postings: Postings, row: int, queries: Measured, query: int, batch: _Batch
) -> tuple[float, bool]:
    """Do as `sparse_distance` does. Where only shared columns count, they are just looked up."""
    if rows.code in BY_SIZE:
        return sparse_distance(rows, row, queries, query, batch.sums)
    shares = False
    for entry in range(rows.starts[row], rows.starts[row + 1]):
        at = np.uint64(entry)
        y = batch.spread[postings.places[at]]
        if y != 0:
            term = overlap(rows.code, np.float64(rows.values[at]), y)
            add_term(rows, batch.sums, rows.columns[at], term)
            shares = True
    return finished(rows, row, queries, query, batch.sums), shares


@vectorized()
def _add_common(
    code: Code,
    metric: Value,
    overlaps: Array,
    at: Value,
    common: Array,
    row: Value,
    lines: Array,
    values: Array,
    start: Value,
    stop: Value,
) -> None:
    """Add to a run's overlaps those in the common columns that a query has, from `start` on."""
    sums = Variable(overlaps.load(at, RUN))
    with code.loop(start, stop) as entry:
        x, y = common.load((lines[entry], row), RUN).to(F64), values[entry].splat(RUN)
        # These are the three cases of `overlap`, of which the compiler keeps one.
        lesser = abs(x).minimum(abs(y)).where(x.compare(">", 0) ^ y.compare("<", 0), 0)
        term = lesser.where(metric.compare("==", MANHATTAN), x * y)
        term = x.like(1).where(metric.compare("==", JACCARD), term)
        sums.value = (sums.value + (term + 0.0)).where(x.compare("!=", 0), sums.value)
    overlaps[at] = sums.value


@vectorized(I64)
def _hopeful(
    code: Code,
    overlaps: Array,
    at: Value,
    scales: Array,
    row: Value,
    slope: Value,
    floor: Value,
    beaten_overlap: Value,
    beaten_scale: Value,
) -> Value:
    """Give a bit for each row of a run that shares a column, and that nothing rules out."""
    sums, own = overlaps.load(at, RUN), scales.load(row, RUN)
    passes = sums.compare(">=", own * slope + floor) & sums.view(I64).compare("!=", _UNTOUCHED)
    is_tied = sums.compare("==", beaten_overlap) & own.compare("==", beaten_scale)
    return (passes & (is_tied ^ 1)).mask().to(I64) & 0xFFFFFFFF


@vectorized()
def _clear(code: Code, overlaps: Array, at: Value) -> None:
    overlaps[at] = code.constant(_UNTOUCHED, I64, RUN).view(F64)


@inlined
def _push_by_runs(
    rows: Measured,
    postings: Postings,
    queries: Measured,
    query: int,
    first: int,
    batch: _Batch,
    best: TopK,
    work: np.ndarray,
) -> None:
    """Push those rows of a tile that share a column with a query, and clear their overlaps."""
    overlaps, scales = batch.overlaps, postings.scales
    size, slack = queries.sizes[query], rounding_slack(queries, query, postings.longest)
    slope, floor = overlap_bound(rows.code, best.distances[query, 0], size, slack)
    lines, values = batch.common_lines, batch.common_values
    start, stop = batch.common_starts[query], batch.common_starts[query + 1]
    # One-hot rows tie by the thousand. Once one has lost, those just like it are passed over.
    beaten_overlap = beaten_scale = math.nan
    for at in range(0, min(_TILE, len(rows.sizes) - first), RUN):
        _add_common(
            rows.code, overlaps, at, postings.common, first + at, lines, values, start, stop
        )
        bits = _hopeful(
            overlaps, at, scales, first + at, slope, floor, beaten_overlap, beaten_scale
        )
        while bits:
            row = first + at + lowest_bit(bits)
            bits &= bits - 1
            if not is_eligible(rows.tags, row, best.tags, query):
                continue
            found = _distance(rows, postings, row, queries, query, batch)[0]
            work[TRUE_DISTANCES] += 1
            if batch.ties_are_known[query] and not is_wanted(best, query, found, rows.row_ids[row]):
                beaten_overlap, beaten_scale = overlaps[row - first], scales[row]
            if push(best, query, found, rows.row_ids[row], row):
                slope, floor = overlap_bound(rows.code, best.distances[query, 0], size, slack)
        _clear(overlaps, at)


@inlined
def _push_by_postings(
    rows: Measured,
    postings: Postings,
    queries: Measured,
    query: int,
    first: int,
    batch: _Batch,
    best: TopK,
    work: np.ndarray,
) -> None:
    """Do as `_push_by_runs` does, where the postings are too few to repay a pass over the tile."""
    size, slack = queries.sizes[query], rounding_slack(queries, query, postings.longest)
    slope, floor = overlap_bound(rows.code, best.distances[query, 0], size, slack)
    for entry in range(queries.starts[query], queries.starts[query + 1]):
        for at in range(batch.earlier[entry], batch.cursors[entry]):
            row = np.uint64(postings.rows[np.uint64(at)])
            summed = batch.overlaps[row - np.uint64(first)]
            batch.overlaps[row - np.uint64(first)] = -0.0
            if (
                summed >= postings.scales[row] * slope + floor
                and np.float64(summed).view(np.int64) != _UNTOUCHED
                and is_eligible(rows.tags, row, best.tags, query)
            ):
                found = _distance(rows, postings, np.int64(row), queries, query, batch)[0]
                work[TRUE_DISTANCES] += 1
                if push(best, query, found, rows.row_ids[row], np.int64(row)):
                    slope, floor = overlap_bound(rows.code, best.distances[query, 0], size, slack)


@inlined
def _push_others(
    rows: Measured,
    postings: Postings,
    queries: Measured,
    query: int,
    batch: _Batch,
    best: TopK,
    work: np.ndarray,
) -> None:
    """Push the rows that share no column with a query, nearest first, until none can be wanted."""
    size, slack = queries.sizes[query], rounding_slack(queries, query, postings.longest)
    is_in_order = batch.ties_are_known[query] or rows.code not in BY_SIZE
    for row in postings.by_size:
        least = 0.0 if rows.code == INNER_PRODUCT else 1.0
        if rows.code in BY_SIZE:
            least = (size + rows.sizes[row]) * (1 - slack)
            least = math.sqrt(least) if rows.code == EUCLIDEAN else least
        if least > best.distances[query, 0]:
            return
        if is_eligible(rows.tags, row, best.tags, query):
            found, shares = _distance(rows, postings, row, queries, query, batch)
            work[TRUE_DISTANCES] += 1
            if not shares:
                if is_in_order and not is_wanted(best, query, found, rows.row_ids[row]):
                    return
                push(best, query, found, rows.row_ids[row], row)


@inlined
def _push_for_empty(rows: Measured, query: int, best: TopK) -> None:
    """Push every row for a query with no values, whose distance follows from the row's size."""
    for row in range(len(rows.sizes)):
        if is_eligible(rows.tags, row, best.tags, query):
            size = rows.sizes[row]
            found = math.sqrt(size) if rows.code == EUCLIDEAN else np.float64(size > 0)
            push(best, query, found, rows.row_ids[row], row)
