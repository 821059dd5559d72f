"""This module gives each row a second cell, in which the scan on short codes can also meet it.

A query misses a row's own cell most when it lies along the row's residual. So the second cell is a
near one whose residual is at right angles to the first, as in SOAR (Sun and others, 2023).
"""

import numpy as np

from lknn.kernels.jit import kernel
from lknn.kernels.routing import Head, Lanes, make_lanes, score_lanes
from lknn.kernels.simd import F32, I32, LANES, Array, Code, Value, Variable, vectorized


def second_cells(
    points: np.ndarray, homes: np.ndarray, centroids: np.ndarray, head: Head
) -> np.ndarray:
    """Choose a cell other than its home for each point, from among two or more centroids.

    `head` is the `centroid_head` of those.
    """
    residuals = points - centroids[homes]
    residuals /= np.sqrt(np.einsum("ij,ij->i", residuals, residuals))[:, None] + np.float32(1e-20)
    spare = -len(points) % LANES
    along = np.pad(np.einsum("ij,ij->i", residuals, points), (0, spare))
    cells = np.pad(homes.astype(np.int32), (0, spare))
    which = np.arange(len(points))
    _choose(points, residuals, which, along, head, cells, make_lanes(head), make_lanes(head))
    return cells[: len(points)]


@kernel
def _choose(
    points: np.ndarray,
    residuals: np.ndarray,
    which: np.ndarray,
    along: np.ndarray,
    head: Head,
    cells: np.ndarray,
    of_points: Lanes,
    of_residuals: Lanes,
) -> None:
    """Put each point's second cell in place of its home in `cells`."""
    for word in range(len(cells) // LANES):
        score_lanes(points, which, word, head, of_points)
        score_lanes(residuals, which, word, head, of_residuals)
        _least_loss(of_points.scores, of_residuals.scores, head.biases, along, cells, word)


@vectorized()
def _least_loss(
    code: Code,
    products: Array,
    directions: Array,
    biases: Array,
    along: Array,
    cells: Array,
    word: Value,
) -> None:
    """The loss is the new residual's squared length, plus that of its part along the first."""
    homes, own = cells.load(word * LANES, LANES), along.load(word * LANES, LANES)
    least = Variable(code.constant(float("inf"), F32, LANES))
    chosen = Variable(homes.compare("==", 0).to(I32))
    with code.loop(0, biases.shape[0]) as cell:
        number, parallel = cell.to(I32).splat(LANES), own - directions.load((cell, 0), LANES)
        loss = parallel.times_plus(parallel, (products.load((cell, 0), LANES) + biases[cell]) * -2)
        better = loss.compare("<", least.value) & number.compare("!=", homes)
        chosen.value, least.value = (
            number.where(better, chosen.value),
            loss.where(better, least.value),
        )
    cells[word * LANES] = chosen.value
