"""Rows are cut into partitions that each fit a worker, by cuts that are fitted on a sample."""

import numpy as np

from lknn.index.cells import suits_tree
from lknn.index.encoder import Encoder
from lknn.preprocessing.splits import Splits, fit_splits

# Cells are more compact in few partitions, but trees are built in parallel in many.
USUAL_ROWS = 1 << 20
USUAL_PARTITIONS = 256
_SAMPLE_VALUES = 1 << 23
_SAMPLE_PER_MILLION = 16_384  # enough to anchor, and cut evenly, partitions of 32,000 rows
_ASSIGNED_AT_ONCE = 1 << 15


def default_partition_rows(rows: int) -> int:
    return max(USUAL_ROWS, rows // USUAL_PARTITIONS)


def sample_rows(rows: int, width: int, partition_rows: int | None) -> int:
    """Say how many rows to sample in order to fit the cuts."""
    partitions = rows // partition_rows if partition_rows else 0
    wanted = max(8192, rows * _SAMPLE_PER_MILLION // 10**6, 256 * partitions)
    return min(wanted, max(_SAMPLE_VALUES // width, 512, 32 * partitions, rows >> 15))


def fit_partitions(
    encoder: Encoder, sample: np.ndarray, row_ids: np.ndarray, count: int, engine: str
) -> Splits:
    """Fit the cuts for up to `count` partitions on a sample of the encoded rows."""
    along_axes = suits_tree(encoder.metric, sample.shape[1], engine)
    return fit_splits(encoder.project(sample), row_ids, min(count, len(sample)), along_axes)


def assign(encoder: Encoder, splits: Splits, values: np.ndarray, row_ids: np.ndarray) -> np.ndarray:
    """Return the partition of each encoded row."""
    partition_of = np.zeros(len(values), np.int64)
    for start in range(0, len(values) if splits.partitions > 1 else 0, _ASSIGNED_AT_ONCE):
        some = slice(start, start + _ASSIGNED_AT_ONCE)
        partition_of[some] = splits.assign(encoder.project(values[some]), row_ids[some])
    return partition_of
