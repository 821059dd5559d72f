"""A shuffle regroups rows into buckets by way of the store.

Each task writes its rows, sorted by bucket, to a spool. A bucket is then one range from each spool.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lknn.index.ranges import Range
from lknn.store.groups import write_group


@dataclass(frozen=True)
class Spool:
    """A spool is a group of sorted rows, in which bucket `b` is `offsets[b]:offsets[b + 1]`."""

    location: str
    offsets: np.ndarray


def spool(
    location: str, arrays: Mapping[str, np.ndarray], bucket_of: np.ndarray, buckets: int
) -> Spool:
    """Write the arrays with their rows sorted by `bucket_of`, keeping their order in a bucket."""
    order = np.argsort(bucket_of.astype(np.min_scalar_type(buckets)), kind="stable")
    write_group(location, {name: array[order] for name, array in arrays.items()})
    return Spool(location, np.r_[0, np.cumsum(np.bincount(bucket_of, minlength=buckets))])


def bucket_ranges(spools: Sequence[Spool]) -> list[tuple[Range, ...]]:
    """Return the ranges that make up each bucket, leaving out empty buckets."""
    buckets = (
        tuple(
            Range(part.location, int(part.offsets[bucket]), int(part.offsets[bucket + 1]))
            for part in spools
            if part.offsets[bucket] < part.offsets[bucket + 1]
        )
        for bucket in range(len(spools[0].offsets) - 1)
    )
    return [ranges for ranges in buckets if ranges]
