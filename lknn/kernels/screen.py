"""The screen spares an exact search the cells that its rows' leading principal axes rule out.

A projection brings no two vectors farther apart. So the distance on a few leading axes, less what
rounding can have changed, is a proven lower bound, whatever the other axes hold. The screen finds
the least such bound in each cell, at a fraction of the cost of scanning it. A query then visits its
most hopeful cells, and after them only those whose bounds are within its cut-off.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lknn.kernels.blocks import padded
from lknn.kernels.distances import Rows, reach
from lknn.kernels.jit import aligned_zeros, kernel, plain
from lknn.kernels.parts import Part, Route
from lknn.kernels.query_codes import (
    UNDERFLOW,
    PreparedQueries,
    largest_and_squared,
    quantize_query,
)
from lknn.kernels.simd import DEPTH, F32, LANES, Array, Code, Value, Variable, vectorized
from lknn.kernels.tiles import QUERY_ZERO, word_sums
from lknn.kernels.topk import ROWS_SCREENED, TopK

LEADING_LAYOUT = f"leading-{QUERY_ZERO}"
AXES_STEP = 32  # A search may use any multiple of this of the stored axes.
_MARGIN = 1e-4  # the share of a sum that float32 can change, on so few axes
_FAR = 1e30  # No two projected points lie so far apart.
_CACHED_WORDS = 1 << 16  # of the rows, which stay in the second-level cache while queries pass
_SECOND_PASS = 0.4  # of the way from a query's lowest bound to its cut-off


class LeadingCodes(NamedTuple):
    """These are projected points as unsigned bytes. The points of a cell share one step."""

    words: np.ndarray
    sizes: np.ndarray  # each one's squared length, a little understated, after every AXES_STEP axes
    steps: np.ndarray
    errors: np.ndarray  # no point of the cell was moved farther by rounding


def make_leading(rows: int, cells: int, width: int) -> LeadingCodes:
    words = aligned_zeros((rows, width // 4), np.int32)
    sizes = np.zeros((rows, width // AXES_STEP), np.float32)
    return LeadingCodes(words, sizes, *np.zeros((2, cells), np.float32))


def encode_points(points: np.ndarray, starts: np.ndarray, cells: slice, out: LeadingCodes) -> None:
    """Write the codes of some cells, given all the cells' `starts` and just their own points."""
    zeros = np.zeros((1, points.shape[1]), np.float32)
    _encode(points, starts, cells.start, cells.stop, zeros, out.words.view(np.uint8), out)


def screened_routes(
    parts: Sequence[Part[LeadingCodes]],
    points: np.ndarray,
    scale: float,
    queries: PreparedQueries,
    best: TopK,
    work: np.ndarray,
) -> Iterator[Route]:
    """Yield routes that together reach every row that can be among a query's nearest.

    Each must be scanned into `best` before the next is asked for. `points` are the projected
    queries, and `scale` is the projection's.
    """
    count, rows = len(points), parts[0].rows
    bounds, reaches = _cell_bounds(parts, points), np.zeros(padded(count, LANES))
    work[ROWS_SCREENED] += count * sum(len(part.rows.values) for part in parts)
    # This bounds the float32 error of projecting a vector, as a share of its length. A row within
    # the cut-off is no longer than the query's length and reach together.
    error = (len(queries.points[0]) + 4) * math.sqrt(points.shape[1]) * 2.0**-23
    lengths = np.pad(queries.lengths.astype(float) / queries.scale, (0, len(reaches) - count))

    def limits() -> np.ndarray:
        _measure_reaches(rows, queries, best, reaches)
        widest = reaches * (1 + error + _MARGIN) + 2 * error * lengths
        return (np.minimum(widest, _FAR / scale) * scale + UNDERFLOW).astype(np.float32)

    def route(above: np.ndarray | float, within: np.ndarray) -> Route:
        chosen = (bounds > above) & (bounds <= within)
        chosen[:, count:] = False
        visits = np.packbits(chosen, axis=1, bitorder="little").view(f"<u{LANES // 8}")
        return Route(0, np.arange(count), plain(visits, np.uint32))

    yield route(-np.inf, lowest := np.minimum(bounds.min(axis=0), limits()))
    gaps = np.maximum(np.minimum(limits(), bounds.mean(axis=0)) - lowest, 0)
    yield route(lowest, second := lowest + _SECOND_PASS * gaps)
    yield route(second, limits())


def _cell_bounds(parts: Sequence[Part[LeadingCodes]], points: np.ndarray) -> np.ndarray:
    """Bound each point's distance to each cell's points from below, as (cells, points or more)."""
    spaces = padded(len(points), LANES)
    own = make_leading(spaces, spaces, points.shape[1])
    encode_points(points, np.arange(len(points) + 1), slice(0, len(points)), own)
    levels = (own.words.view(np.uint8) - np.uint8(QUERY_ZERO)).view(np.int8)
    # A last word starts each sum, and cancels the rows' unsigned zero.
    words = np.column_stack([levels.view(np.int32), -QUERY_ZERO * levels.sum(1, dtype=np.int32)])
    lanes = aligned_zeros((spaces // LANES, words.shape[1], LANES), np.int32)
    lanes[:] = words.reshape(-1, LANES, words.shape[1]).transpose(0, 2, 1)
    own = own._replace(words=lanes, sizes=own.sizes[:, -1].copy())
    bounds = np.empty((sum(part.cells for part in parts), spaces), np.float32)
    for part in parts:
        out = bounds[part.first_cell :]
        with part.reading() as reads:
            _bound_cells(part.rows.cell_starts, part.codes, own, out)
            reads.coded_runs[:] = True
    return bounds


@kernel
def _encode(
    points: np.ndarray,
    starts: np.ndarray,
    first_cell: int,
    last_cell: int,
    zeros: np.ndarray,
    levels: np.ndarray,
    out: LeadingCodes,
) -> None:
    for cell in range(first_cell, last_cell):
        largest, base = np.float32(0), starts[first_cell]
        for row in range(starts[cell], starts[cell + 1]):
            largest = max(largest, largest_and_squared(points, row - base, zeros, 0)[0])
        for row in range(starts[cell], starts[cell + 1]):
            step, _, error = quantize_query(points, row - base, zeros, 0, largest, out.words, row)
            out.steps[cell], out.errors[cell] = step, max(out.errors[cell], step * (error + 0.01))
            size = np.int32(0)
            for run in range(out.sizes.shape[1]):
                for axis in range(AXES_STEP):
                    size += (
                        np.int32(levels[row, np.uint64(run * AXES_STEP + axis)]) - QUERY_ZERO
                    ) ** 2
                out.sizes[row, run] = step * step * size * (1 - _MARGIN)


@kernel
def _measure_reaches(rows: Rows, queries: PreparedQueries, best: TopK, out: np.ndarray) -> None:
    for query in range(len(queries.sizes)):
        out[query] = reach(rows.code, best.distances[query, 0], queries.sizes[query])


@kernel
def _bound_cells(
    starts: np.ndarray, codes: LeadingCodes, queries: LeadingCodes, out: np.ndarray
) -> None:
    first, cells = 0, len(starts) - 1
    while first < cells:
        last = first + 1
        while (
            last < cells and (starts[last] - starts[first]) * codes.words.shape[1] < _CACHED_WORDS
        ):
            last += 1
        for word in range(len(queries.words)):
            for cell in range(first, last):
                rows = codes.words, codes.sizes, starts[cell], starts[cell + 1]
                own = queries.words, queries.sizes, queries.steps, queries.errors, word
                _bound_cell(*rows, codes.steps[cell], codes.errors[cell], *own, out, cell)
        first = last


@vectorized()
def _bound_cell(
    code: Code,
    words: Array,
    sizes: Array,
    start: Value,
    stop: Value,
    step: Value,
    error: Value,
    query_words: Array,
    query_sizes: Array,
    query_steps: Array,
    query_errors: Array,
    word: Value,
    out: Array,
    cell: Value,
) -> None:
    """Write the bounds on one cell of LANES queries, which are one to a lane."""
    least, first_query = Variable(code.constant(float("inf"), F32, LANES)), word * LANES
    count = query_words.shape[1] - 1

    def load_words(column: Value) -> Value:
        return query_words.load((word, column, 0), LANES)

    with code.loop(start, stop, DEPTH) as first:
        rows = [(first + offset).minimum(stop - 1) for offset in range(DEPTH)]
        dots = word_sums(code, load_words, count, words, rows)
        factors = query_steps.load(first_query, LANES) * (step * -2)
        for row, dot in zip(rows, dots, strict=True):
            least.value = dot.times_plus(factors, sizes[row, count / (AXES_STEP // 4) - 1]).minimum(
                least.value
            )
    apart = (least.value + query_sizes.load(first_query, LANES)).maximum(0).call("llvm.sqrt")
    out[cell, first_query] = apart - query_errors.load(first_query, LANES) - error
