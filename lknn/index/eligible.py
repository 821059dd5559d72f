"""This module searches a shard whose rows have tags, in the way that suits each query's key.

A query that must meet all its eligible rows, and has few, searches just those: tags alone would
make it pass over the whole shard. Rows are copied for one batch of queries, a few megabytes at a
time, so that takes little memory however many keys there are.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lknn.index.queries import QueryBatch, SearchParams
from lknn.kernels import small_sets, topk
from lknn.kernels.jit import plain
from lknn.kernels.keys import Keys, group_by_key
from lknn.kernels.neighbors import Neighbors, no_neighbors
from lknn.threads import chunks, map_in_threads

if TYPE_CHECKING:
    from lknn.index.shard import Shard

_COPYING = 700  # Copying and coding a row costs about as much as scanning it for so many queries.
_PASSING = 32  # and passing over a row's tags as for so many
_SMALL_KEYS = 512  # at once, since a route has a bit for each pair of a cell and a query
_TIGHT_CELL_ROWS, _CELL_ROWS = 256, 1024
_COPIED_BYTES = 16 << 20


class Answers(NamedTuple):
    """These are the neighbours of some of a batch's queries, with the counted work."""

    queries: np.ndarray
    found: Neighbors
    work: np.ndarray


def search_eligible(
    shard: "Shard",
    batch: QueryBatch,
    params: SearchParams,
    search: Callable[[QueryBatch], tuple[Neighbors, np.ndarray]],
    is_whole: bool,
) -> list[Answers]:
    """Answer each query once: by its route, among a subset of the rows, or else among them all.

    `search` runs the engine on the whole shard. The router counts ineligible rows too, so a route
    may hold under k eligible ones. If the shard `is_whole` index, that query then meets them all.
    Otherwise that takes a second round of the shards.
    """
    assert batch.logits is not None
    answers, is_open = [], np.ones(len(batch), bool)
    if params.engine == "learned" and len(routed := np.flatnonzero(batch.logits > -np.inf)):
        found, work = search(_some(batch, routed))
        settled = np.flatnonzero((found.counts == params.k) | (not is_whole))
        found = found if len(settled) == len(routed) else found.take(settled)
        answers.append(Answers(routed[settled], found, work))
        is_open[routed[settled]] = False
    batch, full = replace(batch, logits=np.full(len(batch), -np.inf)), np.flatnonzero(is_open)
    for own in _search_subsets(shard, _some(batch, full), params) if len(full) else ():
        answers.append(own._replace(queries=full[own.queries]))
        is_open[answers[-1].queries] = False
    if len(rest := np.flatnonzero(is_open)):
        answers.append(Answers(rest, *search(_some(batch, rest))))
    return answers


def _search_subsets(shard: "Shard", batch: QueryBatch, params: SearchParams) -> list[Answers]:
    """Search exactly for those of the queries whose keys are rare enough to repay that."""
    if batch.tags is None and not _subset_pays(shard, shard.eligible_rows.sum(), len(batch)):
        return []  # That spares a shard with only a few deleted rows from grouping them all.
    batch = QueryBatch(batch.values, tags=batch.tags)  # The shard leaves out a query's own row.
    asked, held = group_by_key(batch.keys), shard.keys
    _, places, found = np.intersect1d(held.keys, asked.keys, True, return_indices=True)
    rows, queries = held.counts[places], asked.counts[found]
    pays = _subset_pays(shard, rows, queries)
    # A copy has no short codes, and too few rows to repay a screen.
    exact = SearchParams("kdtree" if params.engine == "kdtree" else "scan", params.k, params.radius)
    room = _COPIED_BYTES // (4 * shard.projection.row_width) + 1

    def search(some: np.ndarray) -> Answers:
        sets, own = held.take(places[some]), asked.take(found[some])
        if len(sets.order) > small_sets.MOST_ROWS * len(some):
            return _search_large(shard, sets.order, batch, own.order, exact, room)
        return _search_small(shard, sets, batch, own, exact)

    answers = map_in_threads(search, _runs(np.flatnonzero(pays), rows[pays], room))
    if len(hopeless := asked.take(np.setdiff1d(np.arange(len(asked.keys)), found)).order):
        answers.append(Answers(hopeless, no_neighbors(len(hopeless)), topk.no_work()))
    return answers


def _subset_pays(shard: "Shard", rows: Any, queries: Any) -> Any:
    """Say whether a key's rows are best searched apart. The counts may be arrays, for many keys."""
    # The factor allows for the cells that a search of the whole shard would skip.
    is_quicker = 1.5 * rows * (queries + _COPYING) < len(shard.tags) * (queries + _PASSING)
    return is_quicker | (rows <= min(small_sets.MOST_ROWS, len(shard.tags) - 1))


def _runs(chosen: np.ndarray, rows: np.ndarray, room: int) -> Iterator[np.ndarray]:
    """Yield each large key alone, and then the small ones in runs of about `room` rows."""
    is_small = rows <= small_sets.MOST_ROWS
    yield from map(np.atleast_1d, chosen[~is_small])
    turns = np.cumsum(np.maximum(rows[is_small], room // _SMALL_KEYS)) // room
    yield from filter(len, np.split(chosen[is_small], np.flatnonzero(np.diff(turns)) + 1))


def _search_small(
    shard: "Shard", sets: Keys, batch: QueryBatch, asked: Keys, params: SearchParams
) -> Answers:
    """Search the rows of several keys, each for its own queries."""
    if not small_sets.suits(shard.metric.code, params.k) or shard.tags.shape[1] > 1:
        cells = np.repeat(np.arange(len(asked.keys)), asked.counts)[:, None]
        probed = replace(_some(batch, asked.order), probes=cells), replace(params, engine="scan")
        return Answers(asked.order, *_search_copy(shard, sets.order, sets.starts, *probed))
    best, work = topk.make_top_k(len(asked.order), params.k or 1), topk.no_work()
    with shard.rows_holding(sets.order) as (rows, places):
        given = sets._replace(order=places), plain(batch.values), asked
        small_sets.search_small_sets(rows, *given, shard.projection.scale, best, work)
    found = topk.collected(best)
    return Answers(asked.order, found._replace(positions=sets.order[found.positions]), work)


def _search_large(
    shard: "Shard",
    positions: np.ndarray,
    batch: QueryBatch,
    which: np.ndarray,
    params: SearchParams,
    room: int,
) -> Answers:
    """Search copies of one key's rows, in cells that are runs of the shard's own.

    Where those are tight beside the gaps between them, a query can skip most, so few are joined.
    """
    (centroids, _, spreads), queries = shard.shapes, _some(batch, which)
    size = _TIGHT_CELL_ROWS if np.median(spreads) < centroids.var(axis=0).sum() else _CELL_ROWS
    found, work = list[Neighbors](), topk.no_work()
    for own in (positions[some] for some in chunks(len(positions), room)):
        starts = np.asarray(own.searchsorted(shard.cell_starts))
        starts = np.union1d(starts[np.unique(starts // size, return_index=True)[1]], [len(own)])
        neighbors, counted = _search_copy(shard, own, starts, queries, params)
        found = [topk.merge_lists([*found, neighbors], params.k)[0] if found else neighbors]
        work += counted
    return Answers(which, found[0], work)


def _some(batch: QueryBatch, which: np.ndarray) -> QueryBatch:
    """Take some of the queries, and copy none if that is all of them in order."""
    return batch if len(which) == len(batch) and (np.diff(which) > 0).all() else batch[which]


def _search_copy(
    shard: "Shard",
    positions: np.ndarray,
    starts: np.ndarray,
    batch: QueryBatch,
    params: SearchParams,
) -> tuple[Neighbors, np.ndarray]:
    found, _, work = shard.subset(positions, starts).search(batch, params)
    return found._replace(positions=positions[found.positions]), work
