"""A selection counts the rows that a job's filter leaves, so that its search can be planned."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lknn.kernels.keys import Keys
from lknn.kernels.tags import HIDDEN

_RAREST_COUNTED = 1 / 1024  # of a partition's rows; the router never pays for rarer keys


@dataclass(frozen=True)
class Selection:
    """This counts the rows that are not hidden: in each cell, and with each of the common keys."""

    cell_rows: np.ndarray
    keys: np.ndarray
    key_rows: np.ndarray

    @classmethod
    def of(cls, tags: np.ndarray, grouped: Keys, cell_starts: np.ndarray) -> "Selection":
        """Count a partition's or a shard's rows, which have these tags and so these keys."""
        common = grouped.counts >= _RAREST_COUNTED * cell_starts[-1]
        return cls(eligible_rows(tags, cell_starts), grouped.keys[common], grouped.counts[common])

    @classmethod
    def joined(cls, parts: Sequence["Selection"]) -> "Selection":
        """Join the selections of consecutive partitions."""
        cell_rows, listed, counts = map(
            np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)
        )
        keys, places = np.unique(listed, return_inverse=True)
        return cls(cell_rows, keys, np.bincount(places, counts, len(keys)).astype(np.int64))

    @property
    def rows(self) -> int:
        return int(self.cell_rows.sum())


def eligible_rows(tags: np.ndarray, cell_starts: np.ndarray) -> np.ndarray:
    """Count each cell's rows that are not hidden."""
    return np.add.reduceat(tags[:, 0] != HIDDEN, cell_starts[:-1], dtype=np.int64)
