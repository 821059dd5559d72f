"""This module keeps apart integers that float64 would round together, such as nanosecond times.

An offset is taken off them while they are still integers. That changes no difference between rows.
"""

from collections.abc import Iterable, Sequence

import numpy as np

EXACT = 1 << 53  # float64 holds every integer up to this
Offsets = tuple[tuple[int, int], ...]  # (column, offset), for the columns that have one


def choose_offsets(lows: Iterable[float], highs: Iterable[float]) -> Offsets:
    """Choose an offset for each column that passes `EXACT` and lies on one side of zero.

    It is the end of the column's range that is nearer zero, so that no value loses precision.
    """
    return tuple(
        (column, int(low if low > 0 else high))
        for column, (low, high) in enumerate(zip(lows, highs, strict=True))
        if max(-low, high) > EXACT and (low > 0 or high < 0)
    )


def may_need_offsets(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8


def minus(values: np.ndarray, offset: int) -> np.ndarray:
    """Return `values - offset` as float64, rounded only after the subtraction."""
    if values.dtype.kind != "O" and not may_need_offsets(values.dtype):
        return values.astype(np.float64) - offset
    # Each half fits float64, and neither difference can overflow as an integer's could.
    high, low = divmod(offset, 1 << 32)
    upper, lower = (values >> 32).astype(float), (values & 0xFFFFFFFF).astype(float)
    return (upper - high) * 2.0**32 + (lower - low)


def take_off(rows: np.ndarray, offsets: Sequence[tuple[int, int]]) -> np.ndarray:
    """Subtract the offsets into a float64 copy. With no offsets, return the rows themselves."""
    if not offsets:
        return rows
    shifted = rows.astype(np.float64)
    for column, offset in offsets:
        shifted[:, column] = minus(rows[:, column], offset)
    return shifted
