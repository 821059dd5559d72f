"""A search's result is a ragged list of neighbours for each query. This module rearranges those."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lknn.kernels.jit import inlined, kernel, plain
from lknn.threads import chunks, map_in_threads

NO_ROW = np.iinfo(np.int64).max
_PLACED_AT_ONCE = 1 << 13


class Neighbors(NamedTuple):
    """These are ragged lists, nearest first. Query i's is at `starts[i]:starts[i + 1]`."""

    starts: np.ndarray
    distances: np.ndarray
    row_ids: np.ndarray  # among all the training rows, as given
    positions: np.ndarray  # where the searched rows hold them

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def query_ids(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.starts) - 1), self.counts)

    @property
    def ranks(self) -> np.ndarray:
        return np.arange(len(self.row_ids)) - np.repeat(self.starts[:-1], self.counts)

    def padded(self, values: np.ndarray, k: int, filler: float) -> np.ndarray:
        """Lay out a value for each neighbour as (queries, k), with `filler` after short lists."""
        if len(values) == k * len(self.counts):
            return values.reshape(-1, k, *values.shape[1:])
        table = np.full((len(self.counts), k, *values.shape[1:]), filler, values.dtype)
        table[self.query_ids, self.ranks] = values
        return table

    def keep(self, wanted: np.ndarray) -> "Neighbors":
        """Keep the neighbours that the flat mask `wanted` selects."""
        starts = np.r_[0, np.cumsum(wanted)][self.starts]
        return Neighbors(
            starts, self.distances[wanted], self.row_ids[wanted], self.positions[wanted]
        )

    def take(self, query_ids: np.ndarray) -> "Neighbors":
        """Give the neighbours of these queries, in this order."""
        return self._copied(query_ids, np.full(len(query_ids), NO_ROW), None)

    def without(self, own_ids: np.ndarray, k: int | None) -> "Neighbors":
        """Leave out each query's own row, by its row id, and keep at most k of the others."""
        return self._copied(np.arange(len(own_ids)), own_ids, k)

    def _copied(self, query_ids: np.ndarray, own_ids: np.ndarray, k: int | None) -> "Neighbors":
        room = int(np.minimum(self.counts[query_ids], k or NO_ROW).sum())
        starts = np.zeros(len(query_ids) + 1, np.int64)
        out = Neighbors(starts, *(np.empty(room, part.dtype) for part in self[1:]))
        ids = plain(query_ids, np.int64), plain(own_ids, np.int64)
        _copy_lists(Neighbors(*map(plain, self)), *ids, k or NO_ROW, out)
        return Neighbors(starts, *(part[: starts[-1]] for part in out[1:]))


def no_neighbors(queries: int) -> Neighbors:
    none = np.zeros(0, np.int64)
    return Neighbors(np.zeros(queries + 1, np.int64), np.zeros(0), none, none)


def concatenate(blocks: Sequence[Neighbors]) -> Neighbors:
    """Join the results of consecutive batches of queries."""
    if len(blocks) == 1:
        return blocks[0]
    starts = np.r_[0, np.cumsum(np.concatenate([block.counts for block in blocks]))]
    return Neighbors(starts, *(np.concatenate([block[i] for block in blocks]) for i in (1, 2, 3)))


def in_query_order(blocks: Sequence[Neighbors], order: np.ndarray) -> Neighbors:
    """Join the results of consecutive batches of the queries `order`, and undo that order."""
    if len(blocks) == 1 and (np.diff(order) > 0).all():
        return blocks[0]
    counts = np.empty(len(order), np.int64)
    counts[order] = np.concatenate([block.counts for block in blocks])
    starts, first = np.r_[0, np.cumsum(counts)], 0
    joined = Neighbors(starts, *(np.empty(starts[-1], part.dtype) for part in blocks[0][1:]))
    runs = []
    for block in (Neighbors(*map(plain, block)) for block in blocks):
        places = starts[order[first : (first := first + len(block.counts))]]
        for some in chunks(len(places), _PLACED_AT_ONCE):
            runs.append((block._replace(starts=block.starts[some.start :]), places[some], joined))
    map_in_threads(lambda run: _place_lists(*run), runs)
    return joined


@kernel
def _copy_lists(
    found: Neighbors, query_ids: np.ndarray, own_ids: np.ndarray, k: int, out: Neighbors
) -> None:
    """Copy these queries' lists end to end, each without one row id and cut to k."""
    for turn in range(len(query_ids)):
        at = out.starts[turn]
        for pair in range(found.starts[query_ids[turn]], found.starts[query_ids[turn] + 1]):
            own = np.uint64(pair)
            if found.row_ids[own] != own_ids[turn] and at - out.starts[turn] < k:
                _set(out, at, found.distances[own], found.row_ids[own], found.positions[own])
                at += 1
        out.starts[turn + 1] = at


@kernel
def _place_lists(found: Neighbors, starts: np.ndarray, out: Neighbors) -> None:
    """Copy each query's list to its place in `out`, which begins at its entry in `starts`."""
    for query in range(len(starts)):
        for pair in range(found.starts[query], found.starts[query + 1]):
            at, own = starts[query] + pair - found.starts[query], np.uint64(pair)
            _set(out, at, found.distances[own], found.row_ids[own], found.positions[own])


def sorted_lists(
    queries: int, query_ids: np.ndarray, distances: np.ndarray, row_ids: np.ndarray
) -> Neighbors:
    """Make lists of pairs that come in any order. The result's `positions` index those pairs."""
    starts = np.r_[0, np.cumsum(np.bincount(query_ids, minlength=queries))]
    found = Neighbors(starts, np.empty(starts[-1]), *np.empty((2, starts[-1]), np.int64))
    pairs = plain(query_ids, np.int64), plain(distances), plain(row_ids, np.int64)
    _sort_lists(*pairs, starts[:-1].copy(), found)
    return found


@kernel
def _sort_lists(
    query_ids: np.ndarray,
    distances: np.ndarray,
    row_ids: np.ndarray,
    ends: np.ndarray,
    out: Neighbors,
) -> None:
    """Deal pairs to their queries' lists in `out`, which so far stop at `ends`, and sort each."""
    for pair in range(len(query_ids)):
        _set(out, ends[query_ids[pair]], distances[pair], row_ids[pair], pair)
        ends[query_ids[pair]] += 1
    for query in range(len(ends)):
        start = out.starts[query]
        gap = (ends[query] - start) // 4  # This is Shell's sort, which needs no further memory.
        while gap > 1:
            _insertion_pass(out, start, ends[query], gap | 1)
            gap = gap * 2 // 5
        _insertion_pass(out, start, ends[query], 1)


@inlined
def _set(found: Neighbors, at: int, distance: float, row_id: int, position: int) -> None:
    slot = np.uint64(at)
    found.distances[slot], found.row_ids[slot], found.positions[slot] = distance, row_id, position


@inlined
def _insertion_pass(found: Neighbors, start: int, stop: int, gap: int) -> None:
    for later in range(start + gap, stop):
        own, at = np.uint64(later), later
        distance, row_id, position = found.distances[own], found.row_ids[own], found.positions[own]
        while at - gap >= start:
            own = np.uint64(at - gap)
            held, held_id = found.distances[own], found.row_ids[own]
            if held < distance or (held == distance and held_id < row_id):
                break
            _set(found, at, held, held_id, found.positions[own])
            at -= gap
        _set(found, at, distance, row_id, position)
