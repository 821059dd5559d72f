"""This module loads queries into a tile for one cell, and sets the bounds that rule rows out.

A query's cut-off is the distance of its k-th nearest row so far, or the search's radius.
"""

import math
from typing import NamedTuple

import numpy as np

from lknn.kernels.blocks import QuantizedBlocks
from lknn.kernels.distances import INNER_PRODUCT, Rows, count_bound, reach
from lknn.kernels.jit import aligned_zeros, inlined
from lknn.kernels.pairwise import products
from lknn.kernels.query_codes import (
    UNDERFLOW,
    PreparedQueries,
    largest_and_squared,
    largest_and_summed,
    quantize_query,
    subtract_centre,
)
from lknn.kernels.simd import DEPTH, LANES
from lknn.kernels.tiles import (
    DOT,
    FACTOR,
    OFFSET,
    SHARED_BITS,
    SLACK,
    SUM,
)
from lknn.kernels.topk import TopK

_SHORTEST = 1e-150  # a shorter query's length may have underflowed, so nothing is ruled out for it
_WORTH_SORTING = 256  # A cell with fewer words in a lane is scanned too quickly to repay that.
WAITING = 24  # queries gathered at once, so few that their points stay in the first-level cache


class QueryTile(NamedTuple):
    """This holds the queries in the tile's DEPTH slots, and those that wait for a slot."""

    queries: np.ndarray
    query_words: np.ndarray  # see tiles.py
    bounds: np.ndarray
    squares: np.ndarray  # each quantized query's squared length, or its `_centre_product`
    moved: np.ndarray  # how far quantizing moved it
    gaps: np.ndarray  # no row this near the cell's centre can be within its cut-off
    waiting: np.ndarray
    waiting_gaps: np.ndarray
    waiting_largest: np.ndarray  # the largest magnitude in each one's query - centre


def make_query_tile(queries: PreparedQueries) -> QueryTile:
    return QueryTile(
        np.zeros(DEPTH, np.int64),
        aligned_zeros((DEPTH, queries.points.shape[1]), np.int32),
        np.zeros((DEPTH, 3), np.float32),
        np.zeros(DEPTH),
        np.zeros(DEPTH),
        np.zeros(DEPTH),
        np.zeros(WAITING + LANES, np.int64),
        np.zeros(WAITING + LANES),
        np.zeros(WAITING + LANES, np.float32),
    )


@inlined
def uses_own_bytes(rows: Rows, blocks: QuantizedBlocks, cell: int) -> bool:
    """Say whether a cell's tile takes the bytes that were prepared for each query.

    An inner product quantizes a query as it is, whatever the cell's centre.
    """
    return rows.code == INNER_PRODUCT or blocks.uncentred[cell]


@inlined
def drop_distant(
    rows: Rows,
    blocks: QuantizedBlocks,
    queries: PreparedQueries,
    cell: int,
    waiting: int,
    best: TopK,
    tile: QueryTile,
) -> int:
    """Drop the waiting queries whose cut-off cannot reach the ball round the cell.

    Returns how many remain, at the front of `tile.waiting`. No branch is taken on the outcome, so
    the queries' cache misses overlap.
    """
    if rows.tile_kind >= SHARED_BITS:
        return waiting
    # Round the origin, only a query far outside the ball has a chance that is worth the test.
    radius, uncentred = blocks.radii[cell], blocks.uncentred[cell]
    if rows.code != INNER_PRODUCT and uncentred and queries.longest < 2 * radius:
        for turn in range(waiting):
            tile.waiting_gaps[turn] = 0
        return waiting
    kept = 0
    for turn in range(waiting):
        query = tile.waiting[turn]
        if rows.code == INNER_PRODUCT:
            best_product = _centre_product(blocks, queries, query, cell)
            best_product += blocks.radii[cell] * (1 + blocks.margin) + UNDERFLOW
            tile.waiting[kept] = query
            kept += best_product >= _least_product(blocks, queries, query, best)
            continue
        if uncentred:
            largest, away = 0, queries.lengths[query]
        elif rows.tile_kind == DOT:
            largest, squared = largest_and_squared(queries.points, query, blocks.centres, cell)
            away = math.sqrt(squared)
        else:
            largest, summed = largest_and_summed(queries.points, query, blocks.centres, cell)
            away = summed if rows.tile_kind == SUM else largest
        allowed = _reach(rows, blocks, queries, query, best) + queries.moved[query]
        tile.waiting[kept], tile.waiting_largest[kept] = query, largest
        tile.waiting_gaps[kept] = gap = away * (1 - blocks.margin) - allowed
        kept += gap <= radius
    words = (blocks.starts[cell + 1] - blocks.starts[cell]) * blocks.words.shape[1]
    if kept > DEPTH and words >= _WORTH_SORTING and rows.code != INNER_PRODUCT:
        _sort_waiting(tile, kept, blocks.reaches[blocks.starts[cell]])
    return kept


@inlined
def _sort_waiting(tile: QueryTile, count: int, innermost: float) -> None:
    """Sort the waiting queries by their gaps, so that those in one tile can skip the same blocks.

    A query whose gap is within the `innermost` block's reach skips none, and needs no more sorting.
    """
    waiting, gaps, largest = tile.waiting, tile.waiting_gaps, tile.waiting_largest
    for turn in range(1, count):
        at, held = turn, (waiting[turn], gaps[turn], largest[turn])
        while at > 0 and gaps[at - 1] > max(held[1], innermost):
            waiting[at], gaps[at], largest[at] = waiting[at - 1], gaps[at - 1], largest[at - 1]
            at -= 1
        waiting[at], gaps[at], largest[at] = held


@inlined
def first_block_needed(blocks: QuantizedBlocks, cell: int, filled: int, tile: QueryTile) -> int:
    """Skip a cell's leading blocks whose rows lie too near its centre for every loaded query."""
    block, last, gap = blocks.starts[cell], blocks.starts[cell + 1] - 1, math.inf
    for slot in range(filled):
        gap = min(gap, tile.gaps[slot])
    while block < last and blocks.reaches[block] < gap:
        block += 1
    return block


@inlined
def load_query(
    rows: Rows,
    blocks: QuantizedBlocks,
    queries: PreparedQueries,
    cell: int,
    turn: int,
    slot: int,
    tile: QueryTile,
) -> None:
    """Put query `tile.waiting[turn]` in a slot, in the form that the cell's tile reads.

    The dot tile takes query - centre as bytes, the other norms take it as float32, and the counting
    tiles take the query's own words.
    """
    query = tile.waiting[turn]
    tile.queries[slot], tile.moved[slot] = query, queries.moved[query]
    tile.gaps[slot] = tile.waiting_gaps[turn]
    if rows.tile_kind == DOT:
        if uses_own_bytes(rows, blocks, cell):
            for word in range(queries.words.shape[1]):
                tile.query_words[slot, word] = queries.words[query, word]
            rounding = queries.rounding
            step, size, error = rounding[query, 0], rounding[query, 1], rounding[query, 2]
        else:
            largest = tile.waiting_largest[turn]
            step, size, error = quantize_query(
                queries.points, query, blocks.centres, cell, largest, tile.query_words, slot
            )
        tile.bounds[slot, FACTOR] = -2 * step
        tile.squares[slot] = np.float64(step) * step * size * (1 - blocks.margin)
        tile.moved[slot] += np.float64(step) * error
        if rows.code == INNER_PRODUCT:
            tile.bounds[slot, FACTOR] = -step
            tile.squares[slot] = _centre_product(blocks, queries, query, cell)
    elif rows.tile_kind < SHARED_BITS:
        subtract_centre(queries.points, query, blocks.centres, cell, tile.query_words, slot)
        tile.bounds[slot, FACTOR] = min(rows.p, 1e30)
    else:
        for word in range(rows.values.shape[1]):
            tile.query_words[slot, word] = np.float32(queries.points[query, word]).view(np.int32)


@inlined
def mask_unused(tile: QueryTile, filled: int) -> None:
    """Give the slots from `filled` on a bound that rules out every row."""
    for slot in range(filled, DEPTH):
        tile.bounds[slot, SLACK], tile.bounds[slot, OFFSET] = 0, np.inf


@inlined
def set_bound(
    rows: Rows,
    blocks: QuantizedBlocks,
    queries: PreparedQueries,
    cell: int,
    slot: int,
    best: TopK,
    tile: QueryTile,
) -> None:
    """Turn the cut-off of a slot's query into the slot's entry in `tile.bounds`.

    By the triangle inequality, a row within the cut-off has its quantized copy within
    allowed + error * step of the quantized query. The dot tile tests the square of that; the
    term (error * step) ** 2 is already taken off each row's size.

    For an inner product, a row is its cell's centre, plus its quantized residual, plus an error.
    Its product with the unit query is then at most the sum of four terms: the centre's product, the
    product of the two quantized vectors, the row's error times the quantized query's length, and
    the query's error times the cell's radius.
    """
    query = tile.queries[slot]
    if rows.tile_kind >= SHARED_BITS:
        cutoff = best.distances[query, 0]
        factor, slack, limit = count_bound(rows.code, cutoff, queries.sizes[query])
        tile.bounds[slot, FACTOR] = factor
    elif rows.code == INNER_PRODUCT:
        moved = tile.moved[slot] + blocks.margin
        limit = tile.squares[slot] + moved * blocks.radii[cell] * (1 + blocks.margin)
        limit -= _least_product(blocks, queries, query, best)
        slack, limit = -(1 + moved) * blocks.errors[cell], min(max(limit, -(2.0**120)), 2.0**120)
    else:
        allowed = _reach(rows, blocks, queries, query, best) + tile.moved[slot]
        # No two points lie farther apart than this, and a finite limit cannot give NaN.
        allowed = min(allowed * (1 + blocks.margin), 2.0**60 if rows.tile_kind == DOT else 2.0**70)
        if rows.tile_kind == DOT:
            slack, limit = -2 * allowed * blocks.errors[cell], allowed**2 - tile.squares[slot]
        else:
            slack, limit = -blocks.errors[cell], allowed
    tile.bounds[slot, SLACK], tile.bounds[slot, OFFSET] = slack, -limit


@inlined
def _reach(
    rows: Rows, blocks: QuantizedBlocks, queries: PreparedQueries, query: int, best: TopK
) -> float:
    """Give the `reach` of the query's cut-off, in the blocks' coordinates."""
    return reach(rows.code, best.distances[query, 0], queries.sizes[query]) * blocks.scale


@inlined
def _least_product(
    blocks: QuantizedBlocks, queries: PreparedQueries, query: int, best: TopK
) -> float:
    """Give the product with the unit query that a scaled row needs to be within the cut-off."""
    if queries.sizes[query] < _SHORTEST:
        return -math.inf
    # The small term covers underflow in the true product.
    return -(best.distances[query, 0] + 1e-300) / queries.sizes[query] * blocks.scale


@inlined
def _centre_product(
    blocks: QuantizedBlocks, queries: PreparedQueries, query: int, cell: int
) -> float:
    """Give the product of the unit query and a cell's centre, raised to cover any rounding."""
    if blocks.uncentred[cell]:
        return 0.0
    product, _, centre_squared = products(queries.values, query, blocks.centres, cell, query, cell)
    return product / max(queries.sizes[query], _SHORTEST) + 1e-10 * math.sqrt(centre_squared)
