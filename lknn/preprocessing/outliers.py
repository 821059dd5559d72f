"""This module finds values so far out that they alone would set a column's mean and spread.

Such a value is most often a code for a missing one, as NetCDF's 9.96921e36 is. Scaled with it, all
the column's other values would become equal.
"""

import numpy as np

from lknn.preprocessing.moments import ColumnMoments

_FEWEST_ROWS, _MOST_ROWS = 100, 1024
_FENCE = 1e4  # times the range of the middle nine tenths; even a heavy tail stays inside this
_VAST = 1e15
_SWAMPED = 100  # how many times that range the spread must be, for the values to matter


def fences_round(sample: np.ndarray, moments: ColumnMoments) -> np.ndarray:
    """Return (2, columns) low and high bounds on each column's usual values.

    `moments` covers all the rows. The bounds are infinite for a column that has no outliers.
    """
    some = sample[:: -(-len(sample) // _MOST_ROWS)].astype(np.float64)
    ordered, fences = np.sort(some, axis=0), np.tile([[-np.inf], [np.inf]], some.shape[1])
    counts, columns = (~np.isnan(ordered)).sum(axis=0), np.arange(some.shape[1])
    low, high = ordered[counts // 20, columns], ordered[counts - counts // 20 - 1, columns]
    bounds = np.array([low - _FENCE * (high - low), high + _FENCE * (high - low)])
    swamped = np.sqrt(moments.squares / moments.count) > _SWAMPED * (high - low)
    beyond = (moments.low < bounds[0]) | (moments.high > bounds[1])
    fences = np.where((counts >= _FEWEST_ROWS) & (high > low) & swamped & beyond, bounds, fences)

    # A vast value is plain to see even in few rows, in many of them, or beside mostly zeros.
    modest = np.abs(some) < _VAST
    largest = np.abs(some).max(axis=0, where=modest, initial=1)
    vast = np.maximum(-moments.low, moments.high) >= _VAST
    apart = vast & (2 * modest.sum(axis=0) > counts) & (largest * _FENCE**2 < _VAST)
    return np.where(apart, np.clip(fences, -_VAST, _VAST), fences)


def is_outside(values: np.ndarray, fences: np.ndarray) -> np.ndarray:
    return (values < fences[0]) | (values > fences[1])
