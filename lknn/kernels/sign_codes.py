"""This module makes the short codes of wide rows, and the matching form of queries.

A row is rotated and kept as bytes. It also has an *entry* in its own cell, and one as a guest in a
second cell. An entry is the signs of the row's residual from that cell's centre, one bit a column,
which is RaBitQ's code (Gao and Long, 2024). A query is kept as bytes, and as -1, 0 or 1 in each
column, since one instruction can combine those with the signs.

Signs and bytes both estimate a row's *score* for a query, |row|^2 - 2 row.query, which ranks rows
as their distance does. The inner product leaves the first term out.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lknn.kernels.blocks import BLOCK_LAYOUT, POINT_LANES, VALUES_AT_ONCE
from lknn.kernels.distances import INNER_PRODUCT, Rows
from lknn.kernels.jit import aligned_zeros, kernel, plain
from lknn.kernels.query_codes import largest_and_squared, make_signed, quantize_query
from lknn.kernels.rotation import Rotation, load_vector, make_rotation, rotate
from lknn.kernels.simd import F32, I8, LANES, Array, Code, Value, Variable, vectorized
from lknn.kernels.tiles import QUERY_ZERO, SIZE, STEP
from lknn.threads import chunks, map_in_threads

if TYPE_CHECKING:
    from lknn.metrics import Metric

SIGN_LAYOUT = f"signs-{BLOCK_LAYOUT}"
# These follow STEP and SIZE among a vector's terms.
LENGTH, LEVEL, LARGE, START, MARGIN = range(2, 7)
# A vector this long may have been clamped. Its length is taken to be infinite, and so are the
# errors of its estimates, so that it is always re-ranked.
_WILD_SQUARE = 2.0**80
_CENTRE_ROWS = 128  # are enough to find the middle of a cell
_LARGE_VALUE = 0.612  # in standard deviations: the best place to part 0 from 1 for normal values


class SignCodes(NamedTuple):
    """These are the short codes of some cells' rows. Their bytes are unsigned, four to a word.

    A cell's entries, its own rows' and then its guests', are in blocks of LANES.
    """

    signs: np.ndarray  # (blocks, words, LANES): set where a residual is negative
    sign_terms: np.ndarray  # (blocks, 2, LANES): the row's SIZE, and the STEP that a sign is worth
    entries: np.ndarray  # (blocks, 2 * LANES): each one's row, and the cell of that row's other one
    starts: np.ndarray  # each cell's first block
    counts: np.ndarray  # of each cell's entries
    words: np.ndarray  # (rows, words): the bytes
    terms: np.ndarray  # (rows, 3): the STEP of those, and the row's SIZE and LENGTH
    centres: np.ndarray  # (cells, words): as bytes too
    centre_terms: np.ndarray
    origin: np.ndarray
    scale: float


class SignQueries(NamedTuple):
    """These are a batch's queries, as given and as short codes."""

    values: np.ndarray
    signs: np.ndarray  # words of signs, each followed by a mask of the large values
    words: np.ndarray  # signed bytes
    # (queries, 8): the bytes' STEP; the LENGTH; the LEVEL that a sign is worth; the count of LARGE
    # values; the START of each lane's sum of products, which cancels the rows' unsigned zero; and
    # the scan's MARGIN.
    terms: np.ndarray


def encode_rows(
    rows: Rows, metric: "Metric", origin: np.ndarray, scale: float, seconds: np.ndarray
) -> SignCodes:
    """Make the codes of rows whose values are near 1 after `origin` and `scale` are applied.

    `seconds` has each row's second cell. That is its own if it has none.
    """
    (count, width), sizes = rows.values.shape, np.diff(rows.cell_starts)
    vectors, factors = metric.vectors(rows.values, width)
    if metric.code == INNER_PRODUCT:  # It needs the rows' own origin and lengths.
        origin, scale, factors = np.zeros(width), 1.0, np.ones(count)
    cells, columns = len(sizes), make_rotation(origin, scale).vector.shape[1]
    entries, starts, counts, places = _lay_out(np.repeat(np.arange(cells), sizes), seconds, cells)
    codes = SignCodes(
        aligned_zeros((len(entries), columns // 32, LANES), np.int32),
        aligned_zeros((len(entries), 2, LANES), np.float32),
        entries,
        starts,
        counts,
        aligned_zeros((count, columns // 4), np.int32),
        np.zeros((count, 3), np.float32),
        aligned_zeros((cells, columns // 4), np.int32),
        np.zeros((cells, 3), np.float32),
        origin,
        float(scale),
    )
    codes.sign_terms[:, SIZE] = np.inf  # This rules out the lanes past each cell's end.
    centres = aligned_zeros((cells + 1, columns), np.float32)  # The last stays at the origin.

    def run(step: Callable[..., None], *given: np.ndarray) -> None:
        def run_on(some: slice) -> None:
            own = some.start, some.stop, make_rotation(origin, scale)
            step(rows, vectors, factors, *own, centres, codes, *given)

        map_in_threads(run_on, chunks(cells, VALUES_AT_ONCE * cells // rows.values.size))

    run(_find_centres)
    run(_encode_cells, plain(seconds, np.int64), places)
    return codes


def _lay_out(homes: np.ndarray, seconds: np.ndarray, cells: int) -> tuple[np.ndarray, ...]:
    """Return the codes' `entries`, `starts` and `counts`, and the place of each row's guest."""
    guests = np.flatnonzero(seconds != homes)
    hosts = np.r_[homes, seconds[guests]]
    counts = np.bincount(hosts, minlength=cells)
    starts = np.r_[0, np.cumsum(-(-counts // LANES))]
    places, gaps = (
        np.empty(len(hosts), np.int64),
        starts[:-1] * LANES - (np.cumsum(counts) - counts),
    )
    order = np.argsort(hosts.astype(np.min_scalar_type(cells)), kind="stable")
    places[order] = np.arange(len(hosts)) + np.repeat(gaps, counts)
    entries = np.zeros((starts[-1] * LANES, 2), np.uint32)
    entries[places, 0] = np.r_[np.arange(len(homes)), guests]
    entries[places, 1] = np.r_[seconds, homes[guests]]
    as_guests = places[: len(homes)]
    as_guests[guests] = places[len(homes) :]
    return entries.reshape(-1, 2 * LANES), starts, counts, as_guests


def encode_queries(
    values: np.ndarray, metric: "Metric", codes: SignCodes, margins: np.ndarray | float = 0
) -> SignQueries:
    """Make the queries' codes. For their `margins`, see the first step in `sign_scan`."""
    count, rotation = len(values), make_rotation(codes.origin, codes.scale)
    columns = rotation.vector.shape[1]
    queries = SignQueries(
        values,
        aligned_zeros((count, columns // 16), np.int32),
        aligned_zeros((count, columns // 4), np.int32),
        aligned_zeros((count, 8), np.float32),
    )
    queries.terms[:, MARGIN], zeros = margins, np.zeros((1, columns), np.float32)
    _encode_queries(*metric.vectors(values, len(codes.origin)), rotation, zeros, queries)
    return queries


@kernel
def _find_centres(
    rows: Rows,
    vectors: np.ndarray,
    factors: np.ndarray,
    first_cell: int,
    last_cell: int,
    rotation: Rotation,
    centres: np.ndarray,
    out: SignCodes,
) -> None:
    """Round each cell's rotated mean, without wild rows, to bytes, and decode it to `centres`."""
    vector, origin = rotation.vector, len(centres) - 1
    for cell in range(first_cell, last_cell):
        usual, start, stop = 0, rows.cell_starts[cell], rows.cell_starts[cell + 1]
        for row in range(start, stop, (stop - start) // _CENTRE_ROWS + 1):
            load_vector(vectors, factors, row, rotation)
            if largest_and_squared(vector, 0, centres, origin)[1] <= _WILD_SQUARE:
                usual += 1
                for column in range(vector.shape[1]):
                    centres[cell, column] += vector[0, column]
        for column in range(vector.shape[1]):
            vector[0, column] = centres[cell, column] / max(usual, 1)
        rotate(rotation)
        largest, squared = largest_and_squared(vector, 0, centres, origin)
        step = quantize_query(vector, 0, centres, origin, largest, out.centres, cell)[0]
        out.centre_terms[cell, STEP], out.centre_terms[cell, LENGTH] = step, math.sqrt(squared)
        _decode(out.centres, cell, step, centres)


@kernel
def _encode_cells(
    rows: Rows,
    vectors: np.ndarray,
    factors: np.ndarray,
    first_cell: int,
    last_cell: int,
    rotation: Rotation,
    centres: np.ndarray,
    out: SignCodes,
    seconds: np.ndarray,
    guest_places: np.ndarray,
) -> None:
    """Write the bytes and both entries of each row of some cells."""
    vector, origin = rotation.vector, len(centres) - 1
    for cell in range(first_cell, last_cell):
        for row in range(rows.cell_starts[cell], rows.cell_starts[cell + 1]):
            load_vector(vectors, factors, row, rotation)
            rotate(rotation)
            largest, size = largest_and_squared(vector, 0, centres, origin)
            step = quantize_query(vector, 0, centres, origin, largest, out.words, row)[0]
            is_wild = size > _WILD_SQUARE
            length = math.inf if is_wild else math.sqrt(size) + 1e-20
            # Under the cosine, a row of zeros lies as far as a unit vector at right angles does.
            size += (factors[row] == 0) * rotation.scale**2
            size = 0 if rows.code == INNER_PRODUCT else size
            out.terms[row, STEP], out.terms[row, SIZE], out.terms[row, LENGTH] = step, size, length
            own_place = out.starts[cell] * LANES + row - rows.cell_starts[cell]
            for host, place in ((cell, own_place), (seconds[row], guest_places[row])):
                block, lane = place // LANES, place % LANES
                # With this step the signs' product with a query is an unbiased estimate.
                step = _pack_signs(vector, centres, host, out.signs, block, lane)
                out.sign_terms[block, STEP, lane] = step
                out.sign_terms[block, SIZE, lane] = -1e37 if is_wild else size


@kernel
def _encode_queries(
    vectors: np.ndarray,
    factors: np.ndarray,
    rotation: Rotation,
    zeros: np.ndarray,
    out: SignQueries,
) -> None:
    vector = rotation.vector
    for query in range(len(vectors)):
        load_vector(vectors, factors, query, rotation)
        rotate(rotation)
        largest, squared = largest_and_squared(vector, 0, zeros, 0)
        out.terms[query, STEP] = quantize_query(vector, 0, zeros, 0, largest, out.words, query)[0]
        out.terms[query, START] = -QUERY_ZERO // POINT_LANES * make_signed(out.words, query)
        large = np.float32(_LARGE_VALUE * math.sqrt(squared / vector.shape[1]))
        summed, count = _pack_large(vector, large, out.signs, query)
        out.terms[query, LEVEL], out.terms[query, LARGE] = squared / max(summed, 1e-30), count
        out.terms[query, LENGTH] = (
            math.inf if squared > _WILD_SQUARE else math.sqrt(squared) + 1e-20
        )


@vectorized()
def _decode(code: Code, words: Array, row: Value, step: Value, out: Array) -> None:
    """Write the values that a row of unsigned bytes stands for to the same row of `out`."""
    with code.loop(0, out.shape[1], POINT_LANES) as column:
        levels = words.load((row, column >> 2), POINT_LANES // 4).view(I8).to(F32)
        out[row, column] = (levels - QUERY_ZERO) * step


@vectorized(F32)
def _pack_signs(
    code: Code, vector: Array, centres: Array, cell: Value, signs: Array, block: Value, lane: Value
) -> Value:
    """Write the signs of vector - centre. Return its sum of squares over its sum of magnitudes."""
    squared, summed = (Variable(code.constant(0, F32, 32)) for _ in range(2))
    with code.loop(0, signs.shape[1]) as word:
        residual = vector.load((0, word * 32), 32) - centres.load((cell, word * 32), 32)
        signs[block, word, lane] = residual.compare("<", 0).mask()
        squared.value = residual.times_plus(residual, squared.value)
        summed.value = summed.value + abs(residual)
    return squared.value.total() / summed.value.total().maximum(1e-30)


@vectorized(F32, F32)
def _pack_large(
    code: Code, vector: Array, large: Value, signs: Array, query: Value
) -> tuple[Value, ...]:
    """Write a query's signs and its mask of large values. Return those values' sum and count."""
    summed, count = (Variable(code.constant(0, F32, 32)) for _ in range(2))
    with code.loop(0, signs.shape[1], 2) as word:
        values = vector.load((0, word * 16), 32)
        is_large = abs(values).compare(">", large)
        signs[query, word] = values.compare("<", 0).mask()
        signs[query, word + 1] = is_large.mask()
        summed.value = summed.value + abs(values).where(is_large, 0)
        count.value = count.value + values.like(1).where(is_large, 0)
    return summed.value.total(), count.value.total()
