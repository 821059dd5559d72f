"""Probing routes a query to the cells with the nearest centroids, as an IVF index does.

It finds the training labels cheaply before any router exists, and tells the planner what a router
could save.
"""

from collections.abc import Iterator

import numpy as np

from lknn.index.cells import make_cells
from lknn.index.encoder import Encoder
from lknn.index.queries import QueryBatch, SearchParams
from lknn.index.ranges import ROW_IDS
from lknn.index.shard import Shard
from lknn.kernels.dense import multiply
from lknn.metrics import make_metric
from lknn.preprocessing.projection import Projection
from lknn.threads import chunks

MOST_PROBES = 512
LABEL_RECALL = 0.95
_CENTROIDS_PER_CELL = 256
_PAIRS_AT_ONCE = 1 << 18


def nearest_cells(centroids: np.ndarray, points: np.ndarray, count: int) -> np.ndarray:
    """Return each point's `count` nearest centroids, nearest first, as (points, count).

    The centroids are made into a small index of their own, which the scan then searches.
    """
    unchanged = Projection(centroids.shape[1], np.zeros(centroids.shape[1]), 1.0, None)
    encoder = Encoder.of(make_metric("euclidean"), unchanged)
    arrays = {"values": centroids, ROW_IDS: np.arange(len(centroids))}
    cells = make_cells(arrays, encoder, _CENTROIDS_PER_CELL, "learned", 0)
    shard = Shard(encoder.metric, unchanged, cells)
    probes = np.empty((len(points), count), np.int32)
    for start in range(0, len(points), 4096):
        found = shard.search(QueryBatch(points[start : start + 4096]), SearchParams("scan", count))
        probes[start : start + 4096] = found.neighbors.row_ids.reshape(-1, count)
    return probes


def _distance_rows(centroids: np.ndarray, points: np.ndarray) -> Iterator[np.ndarray]:
    """Yield for each of a few points numbers that rise with its distances to the centroids."""
    halves = 0.5 * np.einsum("ij,ij->i", centroids, centroids)
    for some in chunks(len(points), max(_PAIRS_AT_ONCE // len(centroids), 16)):
        yield from halves - multiply(centroids, points[some].T).T


def near_cells(centroids: np.ndarray, points: np.ndarray, count: int) -> np.ndarray:
    """Do as `nearest_cells` does, but in no order, and more quickly for a sample of points."""
    rows = _distance_rows(centroids, points)
    return np.array([np.argpartition(row, count - 1)[:count] for row in rows])


def probe_ranks(centroids: np.ndarray, points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return how many probes query i needs to reach `cells[i, j]`; infinity past MOST_PROBES."""
    ranks = np.empty(cells.shape)
    for query, row in enumerate(_distance_rows(centroids, points)):
        ranks[query] = np.searchsorted(np.sort(row), row[cells[query]]) + 1
    return np.where(ranks > MOST_PROBES, np.inf, ranks)


def probes_for(ranks: np.ndarray, recall: float) -> float:
    """Return the number of probes that reaches this share of the neighbours."""
    return float(np.quantile(ranks, recall, method="higher"))
