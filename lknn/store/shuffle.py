"""Regrouping rows through the store: each task spools its rows sorted by bucket, and a bucket is
then one range from each spool."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lknn.index.ranges import Range
from lknn.store.groups import write_group


@dataclass(frozen=True)
class Spool:
    location: str
    offsets: np.ndarray


def spool(
    location: str, arrays: Mapping[str, np.ndarray], bucket_of: np.ndarray, buckets: int
) -> Spool:
    order = np.argsort(bucket_of.astype(np.min_scalar_type(buckets)), kind="stable")
    write_group(location, {name: array[order] for name, array in arrays.items()})
    return Spool(location, np.r_[0, np.cumsum(np.bincount(bucket_of, minlength=buckets))])


def bucket_ranges(spools: Sequence[Spool]) -> list[tuple[Range, ...]]:
    """Each bucket's ranges. Empty buckets are left out."""
    buckets = (
        tuple(
            Range(part.location, int(part.offsets[bucket]), int(part.offsets[bucket + 1]))
            for part in spools
            if part.offsets[bucket] < part.offsets[bucket + 1]
        )
        for bucket in range(len(spools[0].offsets) - 1)
    )
    return [ranges for ranges in buckets if ranges]
