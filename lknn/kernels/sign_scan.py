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
from lknn.kernels.jit import aligned_zeros, inlined, kernel
from lknn.kernels.parts import Part, Reads, Route, routes_by_part
from lknn.kernels.shortlist import (
    BYTE_ERROR,
    Pairs,
    Shortlist,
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
    sign_tile,
)
from lknn.kernels.simd import DEPTH, LANES, lowest_bit, prefetch, prefetch_row
from lknn.kernels.tags import is_eligible
from lknn.kernels.tiles import FACTOR, OFFSET, SLACK, STEP, lowest_lanes
from lknn.kernels.topk import CELLS_TRIED, ROWS_COMPARED, TopK

# The standard error of a score from signs is this, times the query's length and the entry's step.
# It follows from how well signs, and three levels, correlate with normal values: 0.798 and 0.9.
SIGN_ERROR = 1.547
_STRIDE = 32  # blocks between looks at the cut-offs
_BATCH = 512  # pairs that are refined together
_MOST_PAIRS = _BATCH + (DEPTH * _STRIDE + 1) * LANES
_MOST_SEEDS = LANES * 3 // 4
_FAR = np.float32(1e38)


class SignTile(NamedTuple):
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
    tile: SignTile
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
    tile, pairs = make_tile(count), make_pairs(_MOST_PAIRS)
    shortlists = make_shortlists(parts, best, work, _MOST_PAIRS)
    seen = [np.zeros((count, part.cells // 8 + 1), np.uint8) for part in parts]
    for at, route in routes_by_part(parts, routes):
        with parts[at].reading() as reads:
            own = seen[at], shortlists[at], reads
            _scan(_Scan(parts[at].rows, parts[at].codes, queries, guests, tile, pairs, *own), route)
    for part, shortlist in zip(parts, shortlists, strict=True):
        with part.reading() as reads:
            finish(part.rows, queries, shortlist, reads)


def make_tile(queries: int) -> SignTile:
    visitors, cells = np.zeros((2, queries + 2 * DEPTH), np.int64)
    products, floors = np.zeros((2, queries + DEPTH), np.float32)
    return SignTile(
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
        multiply_centre(codes, scan.queries, count, tile)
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
def _gather(route: Route, offset: int, queries: SignQueries, tile: SignTile) -> int:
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
def multiply_centre(codes: SignCodes, queries: SignQueries, count: int, tile: SignTile) -> None:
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
        base = set_bounds(codes, queries, query, cell, tile.products[turn], tile.bounds, slot)
        tile.bounds[slot, OFFSET] = min(cutoff_of(shortlist, query) - base, _FAR)
        tile.bounds[slot, FLOOR], tile.floors[turn] = tile.floors[turn], -np.inf
    for own in range(block, last if first == 0 else block):
        prefetch_row(codes.entries, own)
    given = codes.signs, codes.sign_terms, queries.signs, tile.visitors, first, tile.bounds
    if seeds:
        least_scores(*given, tile.scores, block, last)
        wanted = (shortlist.best.k + 2) * (2 if len(scan.rows.tags) else 1)  # Some are ineligible.
        for slot in range(DEPTH):
            lanes, limit = lowest_lanes(tile.scores, slot, wanted), -_FAR
            for lane in range(LANES):
                limit = max(limit, tile.scores[slot, lane] if lanes >> lane & 1 else -_FAR)
            limit = min(limit, tile.bounds[slot, OFFSET])
            tile.bounds[slot, OFFSET] = tile.floors[first + slot] = limit
    for slot in range(count - first, DEPTH):
        tile.bounds[slot, OFFSET] = -np.inf
    hits = sign_tile(*given, tile.hits, block, last)
    return int(list_hits(tile.hits, hits, first, scan.pairs.positions, scan.pairs.queries, held))


@inlined
def set_bounds(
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
    error = np.float32(SIGN_ERROR) * terms[own, MARGIN] * length
    bounds[slot, FACTOR] = np.float32(4) * level
    bounds[slot, SLACK] = np.float32(-2) * level * terms[own, LARGE] - error
    share = np.float32(2) * codes.centre_terms[centre, STEP] * product
    return -terms[own, STEP] * (share + BYTE_ERROR * codes.centre_terms[centre, LENGTH])


@inlined
def _look_up(scan: _Scan, held: int, end: int) -> int:
    """Turn the listed entries and turns into rows and queries, and return how many pairs are left.

    Entries from `end` on are dropped, as is a row that its query has met in its other cell. So is
    an ineligible row, whose score must not become a cut-off.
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
        eligible = is_eligible(scan.rows.tags, pairs.positions[at], scan.shortlist.best.tags, query)
        pairs.passed[at] = (was_met == 0) & (place < np.uint64(end)) & eligible
    kept = np.uint64(0)
    for at in range(held):
        pairs.queries[kept], pairs.positions[kept] = pairs.queries[at], pairs.positions[at]
        kept += pairs.passed[at]
    return int(np.int64(kept))
