"""This module chooses cells for points by linear scores, as the routers and k-means do.

LANES points are scored at a time, one to a lane. Where the cells are coarse enough, both sides are
rounded to bytes, whose products take a quarter of the time.
"""

from typing import NamedTuple

import numpy as np

from lknn.kernels.blocks import padded
from lknn.kernels.dense import tile_rows
from lknn.kernels.jit import aligned_zeros, inlined, kernel, plain
from lknn.kernels.simd import DEPTH, F32, I32, LANES, Array, Code, Value, Variable, vectorized
from lknn.kernels.tiles import word_sums
from lknn.threads import chunks, map_in_threads

# Weights get 7 bits, the most that AVX2 can multiply, so that every CPU rounds them alike.
POINT_LEVELS, WEIGHT_LEVELS = 127, 63
_WEIGHT_ZERO = WEIGHT_LEVELS + 1  # Weights are stored unsigned.
_SMALLEST = 1e-30
_FEWEST_ROUNDED = 24  # columns; fewer gain too little
_ROUNDING_SHARE, _FINE_ROWS = 0.03, 0.02
_NEGLIGIBLE = -20.0  # A score this far under the best adds nothing to the normaliser.
_PRODUCTS_AT_ONCE = 1 << 29


def rounded(values: np.ndarray, columns: int, levels: int) -> np.ndarray:
    """Round the first `columns` of each float32 row to steps, of which its largest has `levels`."""
    steps, counts = _in_steps(values[:, :columns], levels)
    return np.hstack([counts * steps[:, None], values[:, columns:]])


def _in_steps(values: np.ndarray, levels: int) -> tuple[np.ndarray, np.ndarray]:
    largest = np.abs(values).max(axis=1, initial=_SMALLEST)
    return largest / np.float32(levels), np.rint(values * (np.float32(levels) / largest)[:, None])


def roundable_columns(centroids: np.ndarray, sizes: np.ndarray, spreads: np.ndarray) -> int:
    """Say how many leading columns to round to bytes, which is none if that would blur the cells.

    Rounding may move a centroid by only a small share of its cell's spread, but for a few rows.
    """
    columns = centroids.shape[1] // 4 * 4
    moved = columns / 12 * (np.abs(centroids).max(axis=1) / WEIGHT_LEVELS) ** 2
    too_fine = sizes[(moved > _ROUNDING_SHARE * spreads) & (sizes > 1)].sum()
    return columns if columns >= _FEWEST_ROUNDED and too_fine <= _FINE_ROWS * sizes.sum() else 0


class Head(NamedTuple):
    """A head gives each cell a linear score. Its logit is that less the log-sum-exp of them all.

    The leading weights are bytes, four to a word, in units of their cell's step.
    """

    words: np.ndarray
    steps: np.ndarray
    floats: np.ndarray  # the other weights
    biases: np.ndarray
    ranking_biases: np.ndarray  # in place of `biases`, when a logit meets the threshold
    sizes: np.ndarray

    @classmethod
    def of(
        cls,
        weights: np.ndarray,
        rounded_columns: int,
        biases: np.ndarray,
        ranking_biases: np.ndarray,
        sizes: np.ndarray,
    ) -> "Head":
        """Make a head whose first `rounded_columns` weights have already been `rounded`."""
        weights = plain(weights, np.float32)
        steps, counts = _in_steps(weights[:, :rounded_columns], WEIGHT_LEVELS)
        words = (counts + _WEIGHT_ZERO).astype(np.uint8).view(np.int32)
        floats, biases, ranking_biases = (
            plain(array, np.float32)
            for array in (weights[:, rounded_columns:], biases, ranking_biases)
        )
        return cls(words, steps, floats, biases, ranking_biases, plain(sizes, np.int32))


class Chosen(NamedTuple):
    """This is what `choose` finds. All fields but `visits` have one entry for each query."""

    visits: np.ndarray  # as in a `Route`
    best: np.ndarray  # each query's cell of highest score
    covered: np.ndarray  # the rows in its chosen cells
    normalisers: np.ndarray  # the log-sum-exp of its scores


class Lanes(NamedTuple):
    """This holds LANES points, one to a lane, and their scores."""

    values: np.ndarray  # (width, LANES)
    words: np.ndarray  # (words + 1, LANES): the leading values as bytes, then a starting sum
    steps: np.ndarray
    scores: np.ndarray  # (cells, LANES)
    tops: np.ndarray


def make_lanes(head: Head) -> Lanes:
    cells, words = head.words.shape
    return Lanes(
        aligned_zeros((4 * words + head.floats.shape[1], LANES), np.float32),
        aligned_zeros((words + 1, LANES), np.int32),
        np.empty(LANES, np.float32),
        aligned_zeros((cells, LANES), np.float32),
        np.empty(LANES, np.float32),
    )


def centroid_head(centroids: np.ndarray, rounded_columns: int) -> Head:
    """Make a head that scores the nearest centroid highest."""
    centroids = rounded(plain(centroids, np.float32), rounded_columns, WEIGHT_LEVELS)
    biases = -0.5 * np.einsum("ij,ij->i", centroids, centroids)
    return Head.of(centroids, rounded_columns, biases, biases, np.zeros(len(centroids)))


def choose(
    points: np.ndarray, which: np.ndarray, head: Head, thresholds: np.ndarray | float | None
) -> Chosen:
    """Mark the cells whose logits reach the threshold of each query in `points[which]`.

    With no thresholds, only `best` is filled in.
    """
    spaces, cells = padded(len(which), LANES), len(head.words)
    limits = np.full(0 if thresholds is None else spaces, np.nan, np.float32)
    if thresholds is not None:
        limits[: len(which)] = thresholds  # the spare lanes keep NaN, and choose nothing
    out = Chosen(
        np.zeros((cells, len(limits) // LANES), np.uint32),
        *(np.empty(spaces, kind) for kind in (np.int32, np.int32, np.float32)),
    )
    _choose(plain(points, np.float32), plain(which, np.int64), head, limits, out, make_lanes(head))
    return Chosen(out.visits, *(part[: len(which)] for part in out[1:]))


def nearest_centroid(
    points: np.ndarray,
    centroids: np.ndarray,
    rounded_columns: int = 0,
    which: np.ndarray | None = None,
) -> np.ndarray:
    """Return the index of the nearest centroid to each point, or to each of `points[which]`.

    Distances are Euclidean, in float32, after both sides' first `rounded_columns` are rounded.
    """
    points, head = plain(points, np.float32), centroid_head(centroids, rounded_columns)
    wanted = np.arange(len(points)) if which is None else which
    parts = chunks(len(wanted), padded(_PRODUCTS_AT_ONCE // centroids.size + 1, LANES))
    found = map_in_threads(lambda some: choose(points, wanted[some], head, None).best, parts)
    return np.concatenate([np.zeros(0, np.int32), *found])


@kernel
def _choose(
    points: np.ndarray,
    which: np.ndarray,
    head: Head,
    limits: np.ndarray,
    out: Chosen,
    lanes: Lanes,
) -> None:
    for word in range(len(out.best) // LANES):
        score_lanes(points, which, word, head, lanes)
        _find_best(lanes.scores, head.biases, word, out.best, lanes.tops)
        if len(limits) == 0:
            continue
        _sum_exponentials(lanes.scores, head.biases, word, lanes.tops, out.normalisers)
        for lane in range(LANES):
            query = word * LANES + lane
            out.normalisers[query] = lanes.tops[lane] + np.log(out.normalisers[query])
            limits[query] += out.normalisers[query]
        _mark_chosen(
            lanes.scores, head.ranking_biases, head.sizes, word, limits, out.visits, out.covered
        )


@inlined
def score_lanes(points: np.ndarray, which: np.ndarray, word: int, head: Head, lanes: Lanes) -> None:
    """Score the `word`-th run of LANES points in `points[which]`, without the biases."""
    for lane in range(LANES):  # Spare lanes repeat the last point.
        point = np.uint64(which[min(word * LANES + lane, len(which) - 1)])
        for column in range(points.shape[1]):
            lanes.values[column, lane] = points[point, column]
    _round_lanes(lanes.values, lanes.words, lanes.steps)
    own = lanes.words, lanes.steps, lanes.values, lanes.scores
    _score(head.words, head.steps, head.floats, *own)


@vectorized()
def _round_lanes(code: Code, values: Array, words: Array, steps: Array) -> None:
    """Round each lane's leading values to bytes, just as `rounded` does, and fill in its step."""
    count, largest = words.shape[0] - 1, Variable(code.constant(_SMALLEST, F32, LANES))
    with code.loop(0, count * 4) as column:
        largest.value = largest.value.maximum(abs(values.load((column, 0), LANES)))
    steps[0], inverse = (
        largest.value / POINT_LEVELS,
        largest.value.like(POINT_LEVELS) / largest.value,
    )
    total = Variable(code.constant(0, I32, LANES))
    with code.loop(0, count) as word:
        packed = total.value.like(0)
        for byte in range(4):
            level = (values.load((word * 4 + byte, 0), LANES) * inverse).call("llvm.rint").to(I32)
            packed, total.value = packed | (level & 255) << 8 * byte, total.value + level
        words[word, 0] = packed
    words[count, 0] = total.value * -_WEIGHT_ZERO  # This cancels the weights' unsigned offset.


@vectorized()
def _score(
    code: Code,
    words: Array,
    steps: Array,
    floats: Array,
    lane_words: Array,
    lane_steps: Array,
    lane_values: Array,
    scores: Array,
) -> None:
    """Write every cell's scores, without their biases, DEPTH cells at a time."""
    count = words.shape[1]
    with code.loop(0, scores.shape[0], DEPTH) as first:
        cells = tile_rows(first, scores)
        dots = word_sums(code, lambda word: lane_words.load((word, 0), LANES), count, words, cells)
        sums = [
            Variable(dot * (lane_steps.load(0, LANES) * steps[cell]))
            for cell, dot in zip(cells, dots, strict=True)
        ]
        with code.loop(0, floats.shape[1]) as column:
            vector = lane_values.load((count * 4 + column, 0), LANES)
            for cell, total in zip(cells, sums, strict=True):
                total.value = vector.times_plus(floats[cell, column], total.value)
        for cell, total in zip(cells, sums, strict=True):
            scores[cell, 0] = total.value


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
    best[word * LANES], tops[0] = top_cell.value, top.value


def _exponential(exponents: Value) -> Value:
    """Approximate exp to 0.2%, for exponents of at most 0."""
    powers = (exponents * 1.442695).maximum(-100.0)
    whole = powers.call("llvm.floor")
    part = powers - whole
    mantissa = part.times_plus(0.337189, 0.657636).times_plus(part, 1.001725)
    return (mantissa.view(I32) + (whole.to(I32) << 23)).view(F32)


@vectorized()
def _sum_exponentials(
    code: Code, scores: Array, biases: Array, word: Value, tops: Array, totals: Array
) -> None:
    """Write to `totals` each lane's sum of exp(score + bias - top) over the cells."""
    top, total = tops.load(0, LANES), Variable(code.constant(0, F32, LANES))
    with code.loop(0, biases.shape[0]) as cell:
        exponents = scores.load((cell, 0), LANES) + biases[cell] - top
        counts = exponents.compare(">", _NEGLIGIBLE)
        with code.builder.if_then(counts.mask().compare("!=", 0).raw):
            total.value = total.value + _exponential(exponents).where(counts, 0)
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
        with code.builder.if_then(chosen.mask().compare("!=", 0).raw):
            visits[cell, word] = chosen.mask()
            rows.value = rows.value + sizes[cell].splat(LANES).where(chosen, 0)
    covered[word * LANES] = rows.value


def add_visits(visits: np.ndarray, visitors: np.ndarray, visited: np.ndarray) -> None:
    """Make query `visitors[i]` visit cell `visited[i]`, in a `Route.visits`."""
    _mark(plain(visitors, np.int64), plain(visited, np.int64), visits)


def visits_of(cells: int, queries: int, visitors: np.ndarray, visited: np.ndarray) -> np.ndarray:
    """Build the `Route.visits` in which query `visitors[i]` visits cell `visited[i]`."""
    add_visits(visits := np.zeros((cells, -(-queries // LANES)), np.uint32), visitors, visited)
    return visits


def all_visits(cells: int, queries: int) -> np.ndarray:
    """Build the `Route.visits` in which every query visits every cell."""
    everyone = np.arange(queries)
    return np.repeat(visits_of(1, queries, everyone, np.zeros_like(everyone)), cells, axis=0)


@kernel
def _mark(visitors: np.ndarray, visited: np.ndarray, visits: np.ndarray) -> None:
    for pair in range(len(visitors)):
        visits[visited[pair], visitors[pair] // LANES] |= 1 << visitors[pair] % LANES
