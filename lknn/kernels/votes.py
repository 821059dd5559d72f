"""This module turns each query's k neighbours, nearest first, into a prediction.

Classes and weights are (queries, k). Only `class_shares` takes memory for queries x classes.
"""

import numpy as np

from lknn.kernels.jit import kernel, plain

_TIED = 1 - 1e-12  # sums of weights that differ only by their order of addition


def neighbor_weights(distances: np.ndarray, weights: str) -> np.ndarray:
    """Weigh equally, or inversely to distance, in which case rows at 0 share all the weight.

    An infinite distance stands for a neighbour that a query lacks, and gets no weight.
    """
    found = np.isfinite(distances)
    if weights == "uniform":
        return found.astype(np.float64)
    # Weights are relative to the nearest, so that a tiny distance cannot overflow.
    apart = found & (distances > 0)
    return np.divide(distances[:, :1], distances, out=found.astype(np.float64), where=apart)


def vote(classes: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each query's winning class, its share of the weight, and whether another tied.

    A tie goes to the class with the nearest member.
    """
    classes, count = plain(classes, np.int32), len(classes)
    out = np.empty(count, np.int32), np.empty(count), np.empty(count, np.bool_)
    _vote(classes, plain(weights, np.float64), np.zeros(classes.max(initial=0) + 1), *out)
    return out


def running_winners(classes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (queries, k) winners, where column j is the vote of the nearest j + 1 neighbours."""
    classes, count = plain(classes, np.int32), int(classes.max(initial=0)) + 1
    winners = np.empty_like(classes)
    _run_votes(classes, plain(weights, np.float64), np.zeros(count), np.full(count, -1), winners)
    return winners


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
def _run_votes(
    classes: np.ndarray,
    weights: np.ndarray,
    totals: np.ndarray,
    first_ranks: np.ndarray,
    winners: np.ndarray,
) -> None:
    for query in range(len(classes)):
        leader = classes[query, 0]
        for rank, member in enumerate(classes[query]):
            totals[member] += weights[query, rank]
            if first_ranks[member] < 0:
                first_ranks[member] = rank
            if first_ranks[member] < first_ranks[leader]:
                leader = member if totals[member] >= totals[leader] * _TIED else leader
            elif totals[leader] < totals[member] * _TIED:
                leader = member
            winners[query, rank] = leader
        for member in classes[query]:
            totals[member], first_ranks[member] = 0, -1
