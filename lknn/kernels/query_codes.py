"""This module puts queries in the coordinates of the scan's blocks, and rounds them to bytes."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lknn.kernels.blocks import CLAMP, POINT_LANES, QuantizedBlocks, as_words, padded, shift_row
from lknn.kernels.distances import INNER_PRODUCT
from lknn.kernels.jit import aligned_zeros, kernel
from lknn.kernels.simd import F32, I8, I32, Array, Code, Value, Variable, vectorized
from lknn.kernels.tiles import EQUAL_WORDS, QUERY_LEVELS, QUERY_ZERO, SHARED_BITS

if TYPE_CHECKING:
    from lknn.metrics import Metric

UNDERFLOW = 1e-15


class PreparedQueries(NamedTuple):
    """These are a batch's queries, both as given and in the blocks' coordinates."""

    values: np.ndarray
    points: np.ndarray  # as the tiles read them
    moved: np.ndarray  # how far rounding moved each point
    sizes: np.ndarray  # see `Metric.sizes`
    lengths: np.ndarray  # of the points
    longest: float
    scale: float  # by which the vectors were multiplied to make the points
    words: np.ndarray  # each point as bytes, quantized round the origin
    rounding: np.ndarray  # (queries, 3): what `quantize_query` returned for those


def prepare_queries(
    values: np.ndarray, width: int, metric: "Metric", blocks: QuantizedBlocks
) -> PreparedQueries:
    """Move encoded queries into the blocks' coordinates. `width` is that of the encoded rows."""
    count, counted = len(values), metric.tile_kind in (SHARED_BITS, EQUAL_WORDS)
    columns = 0 if counted else padded(width)
    queries = PreparedQueries(
        values,
        as_words(values).view(np.float32)
        if counted
        else aligned_zeros((count, columns), np.float32),
        np.zeros(count),
        metric.sizes(values, width),
        np.zeros(count, np.float32),
        0.0,
        1.0 if metric.code == INNER_PRODUCT else blocks.scale,  # Only its direction counts.
        aligned_zeros((count, columns // 4), np.int32),
        np.empty((count, 3), np.float32),
    )
    if not counted:
        zeros = np.zeros((1, columns), np.float32)
        _prepare(*metric.vectors(values, width), blocks.origin, zeros, queries)
    return queries._replace(longest=float(queries.lengths.max(initial=0)))


@kernel
def _prepare(
    vectors: np.ndarray,
    factors: np.ndarray,
    origin: np.ndarray,
    zeros: np.ndarray,
    out: PreparedQueries,
) -> None:
    for query in range(len(vectors)):
        shift_row(vectors, factors, query, origin, out.scale, CLAMP, out.points, query)
        largest, summed = largest_and_summed(out.points, query, zeros, 0)
        out.moved[query] = summed * 2.0**-22 + UNDERFLOW
        out.lengths[query] = math.sqrt(largest_and_squared(out.points, query, zeros, 0)[1])
        rounding = quantize_query(out.points, query, zeros, 0, largest, out.words, query)
        out.rounding[query, 0], out.rounding[query, 1], out.rounding[query, 2] = rounding


def _residual(points: Array, query: Value, centres: Array, cell: Value, column: Value) -> Value:
    return points.load((query, column), POINT_LANES) - centres.load((cell, column), POINT_LANES)


def _measuring(squared: bool) -> Any:
    """Make a function that returns the largest magnitude in query - centre, and a sum.

    The sum is of the magnitudes or, if `squared`, of their squares.
    """

    def measure(code: Code, points: Array, query: Value, centres: Array, cell: Value) -> Any:
        largest, total = (Variable(code.constant(0, F32, POINT_LANES)) for _ in range(2))
        with code.loop(0, points.shape[1], POINT_LANES) as column:
            size = abs(_residual(points, query, centres, cell, column))
            largest.value = largest.value.maximum(size)
            total.value = total.value + (size * size if squared else size)
        return largest.value.fold(Value.maximum), total.value.total()

    return vectorized(F32, F32)(measure)


largest_and_squared, largest_and_summed = _measuring(True), _measuring(False)


@vectorized()
def subtract_centre(
    code: Code, points: Array, query: Value, centres: Array, cell: Value, out: Array, slot: Value
) -> None:
    """Write query - centre to `out[slot]` as float32."""
    with code.loop(0, points.shape[1], POINT_LANES) as column:
        out[slot, column] = _residual(points, query, centres, cell, column)


@vectorized(F32, F32, F32)
def quantize_query(
    code: Code,
    points: Array,
    query: Value,
    centres: Array,
    cell: Value,
    largest: Value,
    query_words: Array,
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
        query_words[slot, column >> 2] = shifted.view(I32).to(I8)
        size.value = level.times_plus(level, size.value)
        error.value = (exact - level).times_plus(exact - level, error.value)
    return step, size.value.total(), error.value.total().call("llvm.sqrt")


@vectorized(F32)
def make_signed(code: Code, words: Array, query: Value) -> Value:
    """Take the unsigned zero off a query's bytes, in place, and return their sum."""
    total = Variable(code.constant(0, I32, POINT_LANES))
    with code.loop(0, words.shape[1], POINT_LANES // 4) as word:
        levels = words.load((query, word), POINT_LANES // 4).view(I8) - QUERY_ZERO
        words[query, word], total.value = levels, total.value + levels.to(I32)
    return total.value.total().to(F32)
