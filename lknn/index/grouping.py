"""A job's queries are put in groups that each get a threshold, and the groups are sampled.

A query's stratum says how unusual it is, and its pool how unusual its file is (see
`learned.drift`). Its group has the number `pool * STRATA + stratum`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lknn.index.queries import Queries, Strata, are_own_rows, slices
from lknn.index.ranges import Range
from lknn.index.sampling import slice_size
from lknn.index.searcher import IndexView, Searcher
from lknn.learned import drift
from lknn.learned.drift import STRATA
from lknn.tasks import Task

# Measuring a query costs about what routing it does, so a large job first measures only a sample.
_MEASURED_SHARE, _FEWEST_MEASURED, _MEASURED_QUERIES = 1 / 8, 2048, 1 << 16
_MEASURED_IN_FILE = 256
_EDGE_SAMPLE = 4096
_DRIFTED_SHARE = 0.001  # of a slice's sample in the last stratum, past which all of it is measured
_STEP = 1 << 20


@dataclass(frozen=True)
class Grouping:
    """A grouping gives each file of queries a pool, and each query a stratum.

    `firsts` holds the position of each file's first query, and then the number of queries. Without
    `strata`, every query is in the first stratum.
    """

    queries: Queries
    firsts: np.ndarray
    pools: np.ndarray  # each file's pool
    strata: Strata | None = None

    @classmethod
    def whole(cls, queries: Queries) -> "Grouping":
        """Put all the queries in one group."""
        firsts = np.append(queries.file_starts, len(queries))
        return cls(queries, firsts, np.zeros(len(firsts) - 1, np.int64))

    def file_of(self, positions: np.ndarray | int) -> Any:
        """Return the number of the file that holds the query at each position."""
        return np.searchsorted(self.firsts, positions, side="right") - 1

    @property
    def count(self) -> int:
        """Return the number of groups, including any that are empty."""
        return (int(self.pools.max()) + 1) * STRATA


class Sizes(NamedTuple):
    """This holds a count of queries for each group, and one for each file."""

    groups: np.ndarray
    files: np.ndarray


@dataclass(frozen=True)
class Picked:
    """This lists some answerable queries in order, with the file and the group of each."""

    positions: np.ndarray
    files: np.ndarray
    groups: np.ndarray

    def __getitem__(self, which: np.ndarray) -> "Picked":
        return Picked(self.positions[which], self.files[which], self.groups[which])


@dataclass(frozen=True)
class _Measured:
    """This is what a task has measured on one slice of the queries."""

    novelty: Range  # NaN where it was not measured
    sample: np.ndarray  # an even sample of the novelties
    extremes: np.ndarray  # the novelty that `_DRIFTED_SHARE` of those measured exceed, if any were
    counts: np.ndarray  # of the queries measured in each file
    sums: np.ndarray  # of their traits, for each file
    squares: np.ndarray  # the sums of the squared traits, over all the files


def group_queries(searcher: Searcher, queries: Queries) -> Grouping:
    """Measure how unusual the queries are, and group them by that."""
    whole = Grouping.whole(queries)
    if are_own_rows(queries):  # The router was calibrated on these, so they need no groups.
        return whole
    count = min(max(_MEASURED_SHARE * len(queries), _FEWEST_MEASURED), _MEASURED_QUERIES)
    share, edge_share = (min(size / len(queries), 1) for size in (count, min(count, _EDGE_SAMPLE)))
    step = min(slice_size(searcher), max(-(-len(queries) // searcher.threads), _MEASURED_QUERIES))
    # All the queries of a small file are measured.
    shares = np.maximum(share, _MEASURED_IN_FILE / np.diff(whole.firsts))
    by_start = dict(slices(queries, step))
    files = {
        at: slice(whole.file_of(at), whole.file_of(at + len(some) - 1) + 1)
        for at, some in by_start.items()
    }

    def measure(starts: Sequence[int], shares: np.ndarray) -> dict[int, _Measured]:
        tasks = [Task(_measure, by_start[at], at, edge_share, shares[files[at]]) for at in starts]
        return dict(zip(starts, searcher.run(tasks), strict=True))

    measured = measure(list(by_start), shares)
    edges = drift.strata_edges(np.concatenate([part.sample for part in measured.values()]))
    counts, sums = np.zeros(len(shares)), np.zeros((len(shares), len(measured[0].squares)))
    for start, part in measured.items():
        counts[files[start]] += part.counts
        sums[files[start]] += part.sums
    squares = np.sum([part.squares for part in measured.values()], axis=0)
    drifted = [at for at in by_start if share < 1 and any(measured[at].extremes > edges[-1])]
    measured |= measure(drifted, np.ones(len(shares)))
    strata = Strata(tuple(part.novelty for part in measured.values()), edges)
    return Grouping(queries, whole.firsts, drift.pool_files(counts, sums, squares), strata)


def count_groups(index: IndexView, grouping: Grouping) -> Sizes:
    """Count the answerable queries in each group and in each file."""
    groups, files = np.zeros(grouping.count, np.int64), np.zeros(len(grouping.pools), np.int64)
    for some, _ in _keyed(index, grouping):
        groups += np.bincount(some.groups, minlength=len(groups))
        files += np.bincount(some.files, minlength=len(files))
    return Sizes(groups, files)


def pick(
    index: IndexView, grouping: Grouping, counts: Sizes, checked: Sizes, audited: np.ndarray
) -> tuple[Picked, Picked, np.ndarray]:
    """Pick a sample to check and one to audit.

    `counts` has the sizes of the groups and files, and `checked` how many of each to check.
    `audited` has the audit's size for the whole job, and then one for each further pool. The third
    result is a mask of the audited queries that form an even sample of the job.

    Every query has a random key. The check takes the highest and the audit the lowest, so they
    share none unless a group is too small for both.
    """
    pool_counts = np.r_[counts.groups.sum(), counts.groups.reshape(-1, STRATA).sum(axis=1)[1:]]

    def share(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
        """Return a share of the keys that is all but sure to hold the number wanted."""
        return (2 * wanted + 30) * (wanted > 0) / np.maximum(among, 1)

    in_group, in_file = map(share, checked, counts)
    in_pool, gathered = share(audited, pool_counts), []
    for some, keys in _keyed(index, grouping):
        near = 1 - keys <= np.maximum(in_group[some.groups], in_file[some.files])
        near |= keys < np.maximum(in_pool[0], in_pool[some.groups // STRATA])
        gathered.append((*vars(some[near]).values(), keys[near]))
    *columns, keys = map(np.concatenate, zip(*gathered, strict=True))
    found, pools = Picked(*columns), columns[2] // STRATA
    for_job = _ranks(keys, np.zeros_like(pools)) < audited[0]
    to_audit = for_job | ((pools > 0) & (_ranks(keys, pools) < audited[pools]))
    to_check = _ranks(-keys, found.groups) < checked.groups[found.groups]
    to_check |= _ranks(-keys, found.files) < checked.files[found.files]
    return found[to_check], found[to_audit], for_job[to_audit]


def _ranks(keys: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each key's rank within its group, counting from 0 for the lowest."""
    order, ranks = np.lexsort((keys, groups)), np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _keyed(index: IndexView, grouping: Grouping) -> Iterator[tuple[Picked, np.ndarray]]:
    """Yield all the answerable queries, a slice at a time, with their random keys."""
    for start in range(0, len(grouping.queries), _STEP):
        kept = grouping.queries.slice(start, start + _STEP).kept()
        positions = start + np.flatnonzero(kept)
        files = grouping.file_of(positions)
        groups = grouping.pools[files] * STRATA
        if grouping.strata:
            groups += grouping.strata.slice(start, start + _STEP).read(index)[kept]
        yield Picked(positions, files, groups), np.random.default_rng([3, start]).random(len(files))


def _measure(
    index: IndexView, queries: Queries, seed: int, edge_share: float, shares: np.ndarray
) -> _Measured:
    """Measure the novelty of a random share of each file's queries, and store it.

    `shares` has an entry for each file in this slice. `edge_share` is the share that is returned as
    a sample, to fit the strata's edges on.
    """
    assert index.router is not None
    positions = np.flatnonzero(queries.kept())
    files = Grouping.whole(queries).file_of(positions)
    keys = np.random.default_rng([4, seed]).random(len(positions))
    chosen = np.flatnonzero((keys < shares[files]) | (np.arange(len(positions)) == 0))
    batch = queries.load(index, positions[chosen])
    points = index.encoder.project(batch.values)
    found = drift.novelty(index.router, index.cell_shapes().centroids, points)

    novelty = np.full(len(queries), np.nan, np.float32)
    novelty[positions[chosen]] = found
    traits = drift.traits(points, found, batch.tags)
    sums = np.zeros((len(shares), traits.shape[1]))
    np.add.at(sums, files[chosen], traits)
    return _Measured(
        index.write({"novelty": novelty}),
        found[(keys[chosen] < edge_share) | (chosen == 0)],
        np.sort(found)[::-1][int(_DRIFTED_SHARE * len(found)) :][:1],
        np.bincount(files[chosen], minlength=len(shares)),
        sums,
        (traits**2).sum(axis=0),
    )
