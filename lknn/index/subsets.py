"""A query that must meet all its eligible rows, and has few, searches a copy of just those.

Tags alone would make it pass over the whole shard. The copies are made for one batch of queries, a
few megabytes at a time, so they take little memory however many keys there are.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lknn.index.queries import QueryBatch, SearchParams
from lknn.kernels import topk
from lknn.kernels.topk import Neighbors
from lknn.threads import chunks, map_in_threads

if TYPE_CHECKING:
    from lknn.index.shard import Shard

_COPYING = 700  # Copying and coding a row costs about as much as scanning it for so many queries.
_PASSING = 32  # and passing over a row's tags as for so many
_SMALL_ROWS = 1024  # A key with no more rows than this is one cell, in a copy that it shares.
_CELL_ROWS = 256
_SHARED_BYTES, _OWN_BYTES = 2 << 20, 32 << 20  # of a copy of several keys' rows, or of one key's


class Answers(NamedTuple):
    """These are the neighbours of some of a batch's queries, with the counted work."""

    queries: np.ndarray
    found: Neighbors
    work: np.ndarray


class _Keys(NamedTuple):
    """Key `keys[i]` has the items `order[starts[i]:starts[i + 1]]`, which are rows or queries."""

    keys: np.ndarray
    starts: np.ndarray
    order: np.ndarray

    @classmethod
    def of(cls, given: np.ndarray) -> "_Keys":
        keys, counts = np.unique(given, return_counts=True)
        places = np.searchsorted(keys, given).astype(np.min_scalar_type(len(keys)))
        return cls(keys, np.r_[0, np.cumsum(counts)], np.argsort(places, kind="stable"))

    def items(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the items of the keys at some places, and where each key's begin among them."""
        counts = self.starts[places + 1] - self.starts[places]
        starts = np.r_[0, np.cumsum(counts)]
        return self.order[
            np.repeat(self.starts[places] - starts[:-1], counts) + np.arange(starts[-1])
        ], starts


def _count_keys(shard: "Shard") -> tuple[np.ndarray, np.ndarray]:
    return np.unique(shard.tags[:, 0], return_counts=True)


def _group_rows(shard: "Shard") -> _Keys:
    return _Keys.of(shard.tags[:, 0])


def search_subsets(shard: "Shard", batch: QueryBatch, params: SearchParams) -> list[Answers]:
    """Search exactly for those of the queries whose keys are rare enough to repay a copy."""
    asked, (keys, counts) = _Keys.of(batch.keys), shard.prepared(_count_keys)
    places = np.minimum(np.searchsorted(keys, asked.keys), len(keys) - 1)
    rows, queries = counts[places] * (keys[places] == asked.keys), np.diff(asked.starts)
    pays = 1.5 * rows * (queries + _COPYING) < len(shard.tags) * (queries + _PASSING)
    hopeless = asked.items(np.flatnonzero(rows == 0))[0]
    answers = [Answers(hopeless, topk.no_neighbors(len(hopeless)), topk.no_work())]
    if not len(chosen := np.flatnonzero(pays & (rows > 0))):
        return answers
    grouped, row_bytes = shard.prepared(_group_rows), 4 * shard.projection.row_width
    # A copy has no short codes, and too few rows to repay a screen.
    engine = "kdtree" if params.engine == "kdtree" else "scan"
    exact = SearchParams(engine, params.k, params.radius)

    def search(some: np.ndarray) -> Answers:
        (positions, starts), (which, firsts) = grouped.items(places[some]), asked.items(some)
        own = QueryBatch(
            batch.values[which], tags=None if batch.tags is None else batch.tags[which]
        )
        if rows[some[0]] > _SMALL_ROWS:
            return Answers(which, *_search_large(shard, positions, own, exact))
        cells = np.repeat(np.arange(len(some)), np.diff(firsts))[:, None]
        probed = replace(own, probes=cells), replace(exact, engine="scan")
        return Answers(which, *_search_copy(shard, positions, starts, *probed))

    runs = _runs(chosen, rows[chosen], _SHARED_BYTES // row_bytes)
    return answers + map_in_threads(search, runs)


def _runs(chosen: np.ndarray, rows: np.ndarray, room: int) -> Iterator[np.ndarray]:
    """Yield each large key alone, and then the small ones in runs of about `room` rows."""
    is_small = rows <= _SMALL_ROWS
    yield from map(np.atleast_1d, chosen[~is_small])
    # A route has a bit for each pair of a cell and a query, so a run must not have too many cells.
    turns = np.cumsum(np.maximum(rows[is_small], room // 512)) // max(room, 1)
    yield from filter(len, np.split(chosen[is_small], np.flatnonzero(np.diff(turns)) + 1))


def _search_large(
    shard: "Shard", positions: np.ndarray, batch: QueryBatch, params: SearchParams
) -> tuple[Neighbors, np.ndarray]:
    """Search one key's rows, in cells that follow the shard's own as far as their size allows."""
    found, work = [], topk.no_work()
    for some in chunks(len(positions), _OWN_BYTES // (4 * shard.projection.row_width)):
        own = positions[some]
        starts = np.asarray(own.searchsorted(shard.cell_starts))
        starts = starts[np.unique(starts // _CELL_ROWS, return_index=True)[1]]
        neighbors, counted = _search_copy(shard, own, np.union1d(starts, [len(own)]), batch, params)
        found.append(neighbors)
        work += counted
    return functools.reduce(lambda *both: topk.merge_lists(both, params.k)[0], found), work


def _search_copy(
    shard: "Shard",
    positions: np.ndarray,
    starts: np.ndarray,
    batch: QueryBatch,
    params: SearchParams,
) -> tuple[Neighbors, np.ndarray]:
    found, _, work = shard.subset(positions, starts).search(batch, params)
    return found._replace(positions=positions[found.positions]), work
