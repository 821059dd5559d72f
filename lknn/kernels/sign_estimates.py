"""This module says how the scan on short codes sees given pairs, from which its misses follow."""

from collections.abc import Sequence

import numpy as np

from lknn.kernels.distances import Rows
from lknn.kernels.jit import inlined, kernel, plain
from lknn.kernels.parts import RUN_ROWS, Part
from lknn.kernels.shortlist import byte_score
from lknn.kernels.sign_codes import LENGTH, SignCodes, SignQueries
from lknn.kernels.sign_scan import SIGN_ERROR, SignTile, make_tile, multiply_centre, set_bounds
from lknn.kernels.sign_tiles import least_scores, row_products
from lknn.kernels.simd import DEPTH, LANES
from lknn.kernels.tiles import STEP


def estimate_pairs(
    parts: Sequence[Part[SignCodes]],
    queries: SignQueries,
    query_ids: np.ndarray,
    positions: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Give five estimates for each pair of a query and a row, and each row's second cell.

    They are its score from the signs and that one's standard error, in the row's own cell and then
    in its second, and lastly its score from the bytes.
    """
    estimates, seconds = np.zeros((len(positions), 5), np.float32), np.zeros(len(positions), int)
    for part in parts:
        starts, own = part.rows.cell_starts, positions - part.rows.first_position
        pairs = np.flatnonzero((own >= 0) & (own < starts[-1]))
        cells = np.repeat(np.searchsorted(starts, own[pairs], "right")[:, None] - 1, 2, axis=1)
        given = plain(query_ids[pairs], np.int64), own[pairs], cells
        scratch, found = (np.empty(len(pairs) + DEPTH, np.float32), make_tile(1)), estimates[pairs]
        with part.reading() as reads:
            _estimate(part.rows, part.codes, queries, *given, *scratch, found)
            reads.cells[cells], reads.coded_runs[own[pairs] // RUN_ROWS] = True, True
        estimates[pairs], seconds[pairs] = found, part.first_cell + cells[:, 1]
    return estimates, seconds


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
    tile: SignTile,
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
            multiply_centre(codes, queries, 1, tile)
            base = set_bounds(codes, queries, query, cell, tile.products[0], tile.bounds, 0)
            least_scores(*given, tile.scores, block, block + 1)
            error = SIGN_ERROR * min(queries.terms[query, LENGTH], 1e19)
            out[pair, 2 * copy] = tile.scores[0, lane] + base
            out[pair, 2 * copy + 1] = error * codes.sign_terms[block, STEP, lane]
        out[pair, 4] = byte_score(codes, queries, query, row, products[pair])[0]
