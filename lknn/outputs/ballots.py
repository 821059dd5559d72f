"""Ballots are what a prediction is made from. They come from a search, or from scratch space."""

from typing import NamedTuple

import numpy as np

from lknn.index.queries import RangeQueries
from lknn.index.searcher import SearchedBlock
from lknn.search.queries import dataset_of


class Ballots(NamedTuple):
    """These are (queries, neighbours), nearest first. A missing neighbour is infinitely far."""

    distances: np.ndarray
    targets: np.ndarray
    row_weights: np.ndarray | None = None

    @classmethod
    def of(cls, block: SearchedBlock, row_weights: str | None) -> "Ballots":
        weights = block.table(row_weights) if row_weights else None
        return cls(block.table("distances"), block.table("targets"), weights)

    def nearest(self, k: int) -> "Ballots":
        weights = None if self.row_weights is None else self.row_weights[:, :k]
        return Ballots(self.distances[:, :k], self.targets[:, :k], weights)

    def without_copies(self, k: int) -> tuple["Ballots", np.ndarray]:
        """Give the k nearest rows that are at some distance, and mark the queries that have them.

        The others have so many copies that these ballots do not reach far enough.
        """
        copies, depth = (self.distances == 0).sum(axis=1), self.distances.shape[1]
        has_them = copies <= max(depth - k, 0)
        has_them[has_them] = np.isfinite(self.distances[has_them, copies[has_them]])
        places = (
            np.flatnonzero(has_them)[:, None],
            copies[has_them, None] + np.arange(min(k, depth)),
        )
        weights = None if self.row_weights is None else self.row_weights[places]
        return Ballots(self.distances[places], self.targets[places], weights), has_them


def own_column(block: SearchedBlock, name: str) -> np.ndarray | None:
    """Return the queries' own values of a payload column, or None if they have no such column."""
    if isinstance(queries := block.task.queries, RangeQueries):
        column = block.index.read(queries.ranges, [name]).get(name)
        return None if column is None else column[block.among]
    return dataset_of(block).payload(name)[block.among]
