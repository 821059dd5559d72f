"""The tree's top levels: cuts, fitted on a sample, that send each row to a partition."""

from dataclasses import dataclass

import numpy as np

from lknn.core.dense import multiply


@dataclass(frozen=True)
class Splits:
    """Cut i parts partitions up to i from those after it, within the range that it halves.

    Rows on a cut are parted by row number, so even a file of copies is cut evenly.
    """

    directions: np.ndarray  # (partitions - 1, sketch width)
    heights: np.ndarray
    numbers: np.ndarray

    @property
    def partitions(self) -> int:
        return len(self.heights) + 1

    def assign(self, points: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        partition_of = np.zeros(len(points), np.int64)
        pending = [(0, self.partitions, np.arange(len(points)))]
        while pending:
            first, last, rows = pending.pop()
            if last - first == 1 or not len(rows):
                partition_of[rows] = first
                continue
            middle = (first + last) // 2
            heights = _heights(points[rows], self.directions[middle - 1])
            cut, number = self.heights[middle - 1], self.numbers[middle - 1]
            after = (heights > cut) | ((heights == cut) & (numbers[rows] >= number))
            pending += [(first, middle, rows[~after]), (middle, last, rows[after])]
        return partition_of


def fit_splits(
    points: np.ndarray, numbers: np.ndarray, partitions: int, along_axes: bool
) -> Splits:
    """The sample must have a row for each partition. Cuts `along_axes` keep boxes apart."""
    cuts = partitions - 1
    splits = Splits(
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
        order = np.lexsort((numbers[rows], heights))
        splits.directions[middle - 1] = direction
        splits.heights[middle - 1] = heights[order[before]]
        splits.numbers[middle - 1] = numbers[rows[order[before]]]
        pending += [(first, middle, rows[order[:before]]), (middle, last, rows[order[before:]])]
    return splits


def _heights(points: np.ndarray, direction: np.ndarray) -> np.ndarray:
    return multiply(points, direction[:, None])[:, 0]


def _direction(points: np.ndarray, before: int, along_axes: bool) -> np.ndarray:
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
