"""Seating queries in a tile for one cell, and the bound under which the tile rules rows out."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from lknn.core.jit import aligned_zeros, inlined
from lknn.core.metrics import Rows, count_bound, reach
from lknn.core.nearest import Collector
from lknn.core.panels import POINT_LANES, Panels, Queries
from lknn.core.simd import DEPTH, F32, I8, I32, LANES, Array, Code, Value, Variable, vectorized
from lknn.core.tiles import DOT, FACTOR, OFFSET, QUERY_LEVELS, QUERY_ZERO, SHARED_BITS, SLACK, SUM

WAITING = 24  # their points stay in the first-level cache until they are seated


class Seats(NamedTuple):
    """The queries in the tile's slots, and those waiting for one."""

    queries: np.ndarray
    probes: np.ndarray  # see tiles.py
    bounds: np.ndarray
    squares: np.ndarray  # the squared length of each quantised query
    moved: np.ndarray  # how far quantising moved it
    waiting: np.ndarray
    waiting_largest: np.ndarray  # of query - centre


def make_seats(queries: Queries) -> Seats:
    return Seats(
        np.zeros(DEPTH, np.int64),
        aligned_zeros((DEPTH, queries.points.shape[1]), np.int32),
        np.zeros((DEPTH, 3), np.float32),
        np.zeros(DEPTH),
        np.zeros(DEPTH),
        np.zeros(WAITING + LANES, np.int64),
        np.zeros(WAITING + LANES, np.float32),
    )


@inlined
def drop_distant(
    rows: Rows,
    panels: Panels,
    queries: Queries,
    cell: int,
    waiting: int,
    best: Collector,
    seats: Seats,
) -> int:
    """Keep the waiting queries whose cut-off reaches the ball round the cell. No branch is
    taken on the outcome, so their cache misses overlap."""
    if rows.tile >= SHARED_BITS:
        return waiting
    kept = 0
    for turn in range(waiting):
        query = seats.waiting[turn]
        if rows.tile == DOT:
            largest, squared = _largest_and_squared(queries.points, query, panels.centres, cell)
            away = math.sqrt(squared)
        else:
            largest, summed = _largest_and_summed(queries.points, query, panels.centres, cell)
            away = summed if rows.tile == SUM else largest
        allowed = _reach(rows, panels, queries, query, best) + queries.moved[query]
        seats.waiting[kept], seats.waiting_largest[kept] = query, largest
        kept += away * (1 - panels.margin) <= allowed + panels.radii[cell]
    return kept


@inlined
def seat(
    rows: Rows, panels: Panels, queries: Queries, cell: int, turn: int, slot: int, seats: Seats
) -> None:
    query = seats.waiting[turn]
    seats.queries[slot], seats.moved[slot] = query, queries.moved[query]
    if rows.tile == DOT:
        largest = seats.waiting_largest[turn]
        step, size, error = _quantise(
            queries.points, query, panels.centres, cell, largest, seats.probes, slot
        )
        seats.bounds[slot, FACTOR] = -2 * step
        seats.squares[slot] = np.float64(step) * step * size * (1 - panels.margin)
        seats.moved[slot] += np.float64(step) * error
    elif rows.tile < SHARED_BITS:
        _centre(queries.points, query, panels.centres, cell, seats.probes, slot)
        seats.bounds[slot, FACTOR] = min(rows.p, 1e30)
    else:
        for word in range(rows.values.shape[1]):
            seats.probes[slot, word] = np.float32(queries.points[query, word]).view(np.int32)


@inlined
def vacate(seats: Seats, filled: int) -> None:
    """The slots past `filled` keep no row."""
    for slot in range(filled, DEPTH):
        seats.bounds[slot, SLACK], seats.bounds[slot, OFFSET] = 0, np.inf


@inlined
def set_bound(
    rows: Rows,
    panels: Panels,
    queries: Queries,
    cell: int,
    slot: int,
    best: Collector,
    seats: Seats,
) -> None:
    """Turn a query's cut-off into the tile's limit.

    By the triangle inequality, a row within the cut-off has its quantised copy within
    allowed + error * step of the quantised query. The dot tile tests the square of that; the
    term (error * step) ** 2 is already taken off each row's size.
    """
    query = seats.queries[slot]
    if rows.tile >= SHARED_BITS:
        cutoff = best.distances[query, 0]
        factor, slack, limit = count_bound(rows.code, cutoff, queries.sizes[query])
        seats.bounds[slot, FACTOR] = factor
    else:
        allowed = _reach(rows, panels, queries, query, best) + seats.moved[slot]
        # No two points lie farther apart than this, and a finite limit cannot give NaN.
        allowed = min(allowed * (1 + panels.margin), 2.0**60 if rows.tile == DOT else 2.0**70)
        if rows.tile == DOT:
            slack, limit = -2 * allowed * panels.errors[cell], allowed**2 - seats.squares[slot]
        else:
            slack, limit = -panels.errors[cell], allowed
    seats.bounds[slot, SLACK], seats.bounds[slot, OFFSET] = slack, -limit


@inlined
def _reach(rows: Rows, panels: Panels, queries: Queries, query: int, best: Collector) -> float:
    return reach(rows.code, best.distances[query, 0], queries.sizes[query]) * panels.zoom


def _residual(points: Array, query: Value, centres: Array, cell: Value, column: Value) -> Value:
    return points.load((query, column), POINT_LANES) - centres.load((cell, column), POINT_LANES)


def _measuring(squared: bool) -> Any:
    """The largest part of query - centre, and the sum of its parts' sizes or squares."""

    def measure(code: Code, points: Array, query: Value, centres: Array, cell: Value) -> Any:
        largest, total = (Variable(code.constant(0, F32, POINT_LANES)) for _ in range(2))
        with code.loop(0, points.shape[1], POINT_LANES) as column:
            size = abs(_residual(points, query, centres, cell, column))
            largest.value = largest.value.maximum(size)
            total.value = total.value + (size * size if squared else size)
        return largest.value.fold(Value.maximum), total.value.total()

    return vectorized(types.UniTuple(types.float32, 2))(measure)


_largest_and_squared, _largest_and_summed = _measuring(True), _measuring(False)


@vectorized()
def _centre(
    code: Code, points: Array, query: Value, centres: Array, cell: Value, probes: Array, slot: Value
) -> None:
    with code.loop(0, points.shape[1], POINT_LANES) as column:
        probes[slot, column] = _residual(points, query, centres, cell, column)


@vectorized(types.UniTuple(types.float32, 3))
def _quantise(
    code: Code,
    points: Array,
    query: Value,
    centres: Array,
    cell: Value,
    largest: Value,
    probes: Array,
    slot: Value,
) -> Any:
    """Write query - centre to the slot as unsigned bytes.

    Returns the step and, in steps, the bytes' squared length and how far rounding moved them.
    """
    step = largest.maximum(1e-20) * (1 / QUERY_LEVELS)
    inverse = step.like(1) / step
    size, error = (Variable(code.constant(0, F32, POINT_LANES)) for _ in range(2))
    with code.loop(0, points.shape[1], POINT_LANES) as column:
        exact = _residual(points, query, centres, cell, column) * inverse
        # Adding 1.5 * 2**23 rounds to an integer and leaves that integer in the low byte.
        shifted = exact + (3 << 22 | QUERY_ZERO)
        level = shifted - (3 << 22 | QUERY_ZERO)
        probes[slot, column >> 2] = shifted.view(I32).to(I8)
        size.value = level.times_plus(level, size.value)
        error.value = (exact - level).times_plus(exact - level, error.value)
    return step, size.value.total(), error.value.total().call("llvm.sqrt")
