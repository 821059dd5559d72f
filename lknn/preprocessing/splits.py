"""This module fits the tree's top levels on a sample: the cuts that send rows to partitions."""

from dataclasses import dataclass

import numpy as np

from lknn.kernels.dense import multiply, nearest_centroid
from lknn.kernels.jit import plain
from lknn.kernels.ordering import cell_moments, cluster

_ANCHORS_PER_PARTITION = 256
_MOST_ANCHORS = 2048
_SAMPLE_PER_ANCHOR = 12
_TRIAL_ROWS = 1000


@dataclass(frozen=True)
class Splits:
    """This is a binary tree of planes. In the range that it halves, cut i follows partition i.

    A cut is a direction and a height along it. Rows on a cut are parted by row id, so even a file
    of copies is cut evenly. Among many columns a plane slices most clusters, so each row may first
    be drawn to its nearest anchor, which is a k-means centroid.
    """

    anchors: np.ndarray | None
    directions: np.ndarray  # (partitions - 1, projection width)
    heights: np.ndarray
    row_ids: np.ndarray

    @property
    def partitions(self) -> int:
        return len(self.heights) + 1

    def assign(self, points: np.ndarray, row_ids: np.ndarray) -> np.ndarray:
        """Return the partition of each projected point."""
        partition_of, points = np.zeros(len(points), np.int64), _anchored(points, self.anchors)
        pending = [(0, self.partitions, np.arange(len(points)))]
        while pending:
            first, last, rows = pending.pop()
            if last - first == 1 or not len(rows):
                partition_of[rows] = first
                continue
            middle = (first + last) // 2
            heights = _heights(points[rows], self.directions[middle - 1])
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
    anchors: np.ndarray | None,
) -> Splits:
    cuts, points = partitions - 1, _anchored(points, anchors)
    splits = Splits(
        anchors,
        np.zeros((cuts, points.shape[1]), np.float32),
        np.zeros(cuts, np.float32),
        np.zeros(cuts, np.int64),
    )
    pending = [(0, partitions, np.arange(len(points)))]
    while pending:
        first, last, rows = pending.pop()
        if last - first == 1:
            continue
        middle = (first + last) // 2
        before = len(rows) * (middle - first) // (last - first)
        direction = _direction(points[rows], before, along_axes)
        heights = _heights(points[rows], direction)
        order = np.lexsort((row_ids[rows], heights))
        splits.directions[middle - 1] = direction
        splits.heights[middle - 1] = heights[order[before]]
        splits.row_ids[middle - 1] = row_ids[rows[order[before]]]
        pending += [(first, middle, rows[order[:before]]), (middle, last, rows[order[before:]])]
    return splits


def _fit_anchors(points: np.ndarray, partitions: int) -> np.ndarray:
    count = min(
        _ANCHORS_PER_PARTITION * partitions, _MOST_ANCHORS, len(points) // _SAMPLE_PER_ANCHOR
    )
    return cell_moments(points, *cluster(points, count, np.random.default_rng(0)))[0]


def _anchored(points: np.ndarray, anchors: np.ndarray | None) -> np.ndarray:
    """Move each point almost onto its nearest anchor, if there are anchors.

    A trace of the point's own position is kept, by which a crowded anchor can be cut.
    """
    if anchors is None:
        return points
    own = anchors[nearest_centroid(points, anchors)]
    return own + (points - own) / 1024


def _heights(points: np.ndarray, direction: np.ndarray) -> np.ndarray:
    return multiply(points, direction[:, None])[:, 0]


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
