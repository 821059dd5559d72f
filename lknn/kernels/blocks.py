"""This module quantizes rows for the scan.

Each row is kept as signed bytes: its residual from its cell's centre, in units of its own step. The
quantization error is measured, so the scan can prove a row too far without reading the real one.
The blocks' layout depends on the CPU, so a machine of another kind makes stored ones again.
"""

import math
import sys
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lknn.kernels.distances import INNER_PRODUCT, Rows
from lknn.kernels.jit import aligned_zeros, inlined, kernel
from lknn.kernels.pairwise import products
from lknn.kernels.simd import F64, I8, I32, LANES, Array, Code, Value, Variable, vectorized
from lknn.kernels.tiles import (
    DOT,
    EQUAL_WORDS,
    QUERY_ZERO,
    ROW_LEVELS,
    SHARED_BITS,
    SIZE,
    STEP,
    SUM,
)
from lknn.threads import chunks, map_in_threads

if TYPE_CHECKING:
    from lknn.metrics import Metric

POINT_LANES = 16  # points are padded with zeros to a multiple of this
DIRECT_ROWS = 4  # a cell this small gets no block: its true distances cost less
BLOCK_LAYOUT = f"bytes-{LANES}-{QUERY_ZERO}"  # Stored blocks with another name cannot be scanned.
# A typical value is scaled to about 2**10. Rows and queries are then clamped to one box, which
# moves no two apart and keeps their float32 squares finite.
_TYPICAL_EXPONENT, CLAMP = 10, 2.0**50
# An inner product allows no clamping, but it needs no float32 squares, so it can use more range.
_FARTHEST_FOR_PRODUCTS = 100
_STRAY = 4096  # a row so many times farther out than a typical one has no say in its cell's centre
_NEAR_ORIGIN = 0.7  # of the mean length of a cell's rows
VALUES_AT_ONCE = 1 << 22
_CROWDED_ROWS = 8192  # only a pile of copies, which no centroid can part, makes a cell so large


class QuantizedBlocks(NamedTuple):
    """This is the scan's compact copy of a shard's rows, in blocks of LANES rows.

    Centres, radii and steps are in the coordinates (vector - origin) * scale, within ±clamp.
    """

    words: np.ndarray  # see tiles.py
    terms: np.ndarray
    starts: np.ndarray  # each cell's first block
    copies: np.ndarray  # every row of the block has this many copies with lower row ids
    centres: np.ndarray  # float32, of the padded width
    uncentred: np.ndarray  # a mask of the cells whose centre is the origin; see `_quantize`
    radii: np.ndarray  # no row of the cell is farther from its centre
    reaches: np.ndarray  # the same for each block, with the cell's earlier blocks
    errors: np.ndarray  # no row of the cell moved by more than this many of its steps
    origin: np.ndarray
    scale: float
    clamp: float
    margin: float  # the share of a float32 sum that rounding can change


def quantize_rows(
    stored: Rows, metric: "Metric", origin: np.ndarray, scale: float
) -> QuantizedBlocks:
    """Build the blocks for the metric's kind of tile.

    The counting tiles (Hamming and Jaccard) read the rows' own words. All others read quantized
    residuals. A typical vector's values are near 1 once `origin` is taken off and they are
    multiplied by `scale`.
    """
    rows, cell_starts = stored.values, stored.cell_starts
    sizes, width = np.diff(cell_starts), rows.shape[1]
    starts = np.r_[0, np.cumsum(np.where(sizes > DIRECT_ROWS, -(-sizes // LANES), 0))]
    counted = metric.tile_kind in (SHARED_BITS, EQUAL_WORDS)
    words = aligned_zeros((starts[-1], (width if counted else -(-width // 4)) + 1, LANES), np.int32)
    terms = aligned_zeros((starts[-1], 2, LANES), np.float32)
    blocks = QuantizedBlocks(
        words,
        terms,
        starts,
        copies=count_copies(stored, starts),
        centres=aligned_zeros((len(sizes), 0 if counted else padded(width)), np.float32),
        uncentred=np.zeros(len(sizes), bool),
        radii=np.zeros(len(sizes)),
        reaches=np.zeros(starts[-1]),
        errors=np.zeros(len(sizes)),
        origin=np.zeros(0),
        scale=1.0,
        clamp=CLAMP,
        margin=1e-5 + width * 1.2e-7,
    )
    if counted:
        _interleave(as_words(rows), metric.sizes(rows, width), cell_starts, blocks)
        return blocks
    vectors, factors = metric.vectors(rows, width)
    exponent = math.frexp(scale)[1] + _TYPICAL_EXPONENT
    if by_product := metric.code == INNER_PRODUCT:  # It needs the rows' own origin and lengths.
        origin, factors = np.zeros(width), np.ones(len(rows))
        farthest = max(-float(rows.min()), float(rows.max()))
        exponent = _FARTHEST_FOR_PRODUCTS - math.frexp(farthest)[1]
    scale, clamp = math.ldexp(1, min(exponent, 900)), sys.float_info.max if by_product else CLAMP
    blocks = blocks._replace(origin=origin, scale=scale, clamp=clamp)
    some = slice(None, None, max(1, len(rows) // 256))
    away = np.abs(vectors[some] * factors[some, None] - origin).max(axis=1)
    typical = np.quantile(away[away > 0], 0.5, method="lower") if away.any() else 1 / scale
    stray = _STRAY * float(typical) * scale

    def quantize(cells: slice) -> None:
        scratch, packed = _scratch(width), np.zeros(padded(width) // 4, np.int32)
        given = vectors, factors, stray, cell_starts, metric.tile_kind, metric.p
        _quantize(*given, cells.start, cells.stop, blocks, scratch, packed)

    map_in_threads(quantize, chunks(len(sizes), VALUES_AT_ONCE * len(sizes) // rows.size))
    if by_product:  # A row's squared length has no part in it, and empty lanes are never near.
        terms[:, SIZE] = np.where(terms[:, STEP] > 0, 0, np.inf)
    return blocks


def padded(width: int, multiple: int = POINT_LANES) -> int:
    """Round `width` up to a multiple."""
    return -(-width // multiple) * multiple


def count_copies(rows: Rows, starts: np.ndarray) -> np.ndarray:
    """Count, for each block, the copies with lower row ids that every one of its rows has.

    A row with k such copies is never among the k nearest, though it ties with them. A copy must
    have the same tags too, so that it is eligible whenever the row is. Only crowded cells are
    examined; the other blocks get 0.
    """
    copies = np.zeros(starts[-1], np.int64)
    for cell in np.flatnonzero(np.diff(rows.cell_starts) > _CROWDED_ROWS):
        span = slice(*rows.cell_starts[cell : cell + 2])
        content = np.hstack([a[span].view(np.uint8) for a in (rows.values, rows.tags) if len(a)])
        values = content.view(f"V{content.shape[1]}").ravel()
        value_ids = np.unique(values, return_inverse=True)[1]
        order, lower = np.lexsort((rows.row_ids[span], value_ids)), np.empty(len(values), np.int64)
        lower[order] = np.arange(len(values)) - np.searchsorted(value_ids[order], value_ids[order])
        block_starts = np.arange(0, len(values), LANES)
        copies[starts[cell] : starts[cell + 1]] = np.minimum.reduceat(lower, block_starts)
    return copies


def as_words(encoded: np.ndarray) -> np.ndarray:
    """Give each value as an int32 word, such that equal values have equal words."""
    if encoded.dtype == np.uint32:
        return encoded.view(np.int32)
    # Equal values stay equal in float32; adding zero makes -0.0 and 0.0 one word.
    with np.errstate(over="ignore"):
        return (encoded.astype(np.float32) + np.float32(0)).view(np.int32)


@kernel
def shift_and_scale(
    vectors: np.ndarray,
    factors: np.ndarray,
    origin: np.ndarray,
    scale: float,
    clamp: float,
    points: np.ndarray,
) -> None:
    """Write (vectors * factors - origin) * scale, clamped, to `points`.

    The arithmetic is float64, so a huge offset costs no float32 precision.
    """
    for row in range(len(vectors)):
        shift_row(vectors, factors, row, origin, scale, clamp, points, row)


@inlined
def shift_row(
    vectors: np.ndarray,
    factors: np.ndarray,
    row: int,
    origin: np.ndarray,
    scale: float,
    clamp: float,
    points: np.ndarray,
    point: int,
) -> None:
    """Do the work of `shift_and_scale` for one row, and write it to `points[point]`."""
    factor = factors[row]
    for column in range(len(origin)):
        moved = (vectors[row, column] * factor - origin[column]) * scale
        points[point, column] = min(max(moved, -clamp), clamp)


def _scratch(width: int) -> np.ndarray:
    """Allocate room for a residual and a mean. The padding stays zero."""
    return aligned_zeros((2, padded(width)), np.float64)


@inlined
def _clamped(value: float, column: int, blocks: QuantizedBlocks) -> float:
    return min(max((value - blocks.origin[column]) * blocks.scale, -blocks.clamp), blocks.clamp)


@kernel
def _interleave(
    rows: np.ndarray, sizes: np.ndarray, cell_starts: np.ndarray, out: QuantizedBlocks
) -> None:
    """Copy the rows' words and sizes into blocks, one row to a lane."""
    for cell in range(len(cell_starts) - 1):
        if out.starts[cell] == out.starts[cell + 1]:
            continue
        for offset in range(cell_starts[cell + 1] - cell_starts[cell]):
            row, block = cell_starts[cell] + offset, out.starts[cell] + offset // LANES
            out.terms[block, SIZE, offset % LANES] = sizes[row]
            for word in range(rows.shape[1]):
                out.words[block, word, offset % LANES] = rows[row, word]


@kernel
def _quantize(
    vectors: np.ndarray,
    factors: np.ndarray,
    stray: float,
    cell_starts: np.ndarray,
    tile_kind: int,
    p: float,
    first_cell: int,
    last_cell: int,
    out: QuantizedBlocks,
    scratch: np.ndarray,
    packed: np.ndarray,
) -> None:
    """Fill in the centre, blocks, radius and error of each of some cells.

    A row with a value beyond `stray` counts in its cell's centre only if all the rows have one.

    Among embeddings most cells are wider than they are far from the origin. Such a cell's rows are
    quantized round the origin: that loses little precision, and a query then has the same bytes in
    all those cells, and need not be quantized again for each.
    """
    width, residual, mean = vectors.shape[1], scratch[0], scratch[1]
    for cell in range(first_cell, last_cell):
        start, stop = cell_starts[cell], cell_starts[cell + 1]
        if out.starts[cell] == out.starts[cell + 1]:
            continue
        for limit in (stray, math.inf):
            mean[:], usual, lengths = 0, 0, 0.0
            for row in range(start, stop):
                factor = factors[row]
                for column in range(width):
                    residual[column] = _clamped(vectors[row, column] * factor, column, out)
                largest, _, squared = _norms(scratch)
                if largest <= limit:
                    usual, lengths = usual + 1, lengths + math.sqrt(squared)
                    for column in range(width):
                        mean[column] += residual[column]
            if usual:
                break
        away = math.sqrt(products(scratch, 1, scratch, 1, 1, 1)[0])
        out.uncentred[cell] = tile_kind == DOT and away < _NEAR_ORIGIN * lengths
        for column in range(0 if out.uncentred[cell] else width):
            out.centres[cell, column] = mean[column] / usual
        # An infinite size makes the dot tile rule out the lanes past the cell's end.
        out.terms[out.starts[cell + 1] - 1, SIZE, :] = np.inf
        for row in range(start, stop):
            factor = factors[row]
            for column in range(width):
                point = _clamped(vectors[row, column] * factor, column, out)
                residual[column] = point - out.centres[cell, column]
            block, lane = out.starts[cell] + (row - start) // LANES, (row - start) % LANES
            _quantize_row(scratch, packed, tile_kind, p, out, cell, block, lane)
        # The second term covers float32 rounding in `query - centre` and in decoding.
        rounding = ROW_LEVELS * width ** (1 / p) * 2.0**-21
        out.errors[cell] = out.errors[cell] * (1 + out.margin) + rounding


@inlined
def _quantize_row(
    scratch: np.ndarray,
    packed: np.ndarray,
    tile_kind: int,
    p: float,
    out: QuantizedBlocks,
    cell: int,
    block: int,
    lane: int,
) -> None:
    """Write one residual to its lane, and widen the cell's radius and error to cover it."""
    largest, summed, squared = _norms(scratch)
    radius = math.sqrt(squared) if tile_kind == DOT else summed if tile_kind == SUM else largest
    out.radii[cell] = max(out.radii[cell], radius * (1 + out.margin))
    out.reaches[block] = out.radii[cell]

    step = np.float64(np.float32(max(largest, 1e-20) / ROW_LEVELS))
    total, size, summed_error, squared_error = _round(scratch, 1 / step, packed)
    for word in range(out.words.shape[1] - 1):
        out.words[block, word, lane] = packed[word]
    out.words[block, -1, lane] = -QUERY_ZERO * int(total)  # cancels the queries' unsigned offset
    out.terms[block, STEP, lane] = step
    # No error exceeds sqrt(width) steps, and `set_bound` needs its square taken off the size.
    out.terms[block, SIZE, lane] = step**2 * (size * (1 - out.margin) - len(out.origin))
    error = math.sqrt(squared_error) if tile_kind == DOT else 0.5 * (2 * summed_error) ** (1 / p)
    out.errors[cell] = max(out.errors[cell], error)


@vectorized(F64, F64, F64)
def _norms(code: Code, scratch: Array) -> tuple[Value, ...]:
    """Return the largest size, the sum of sizes and the sum of squares of the first row."""
    largest, summed, squared = (Variable(code.constant(0, F64, POINT_LANES)) for _ in range(3))
    with code.loop(0, scratch.shape[1], POINT_LANES) as column:
        size = abs(scratch.load((0, column), POINT_LANES))
        largest.value, summed.value = largest.value.maximum(size), summed.value + size
        squared.value = size.times_plus(size, squared.value)
    return largest.value.fold(Value.maximum), summed.value.total(), squared.value.total()


@vectorized(F64, F64, F64, F64)
def _round(code: Code, scratch: Array, inverse: Value, packed: Array) -> tuple[Value, ...]:
    """Round the first row's values, in steps of 1 / `inverse`, to the bytes of `packed`.

    Returns the bytes' sum and sum of squares, and the same for the sizes of the rounding errors.
    """
    sums = [Variable(code.constant(0, F64, POINT_LANES)) for _ in range(4)]
    with code.loop(0, scratch.shape[1], POINT_LANES) as column:
        exact = scratch.load((0, column), POINT_LANES) * inverse
        level = exact.call("llvm.rint")
        packed[column >> 2], error = level.to(I32).to(I8), abs(exact - level)
        for total, term in zip(sums, (level, level * level, error, error * error), strict=True):
            total.value = total.value + term
    return tuple(total.value.total() for total in sums)
