"""This is the cell-major scan, which reads each cell once for all the queries routed to it.

Tiles rule rows out in low precision, under a bound that holds whatever the rounding. Every other
row is re-ranked by its true float64 distance, so the answer is that of comparing with them all.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lknn.kernels.blocks import QuantizedBlocks
from lknn.kernels.distances import Rows
from lknn.kernels.jit import inlined, kernel
from lknn.kernels.parts import Part, Reads, Route, routes_by_part
from lknn.kernels.query_codes import PreparedQueries
from lknn.kernels.query_tile import (
    WAITING,
    QueryTile,
    drop_distant,
    first_block_needed,
    load_query,
    make_query_tile,
    mask_unused,
    set_bound,
    uses_own_bytes,
)
from lknn.kernels.rerank import Candidates, add_candidate, make_candidates, rerank
from lknn.kernels.simd import (
    DEPTH,
    I64,
    LANES,
    Array,
    Code,
    Value,
    lowest_bit,
    prefetch,
    prefetch_row,
    vectorized,
)
from lknn.kernels.tiles import (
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
from lknn.kernels.topk import CELLS_TRIED, ROWS_COMPARED, TopK

_STRIDE = 32  # blocks between looks at the candidates
_RUN_WORDS = 16
_BATCH = 64  # candidates re-ranked together, so that their cache misses overlap


class _Scratch(NamedTuple):
    hits: np.ndarray  # see tiles.py
    shortlist: np.ndarray  # the scores from which `_shortlist` picks
    picked: np.ndarray  # (blocks of a cell, DEPTH): masks of the rows that it has picked
    candidates: Candidates
    reads: Reads


def scan(
    parts: Sequence[Part[QuantizedBlocks]],
    queries: PreparedQueries,
    routes: Iterable[Route],
    best: TopK,
    work: np.ndarray,
) -> None:
    """Push to `best` every row of the routes' cells that can be among a query's nearest."""
    room = (
        np.empty((_STRIDE, DEPTH + 1), np.uint32),
        np.empty((DEPTH, LANES), np.float32),
        np.zeros((max(np.diff(part.codes.starts).max() for part in parts), DEPTH), np.uint32),
        make_candidates(_BATCH + DEPTH * max(_STRIDE * LANES, 2 * best.k + LANES)),
    )
    tile = make_query_tile(queries)
    for at, route in routes_by_part(parts, routes):
        with parts[at].reading() as reads:
            scratch = _Scratch(*room, reads)
            _scan(parts[at].rows, parts[at].codes, queries, route, best, tile, scratch, work)


@kernel
def _scan(
    rows: Rows,
    blocks: QuantizedBlocks,
    queries: PreparedQueries,
    route: Route,
    best: TopK,
    tile: QueryTile,
    scratch: _Scratch,
    work: np.ndarray,
) -> None:
    """Gather each cell's visitors, drop the distant ones, and sweep the rest DEPTH at a time.

    A cell too small to have blocks is re-ranked whole.
    """
    cells, words = route.visits.shape
    for offset in range(cells):
        cell, word, filled = route.first_cell + offset, 0, 0
        start, stop = rows.cell_starts[cell], rows.cell_starts[cell + 1]
        own_bytes = uses_own_bytes(rows, blocks, cell)
        while word < words:
            waiting = 0
            while word < words and waiting < WAITING:
                is_run = word % _RUN_WORDS == 0 and word + _RUN_WORDS <= words
                if is_run and not _any_visitor(route.visits, offset, word):
                    word += _RUN_WORDS
                    continue
                visitors = np.int64(route.visits[offset, word])
                while visitors:
                    query = route.queries[word * LANES + lowest_bit(visitors)]
                    prefetch(best.distances, query)
                    if own_bytes:
                        prefetch_row(queries.words, query)
                        prefetch(queries.rounding, query)
                    else:
                        prefetch_row(queries.points, query)
                    tile.waiting[waiting], waiting = query, waiting + 1
                    visitors &= visitors - 1
                word += 1
            work[CELLS_TRIED] += waiting
            has_blocks = blocks.starts[cell] < blocks.starts[cell + 1]
            if has_blocks:
                waiting = drop_distant(rows, blocks, queries, cell, waiting, best, tile)
            work[ROWS_COMPARED] += waiting * (stop - start)
            scratch.reads.cells[cell] |= waiting > 0
            if not has_blocks:
                for position in range(start, stop):
                    for turn in range(waiting):
                        add_candidate(rows, best, scratch.candidates, tile.waiting[turn], position)
                rerank(rows, queries.values, best, scratch.candidates, scratch.reads, work)
                continue
            turn = 0
            while True:
                while turn < waiting and filled < DEPTH:
                    load_query(rows, blocks, queries, cell, turn, filled, tile)
                    turn, filled = turn + 1, filled + 1
                if filled < DEPTH and (word < words or filled == 0):
                    break
                _sweep(rows, blocks, queries, cell, filled, best, tile, scratch, work)
                filled = 0
        rerank(rows, queries.values, best, scratch.candidates, scratch.reads, work)


@vectorized(I64)
def _any_visitor(code: Code, visits: Array, cell: Value, word: Value) -> Value:
    """Test a run of a cell's words at once. Among many cells, most runs are empty."""
    return visits.load((cell, word), _RUN_WORDS).compare("!=", 0).mask().to(I64)


@inlined
def _sweep(
    rows: Rows,
    blocks: QuantizedBlocks,
    queries: PreparedQueries,
    cell: int,
    filled: int,
    best: TopK,
    tile: QueryTile,
    scratch: _Scratch,
    work: np.ndarray,
) -> None:
    """Run the tile over the cell for the loaded queries, and add its hits to the candidates.

    The bounds are tightened whenever the candidates have been re-ranked.
    """
    mask_unused(tile, filled)
    # If nothing can be ruled out yet, a short stride gets a cut-off after a few rows.
    stride = 1 if _lacks_cutoff(filled, best, tile) else _STRIDE
    shortlisted = stride == 1 and _shortlist(rows, blocks, cell, filled, best, tile, scratch)
    first, last = blocks.starts[cell], blocks.starts[cell + 1]
    block = begin = first_block_needed(blocks, cell, filled, tile)
    work[ROWS_COMPARED] -= filled * (begin - first) * LANES
    stale = shortlisted
    while block < last:
        if stale:
            rerank(rows, queries.values, best, scratch.candidates, scratch.reads, work)
        for slot in range(filled if stale or block == begin else 0):
            set_bound(rows, blocks, queries, cell, slot, best, tile)
        stride = _STRIDE if shortlisted and not _lacks_cutoff(filled, best, tile) else stride
        stop = min(block + stride, last)
        for hit in range(_run_tile(rows, blocks, tile, scratch.hits, block, stop)):
            hit_block = scratch.hits[hit, DEPTH]
            outnumbered = blocks.copies[hit_block] >= best.k
            if outnumbered and not len(best.listed):
                continue
            base = rows.cell_starts[cell] + (hit_block - first) * LANES
            real, slots = (1 << min(rows.cell_starts[cell + 1] - base, LANES)) - 1, 0
            for slot in range(DEPTH):
                scratch.hits[hit, slot] &= real & ~scratch.picked[hit_block - first, slot]
                slots |= (scratch.hits[hit, slot] != 0) << slot
            while slots:
                slot, slots = lowest_bit(slots), slots & (slots - 1)
                lanes = np.int64(scratch.hits[hit, slot])
                while lanes:
                    position = base + lowest_bit(lanes)
                    add_candidate(rows, best, scratch.candidates, tile.queries[slot], position)
                    lanes &= lanes - 1
        stale = stride < _STRIDE or scratch.candidates.held[0] >= _BATCH
        block, stride = stop, min(2 * stride, _STRIDE)
    for block in range(last - first if shortlisted else 0):
        for slot in range(DEPTH):
            scratch.picked[block, slot] = 0
    if stale:
        rerank(rows, queries.values, best, scratch.candidates, scratch.reads, work)


@inlined
def _lacks_cutoff(filled: int, best: TopK, tile: QueryTile) -> bool:
    lacking = False
    for slot in range(filled):
        lacking |= best.distances[tile.queries[slot], 0] == np.inf
    return lacking


@inlined
def _run_tile(
    rows: Rows,
    blocks: QuantizedBlocks,
    tile: QueryTile,
    hits: np.ndarray,
    first: int,
    stop: int,
) -> int:
    """Run the metric's tile over blocks `first` to `stop`, and return the number of hits."""
    words, terms, query_words, bounds = blocks.words, blocks.terms, tile.query_words, tile.bounds
    if rows.tile_kind == DOT:
        return dot_tile(words, terms, query_words, bounds, hits, first, stop)
    if rows.tile_kind == SUM:
        return sum_tile(words, terms, query_words, bounds, hits, first, stop)
    if rows.tile_kind == LARGEST:
        return largest_tile(words, terms, query_words, bounds, hits, first, stop)
    if rows.tile_kind == POWER:
        return power_tile(words, terms, query_words, bounds, hits, first, stop)
    if rows.tile_kind == EQUAL_WORDS:
        return equal_words_tile(words, terms, query_words, bounds, hits, first, stop)
    return shared_bits_tile(words, terms, query_words, bounds, hits, first, stop)


@inlined
def _shortlist(
    rows: Rows,
    blocks: QuantizedBlocks,
    cell: int,
    filled: int,
    best: TopK,
    tile: QueryTile,
    scratch: _Scratch,
) -> bool:
    """Make candidates of k eligible rows that look near, so that new queries get a tight cut-off.

    Taking rows as they come would cost several times as many true distances.
    Returns False, having done nothing, for a radius search, a small cell, or any but the dot tile.
    """
    k, start = best.k, rows.cell_starts[cell]
    whole = (rows.cell_starts[cell + 1] - start) // LANES
    turns = -(-k // (LANES * 5 // 8))
    if rows.tile_kind != DOT or whole < turns or len(best.listed):
        return False
    size, found = min(whole // turns, (1 << SHORTLIST_BITS) // LANES), scratch.shortlist
    for turn in range(turns):
        first = blocks.starts[cell] + turn * size
        # A last, partly filled block can come along: its empty lanes never score lowest.
        stop = blocks.starts[cell + 1] if size == whole else first + size
        stop = min(stop, first + (1 << SHORTLIST_BITS) // LANES)
        shortlist_tile(
            blocks.words, blocks.terms, tile.query_words, tile.bounds, found, first, stop
        )
        for slot in range(filled):
            query, missing, count, done = tile.queries[slot], -(-k // turns), 0, 0
            while missing > 0 and count < LANES:
                count += missing
                lanes = lowest_lanes(found, slot, count) & ~done
                done |= lanes
                while lanes:
                    marked = np.float32(found[slot, lowest_bit(lanes)]).view(np.int32)
                    offset = turn * size * LANES + (marked & (1 << SHORTLIST_BITS) - 1)
                    # Damage shows only after the scan, and must not lead out of the cell.
                    offset = min(offset, rows.cell_starts[cell + 1] - start - 1)
                    scratch.picked[offset // LANES, slot] |= 1 << offset % LANES
                    missing -= add_candidate(rows, best, scratch.candidates, query, start + offset)
                    lanes &= lanes - 1
    return True
