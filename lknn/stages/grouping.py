"""Putting a job's queries in groups that each get a threshold, and sampling those groups.

`learned.drift` says what the groups are. They are numbered `pool * STRATA + stratum`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lknn.learned import drift
from lknn.learned.drift import STRATA
from lknn.runtime.job import Job
from lknn.stages.queries import FileQueries, Queries, Strata, draw_step, runs
from lknn.store.groups import Range, write_group
from lknn.store.layout import Layout, load_cell_summaries, load_model, load_router

# Measuring a query costs about what routing it does, so a large job first measures only a sample.
_MEASURED_QUERIES = 1 << 16
_MEASURED_IN_FILE = 256
_EDGE_SAMPLE = 4096
_DRIFTED_SHARE = 0.001  # of a run's sample in the last stratum, past which all of it is measured
_STEP = 1 << 20


@dataclass(frozen=True)
class Grouping:
    """`firsts` holds each file's first query and then the number of queries."""

    firsts: np.ndarray
    pools: np.ndarray  # of each file
    strata: Strata | None = None

    @classmethod
    def whole(cls, queries: Queries) -> "Grouping":
        """With every query in one group."""
        sources = queries.dataset.sources if isinstance(queries, FileQueries) else ()
        firsts = np.array([*([source.first for source in sources] or [0]), len(queries)])
        return cls(firsts, np.zeros(len(firsts) - 1, np.int64))

    @property
    def count(self) -> int:
        return (int(self.pools.max()) + 1) * STRATA


class Sizes(NamedTuple):
    """A number of queries for each group, and one for each file."""

    groups: np.ndarray
    files: np.ndarray


@dataclass(frozen=True)
class Picked:
    """Some answerable queries, in order: their positions, their files and their groups."""

    positions: np.ndarray
    files: np.ndarray
    groups: np.ndarray

    def __getitem__(self, which: np.ndarray) -> "Picked":
        return Picked(self.positions[which], self.files[which], self.groups[which])


@dataclass(frozen=True)
class _Measured:
    novelty: Range  # NaN where it was not measured
    sample: np.ndarray  # an even one, of the novelties
    extremes: np.ndarray  # the novelty that `_DRIFTED_SHARE` of those measured exceed, if any were
    counts: np.ndarray  # of the queries measured in each file, and then the sums of their traits
    sums: np.ndarray
    squares: np.ndarray


def group_queries(job: Job, layout: Layout, queries: Queries) -> Grouping:
    """An index's own rows are those that the router was calibrated on, and need no groups."""
    whole = Grouping.whole(queries)
    if not isinstance(queries, FileQueries):
        return whole
    share, edge_share = (min(size / len(queries), 1) for size in (_MEASURED_QUERIES, _EDGE_SAMPLE))
    step = min(draw_step(layout), max(-(-len(queries) // job.threads()), _MEASURED_QUERIES))
    parts = [(layout, run, edge_share) for run in runs(queries, step)]
    measured = job.run(_measure, [(*part, share) for part in parts])
    edges = drift.strata_edges(np.concatenate([run.sample for run in measured]))

    counts, sums = (
        np.zeros(len(whole.pools)),
        np.zeros((len(whole.pools), len(measured[0].squares))),
    )
    for start, run in zip(range(0, len(queries), step), measured, strict=True):
        first = np.searchsorted(whole.firsts, start, side="right") - 1
        counts[first : first + len(run.counts)] += run.counts
        sums[first : first + len(run.counts)] += run.sums
    pools = drift.pool_files(counts, sums, np.sum([run.squares for run in measured], axis=0))

    drifted = [at for at, run in enumerate(measured) if share < 1 and any(run.extremes > edges[-1])]
    for at, run in zip(
        drifted, job.run(_measure, [(*parts[at], 1.0) for at in drifted]), strict=True
    ):
        measured[at] = run
    return Grouping(whole.firsts, pools, Strata(tuple(run.novelty for run in measured), edges))


def count_groups(queries: Queries, grouping: Grouping) -> Sizes:
    """Of the answerable queries."""
    groups, files = np.zeros(grouping.count, np.int64), np.zeros(len(grouping.pools), np.int64)
    for some, _ in _keyed(queries, grouping):
        groups += np.bincount(some.groups, minlength=len(groups))
        files += np.bincount(some.files, minlength=len(files))
    return Sizes(groups, files)


def pick(
    queries: Queries, grouping: Grouping, counts: Sizes, checked: Sizes, audited: np.ndarray
) -> tuple[Picked, Picked, np.ndarray]:
    """A sample to check, one to audit, and a mask of the second's queries that stand for the job.

    `audited` has the size for the whole job and then one for each further pool. Every query has a
    random key. The check takes the highest and the audit the lowest, so they share none unless a
    group is too small for both.
    """
    pool_counts = np.r_[counts.groups.sum(), counts.groups.reshape(-1, STRATA).sum(axis=1)[1:]]

    def share(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
        """Of the keys, so many that they surely hold those wanted."""
        return (2 * wanted + 30) * (wanted > 0) / np.maximum(among, 1)

    in_group, in_file = map(share, checked, counts)
    in_pool, gathered = share(audited, pool_counts), []
    for some, keys in _keyed(queries, grouping):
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
    """Each key's rank within its group."""
    order, ranks = np.lexsort((keys, groups)), np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _keyed(queries: Queries, grouping: Grouping) -> Iterator[tuple[Picked, np.ndarray]]:
    """All the answerable queries, a run at a time, with their random keys."""
    for start in range(0, len(queries), _STEP):
        kept = queries.slice(start, start + _STEP).kept()
        positions = start + np.flatnonzero(kept)
        files = np.searchsorted(grouping.firsts, positions, side="right") - 1
        groups = grouping.pools[files] * STRATA
        if grouping.strata:
            groups += grouping.strata.slice(start, start + _STEP).read()[kept]
        yield Picked(positions, files, groups), np.random.default_rng([3, start]).random(len(files))


def _measure(
    folder: str, layout: Layout, run: FileQueries, edge_share: float, share: float
) -> _Measured:
    """Measure that share of each file's queries, and all those of a small file."""
    assert layout.router is not None
    model, kept, sources = load_model(layout.model), run.kept(), run.dataset.sources
    rows = run.dataset.start + np.flatnonzero(kept)
    files = np.searchsorted([source.first for source in sources], rows, side="right") - 1
    shares = np.maximum(share, _MEASURED_IN_FILE / np.array([source.rows for source in sources]))
    keys = np.random.default_rng([4, run.dataset.start]).random(len(rows))
    chosen = np.flatnonzero((keys < shares[files]) | (np.arange(len(rows)) == 0))
    points = model.sketch.points(model.metric, run.ask(model).values[chosen])
    centroids = load_cell_summaries(layout.partitions)[0]
    found = drift.novelty(load_router(layout.router), centroids, points)

    novelty = np.full(len(run), np.nan, np.float32)
    novelty[rows[chosen] - run.dataset.start] = found
    write_group(folder, {"novelty": novelty})
    traits = drift.traits(points, found)
    sums = np.zeros((len(sources), traits.shape[1]))
    np.add.at(sums, files[chosen], traits)
    return _Measured(
        Range(folder, 0, len(run)),
        found[(keys[chosen] < edge_share) | (chosen == 0)],
        np.sort(found)[::-1][int(_DRIFTED_SHARE * len(found)) :][:1],
        np.bincount(files[chosen], minlength=len(sources)),
        sums,
        (traits**2).sum(axis=0),
    )
