"""This module fits the tree's top levels on a sample: the cuts that send rows to partitions."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lknn.kernels.distances import measure_products
from lknn.kernels.jit import plain
from lknn.kernels.ordering import cell_moments, cluster
from lknn.kernels.routing import nearest_centroid, roundable_columns

_ANCHORS_PER_PARTITION = 256
_MOST_ANCHORS = 2048
_SAMPLE_PER_ANCHOR = 12
_TRIAL_ROWS = 1000
_TRACE = 1 / 1024


class Anchors(NamedTuple):
    """These are k-means centroids, and how many of their columns may be rounded to find one."""

    centroids: np.ndarray
    rounded_columns: int


@dataclass(frozen=True)
class Splits:
    """This is a binary tree of planes. In the range that it halves, cut i follows partition i.

    A cut is a direction and a height along it. Rows on a cut are parted by row id, so even a file
    of copies is cut evenly. Among many columns a plane slices most clusters, so each row may first
    be drawn to its nearest anchor, which is a k-means centroid.
    """

    anchors: Anchors | None
    directions: np.ndarray  # (partitions - 1, projection width)
    heights: np.ndarray
    row_ids: np.ndarray

    @property
    def partitions(self) -> int:
        return len(self.heights) + 1

    def assign(self, points: np.ndarray, row_ids: np.ndarray) -> np.ndarray:
        """Return the partition of each projected point."""
        partition_of, drawn = np.zeros(len(points), np.int64), _Drawn(points, self.anchors)
        pending = [(0, self.partitions, np.arange(len(points)))]
        while pending:
            first, last, rows = pending.pop()
            if last - first == 1 or not len(rows):
                partition_of[rows] = first
                continue
            middle = (first + last) // 2
            heights = drawn.heights(rows, self.directions[middle - 1])
            cut, row_id = self.heights[middle - 1], self.row_ids[middle - 1]
            after = (heights > cut) | ((heights == cut) & (row_ids[rows] >= row_id))
            pending += [(first, middle, rows[~after]), (middle, last, rows[after])]
        return partition_of


def fit_splits(
    points: np.ndarray, row_ids: np.ndarray, partitions: int, along_axes: bool
) -> Splits:
    """Fit cuts that share a sample evenly among the partitions.

    The sample must have a row for each partition. Cuts `along_axes` keep the kd-tree's boxes apart.
    Other cuts use anchors if that keeps clearly more near neighbours together.
    """
    planes = _fit_cuts(points, row_ids, partitions, along_axes, None)
    if along_axes or not 1 < partitions <= len(points) / (4 * _SAMPLE_PER_ANCHOR):
        return planes
    # Rows that placed the anchors would misjudge how many others each attracts.
    anchors, others = _fit_anchors(plain(points[::2]), partitions), plain(points[1::2])
    anchored = _fit_cuts(others, row_ids[1::2], partitions, False, anchors)
    trial = min(_TRIAL_ROWS, len(others) // 4)
    trying = np.random.default_rng(0).permutation(len(others)) < trial
    pairs = others[trying], others[~trying][nearest_centroid(others[trying], others[~trying])]

    def kept_together(splits: Splits) -> int:
        return int(np.equal(*(splits.assign(side, row_ids[:trial]) for side in pairs)).sum())

    # Anchors suit distinct clusters. On a smooth spread they only roughen the cuts.
    return anchored if kept_together(anchored) > 1.1 * kept_together(planes) else planes


def _fit_cuts(
    points: np.ndarray,
    row_ids: np.ndarray,
    partitions: int,
    along_axes: bool,
    anchors: Anchors | None,
) -> Splits:
    cuts, drawn = partitions - 1, _Drawn(points, anchors)
    splits = Splits(
        anchors,
        np.zeros((cuts, points.shape[1]), np.float32),
        np.zeros(cuts),
        np.zeros(cuts, np.int64),
    )
    pending = [(0, partitions, np.arange(len(points)))]
    while pending:
        first, last, rows = pending.pop()
        if last - first == 1:
            continue
        middle = (first + last) // 2
        before = len(rows) * (middle - first) // (last - first)
        direction = _direction(drawn.points(rows), before, along_axes)
        heights = drawn.heights(rows, direction)
        order = np.lexsort((row_ids[rows], heights))
        splits.directions[middle - 1] = direction
        splits.heights[middle - 1] = heights[order[before]]
        splits.row_ids[middle - 1] = row_ids[rows[order[before]]]
        pending += [(first, middle, rows[order[:before]]), (middle, last, rows[order[before:]])]
    return splits


def _fit_anchors(points: np.ndarray, partitions: int) -> Anchors:
    count = min(
        _ANCHORS_PER_PARTITION * partitions, _MOST_ANCHORS, len(points) // _SAMPLE_PER_ANCHOR
    )
    order, starts = cluster(points, count, np.random.default_rng(0))
    centroids, spreads = cell_moments(points, order, starts)
    return Anchors(centroids, roundable_columns(centroids, np.diff(starts), spreads))


class _Drawn:
    """These are points that have each been moved almost onto their nearest anchor, if any.

    A trace of a point's own position is kept, by which a crowded anchor can be cut.
    """

    def __init__(self, points: np.ndarray, anchors: Anchors | None) -> None:
        self._points = plain(points)
        # With no anchors, each point is its own.
        self._anchors = anchors.centroids if anchors else self._points
        self._nearest = nearest_centroid(points, *anchors) if anchors else np.arange(len(points))

    def points(self, rows: np.ndarray) -> np.ndarray:
        own = self._anchors[self._nearest[rows]]
        return own + (self._points[rows] - own) * _TRACE

    def heights(self, rows: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Give the heights of some of the points along a direction. Copies get equal heights."""
        own, anchored = np.empty((2, len(rows)))
        measure_products(self._points, rows, direction[None], own)
        measure_products(
            self._anchors, plain(self._nearest[rows], np.int64), direction[None], anchored
        )
        return anchored + (own - anchored) * _TRACE


def _direction(points: np.ndarray, before: int, along_axes: bool) -> np.ndarray:
    """Choose the unit normal of a cut that leaves `before` of the points on its low side."""
    direction = np.zeros(points.shape[1], np.float32)
    direction[points.var(axis=0).argmax()] = 1
    # Two-means with fixed sizes turns the cut towards a valley between clusters.
    for _ in range(0 if along_axes else 8):
        order = np.argpartition(points @ direction, before)
        gap = points[order[before:]].mean(axis=0) - points[order[:before]].mean(axis=0)
        if not (length := np.linalg.norm(gap)):
            break
        direction = gap / length
    return direction
