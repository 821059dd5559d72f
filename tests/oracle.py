"""Brute force in float64, sharing no code with lknn."""

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances

METRICS = [
    ("euclidean", 2),
    ("manhattan", 2),
    ("chebyshev", 2),
    ("minkowski", 1.5),
    ("minkowski", 3),
    ("cosine", 2),
    ("tanimoto", 2),
    ("hamming", 2),
    ("jaccard", 2),
]
TREE_METRICS = {"euclidean", "manhattan", "chebyshev", "minkowski", "mahalanobis"}


def distances(rows, queries, metric="euclidean", p=2):
    rows, queries = np.asarray(rows, np.float64), np.asarray(queries, np.float64)
    if metric == "hamming":
        return (queries[:, None] != rows).sum(axis=2).astype(float)
    if metric == "jaccard":
        return cdist(queries != 0, rows != 0, "jaccard")
    if metric == "cosine":
        return np.nan_to_num(cdist(queries, rows, "cosine"), nan=1.0)
    if metric == "inner_product":
        return -(queries @ rows.T)
    if metric == "haversine":  # from degrees to kilometres
        return 6371.0088 * haversine_distances(np.radians(queries), np.radians(rows))
    if metric == "tanimoto":
        products = queries @ rows.T
        below = (queries**2).sum(1)[:, None] + (rows**2).sum(1) - products
        return 1 - np.divide(products, below, out=np.ones_like(below), where=below > 0)
    if metric == "mahalanobis":
        inverse = np.linalg.pinv(np.atleast_2d(np.cov(rows.T)), rcond=1e-11, hermitian=True)
        gaps = queries[:, None] - rows
        return np.sqrt(np.maximum(np.einsum("qri,ij,qrj->qr", gaps, inverse, gaps), 0))
    if metric == "minkowski":
        return cdist(queries, rows, "minkowski", p=p)
    return cdist(queries, rows, "cityblock" if metric == "manhattan" else metric)


def nearest(rows, queries, k, metric="euclidean", p=2):
    """Distances and row numbers; ties go to the lower number."""
    every = distances(rows, queries, metric, p)
    numbers = np.empty((len(every), k), int)
    for query, row in enumerate(every):
        near = np.flatnonzero(row <= np.partition(row, k - 1)[k - 1])
        numbers[query] = near[np.argsort(row[near], kind="stable")[:k]]
    return np.take_along_axis(every, numbers, axis=1), numbers


def assert_nearest(found_distances, found_numbers, rows, queries, metric="euclidean", p=2):
    """The same distances as the oracle's, to rounding, at distinct rows in a strict order."""
    every, k = distances(rows, queries, metric, p), found_numbers.shape[1]
    slack = {"cosine": 1e-13, "tanimoto": 1e-13, "jaccard": 1e-15, "mahalanobis": 1e-6}
    close = {"rtol": 1e-6 if metric == "mahalanobis" else 1e-12, "atol": slack.get(metric, 0)}
    np.testing.assert_allclose(found_distances, np.sort(every, axis=1)[:, :k], **close)
    np.testing.assert_allclose(
        found_distances, np.take_along_axis(every, found_numbers, 1), **close
    )
    steps, number_steps = np.diff(found_distances), np.diff(found_numbers)
    assert ((steps > 0) | ((steps == 0) & (number_steps > 0))).all()


def recall(found_numbers, true_numbers):
    return (found_numbers[:, :, None] == true_numbers[:, None, :]).any(axis=1).mean()
