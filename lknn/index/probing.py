"""Routing by the nearest centroids. It finds the training labels cheaply, before any router
exists, and tells the planner what a router could save."""

import numpy as np

from lknn.core.metrics import make_metric
from lknn.core.sketch import Sketch
from lknn.index.cells import arrange
from lknn.index.shard import Search, Shard

MOST_PROBES = 512
LABEL_RECALL = 0.95
_CENTROIDS_PER_CELL = 256


def nearest_cells(centroids: np.ndarray, points: np.ndarray, count: int) -> np.ndarray:
    """Each point's `count` nearest centroids, found by the scan itself."""
    metric, width = make_metric("euclidean"), centroids.shape[1]
    unchanged = Sketch(width, np.zeros(width), 1.0, None)
    numbers, rng = np.arange(len(centroids)), np.random.default_rng(0)
    cells, _ = arrange(centroids, numbers, metric, unchanged, _CENTROIDS_PER_CELL, False, rng)
    shard, probes = Shard(metric, unchanged, cells), np.empty((len(points), count), np.int32)
    for start in range(0, len(points), 4096):
        found, _ = shard.search(points[start : start + 4096], Search("scan", count))
        probes[start : start + 4096] = found.numbers.reshape(-1, count)
    return probes


def probe_ranks(centroids: np.ndarray, points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """How many probes query i needs to reach `cells[i, j]`; infinite past MOST_PROBES."""
    probes = nearest_cells(centroids, points, min(MOST_PROBES, len(centroids)))
    ranks = np.full(cells.shape, np.inf)
    for column, wanted in enumerate(cells.T):
        queries, positions = np.nonzero(probes == wanted[:, None])
        ranks[queries, column] = positions + 1
    return ranks


def probes_for(ranks: np.ndarray, recall: float) -> float:
    return float(np.quantile(ranks, recall, method="higher"))
