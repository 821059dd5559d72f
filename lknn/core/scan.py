"""The cell-major scan: each cell is read once, for all the queries routed to it.

Tiles rule rows out in low precision, under a bound that holds whatever the rounding. Every
other row gets its true float64 distance, so the answer is that of comparing with them all.
"""

from typing import NamedTuple

import numpy as np

from lknn.core.jit import inlined, kernel
from lknn.core.metrics import Rows, distance
from lknn.core.nearest import CELLS_TRIED, ROWS_COMPARED, TRUE_DISTANCES, Collector, cap, offer
from lknn.core.panels import Panels, Queries
from lknn.core.seats import WAITING, Seats, drop_distant, make_seats, seat, set_bound, vacate
from lknn.core.simd import DEPTH, LANES, lowest_bit, prefetch, prefetch_row
from lknn.core.tiles import (
    DOT,
    EQUAL_WORDS,
    LARGEST,
    POWER,
    SHORTLIST_BITS,
    SUM,
    dot_tile,
    equal_words_tile,
    largest_tile,
    lowest_lanes,
    power_tile,
    shared_bits_tile,
    shortlist_tile,
    sum_tile,
)

_STRIDE = 32  # panels between looks at the survivors
_BATCH = 64  # survivors decided together, so that their cache misses overlap


class Route(NamedTuple):
    """Which queries visit which cells.

    Bit b of `visits[c, w]` sends query `queries[w * LANES + b]` to cell `first_cell + c`.
    """

    first_cell: int
    queries: np.ndarray
    visits: np.ndarray


class _Survivors(NamedTuple):
    """Pairs that wait for their true distance."""

    held: np.ndarray  # one number: how many
    queries: np.ndarray
    places: np.ndarray
    distances: np.ndarray
    hits: np.ndarray  # see tiles.py
    shortlist: np.ndarray
    picks: np.ndarray
    farthest: np.ndarray


def scan(
    rows: Rows, panels: Panels, queries: Queries, route: Route, best: Collector, work: np.ndarray
) -> None:
    """Offer `best` every row of the route's cells that can be among a query's nearest."""
    room = _BATCH + _STRIDE * DEPTH * LANES
    survivors = _Survivors(
        np.zeros(1, np.int64),
        np.empty(room, np.uint32),
        np.empty(room, np.uint32),
        np.empty(room),
        np.empty((_STRIDE, DEPTH + 1), np.uint32),
        np.empty((DEPTH, LANES), np.float32),
        np.empty(LANES, np.int64),
        np.empty(DEPTH),
    )
    _scan(rows, panels, queries, route, best, make_seats(queries), survivors, work)


@kernel
def _scan(
    rows: Rows,
    panels: Panels,
    queries: Queries,
    route: Route,
    best: Collector,
    seats: Seats,
    survivors: _Survivors,
    work: np.ndarray,
) -> None:
    cells, words = route.visits.shape
    for offset in range(cells):
        cell, word, filled = route.first_cell + offset, 0, np.int64(0)
        start, stop = rows.cell_starts[cell], rows.cell_starts[cell + 1]
        while word < words:
            waiting = int(np.int64(0))  # not a literal, for which Numba would compile again
            while word < words and waiting < WAITING:
                visitors = np.int64(route.visits[offset, word])
                while visitors:
                    query = route.queries[word * LANES + lowest_bit(visitors)]
                    prefetch(best.distances, query)
                    prefetch_row(queries.points, query)
                    seats.waiting[waiting], waiting = query, waiting + 1
                    visitors &= visitors - 1
                word += 1
            work[CELLS_TRIED] += waiting
            if panels.starts[cell] == panels.starts[cell + 1]:
                work[ROWS_COMPARED] += waiting * (stop - start)
                for place in range(start, stop):
                    for turn in range(waiting):
                        _add(rows, survivors, seats.waiting[turn], place)
                _decide(rows, queries, best, survivors, work)
                continue
            waiting = drop_distant(rows, panels, queries, cell, waiting, best, seats)
            work[ROWS_COMPARED] += waiting * (stop - start)
            turn = int(np.int64(0))
            while True:
                while turn < waiting and filled < DEPTH:
                    seat(rows, panels, queries, cell, turn, filled, seats)
                    turn, filled = turn + 1, filled + 1
                if filled < DEPTH and (word < words or filled == 0):
                    break
                _sweep(rows, panels, queries, cell, filled, best, seats, survivors, work)
                filled = np.int64(0)
        _decide(rows, queries, best, survivors, work)


@inlined
def _sweep(
    rows: Rows,
    panels: Panels,
    queries: Queries,
    cell: int,
    filled: int,
    best: Collector,
    seats: Seats,
    survivors: _Survivors,
    work: np.ndarray,
) -> None:
    """Pass the seated queries over the cell."""
    vacate(seats, filled)
    stride = _STRIDE
    for slot in range(filled):
        if best.distances[seats.queries[slot], 0] == np.inf:
            stride = 1  # nothing can be ruled out yet: get a cut-off after a few rows
    if stride == 1 and _shortlist(rows, panels, queries, cell, filled, best, seats, survivors):
        stride = _STRIDE
    panel, last, stale = panels.starts[cell], panels.starts[cell + 1], True
    while panel < last:
        for slot in range(filled if stale else 0):
            set_bound(rows, panels, queries, cell, slot, best, seats)
        stop = min(panel + stride, last)
        for hit in range(_run_tile(rows.tile, panels, seats, survivors.hits, panel, stop)):
            outnumbered = panels.copies[survivors.hits[hit, DEPTH]] >= best.distances.shape[1]
            if outnumbered and not len(best.listed):
                continue
            base = (
                rows.cell_starts[cell] + (survivors.hits[hit, DEPTH] - panels.starts[cell]) * LANES
            )
            real, slots = (1 << min(rows.cell_starts[cell + 1] - base, LANES)) - 1, 0
            for slot in range(DEPTH):
                slots |= (survivors.hits[hit, slot] & real != 0) << slot
            while slots:
                slot, slots = lowest_bit(slots), slots & (slots - 1)
                lanes = survivors.hits[hit, slot] & real
                while lanes:
                    _add(rows, survivors, seats.queries[slot], base + lowest_bit(lanes))
                    lanes &= lanes - 1
        stale = stride < _STRIDE or survivors.held[0] >= _BATCH
        if stale:
            _decide(rows, queries, best, survivors, work)
        panel, stride = stop, min(2 * stride, _STRIDE)


@inlined
def _run_tile(
    tile: int, panels: Panels, seats: Seats, hits: np.ndarray, first: int, stop: int
) -> int:
    words, terms, probes, bounds = panels.words, panels.terms, seats.probes, seats.bounds
    if tile == DOT:
        return dot_tile(words, terms, probes, bounds, hits, first, stop)
    if tile == SUM:
        return sum_tile(words, terms, probes, bounds, hits, first, stop)
    if tile == LARGEST:
        return largest_tile(words, terms, probes, bounds, hits, first, stop)
    if tile == POWER:
        return power_tile(words, terms, probes, bounds, hits, first, stop)
    if tile == EQUAL_WORDS:
        return equal_words_tile(words, terms, probes, bounds, hits, first, stop)
    return shared_bits_tile(words, terms, probes, bounds, hits, first, stop)


@inlined
def _shortlist(
    rows: Rows,
    panels: Panels,
    queries: Queries,
    cell: int,
    filled: int,
    best: Collector,
    seats: Seats,
    survivors: _Survivors,
) -> bool:
    """Give new queries a cut-off: the true distance to the farthest of k rows that look near.

    That takes k true distances, where taking rows as they come takes several times as many.
    """
    k, start = best.distances.shape[1], rows.cell_starts[cell]
    whole = (rows.cell_starts[cell + 1] - start) // LANES
    turns = -(-k // (LANES * 5 // 8))
    if rows.tile != DOT or whole < turns or len(best.listed):
        return False
    size, found = min(whole // turns, (1 << SHORTLIST_BITS) // LANES), survivors.shortlist
    survivors.farthest[:] = 0
    for turn in range(turns):
        first = panels.starts[cell] + turn * size
        # A last, partly filled panel can come along: its empty lanes never score lowest.
        stop = panels.starts[cell + 1] if size == whole else first + size
        stop = min(stop, first + (1 << SHORTLIST_BITS) // LANES)
        shortlist_tile(panels.words, panels.terms, seats.probes, seats.bounds, found, first, stop)
        for slot in range(filled):
            lanes, query, picked = lowest_lanes(found, slot, -(-k // turns)), seats.queries[slot], 0
            prefetch_row(queries.values, query)
            while lanes:
                marked = np.float32(found[slot, lowest_bit(lanes)]).view(np.int32)
                place = start + turn * size * LANES + (marked & (1 << SHORTLIST_BITS) - 1)
                prefetch_row(rows.values, place)
                survivors.picks[picked], picked, lanes = place, picked + 1, lanes & (lanes - 1)
            for place in survivors.picks[:picked]:
                true = distance(rows.code, rows.p, rows.values, place, queries.values, query)
                survivors.farthest[slot] = max(survivors.farthest[slot], true)
    for slot in range(filled):
        cap(best, seats.queries[slot], survivors.farthest[slot])
    return True


@inlined
def _add(rows: Rows, survivors: _Survivors, query: int, place: int) -> None:
    prefetch_row(rows.values, place)
    at = np.uint64(survivors.held[0])
    survivors.queries[at], survivors.places[at] = query, place
    survivors.held[0] += 1


@inlined
def _decide(
    rows: Rows, queries: Queries, best: Collector, survivors: _Survivors, work: np.ndarray
) -> None:
    """All the distances first, with no branch on any; then the heaps."""
    kept = np.uint64(0)
    for at in range(survivors.held[0]):
        query, place = survivors.queries[at], survivors.places[at]
        prefetch(rows.numbers, place)
        prefetch(best.numbers, query)
        prefetch(best.places, query)
        true = distance(
            rows.code, rows.p, rows.values, np.int64(place), queries.values, np.int64(query)
        )
        survivors.queries[kept], survivors.places[kept] = query, place
        survivors.distances[kept] = true
        kept += np.uint64(true <= best.distances[query, 0])
    for at in range(kept):
        place = survivors.places[at]
        offer(
            best,
            survivors.queries[at],
            survivors.distances[at],
            rows.numbers[place],
            np.int64(place),
        )
    work[TRUE_DISTANCES] += survivors.held[0]
    survivors.held[0] = 0
