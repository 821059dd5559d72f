"""This is the scan on short codes, which is quicker than the exact one but may miss a row.

A pair of a query and a row passes three tests, each dearer and more precise than the last:

1. The signs estimate its score. It goes on unless that is some standard errors past the query's
   cut-off. This is the only step that loses neighbours in practice.
2. The bytes estimate its score, with a bound on the error. A query's cut-off is the k-th lowest of
   those upper bounds, and a pair whose lower bound is within it is shortlisted.
3. When all the cells have been scanned, the pairs that are still within the cut-off are re-ranked.
   Those are only a few more than k, so the true rows are hardly read.

This module has the first step, and `shortlist` the other two.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lknn.kernels.distances import Rows
from lknn.kernels.jit import aligned_zeros, inlined, kernel, plain
from lknn.kernels.parts import RUN_ROWS, Part, Reads, Route, routes_by_part
from lknn.kernels.shortlist import (
    BYTE_ERROR,
    Pairs,
    Shortlist,
    byte_score,
    cutoff_of,
    finish,
    make_pairs,
    make_shortlists,
    refine,
)
from lknn.kernels.sign_codes import LARGE, LENGTH, LEVEL, MARGIN, SignCodes, SignQueries
from lknn.kernels.sign_tiles import (
    FLOOR,
    centre_products,
    least_scores,
    list_hits,
    row_products,
    sign_tile,
)
from lknn.kernels.simd import DEPTH, LANES, lowest_bit, prefetch, prefetch_row
from lknn.kernels.tiles import FACTOR, OFFSET, SLACK, STEP, lowest_lanes
from lknn.kernels.topk import CELLS_TRIED, ROWS_COMPARED, TopK

# The standard error of a score from signs is this, times the query's length and the entry's step.
# It follows from how well signs, and three levels, correlate with normal values: 0.798 and 0.9.
_SIGN_ERROR = 1.547
_STRIDE = 32  # blocks between looks at the cut-offs
_BATCH = 512  # pairs that are refined together
_MOST_PAIRS = _BATCH + (DEPTH * _STRIDE + 1) * LANES
_MOST_SEEDS = LANES * 3 // 4
_FAR = np.float32(1e38)


class _Tile(NamedTuple):
    """This holds a cell's visitors, of which DEPTH are in the tile's slots at a time."""

    visitors: np.ndarray
    cells: np.ndarray  # the cell, once for each of them
    products: np.ndarray  # of their bytes with the centre's
    floors: np.ndarray
    bounds: np.ndarray  # (DEPTH, 4): see sign_tiles.py
    hits: np.ndarray
    scores: np.ndarray  # (DEPTH, LANES)


class _Scan(NamedTuple):
    """This has all that the scan of one part reads and writes."""

    rows: Rows
    codes: SignCodes
    queries: SignQueries
    guests: bool
    tile: _Tile
    pairs: Pairs
    seen: np.ndarray  # for each query, a bit for each cell that it has visited so far
    shortlist: Shortlist
    reads: Reads


def scan_signs(
    parts: Sequence[Part[SignCodes]],
    queries: SignQueries,
    routes: Iterable[Route],
    guests: bool,
    best: TopK,
    work: np.ndarray,
) -> None:
    """Push to `best` the rows of the routes' cells that look to be among a query's nearest.

    With `guests`, rows are also met in their second cells.
    """
    count = len(queries.values)
    tile, pairs = _make_tile(count), make_pairs(_MOST_PAIRS)
    shortlists = make_shortlists(parts, best, work, _MOST_PAIRS)
    seen = [np.zeros((count, part.cells // 8 + 1), np.uint8) for part in parts]
    for at, route in routes_by_part(parts, routes):
        with parts[at].reading() as reads:
            own = seen[at], shortlists[at], reads
            _scan(_Scan(parts[at].rows, parts[at].codes, queries, guests, tile, pairs, *own), route)
    for part, shortlist in zip(parts, shortlists, strict=True):
        with part.reading() as reads:
            finish(part.rows, queries, shortlist, reads)


def estimate_pairs(
    parts: Sequence[Part[SignCodes]],
    queries: SignQueries,
    query_ids: np.ndarray,
    positions: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Say how the scan sees some pairs of a query and a row, and give each row's second cell.

    A pair's five estimates are its score from the signs and that one's standard error, in the row's
    own cell and then in its second, and lastly its score from the bytes.
    """
    estimates, seconds = np.zeros((len(positions), 5), np.float32), np.zeros(len(positions), int)
    for part in parts:
        starts, own = part.rows.cell_starts, positions - part.rows.first_position
        pairs = np.flatnonzero((own >= 0) & (own < starts[-1]))
        cells = np.repeat(np.searchsorted(starts, own[pairs], "right")[:, None] - 1, 2, axis=1)
        given = (
            plain(query_ids[pairs], np.int64),
            own[pairs],
            cells,
            np.empty(len(pairs) + DEPTH, np.float32),
        )
        with part.reading() as reads:
            _estimate(
                part.rows, part.codes, queries, *given, _make_tile(1), found := estimates[pairs]
            )
            reads.cells[cells], reads.coded_runs[own[pairs] // RUN_ROWS] = True, True
        estimates[pairs], seconds[pairs] = found, part.first_cell + cells[:, 1]
    return estimates, seconds


def _make_tile(queries: int) -> _Tile:
    visitors, cells = np.zeros((2, queries + 2 * DEPTH), np.int64)
    products, floors = np.zeros((2, queries + DEPTH), np.float32)
    return _Tile(
        visitors,
        cells,
        products,
        floors,
        np.zeros((DEPTH, 4), np.float32),
        np.zeros((_STRIDE * DEPTH + 1, 2), np.uint32),
        aligned_zeros((DEPTH, LANES), np.float32),
    )


@kernel
def _scan(scan: _Scan, route: Route) -> None:
    """Sweep each cell with its visitors, a stride of blocks at a time.

    A query's cut-off moves only between sweeps, so what it finds does not depend on the others.
    """
    rows, codes, tile, shortlist = scan.rows, scan.codes, scan.tile, scan.shortlist
    for offset in range(len(route.visits)):
        cell, count = route.first_cell + offset, _gather(route, offset, scan.queries, tile)
        own = rows.cell_starts[cell + 1] - rows.cell_starts[cell]
        size = codes.counts[cell] if scan.guests else own
        shortlist.work[CELLS_TRIED] += count
        shortlist.work[ROWS_COMPARED] += count * size
        scan.reads.cells[cell] |= count > 0
        block, end = codes.starts[cell], codes.starts[cell] * LANES + size
        seeds = bool(route.is_first) and shortlist.best.k <= _MOST_SEEDS
        for turn in range(count):
            tile.floors[turn], tile.cells[turn] = -np.inf, cell
        _multiply_centre(codes, scan.queries, count, tile)
        while count and block * LANES < end:
            last, held = min(block + _STRIDE, -(-end // LANES)), 0
            for first in range(0, count, DEPTH):
                held = _sweep(scan, cell, block, last, first, count, seeds, held)
                if held >= _BATCH or first + DEPTH >= count:
                    held = _look_up(scan, held, end)
                    refine(rows, codes, scan.queries, scan.pairs, held, shortlist, scan.reads)
                    held = 0
            block, seeds = block if seeds else last, False
        for turn in range(count if scan.guests else 0):
            scan.seen[np.uint64(tile.visitors[turn]), np.uint64(cell >> 3)] |= 1 << (cell & 7)


@inlined
def _gather(route: Route, offset: int, queries: SignQueries, tile: _Tile) -> int:
    """List the visitors of one of a route's cells, and return their count."""
    count = 0
    for word in range(route.visits.shape[1]):
        lanes = np.int64(route.visits[offset, word])
        while lanes:
            bit = np.uint64(word * LANES + lowest_bit(lanes))
            tile.visitors[np.uint64(count)] = query = route.queries[bit]
            prefetch(queries.terms, query)
            count, lanes = count + 1, lanes & (lanes - 1)
    return count


@inlined
def _multiply_centre(codes: SignCodes, queries: SignQueries, count: int, tile: _Tile) -> None:
    own = queries.words, queries.terms, tile.visitors
    centre_products(codes.centres, tile.cells, *own, count, tile.products)


@inlined
def _sweep(
    scan: _Scan, cell: int, block: int, last: int, first: int, count: int, seeds: bool, held: int
) -> int:
    """Run the tile over some blocks for DEPTH visitors, list its hits, and count all the pairs.

    A query with no cut-off would pass every row. So a sweep for `seeds` passes only the few that
    look nearest, and sets floors by which the same blocks' next sweep leaves those out.
    """
    codes, queries, tile, shortlist = scan.codes, scan.queries, scan.tile, scan.shortlist
    for slot in range(DEPTH):
        turn = np.uint64(first + slot)
        query, later = tile.visitors[turn], tile.visitors[turn + np.uint64(DEPTH)]
        prefetch_row(queries.signs, later)
        prefetch_row(shortlist.uppers, later)
        if scan.guests:
            prefetch_row(scan.seen, query)
        base = _load(codes, queries, query, cell, tile.products[turn], tile.bounds, slot)
        tile.bounds[slot, OFFSET] = min(cutoff_of(shortlist, query) - base, _FAR)
        tile.bounds[slot, FLOOR], tile.floors[turn] = tile.floors[turn], -np.inf
    for own in range(block, last if first == 0 else block):
        prefetch_row(codes.entries, own)
    given = codes.signs, codes.sign_terms, queries.signs, tile.visitors, first, tile.bounds
    if seeds:
        least_scores(*given, tile.scores, block, last)
        for slot in range(DEPTH):
            lanes, limit = lowest_lanes(tile.scores, slot, shortlist.best.k + 2), -_FAR
            for lane in range(LANES):
                limit = max(limit, tile.scores[slot, lane] if lanes >> lane & 1 else -_FAR)
            limit = min(limit, tile.bounds[slot, OFFSET])
            tile.bounds[slot, OFFSET] = tile.floors[first + slot] = limit
    for slot in range(count - first, DEPTH):
        tile.bounds[slot, OFFSET] = -np.inf
    hits = sign_tile(*given, tile.hits, block, last)
    return int(list_hits(tile.hits, hits, first, scan.pairs.positions, scan.pairs.queries, held))


@inlined
def _load(
    codes: SignCodes,
    queries: SignQueries,
    query: int,
    cell: int,
    product: float,
    bounds: np.ndarray,
    slot: int,
) -> float:
    """Fill in a slot's FACTOR and SLACK, and return the least that the centre adds to a score."""
    terms, own, centre = queries.terms, np.uint64(query), np.uint64(cell)
    level, length = terms[own, LEVEL], min(terms[own, LENGTH], np.float32(1e19))
    error = np.float32(_SIGN_ERROR) * terms[own, MARGIN] * length
    bounds[slot, FACTOR] = np.float32(4) * level
    bounds[slot, SLACK] = np.float32(-2) * level * terms[own, LARGE] - error
    share = np.float32(2) * codes.centre_terms[centre, STEP] * product
    return -terms[own, STEP] * (share + BYTE_ERROR * codes.centre_terms[centre, LENGTH])


@inlined
def _look_up(scan: _Scan, held: int, end: int) -> int:
    """Turn the listed entries and turns into rows and queries, and return how many pairs are left.

    Entries from `end` on are dropped, as is a row that its query has met in its other cell.
    """
    codes, pairs, visitors = scan.codes, scan.pairs, scan.tile.visitors
    # Damaged codes are found only after the scan, and must not lead out of the arrays.
    last_row, last_cell = np.uint32(len(codes.words) - 1), np.uint32(len(codes.counts) - 1)
    for at in range(held):
        place, query = np.uint64(pairs.positions[at]), np.uint64(visitors[pairs.queries[at]])
        block, column = place // np.uint64(LANES), place % np.uint64(LANES) * np.uint64(2)
        other = min(codes.entries[block, column + np.uint64(1)], last_cell)
        was_met = scan.guests and scan.seen[query, np.uint32(other >> 3)] >> (other & 7) & 1
        pairs.positions[at], pairs.queries[at] = min(codes.entries[block, column], last_row), query
        pairs.passed[at] = (was_met == 0) & (place < np.uint64(end))
    kept = np.uint64(0)
    for at in range(held):
        pairs.queries[kept], pairs.positions[kept] = pairs.queries[at], pairs.positions[at]
        kept += pairs.passed[at]
    return int(np.int64(kept))


@inlined
def _find_guest(rows: Rows, codes: SignCodes, cell: int, row: int) -> int:
    """Return the place of a row's entry among a cell's guests, which are in the order of rows."""
    first = codes.starts[cell] * LANES
    high = first + codes.counts[cell] - 1
    low = min(first + rows.cell_starts[cell + 1] - rows.cell_starts[cell], high)
    while low < high:
        middle = (low + high) // 2
        is_before = codes.entries[middle // LANES, middle % LANES * 2] < row
        low, high = (middle + 1, high) if is_before else (low, middle)
    return int(low)


@kernel
def _estimate(
    rows: Rows,
    codes: SignCodes,
    queries: SignQueries,
    query_ids: np.ndarray,
    positions: np.ndarray,
    cells: np.ndarray,
    products: np.ndarray,
    tile: _Tile,
    out: np.ndarray,
) -> None:
    """Fill in the estimates, and the second column of `cells`, whose first has the rows' own."""
    given = codes.signs, codes.sign_terms, queries.signs, tile.visitors, 0, tile.bounds
    row_products(
        codes.words, positions, queries.words, queries.terms, query_ids, len(out), products
    )
    for pair in range(len(out)):
        tile.visitors[0] = query = query_ids[pair]
        for copy in range(2):
            cell, row = cells[pair, copy], positions[pair]
            place = codes.starts[cell] * LANES + row - rows.cell_starts[cells[pair, 0]]
            if cell != cells[pair, 0]:
                place = _find_guest(rows, codes, cell, row)
            block, lane = place // LANES, place % LANES
            if copy == 0:
                cells[pair, 1] = min(codes.entries[block, 2 * lane + 1], len(codes.counts) - 1)
            tile.cells[0] = cell
            _multiply_centre(codes, queries, 1, tile)
            base = _load(codes, queries, query, cell, tile.products[0], tile.bounds, 0)
            least_scores(*given, tile.scores, block, block + 1)
            error = _SIGN_ERROR * min(queries.terms[query, LENGTH], 1e19)
            out[pair, 2 * copy] = tile.scores[0, lane] + base
            out[pair, 2 * copy + 1] = error * codes.sign_terms[block, STEP, lane]
        out[pair, 4] = byte_score(codes, queries, query, row, products[pair])[0]
