"""Tasks name the rows of stored arrays by ranges, so that they never carry the rows themselves."""

from collections.abc import Sequence
from typing import NamedTuple

ROW_IDS = "numbers"  # the name under which an array of row ids is stored
TAGS = "tags"  # and one of tags; see `kernels.tags`
TRAINED = "trained"  # and a mask of the rows that a learned distance was trained on
HOSTS = "hosts"  # and one of the cells that host added rows; see `learned.hosting`


class Range(NamedTuple):
    """A range names rows `start:stop` of each array in the group at `location`."""

    location: str
    start: int
    stop: int


def count_rows(ranges: Sequence[Range]) -> int:
    return sum(stop - start for _, start, stop in ranges)


def slice_ranges(ranges: Sequence[Range], start: int, stop: int) -> tuple[Range, ...]:
    """Take rows `start:stop` of the ranges laid end to end."""
    kept, at = [], 0
    for location, first, last in ranges:
        low, high = max(start - at, 0), min(stop - at, last - first)
        if low < high:
            kept.append(Range(location, first + low, first + high))
        at += last - first
    return tuple(kept)
