"""This module turns sparse rows into an inverted index, which `inverted` searches."""

from typing import NamedTuple

import numpy as np

from lknn.kernels.distances import EUCLIDEAN, JACCARD, MANHATTAN
from lknn.kernels.jit import aligned_zeros, kernel
from lknn.kernels.sparse_distances import Measured, scales_of

RUN = 32  # rows that a search tests at once
BY_SIZE = EUCLIDEAN, MANHATTAN  # Under the others, rows that share no column are all equally far.
_COMMON = 5  # A column that one row in so many has is quicker to add whole than by its postings.
_LARGEST_EXACT = 2.0**48


class Postings(NamedTuple):
    """The column `columns[i]` has the `values`, in the ascending `rows`, from `starts[i]` on.

    That i is its place. A common column has no postings, but the line `lines[i]` of `common`.
    """

    columns: np.ndarray  # only those that some row has, so that the width costs no memory
    starts: np.ndarray
    rows: np.ndarray
    values: np.ndarray
    lines: np.ndarray  # -1 for any other, and for the place after all the columns
    common: np.ndarray  # (lines, rows), padded to whole runs
    places: np.ndarray  # of the column of each of the rows' own values
    scales: np.ndarray  # each row's size as `overlap_bound` takes it, padded to whole runs
    by_size: np.ndarray  # the rows in order of their distance from a query that shares no column
    longest: int  # the most values that a row has
    # Whole numbers are summed exactly. If the row ids also ascend, then of two rows with one size
    # and one overlap the later can never beat the earlier.
    ties_are_known: bool


def make_postings(rows: Measured) -> Postings:
    count, (columns, places, counts) = len(rows.sizes), _distinct(rows.columns)
    is_common, padded = counts * _COMMON >= count, -(-count // RUN) * RUN
    starts = np.r_[0, np.cumsum(counts * ~is_common)]
    scales = aligned_zeros((padded,), np.float64)
    scales[:count] = scales_of(rows)
    postings = Postings(
        columns,
        starts,
        np.empty(starts[-1], np.uint32),
        np.empty(starts[-1], rows.values.dtype),
        np.r_[np.where(is_common, np.cumsum(is_common) - 1, -1), -1],
        aligned_zeros((int(is_common.sum()), padded), rows.values.dtype),
        places,
        scales,
        np.lexsort((rows.row_ids, rows.sizes)[: 1 + (rows.code in BY_SIZE)]),
        int(np.diff(rows.starts).max()),
        bool(are_exact(rows).all() and (np.diff(rows.row_ids) > 0).all()),
    )
    _fill(rows, postings, starts[:-1].copy())
    return postings


def _distinct(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give the distinct columns, the place of each given one among them, and how often each is."""
    if (width := int(columns.max(initial=0)) + 1) > len(columns):
        distinct, counts = np.unique(columns, return_counts=True)
        return distinct, distinct.searchsorted(columns).astype(np.uint32), counts
    # A table with an entry for every column is far quicker than sorting, and here no larger.
    np.add.at(counts := np.zeros(width, np.int64), columns, 1)
    distinct = np.flatnonzero(counts).astype(np.int32)
    return distinct, (np.cumsum(counts > 0, dtype=np.uint32) - 1)[columns], counts[distinct]


@kernel
def _fill(rows: Measured, postings: Postings, ends: np.ndarray) -> None:
    """Deal each value to its column, whose postings so far stop at its entry in `ends`."""
    for row in range(len(rows.sizes)):
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            place, value = postings.places[np.uint64(entry)], rows.values[np.uint64(entry)]
            if postings.lines[place] >= 0:
                postings.common[postings.lines[place], row] = value
            else:
                at = np.uint64(ends[place])
                postings.rows[at], postings.values[at] = row, value
                ends[place] += 1


def are_exact(rows: Measured) -> np.ndarray:
    """Mark the rows whose sums with any others so marked are never rounded."""
    exact = rows.sizes < _LARGEST_EXACT
    if rows.code != JACCARD:
        _unmark_fractions(rows, exact)
    return exact


@kernel
def _unmark_fractions(rows: Measured, exact: np.ndarray) -> None:
    for row in range(len(exact)):
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            exact[row] &= rows.values[np.uint64(entry)] == np.floor(rows.values[np.uint64(entry)])
