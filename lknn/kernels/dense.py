"""This module multiplies matrices reproducibly, and chooses cells by their linear scores.

It avoids BLAS, which sums in an order that changes with the matrix's shape. That would let a
query's answer depend on the other queries in its batch.
"""

from typing import NamedTuple

import numpy as np

from lknn.kernels.blocks import padded
from lknn.kernels.jit import aligned_zeros, inlined, kernel, plain
from lknn.kernels.simd import DEPTH, F32, I32, LANES, Array, Code, Value, Variable, vectorized
from lknn.threads import chunks, map_in_threads

_PRODUCTS_AT_ONCE = 1 << 28


@vectorized()
def _product_tile(
    code: Code, left: Array, first: Value, right: Array, column: Value, out: Array
) -> None:
    """Compute DEPTH rows of left @ right from row `first`, for one vector of columns."""
    single = out.element == F32
    lanes = LANES if single else LANES // 2
    # Past the last row the tile repeats it, so no shape needs padding.
    rows = [(first + offset).minimum(left.shape[0] - 1) for offset in range(DEPTH)]
    sums = [Variable(code.constant(0, out.element, lanes)) for _ in rows]
    with code.loop(0, left.shape[1]) as inner:
        vector = right.load((inner, column), lanes)
        for row, total in zip(rows, sums, strict=True):
            factor = left[row, inner]
            # Products in float64 feed exact distances, so they must not depend on fusing.
            fused = vector.times_plus(factor, total.value)
            total.value = fused if single else vector * factor + total.value
    for row, total in zip(rows, sums, strict=True):
        out[row, column] = total.value


@inlined
def multiply_into(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """Write left @ right to `out`.

    The width of `right` must be a multiple of LANES. It may have spare rows.
    """
    for first in range(0, len(left), DEPTH):
        for column in range(0, right.shape[1], LANES * 4 // out.itemsize):
            _product_tile(left, first, right, column, out)


@kernel
def _multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    multiply_into(left, right, out)


def multiply(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return left @ right in the dtype of `right`. No row's result depends on the others."""
    inner, width = right.shape
    wide = aligned_zeros((inner, padded(width, LANES)), right.dtype)
    wide[:, :width] = right
    out = np.empty((len(left), wide.shape[1]), right.dtype)
    _multiply(plain(left, right.dtype), wide, out)
    return plain(out[:, :width])


@inlined
def load_lanes(points: np.ndarray, which: np.ndarray, word: int, lanes: np.ndarray) -> None:
    """Transpose the `word`-th run of LANES points of `which` into `lanes`, (width, LANES).

    A cell's scores for those queries are then one vector. Spare lanes repeat the last point.
    """
    for lane in range(LANES):
        point = which[min(word * LANES + lane, len(which) - 1)]
        for column in range(points.shape[1]):
            lanes[column, lane] = points[point, column]


def _exponential(exponents: Value) -> Value:
    """Approximate exp to 0.2%, for exponents of at most 0."""
    powers = (exponents * 1.442695).maximum(-100.0)
    whole = powers.call("llvm.floor")
    part = powers - whole
    mantissa = part.times_plus(0.337189, 0.657636).times_plus(part, 1.001725)
    return (mantissa.view(I32) + (whole.to(I32) << 23)).view(F32)


@vectorized()
def _find_best(
    code: Code, scores: Array, biases: Array, word: Value, best: Array, tops: Array
) -> None:
    """Write each lane's highest biased score to `tops`, and its cell to `best`."""
    top = Variable(code.constant(float("-inf"), F32, LANES))
    top_cell = Variable(code.constant(0, I32, LANES))
    with code.loop(0, biases.shape[0]) as cell:
        score = scores.load((cell, 0), LANES) + biases[cell]
        better = score.compare(">", top.value)
        top_cell.value = cell.to(I32).splat(LANES).where(better, top_cell.value)
        top.value = score.maximum(top.value)
    best[word * LANES], tops[word * LANES] = top_cell.value, top.value


@vectorized()
def _sum_exponentials(
    code: Code, scores: Array, biases: Array, word: Value, tops: Array, totals: Array
) -> None:
    """Write to `totals` each lane's sum of exp(score + bias - top) over the cells."""
    top, total = tops.load(word * LANES, LANES), Variable(code.constant(0, F32, LANES))
    with code.loop(0, biases.shape[0]) as cell:
        total.value = total.value + _exponential(scores.load((cell, 0), LANES) + biases[cell] - top)
    totals[word * LANES] = total.value


@vectorized()
def _mark_chosen(
    code: Code,
    scores: Array,
    biases: Array,
    sizes: Array,
    word: Value,
    limits: Array,
    visits: Array,
    covered: Array,
) -> None:
    """Set the visit bits of the cells that reach each lane's limit, and count their rows."""
    limit, rows = limits.load(word * LANES, LANES), Variable(code.constant(0, I32, LANES))
    with code.loop(0, biases.shape[0]) as cell:
        chosen = (scores.load((cell, 0), LANES) + biases[cell]).compare(">=", limit)
        visits[cell, word] = chosen.mask()
        rows.value = rows.value + sizes[cell].splat(LANES).where(chosen, 0)
    covered[word * LANES] = rows.value


class Head(NamedTuple):
    """A head gives each cell a linear score. Its logit is that less the log-sum-exp of them all."""

    weights: np.ndarray  # (cells, width) float32
    biases: np.ndarray
    ranking_biases: np.ndarray  # in place of `biases`, when a logit meets the threshold
    sizes: np.ndarray  # int32


class Chosen(NamedTuple):
    """This is what `choose` finds. All fields but `visits` have one entry for each query."""

    visits: np.ndarray  # as in a `Route`
    best: np.ndarray  # each query's cell of highest score
    covered: np.ndarray  # the rows in its chosen cells
    normalisers: np.ndarray  # the log-sum-exp of its scores


@kernel
def _choose(
    points: np.ndarray,
    which: np.ndarray,
    head: Head,
    limits: np.ndarray,
    out: Chosen,
    tops: np.ndarray,
    lanes: np.ndarray,
    scores: np.ndarray,
) -> None:
    for word in range(len(tops) // LANES):
        load_lanes(points, which, word, lanes)
        multiply_into(head.weights, lanes, scores)
        _find_best(scores, head.biases, word, out.best, tops)
        if len(limits) == 0:
            continue
        _sum_exponentials(scores, head.biases, word, tops, out.normalisers)
        for query in range(word * LANES, (word + 1) * LANES):
            out.normalisers[query] = tops[query] + np.log(out.normalisers[query])
            limits[query] += out.normalisers[query]
        _mark_chosen(scores, head.ranking_biases, head.sizes, word, limits, out.visits, out.covered)


def choose(
    points: np.ndarray, which: np.ndarray, head: Head, thresholds: np.ndarray | float | None
) -> Chosen:
    """Mark the cells whose logits reach the threshold of each query in `points[which]`.

    Only LANES queries' scores are held at a time. With no thresholds, only `best` is filled in.
    """
    words, cells = -(-len(which) // LANES), len(head.weights)
    spaces = words * LANES
    limits = np.full(0 if thresholds is None else spaces, np.nan, np.float32)
    if thresholds is not None:
        limits[: len(which)] = thresholds  # the spare lanes keep NaN, and choose nothing
    out = Chosen(
        np.empty((cells, len(limits) // LANES), np.uint32),
        *(np.empty(spaces, kind) for kind in (np.int32, np.int32, np.float32)),
    )
    _choose(
        plain(points, np.float32),
        plain(which, np.int64),
        Head(*map(plain, head, (np.float32, np.float32, np.float32, np.int32))),
        limits,
        out,
        np.empty(spaces, np.float32),
        aligned_zeros((points.shape[1], LANES), np.float32),
        aligned_zeros((cells, LANES), np.float32),
    )
    return Chosen(out.visits, *(part[: len(which)] for part in out[1:]))


def nearest_centroid(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the index of each point's nearest centroid, by float32 Euclidean distance."""
    points, biases = plain(points, np.float32), -0.5 * (centroids**2).sum(axis=1)
    head = Head(centroids, biases, biases, np.zeros(len(centroids)))
    parts = chunks(len(points), padded(_PRODUCTS_AT_ONCE // centroids.size + 1, LANES))
    found = map_in_threads(lambda some: choose(points, np.r_[some], head, None).best, parts)
    return np.concatenate([np.zeros(0, np.int32), *found])


def visits_of(cells: int, queries: int, visitors: np.ndarray, visited: np.ndarray) -> np.ndarray:
    """Build the `Route.visits` in which query `visitors[i]` visits cell `visited[i]`."""
    visits = np.zeros((cells, -(-queries // LANES)), np.uint32)
    _mark(plain(visitors, np.int64), plain(visited, np.int64), visits)
    return visits


def all_visits(cells: int, queries: int) -> np.ndarray:
    """Build the `Route.visits` in which every query visits every cell."""
    everyone = np.arange(queries)
    return np.repeat(visits_of(1, queries, everyone, np.zeros_like(everyone)), cells, axis=0)


@kernel
def _mark(visitors: np.ndarray, visited: np.ndarray, visits: np.ndarray) -> None:
    for pair in range(len(visitors)):
        visits[visited[pair], visitors[pair] // LANES] |= 1 << visitors[pair] % LANES
