"""This module turns each query's k neighbours, nearest first, into a prediction.

Classes and weights are (queries, k). Only `class_shares` takes memory for queries x classes.
"""

import math

import numpy as np

from lknn.kernels.jit import kernel, plain

_TIED = 1 - 1e-12  # sums of weights that differ only by their order of addition
_SMOOTH_FALL = 2.5  # The farthest neighbour then has a twelfth of the weight of the nearest.


def neighbor_weights(distances: np.ndarray, weights: str) -> np.ndarray:
    """Weigh neighbours equally, inversely to distance, or smoothly.

    Under `distance`, rows at 0 share all the weight. Under `smooth`, the weight falls exponentially
    from the nearest row to the farthest, so that k sets the width and units do not matter. An
    infinite distance stands for a neighbour that a query lacks, and gets no weight.
    """
    if weights == "uniform":
        return np.isfinite(distances).astype(np.float64)
    if weights == "smooth":
        _weigh_smoothly(plain(distances, np.float64), smooth := np.zeros(distances.shape))
        return smooth
    return inverse_weights(distances, distances[:, :1])


def inverse_weights(distances: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """Weigh inversely to distance, relative to the `nearest` so that a tiny one cannot overflow."""
    found = np.isfinite(distances)
    apart = found & (distances > 0)
    return np.divide(nearest, distances, out=found.astype(np.float64), where=apart)


def vote(classes: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each query's winning class, its share of the weight, and whether another tied.

    A tie goes to the class with the nearest member.
    """
    classes, count = plain(classes, np.int32), len(classes)
    out = np.empty(count, np.int32), np.empty(count), np.empty(count, np.bool_)
    _vote(classes, plain(weights, np.float64), np.zeros(classes.max(initial=0) + 1), *out)
    return out


def lowest_winners(starts: np.ndarray, classes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the winner of each ragged list of votes. A tie goes to the lowest class.

    A list with no weight gives -1.
    """
    classes, winners = plain(classes, np.int64), np.empty(len(starts) - 1, np.int64)
    totals = np.zeros(classes.max(initial=0) + 1)
    _vote_for_lowest(plain(starts, np.int64), classes, plain(weights, np.float64), totals, winners)
    return winners


def shares_by_rank(classes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (queries, k) shares of the vote, each at its class's nearest member, and else 0."""
    classes, shares = plain(classes, np.int32), np.empty(classes.shape)
    _share(classes, plain(weights, np.float64), np.zeros(classes.max(initial=0) + 1), shares)
    return shares


def share_of(wanted: np.ndarray, classes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the share of each query's vote that goes to one class, which is `wanted` for it."""
    return (weights * (classes == wanted[:, None])).sum(axis=1) / weights.sum(axis=1)


def class_shares(classes: np.ndarray, weights: np.ndarray, class_count: int) -> np.ndarray:
    """Return each class's share of each query's weight, as (queries, classes)."""
    slots = classes + np.arange(len(classes))[:, None] * class_count
    totals = np.bincount(slots.ravel(), weights.ravel(), len(classes) * class_count)
    totals = totals.reshape(-1, class_count)
    sums = totals.sum(axis=1, keepdims=True)
    return totals / np.where(sums > 0, sums, 1)


def weighted_mean(targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Average `targets`, which is (queries, k) or (queries, k, outputs), over the neighbours."""
    weights = weights.reshape(weights.shape + (1,) * (targets.ndim - 2))
    return (targets * weights).sum(axis=1) / weights.sum(axis=1)


@kernel
def _vote(
    classes: np.ndarray,
    weights: np.ndarray,
    totals: np.ndarray,
    winners: np.ndarray,
    shares: np.ndarray,
    tied: np.ndarray,
) -> None:
    for query in range(len(classes)):
        whole = most = 0.0
        for rank in range(classes.shape[1]):
            totals[classes[query, rank]] += weights[query, rank]
            whole += weights[query, rank]
            most = max(most, totals[classes[query, rank]])
        winners[query], tied[query] = -1, False
        for member in classes[query]:
            if totals[member] >= most * _TIED:
                if winners[query] < 0:
                    winners[query], shares[query] = member, totals[member] / whole
                else:
                    tied[query] = True
            totals[member] = 0


@kernel
def _vote_for_lowest(
    starts: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    totals: np.ndarray,
    winners: np.ndarray,
) -> None:
    for query in range(len(winners)):
        pairs, most, has_weight = range(starts[query], starts[query + 1]), -math.inf, False
        for pair in pairs:
            totals[classes[pair]] += weights[pair]
            has_weight |= weights[pair] != 0
        for pair in pairs:
            most = max(most, totals[classes[pair]])
        winner = len(totals)
        for pair in pairs:
            if totals[classes[pair]] >= min(most * _TIED, most / _TIED):
                winner = min(winner, classes[pair])
        for pair in pairs:
            totals[classes[pair]] = 0
        winners[query] = winner if has_weight else -1


@kernel
def _share(
    classes: np.ndarray, weights: np.ndarray, totals: np.ndarray, shares: np.ndarray
) -> None:
    for query in range(len(classes)):
        whole = 0.0
        for rank in range(classes.shape[1]):
            totals[classes[query, rank]] += weights[query, rank]
            whole += weights[query, rank]
        for rank in range(classes.shape[1]):
            shares[query, rank] = totals[classes[query, rank]] / whole
            totals[classes[query, rank]] = 0


@kernel
def _weigh_smoothly(distances: np.ndarray, weights: np.ndarray) -> None:
    for query in range(len(distances)):
        count = distances.shape[1]
        while count and distances[query, count - 1] == np.inf:
            count -= 1
        for rank in range(count):
            span = distances[query, count - 1] - distances[query, 0]
            gap = distances[query, rank] - distances[query, 0]
            weights[query, rank] = math.exp(-_SMOOTH_FALL * gap / span) if span > 0 else 1.0
