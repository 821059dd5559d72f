"""This module finds the queries, and the files, that are unlike the rest of their job.

One threshold gives a job its recall on average, and the few queries that the router knows least can
fall far short of it. So queries are put in groups, and each group gets its own threshold:

- A stratum holds queries of like novelty, which is distance from the nearest centroid.
- A pool holds similar files whose queries differ on average from the job's. This finds a drift
  that no single query shows.
"""

import numpy as np

from lknn.kernels.routing import nearest_centroid
from lknn.learned.router import Router

_STRATA_EDGES = (2.5, 4.5)  # in standard deviations above the median
STRATA = len(_STRATA_EDGES) + 1
MOST_POOLS = 8
_TRAIT_AXES, _KEY_BITS = 16, 8
_UNLIKE_ERRORS = 4.5  # standard errors, which chance all but never gives
_UNLIKE_SPREADS = 0.1  # standard deviations; a smaller difference, however sure, moves no recall
_TINY = 1e-3  # in the projection, whose typical value is 1


def novelty(router: Router, centroids: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the log of each point's distance to the nearest centroid of its home group."""
    nearest, homes = np.empty(len(points), np.int64), router.home_groups(points)
    for group in np.unique(homes):
        first, last = router.group_starts[group : group + 2]
        which = np.flatnonzero(homes == group)
        nearest[which] = first + nearest_centroid(
            points, centroids[first:last], router.rounded_columns, which
        )
    return np.log(np.linalg.norm(points - centroids[nearest], axis=1) + np.float32(_TINY))


def strata_edges(sample: np.ndarray) -> tuple[float, ...]:
    """Return the novelties at which the strata part.

    They are set by the lower half of the sample, which drifted queries hardly move.
    """
    low, middle = np.quantile(sample, [0.16, 0.5])
    spread = max(float(middle - low), 0.02)
    return tuple(float(middle) + spread * distance for distance in _STRATA_EDGES)


def traits(points: np.ndarray, novelties: np.ndarray, tags: np.ndarray | None) -> np.ndarray:
    """Return the (queries, traits) figures by which files are compared.

    Far values are compressed, so that one outlier cannot decide the mean of a few queries. Under
    `--same` a file's queries may all search other rows than the job's do, which the bits of their
    keys show, since those are hashes.
    """
    lengths = np.log(np.linalg.norm(points, axis=1) + _TINY)
    columns = [novelties, lengths, np.arcsinh(points[:, :_TRAIT_AXES])]
    columns += [] if tags is None else [tags[:, :1] >> np.arange(_KEY_BITS) & 1]
    return np.column_stack(columns).astype(float)


def pool_files(counts: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Assign each file a pool, or 0 if it is like the job.

    `sums[f]` sums the traits of `counts[f]` queries of file f, and `squares` sums the squared
    traits of all the files. The pools' centres are the files farthest from the job and from each
    other, so the oddest get a pool to themselves.
    """
    mean = sums.sum(axis=0) / counts.sum()
    spread = np.sqrt(np.maximum(squares / counts.sum() - mean**2, _TINY**2))
    shifts = (sums - counts[:, None] * mean) / np.maximum(counts, 1)[:, None] / spread
    largest = np.abs(shifts).max(axis=1)
    unlike = np.flatnonzero(
        (largest * np.sqrt(counts) > _UNLIKE_ERRORS) & (largest > _UNLIKE_SPREADS)
    )
    pools, shifts = np.zeros(len(counts), np.int64), shifts[unlike]
    # Where a query lies says less of its difficulty than how far it lies from the rows.
    shifts[:, 2:] /= np.sqrt(_TRAIT_AXES)
    gaps, centre = np.full(len(unlike), np.inf), np.linalg.norm(shifts, axis=1)
    for pool in range(1, min(MOST_POOLS, len(unlike)) + 1):
        away = np.linalg.norm(shifts - shifts[(centre if pool == 1 else gaps).argmax()], axis=1)
        pools[unlike[away < gaps]] = pool
        gaps = np.minimum(gaps, away)
    return pools
