"""These kernels measure each column of some rows, without the copies that NumPy would make."""

import math

import numpy as np

from lknn.kernels.jit import kernel, plain
from lknn.threads import chunks, map_in_threads

NARROW_COLUMNS = 96  # Fewer save too little to repay compiling the kernels for another type.
_VALUES_AT_ONCE = 1 << 21


def column_ranges(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Give each column's lowest and highest value, and its counts of whole values and of all.

    NaN counts as no value.
    """

    def measure(some: slice) -> np.ndarray:
        found = np.repeat([[np.inf], [-np.inf], [0], [0]], values.shape[1], axis=1)
        _ranges(as_floats(values[some]), *found)
        return found

    parts = chunks(max(len(values), 1), _VALUES_AT_ONCE // max(values.shape[1], 1))
    lows, highs, fractions, counts = np.stack(map_in_threads(measure, parts), axis=1)
    whole, every = (counts - fractions).sum(0), counts.sum(0)
    return lows.min(0), highs.max(0), whole.astype(np.int64), every.astype(np.int64)


def column_sums(values: np.ndarray, base: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Sum (value - base) - mean, and its square, down each column, skipping NaN."""
    sums = np.zeros((2, values.shape[1]))
    _sums(as_floats(values), base, mean, *sums)
    return sums


def are_halves(values: np.ndarray) -> bool:
    """Say whether these rows can be kept in float16. Most other data fail at their first row."""
    inexact = np.array([values.shape[1] < NARROW_COLUMNS], np.int64)
    for some in chunks(len(values), _VALUES_AT_ONCE // max(values.shape[1], 1)):
        if values.dtype != np.float16 and not inexact[0]:
            _count_inexact(as_floats(values[some]), inexact)
    return not inexact[0]


def checked_copy(values: np.ndarray, limit: float) -> tuple[np.ndarray, bool]:
    """Copy float32 or float64 values, and say whether they are all within `limit` of zero."""
    source, copy = plain(values).reshape(-1), np.empty(values.shape, values.dtype)

    def copy_some(some: slice) -> int:
        _copy_and_count(
            source[some], limit, copy.reshape(-1)[some], beyond := np.zeros(1, np.int64)
        )
        return int(beyond[0])

    return copy, not any(map_in_threads(copy_some, chunks(len(source), _VALUES_AT_ONCE // 4)))


def as_floats(values: np.ndarray) -> np.ndarray:
    """Use one of two types that lose nothing, since each further one would be compiled too."""
    return plain(values, np.float32 if np.can_cast(values.dtype, np.float32) else np.float64)


@kernel
def _ranges(
    values: np.ndarray, low: np.ndarray, high: np.ndarray, fractions: np.ndarray, count: np.ndarray
) -> None:
    for row in range(len(values)):
        for column in range(values.shape[1]):
            value = np.float64(values[row, column])
            low[column] = value if value < low[column] else low[column]
            high[column] = value if value > high[column] else high[column]
            fractions[column] += 1.0 if value > np.floor(value) else 0.0
            count[column] += 0.0 if math.isnan(value) else 1.0


@kernel
def _copy_and_count(values: np.ndarray, limit: float, copy: np.ndarray, out: np.ndarray) -> None:
    count = 0
    for at in range(len(values)):
        copy[at] = values[at]
        count += not abs(values[at]) <= limit  # NaN fails the comparison too.
    out[0] = count


@kernel
def _count_inexact(values: np.ndarray, out: np.ndarray) -> None:
    """Count the values that float16 would change, in the first row that has any."""
    for row in range(len(values)):
        count = 0
        for column in range(values.shape[1]):
            # A float16 has 11 significant bits, and is a whole number of steps of 2 ** -24.
            steps = np.float64(values[row, column]) * 2.0**24
            is_short = np.float64(steps).view(np.int64) & ((1 << 42) - 1) == 0
            count += not (is_short & (steps == np.floor(steps)) & (abs(steps) < 2.0**40))
        if count:
            out[0] = count
            return


@kernel
def _sums(
    values: np.ndarray, base: np.ndarray, mean: np.ndarray, sums: np.ndarray, squares: np.ndarray
) -> None:
    for row in range(len(values)):
        for column in range(values.shape[1]):
            gap = np.float64(values[row, column]) - base[column] - mean[column]
            gap = 0.0 if math.isnan(gap) else gap
            sums[column] += gap
            squares[column] += gap * gap
