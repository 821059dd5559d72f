"""This kernel searches many small sets of rows exactly, each for its own queries.

It reads the rows where they lie, and rounds one set at a time to bytes that stay in the cache. With
a query to a lane, the bytes then give every pair a score, and each query its k lowest in order.
Those get true distances, which set its cut-off. So does any other row that the triangle inequality
cannot put beyond that, given how far rounding has moved it and the query.
"""

import math
from typing import NamedTuple

import numpy as np

from lknn.kernels.blocks import CLAMP, POINT_LANES, padded
from lknn.kernels.distances import COSINE, EUCLIDEAN, Rows, distance, reach
from lknn.kernels.jit import aligned_zeros, inlined, kernel
from lknn.kernels.keys import Keys
from lknn.kernels.pairwise import products
from lknn.kernels.query_codes import UNDERFLOW, make_signed, quantize_query
from lknn.kernels.simd import (
    DEPTH,
    F32,
    F64,
    I32,
    I64,
    Array,
    Code,
    Value,
    Variable,
    prefetch,
    prefetch_row,
    vectorized,
)
from lknn.kernels.tiles import QUERY_ZERO, word_sums
from lknn.kernels.topk import (
    CELLS_TRIED,
    ROWS_COMPARED,
    SORTED_UP_TO,
    TRUE_DISTANCES,
    TopK,
    insert,
    push,
)

MOST_ROWS = 1024  # of a set, since a row's number takes the place of its score's lowest bits
_MARGIN = 2.0**-11  # the share of two squared lengths that those bits, and float32, can change
_CENTRE_ROWS, _FETCHED_AHEAD = 8, 20
_STEP, _SIZE, _MOVED = range(3)  # the terms of a rounded vector
_PICKED, _LIMIT, _SLOPE = range(3)  # A query's pairs up to the first score have been re-ranked.


class _Scratch(NamedTuple):
    centre: np.ndarray  # (1, width), which is taken off a set's rows and its queries
    points: np.ndarray  # (POINT_LANES, padded width)
    largest: np.ndarray  # the largest magnitude in each
    zeros: np.ndarray
    words: np.ndarray  # (rows + POINT_LANES, words): a set's unsigned bytes, then some queries'
    terms: np.ndarray  # (3, rows + POINT_LANES)
    lanes: np.ndarray  # (words + 1, POINT_LANES): some queries' signed bytes, and a starting sum
    lane_terms: np.ndarray  # (3, POINT_LANES)
    scores: np.ndarray  # (rows, POINT_LANES): the bytes' squared distance, less the query's size
    lowest: np.ndarray  # (k, POINT_LANES)
    limits: np.ndarray  # (3, POINT_LANES)
    pairs: np.ndarray  # as row * POINT_LANES + lane
    distances: np.ndarray  # of those
    scale: float


class _Search(NamedTuple):
    rows: Rows
    sets: Keys
    queries: np.ndarray
    asked: Keys
    best: TopK
    scratch: _Scratch
    work: np.ndarray


def suits(code: int, k: int | None) -> bool:
    return code in (EUCLIDEAN, COSINE) and k is not None and k <= SORTED_UP_TO


def search_small_sets(
    rows: Rows,
    sets: Keys,
    queries: np.ndarray,
    asked: Keys,
    scale: float,
    best: TopK,
    work: np.ndarray,
) -> None:
    """Fill the empty `best` with each set's nearest rows, for the queries at its place in `asked`.

    It has a line for each entry of `asked.order`, and its positions are places in `sets.order`. A
    typical vector's values are near 1 once they are centred and multiplied by `scale`.
    """
    width, most = rows.values.shape[1], padded(int(sets.counts.max()), DEPTH)
    scratch = _Scratch(
        np.zeros((1, width)),
        aligned_zeros((POINT_LANES, padded(width)), np.float32),
        np.zeros(POINT_LANES, np.float32),
        aligned_zeros((1, padded(width)), np.float32),
        aligned_zeros((most + POINT_LANES, padded(width) // 4), np.int32),
        np.zeros((3, most + POINT_LANES), np.float32),
        aligned_zeros((-(-width // 4) + 1, POINT_LANES), np.int32),
        np.zeros((3, POINT_LANES), np.float32),
        aligned_zeros((most, POINT_LANES), np.float32),
        aligned_zeros((best.k, POINT_LANES), np.float32),
        np.zeros((3, POINT_LANES), np.float32),
        np.empty((most + 1) * POINT_LANES, np.uint32),
        np.empty(most * POINT_LANES),
        float(scale),
    )
    _search(_Search(rows, sets, queries, asked, best, scratch, work))


@kernel
def _search(search: _Search) -> None:
    sets, asked, best, scratch = search.sets, search.asked, search.best, search.scratch
    for own in range(len(sets.keys)):
        start, count = sets.starts[own], sets.starts[own + 1] - sets.starts[own]
        _load_rows(search, start, count)
        for first in range(asked.starts[own], asked.starts[own + 1], POINT_LANES):
            filled, picked = min(asked.starts[own + 1] - first, POINT_LANES), min(best.k, count)
            _load_queries(search, first, filled)
            scratch.lowest[:] = np.inf
            given = scratch.words, scratch.terms, count, scratch.lanes, scratch.lane_terms
            _score(*given, scratch.scores, scratch.lowest)
            for lane in range(filled):
                for rank in range(picked):
                    row = np.float32(scratch.lowest[rank, lane]).view(np.int32) & MOST_ROWS - 1
                    scratch.pairs[lane * picked + rank] = row * POINT_LANES + lane
            _measure(search, start, first, filled * picked)
            for lane in range(filled):
                for rank in range(picked):
                    entry = _entry(search, start, lane * picked + rank)
                    insert(best, np.uint64(first + lane), best.k - 1 - rank, *entry)
            _set_limits(search, first, filled, picked)
            held = _list_pairs(scratch.scores, scratch.terms, count, scratch.limits, scratch.pairs)
            _measure(search, start, first, held)
            for at in range(held):
                push(best, first + scratch.pairs[at] % POINT_LANES, *_entry(search, start, at))
            search.work[CELLS_TRIED] += filled
            search.work[ROWS_COMPARED] += filled * count


@inlined
def _load_rows(search: _Search, start: int, count: int) -> None:
    """Round a set's rows to bytes, with the mean of the first few for their centre."""
    rows, order, scratch = search.rows, search.sets.order, search.scratch
    scratch.centre[:], some = 0, min(count, _CENTRE_ROWS)
    for position in order[start : start + some]:
        factor = _factor(rows, rows.values, position) / some
        for column in range(scratch.centre.shape[1]):
            scratch.centre[0, column] += rows.values[np.uint64(position), column] * factor
    for row in range(0, count, POINT_LANES):
        _round(search, rows.values, order, start + row, min(count - row, POINT_LANES), row)
    for row in range(count, (count + DEPTH - 1) // DEPTH * DEPTH):
        scratch.terms[_STEP, row], scratch.terms[_SIZE, row] = 0, 1e38


@inlined
def _load_queries(search: _Search, first: int, filled: int) -> None:
    scratch = search.scratch
    spare, words = len(scratch.scores), len(scratch.lanes) - 1
    _round(search, search.queries, search.asked.order, first, filled, spare)
    for lane in range(filled):
        total = make_signed(scratch.words, spare + lane)
        scratch.lanes[words, lane] = -QUERY_ZERO * np.int32(total)
        for word in range(words):
            scratch.lanes[word, lane] = scratch.words[np.uint64(spare + lane), word]
        for term in range(3):
            scratch.lane_terms[term, lane] = scratch.terms[term, np.uint64(spare + lane)]


@inlined
def _factor(rows: Rows, values: np.ndarray, row: int) -> float:
    """Give the factor that `Metric.vectors` would."""
    if rows.code != COSINE:
        return 1.0
    length = math.sqrt(products(values, row, values, row, row, row)[0])
    return 1 / length if length > 0 else 0.0


@inlined
def _round(
    search: _Search, values: np.ndarray, order: np.ndarray, first: int, count: int, place: int
) -> None:
    """Write the bytes and terms of `count` vectors, from `order[first]` on, from `place` on.

    Each step takes all the vectors in turn, so that none waits for the one before it.
    """
    scratch, width = search.scratch, values.shape[1]
    for at in range(count):
        prefetch_row(values, order[np.uint64(min(first + at + _FETCHED_AHEAD, len(order) - 1))])
        row = order[np.uint64(first + at)]
        given = values, row, _factor(search.rows, values, row), scratch.centre, scratch.scale
        scratch.largest[at] = _shift(*given, scratch.points, at)
    # These cover float32's rounding of the points, and of the sums.
    share, slack = np.float32(1 - _MARGIN - width * 2.0**-22), np.float32(1e-3 + 1e-5 * width)
    for at in range(count):
        own, largest, terms = np.uint64(place + at), scratch.largest[at], scratch.terms
        step, size, error = quantize_query(
            scratch.points, at, scratch.zeros, 0, largest, scratch.words, own
        )
        terms[_STEP, own], terms[_SIZE, own] = step, step * step * size * share
        terms[_MOVED, own] = step * (error + slack)


@inlined
def _measure(search: _Search, start: int, first: int, held: int) -> None:
    """Compute the true distances of the listed pairs."""
    scratch = search.scratch
    for at in range(held):
        pair = scratch.pairs[at]
        position = search.sets.order[np.uint64(start + pair // POINT_LANES)]
        prefetch(search.rows.row_ids, position)
        query = search.asked.order[np.uint64(first + pair % POINT_LANES)]
        scratch.distances[at] = distance(
            search.rows, position, search.queries, query, position, query
        )
    search.work[TRUE_DISTANCES] += held


@inlined
def _entry(search: _Search, start: int, at: int) -> tuple[float, int, int]:
    """Give the distance, the row id and the position of a listed pair that has been measured."""
    place = start + search.scratch.pairs[np.uint64(at)] // POINT_LANES
    row_id = search.rows.row_ids[np.uint64(search.sets.order[np.uint64(place)])]
    return search.scratch.distances[np.uint64(at)], row_id, place


@inlined
def _set_limits(search: _Search, first: int, filled: int, picked: int) -> None:
    """Turn the cut-offs into the limits that `_list_pairs` tests.

    A row within the cut-off has its bytes within allowed + its own movement of the query's.
    """
    scratch = search.scratch
    scratch.limits[_PICKED, :] = np.inf
    for lane in range(filled):
        allowed = (
            reach(search.rows.code, search.best.distances[first + lane, 0], 0.0) * scratch.scale
        )
        allowed = min(
            (allowed + scratch.lane_terms[_MOVED, lane] + UNDERFLOW) * (1 + _MARGIN), 2.0**60
        )
        scratch.limits[_PICKED, lane] = scratch.lowest[picked - 1, lane]
        scratch.limits[_LIMIT, lane] = allowed * allowed - scratch.lane_terms[_SIZE, lane]
        scratch.limits[_SLOPE, lane] = 2 * allowed


@vectorized(F32)
def _shift(
    code: Code,
    values: Array,
    row: Value,
    factor: Value,
    centre: Array,
    scale: Value,
    out: Array,
    at: Value,
) -> Value:
    """Do as `blocks.shift_row` does, and return the largest magnitude in the point."""

    def shift(column: Value, lanes: int) -> Value:
        moved = values.load((row, column), lanes).to(F64) * factor - centre.load((0, column), lanes)
        out[at, column] = point = (moved * scale).to(F32).maximum(-CLAMP).minimum(CLAMP)
        return abs(point)

    width, largest = values.shape[1], Variable(code.constant(0, F32, POINT_LANES))
    is_wide = width.compare(">=", POINT_LANES)
    # The last columns are shifted as one more vector, which may overlap the one before it.
    with code.loop(0, width.where(is_wide, 0), POINT_LANES) as column:
        largest.value = largest.value.maximum(
            shift(column.minimum(width - POINT_LANES), POINT_LANES)
        )
    with code.loop(0, width.like(0).where(is_wide, width)) as column:
        largest.value = largest.value.maximum(shift(column, 0))
    return largest.value.fold(Value.maximum)


@vectorized()
def _score(
    code: Code,
    words: Array,
    terms: Array,
    count: Value,
    lanes: Array,
    lane_terms: Array,
    scores: Array,
    lowest: Array,
) -> None:
    """Write the scores of `count` rows, DEPTH at a time, and keep each lane's lowest in order."""

    def load_words(word: Value) -> Value:
        return lanes.load((word, 0), POINT_LANES)

    with code.loop(0, count, DEPTH) as first:
        rows, marked = [first + offset for offset in range(DEPTH)], []
        dots = word_sums(code, load_words, lanes.shape[0] - 1, words, rows)
        factors = lane_terms.load((_STEP, 0), POINT_LANES) * -2
        for row, dot in zip(rows, dots, strict=True):
            score = (dot * factors).times_plus(terms[_STEP, row], terms[_SIZE, row])
            marked.append(Variable((score.view(I32) & -MOST_ROWS | row.to(I32)).view(F32)))
            scores[row, 0] = marked[-1].value
        with code.loop(0, lowest.shape[0]) as rank:
            kept = lowest.load((rank, 0), POINT_LANES)
            for own in marked:
                kept, own.value = kept.minimum(own.value), kept.maximum(own.value)
            lowest[rank, 0] = kept


@vectorized(I64)
def _list_pairs(
    code: Code, scores: Array, terms: Array, count: Value, limits: Array, pairs: Array
) -> Value:
    """List the further pairs that may be within their queries' cut-offs, and count them."""
    picked, limit, slope = (limits.load((n, 0), POINT_LANES) for n in (_PICKED, _LIMIT, _SLOPE))
    held, lanes = Variable(count.like(0)), code.vector(range(POINT_LANES), I32)
    with code.loop(0, count) as row:
        own, moved = scores.load((row, 0), POINT_LANES), terms[_MOVED, row]
        within = own.compare("<=", (slope + moved).times_plus(moved, limit))
        bits = (own.compare(">", picked) & within).mask()
        pairs[held.value] = (lanes + (row * POINT_LANES).to(I32)).compress(bits)
        held.value = held.value + bits.call("llvm.ctpop").to(I64)
    return held.value
