"""The cell-major scan: each cell is read once, for all the queries routed to it.

Tiles rule rows out in low precision, under a bound that holds whatever the rounding. Every
other row gets its true float64 distance, so the answer is that of comparing with them all.
"""

import math
from typing import NamedTuple

import numpy as np

from lknn.core.jit import aligned_zeros, inlined, kernel
from lknn.core.metrics import Metric, count_bound, distance, reach
from lknn.core.nearest import Collector, offer
from lknn.core.panels import Panels, centre_query, make_points, measure_query, quantise_query
from lknn.core.simd import DEPTH, LANES, lowest_bit
from lknn.core.tiles import (
    DOT,
    EQUAL_WORDS,
    FACTOR,
    LARGEST,
    LIMIT,
    POWER,
    SHARED_BITS,
    SLACK,
    SUM,
    dot_tile,
    equal_words_tile,
    largest_tile,
    power_tile,
    shared_bits_tile,
    sum_tile,
)

ROWS_COMPARED, CELLS_TRIED, TRUE_DISTANCES = range(3)
_WAITING = 64


class Rows(NamedTuple):
    """Rows in cell order, with their metric as kernels read it."""

    values: np.ndarray
    numbers: np.ndarray
    cell_starts: np.ndarray
    code: int
    tile: int
    p: float


class Queries(NamedTuple):
    values: np.ndarray
    points: np.ndarray
    moved: np.ndarray
    sizes: np.ndarray


class Route(NamedTuple):
    """Which queries visit which cells.

    Bit b of `visits[c, w]` sends query `queries[w * LANES + b]` to cell `first_cell + c`.
    """

    first_cell: int
    queries: np.ndarray
    visits: np.ndarray


class _Slots(NamedTuple):
    """The queries in the tile, and those about to enter it."""

    queries: np.ndarray
    probes: np.ndarray
    bounds: np.ndarray
    masks: np.ndarray
    squares: np.ndarray  # squared length of each quantised query
    moved: np.ndarray
    waiting: np.ndarray
    waiting_sizes: np.ndarray


def make_queries(values: np.ndarray, width: int, metric: Metric, panels: Panels) -> Queries:
    return Queries(values, *make_points(values, width, metric, panels), metric.sizes(values, width))


def scan(
    rows: Rows, panels: Panels, queries: Queries, route: Route, best: Collector, work: np.ndarray
) -> None:
    """Offer `best` every row of the route's cells that can be among a query's nearest."""
    slots = _Slots(
        np.zeros(DEPTH, np.int64),
        aligned_zeros((DEPTH, queries.points.shape[1]), np.int32),
        np.zeros((DEPTH, 3), np.float32),
        np.zeros(DEPTH, np.uint32),
        np.zeros(DEPTH),
        np.zeros(DEPTH),
        np.zeros(_WAITING + LANES, np.int64),
        np.zeros(_WAITING + LANES, np.float32),
    )
    _scan(rows, panels, queries, route, best, slots, work)


@kernel
def _scan(
    rows: Rows,
    panels: Panels,
    queries: Queries,
    route: Route,
    best: Collector,
    slots: _Slots,
    work: np.ndarray,
) -> None:
    cells, words = route.visits.shape
    for offset in range(cells):
        cell, word, filled = route.first_cell + offset, 0, 0
        while word < words:
            waiting = 0
            while word < words and waiting < _WAITING:
                visitors = np.int64(route.visits[offset, word])
                while visitors:
                    slots.waiting[waiting] = route.queries[word * LANES + lowest_bit(visitors)]
                    visitors &= visitors - 1
                    waiting += 1
                word += 1
            work[CELLS_TRIED] += waiting
            if panels.starts[cell] == panels.starts[cell + 1]:
                _compare_directly(rows, queries, cell, waiting, best, slots, work)
                continue
            waiting = _drop_distant(rows, panels, queries, cell, waiting, best, slots)
            turn = 0
            while True:
                while turn < waiting and filled < DEPTH:
                    _seat(rows, panels, queries, cell, turn, filled, best, slots)
                    turn, filled = turn + 1, filled + 1
                if filled < DEPTH and (word < words or filled == 0):
                    break
                _sweep(rows, panels, queries, cell, filled, best, slots, work)
                filled = 0


@inlined
def _compare_directly(
    rows: Rows,
    queries: Queries,
    cell: int,
    waiting: int,
    best: Collector,
    slots: _Slots,
    work: np.ndarray,
) -> None:
    for place in range(rows.cell_starts[cell], rows.cell_starts[cell + 1]):
        for query in slots.waiting[:waiting]:
            _decide(rows, place, queries, query, best)
        work[ROWS_COMPARED] += waiting
        work[TRUE_DISTANCES] += waiting


@inlined
def _decide(rows: Rows, place: int, queries: Queries, query: int, best: Collector) -> bool:
    true = distance(rows.code, rows.p, rows.values, place, queries.values, query)
    return true <= best.distances[query, 0] and offer(best, query, true, rows.numbers[place], place)


@inlined
def _reach(rows: Rows, panels: Panels, queries: Queries, query: int, best: Collector) -> float:
    return reach(rows.code, best.distances[query, 0], queries.sizes[query]) * panels.zoom


@inlined
def _drop_distant(
    rows: Rows,
    panels: Panels,
    queries: Queries,
    cell: int,
    waiting: int,
    best: Collector,
    slots: _Slots,
) -> int:
    """Keep the queries whose cut-off reaches the ball round the cell. No branch is taken on
    the outcome, so the queries' cache misses overlap."""
    if rows.tile >= SHARED_BITS:
        return waiting
    kept = 0
    for turn in range(waiting):
        query = slots.waiting[turn]
        if rows.tile == DOT:
            largest, squared = measure_query(queries.points, query, panels.centres, cell)
            away = math.sqrt(squared)
        else:
            # The spare last slot is written here; it is seated afresh before any sweep.
            largest, summed = centre_query(
                queries.points, query, panels.centres, cell, slots.probes, DEPTH - 1
            )
            away = summed if rows.tile == SUM else largest
        allowed = _reach(rows, panels, queries, query, best) + queries.moved[query]
        slots.waiting[kept], slots.waiting_sizes[kept] = query, largest
        kept += away * (1 - panels.margin) <= allowed + panels.radii[cell]
    return kept


@inlined
def _seat(
    rows: Rows,
    panels: Panels,
    queries: Queries,
    cell: int,
    turn: int,
    slot: int,
    best: Collector,
    slots: _Slots,
) -> None:
    query = slots.waiting[turn]
    slots.queries[slot], slots.moved[slot] = query, queries.moved[query]
    if rows.tile == DOT:
        largest = slots.waiting_sizes[turn]
        step, size, error = quantise_query(
            queries.points, query, panels.centres, cell, largest, slots.probes, slot
        )
        slots.bounds[slot, FACTOR] = -2 * step
        slots.squares[slot] = np.float64(step) * step * size * (1 - panels.margin)
        slots.moved[slot] += np.float64(step) * error
    elif rows.tile < SHARED_BITS:
        centre_query(queries.points, query, panels.centres, cell, slots.probes, slot)
        slots.bounds[slot, FACTOR] = min(rows.p, 1e30)
    else:
        for word in range(rows.values.shape[1]):
            slots.probes[slot, word] = np.float32(queries.points[query, word]).view(np.int32)
    _bound(rows, panels, queries, cell, slot, best, slots)


@inlined
def _bound(
    rows: Rows,
    panels: Panels,
    queries: Queries,
    cell: int,
    slot: int,
    best: Collector,
    slots: _Slots,
) -> None:
    """Turn a query's cut-off into the tile's limit.

    By the triangle inequality, a row within the cut-off has its quantised copy within
    allowed + error * step of the quantised query. The dot tile tests the square of that; the
    term (error * step) ** 2 is already taken off each row's size.
    """
    query = slots.queries[slot]
    if rows.tile >= SHARED_BITS:
        factor, slack, limit = count_bound(
            rows.code, best.distances[query, 0], queries.sizes[query]
        )
        slots.bounds[slot, FACTOR] = factor
    else:
        allowed = _reach(rows, panels, queries, query, best) + slots.moved[slot]
        allowed *= 1 + panels.margin
        if rows.tile == DOT:
            slack, limit = -2 * allowed * panels.errors[cell], allowed**2 - slots.squares[slot]
        else:
            slack, limit = -panels.errors[cell], allowed
    slots.bounds[slot, SLACK], slots.bounds[slot, LIMIT] = slack, limit


@inlined
def _next_panel(tile: int, panels: Panels, slots: _Slots, first: int, stop: int) -> int:
    words, terms = panels.words, panels.terms
    probes, bounds, masks = slots.probes, slots.bounds, slots.masks
    if tile == DOT:
        return dot_tile(words, terms, probes, bounds, masks, first, stop)
    if tile == SUM:
        return sum_tile(words, terms, probes, bounds, masks, first, stop)
    if tile == LARGEST:
        return largest_tile(words, terms, probes, bounds, masks, first, stop)
    if tile == POWER:
        return power_tile(words, terms, probes, bounds, masks, first, stop)
    if tile == EQUAL_WORDS:
        return equal_words_tile(words, terms, probes, bounds, masks, first, stop)
    return shared_bits_tile(words, terms, probes, bounds, masks, first, stop)


@inlined
def _sweep(
    rows: Rows,
    panels: Panels,
    queries: Queries,
    cell: int,
    filled: int,
    best: Collector,
    slots: _Slots,
    work: np.ndarray,
) -> None:
    start, stop = rows.cell_starts[cell], rows.cell_starts[cell + 1]
    work[ROWS_COMPARED] += filled * (stop - start)
    for slot in range(filled, DEPTH):
        slots.bounds[slot, SLACK], slots.bounds[slot, LIMIT] = 0, -np.inf
    panel, last = panels.starts[cell], panels.starts[cell + 1]
    while True:
        panel = _next_panel(rows.tile, panels, slots, panel, last)
        if panel == last:
            return
        base = start + (panel - panels.starts[cell]) * LANES
        real = (1 << min(stop - base, LANES)) - 1
        hit = 0
        for slot in range(filled):
            hit |= (slots.masks[slot] & real != 0) << slot
        while hit:
            slot = lowest_bit(hit)
            hit &= hit - 1
            query, survivors = slots.queries[slot], slots.masks[slot] & real
            while survivors:
                _decide(rows, base + lowest_bit(survivors), queries, query, best)
                survivors &= survivors - 1
                work[TRUE_DISTANCES] += 1
            _bound(rows, panels, queries, cell, slot, best, slots)
        panel += 1
