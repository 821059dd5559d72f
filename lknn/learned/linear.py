"""A router with no hidden layers is fitted in milliseconds, from the shapes of the cells.

Nearest-centroid routing ignores that a wide or a crowded cell holds neighbours of queries that lie
far from its centroid. Here a cell's score is a weighted sum of a few terms, each made of the
query's product with the centroid and of the cell's size and spread. The weights are shared by all
the cells, so a few hundred labelled queries fix them. A network starts from this router.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lknn.kernels.routing import WEIGHT_LEVELS, roundable_columns, rounded
from lknn.learned.router import Router, network_inputs

FITTED_QUERIES = 512
NEAR_CELLS = 96  # of each query, which all enter the fit
_FAR_CELLS = 96  # a random few, which stand for the rest
_ODD_CELLS = 4  # at each end of each measure of shape
_NEWTON_STEPS = 25


class CellShapes(NamedTuple):
    """Each array has an entry for every cell of an index, and is measured in the projection."""

    centroids: np.ndarray
    sizes: np.ndarray
    spreads: np.ndarray  # the mean squared distance of the rows from the centroid

    @classmethod
    def joined(cls, parts: Sequence["CellShapes"]) -> "CellShapes":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def rank_shares(neighbors: int) -> np.ndarray:
    """Give each neighbour's share of a label. Far ones smooth it, but near ones matter most."""
    shares = 1 / (np.arange(neighbors, dtype=np.float32) + neighbors / 6)
    return shares / shares.sum()


def fit_linear(
    cells: CellShapes, points: np.ndarray, labels: np.ndarray, nearest: np.ndarray
) -> Router:
    """Fit a router to queries whose neighbours lie in the cells `labels`.

    `nearest` has each query's nearest centroids. The fit maximises the labels' likelihood under a
    softmax of the scores over all the cells.
    """
    columns = roundable_columns(*cells)
    cells = cells._replace(centroids=rounded(cells.centroids, columns, WEIGHT_LEVELS))
    inputs, terms, count = network_inputs(points), _terms(cells), len(cells.sizes)
    far = np.random.default_rng(0).integers(count, size=(len(points), _FAR_CELLS))
    listed = np.hstack([nearest, labels, np.tile(_odd_cells(cells), (len(points), 1))])
    candidates = np.hstack([listed, far])
    # A cell counts once however often it is listed, and a far one by the inverse of its chance.
    order = np.argsort(candidates, axis=1, kind="stable")
    repeated = np.diff(np.take_along_axis(candidates, order, axis=1), axis=1, prepend=-1) == 0
    offsets = np.zeros(candidates.shape)
    offsets[:, listed.shape[1] :] = -np.log1p(-((1 - 1 / max(count, 2)) ** _FAR_CELLS))
    offsets[np.nonzero(repeated)[0], order[repeated]] = -np.inf

    features = np.empty((*candidates.shape, terms.shape[2]))
    for query, own in enumerate(candidates):
        products = cells.centroids[own] @ inputs[query, :-1]
        features[query] = products[:, None] * terms[0, own] + inputs[query, -1] * terms[1, own]
        features[query] += terms[2, own]
    labelled = features[:, nearest.shape[1] :][:, : labels.shape[1]]
    wanted = np.einsum("qnf,n->qf", labelled, rank_shares(labels.shape[1]))
    slopes, heights, biases = terms @ _maximise_likelihood(features - wanted[:, None], offsets)
    weights = np.column_stack([cells.centroids * slopes[:, None], heights]).astype(np.float32)
    sizes, one_group = cells.sizes.astype(np.int32), np.array([0, count])
    return Router((), None, None, weights, biases.astype(np.float32), sizes, one_group, columns)


def _odd_cells(cells: CellShapes) -> np.ndarray:
    """List the cells of the most extreme shapes, which every query's fit must include.

    Weights that never met such a cell can give it a score above all the others, for many queries.
    """
    squares = np.einsum("ij,ij->i", cells.centroids, cells.centroids)
    orders = np.argsort([squares, cells.spreads, cells.sizes], axis=1, kind="stable")
    return np.unique([orders[:, :_ODD_CELLS], orders[:, -_ODD_CELLS:]])


def _terms(cells: CellShapes) -> np.ndarray:
    """Give the terms of a score as (3, cells, terms).

    The three parts multiply the input's product with the centroid, its last column, and one.
    """
    squares = (cells.centroids.astype(np.float64) ** 2).sum(axis=1)
    # The additions keep a cell of copies, or one at the origin, from having extreme terms.
    lengths = np.sqrt(squares + 0.05 * np.median(squares) + 1e-6)
    spreads = cells.spreads + 0.1 * np.median(cells.spreads) + 1e-6
    zero, one = np.zeros(len(squares)), np.ones(len(squares))
    nearness = [
        (factor, -factor * squares / 2, zero) for factor in (one, spreads**-0.5, 1 / spreads)
    ]
    others = [(1 / lengths, zero, zero), (zero, zero, np.log(cells.sizes))]
    others += [(zero, height, zero) for height in (squares, lengths, spreads, 1 / spreads)]
    others += [(zero, zero, bias) for bias in (np.log(spreads), 1 / spreads)]
    return np.array(nearness + others).transpose(1, 2, 0)


def _maximise_likelihood(features: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Find the terms' weights by Newton's method, which suits a convex loss of so few.

    `features` is (queries, candidates, terms), less each query's mean over its label.
    """
    # A typical difference is the unit, so that one ridge suits every term.
    units = np.maximum(
        np.median(np.abs(features[::8]), axis=(0, 1)), 1e-3 * features.std(axis=(0, 1))
    )
    features, ridge = features / np.maximum(units, 1e-9), 1e-5

    def evaluate(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores = features @ weights + offsets
        shares = np.exp(scores - (top := scores.max(axis=1, keepdims=True)))
        totals = shares.sum(axis=1, keepdims=True)
        return float((top + np.log(totals)).mean() + ridge * weights @ weights / 2), shares / totals

    loss, shares = evaluate(weights := np.zeros(features.shape[2]))
    for _ in range(_NEWTON_STEPS):
        means = (shares[:, None] @ features)[:, 0]
        weighed = (features * np.sqrt(shares)[..., None]).reshape(-1, len(weights))
        curvature = (weighed.T @ weighed - means.T @ means) / len(means) + ridge * np.eye(
            len(weights)
        )
        step = np.linalg.lstsq(curvature, means.mean(axis=0) + ridge * weights)[0]
        while (tried := evaluate(weights - step))[0] > loss and np.abs(step).max() > 1e-9:
            step /= 2
        weights, gain, (loss, shares) = weights - step, loss - tried[0], tried
        if gain < 1e-3:
            break
    return weights / np.maximum(units, 1e-9)
