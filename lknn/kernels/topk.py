"""This module keeps each query's nearest rows, in order of distance and then of row id."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lknn.kernels.jit import inlined, kernel, plain
from lknn.kernels.neighbors import NO_ROW, Neighbors, sorted_lists
from lknn.kernels.simd import prefetch_at
from lknn.kernels.tags import NO_TAGS

# These index a search's work counters. The kd-tree counts nodes as its cells. ESTIMATES are those
# that the scan on short codes makes from bytes, and ROWS_SCREENED are compared on leading axes.
ROWS_COMPARED, CELLS_TRIED, TRUE_DISTANCES, ESTIMATES, ROWS_SCREENED, LEFT_TO_CPU = range(6)

SORTED_UP_TO = 48  # beyond this k a reservoir moves fewer entries than a sorted list


def no_work() -> np.ndarray:
    """Return zeroed work counters, indexed by ROWS_COMPARED and the constants beside it."""
    return np.zeros(LEFT_TO_CPU + 1, np.int64)


class TopK(NamedTuple):
    """This collects a search's rows, in arrays with a line for each query. Column 0 is the cut-off.

    For a small k, a query's k entries are sorted farthest first. For a large k, rows are appended
    to a reservoir after column 0, which is cut back to its k nearest whenever it fills. A radius
    search has one entry, which holds the radius and never changes, and lists its rows instead.
    """

    k: int
    distances: np.ndarray
    row_ids: np.ndarray
    positions: np.ndarray
    filled: np.ndarray  # how many rows each reservoir holds
    listed: np.ndarray  # (room, 3): query, row id, position
    listed_distances: np.ndarray
    listed_count: np.ndarray  # (1,): goes on counting after the room runs out
    tags: np.ndarray = NO_TAGS  # the queries', which every kernel tests before it pushes a row

    @property
    def overflowed(self) -> bool:
        return bool(self.listed_count[0] > len(self.listed))


def make_top_k(queries: int, k: int = 1, radius: Any = np.inf, room: int = 0) -> TopK:
    """Make an empty `TopK`. Given `room` for that many pairs, it serves a radius search.

    `radius` is one number, or a column with one for each query.
    """
    shape = (queries, k if k <= SORTED_UP_TO else 1 + k + k // 2)
    return TopK(
        k,
        np.full(shape, radius, np.float64),
        np.full(shape, NO_ROW),
        np.zeros(shape, np.int64),
        np.zeros(queries, np.int64),
        np.empty((room, 3), np.int64),
        np.empty(room),
        np.zeros(1, np.int64),
    )


def collected(best: TopK) -> Neighbors:
    """Sort what a search found into `Neighbors`. Nothing may be pushed to `best` afterwards."""
    if len(best.listed):
        queries, count = len(best.distances), best.listed_count[0]
        query_ids, row_ids, positions = best.listed[:count].T
        found = merge(queries, query_ids, best.listed_distances[:count], row_ids, None)
        return found._replace(positions=positions[found.positions])
    arrays = best.distances, best.row_ids, best.positions
    if best.k <= SORTED_UP_TO:
        _reverse(best)
        return from_lists(*arrays)
    distances, row_ids = best.distances[:, 1:], best.row_ids[:, 1:]
    order = np.argsort(distances)[:, : best.k + 1]
    # Sorting by row id too takes several times as long, so it is done only where distances tie.
    nearest = np.take_along_axis(distances, order, 1)
    tied = (nearest[:, 1:] == nearest[:, :-1]).any(axis=1)
    order[tied] = np.lexsort((row_ids[tied], distances[tied]))[:, : best.k + 1]
    places = order[:, :-1] + np.arange(1, best.distances.size, best.distances.shape[1])[:, None]
    return from_lists(*(array.take(places) for array in arrays))


def from_lists(distances: np.ndarray, row_ids: np.ndarray, positions: np.ndarray) -> Neighbors:
    """Make `Neighbors` from sorted (queries, k) arrays, whose short lists end in NO_ROW."""
    starts = np.arange(len(row_ids) + 1) * row_ids.shape[1]
    found = Neighbors(starts, distances.ravel(), row_ids.ravel(), positions.ravel())
    return found.keep(found.row_ids != NO_ROW) if (row_ids[:, -1] == NO_ROW).any() else found


def merge(
    queries: int, query_ids: np.ndarray, distances: np.ndarray, row_ids: np.ndarray, k: int | None
) -> Neighbors:
    """Keep each query's k nearest (or, for None, all) of some pairs that come in any order.

    The result's `positions` are indices into the given pairs.
    """
    if k is None:
        return sorted_lists(queries, query_ids, distances, row_ids)
    best = make_top_k(queries, k)
    _push_all(best, plain(query_ids, np.int64), plain(distances), plain(row_ids))
    return collected(best)


def merge_lists(lists: Sequence[Neighbors], k: int | None) -> tuple[Neighbors, np.ndarray]:
    """Keep each query's k nearest, or all, of what it found among several sets of rows.

    Also return the place of each neighbour that is kept, among all the lists' laid end to end.
    """
    columns = zip(*((own.query_ids, *own[1:]) for own in lists), strict=True)
    query_ids, distances, row_ids, positions = map(np.concatenate, columns)
    found = merge(len(lists[0].counts), query_ids, distances, row_ids, k)
    return found._replace(positions=positions[found.positions]), found.positions


@inlined
def _is_farther(best: TopK, query: int, slot: int, distance: float, row_id: int) -> bool:
    held = best.distances[query, slot]
    return held > distance or (held == distance and best.row_ids[query, slot] > row_id)


@inlined
def _entry(best: TopK, query: int, slot: int) -> tuple[float, int, int]:
    return best.distances[query, slot], best.row_ids[query, slot], best.positions[query, slot]


@inlined
def _put(best: TopK, query: int, slot: int, entry: tuple[float, int, int]) -> None:
    best.distances[query, slot], best.row_ids[query, slot], best.positions[query, slot] = entry


@inlined
def _keep_nearest(best: TopK, query: int) -> None:
    """Move a reservoir's k nearest rows to its front, by quickselect, and set the cut-off."""
    low, high = 1, best.filled[query]
    while low < high:
        # Rows come in no order of distance, so the middle one is as good a pivot as any.
        middle, front = (low + high) // 2, low
        pivot = _entry(best, query, middle)
        _put(best, query, middle, _entry(best, query, high))
        for slot in range(low, high):
            # Every row is swapped, since a branch on whether it is nearer would be mispredicted.
            entry = _entry(best, query, np.uint64(slot))
            _put(best, query, np.uint64(slot), _entry(best, query, np.uint64(front)))
            _put(best, query, np.uint64(front), entry)
            front += (entry[0] < pivot[0]) | ((entry[0] == pivot[0]) & (entry[1] < pivot[1]))
        _put(best, query, high, _entry(best, query, front))
        _put(best, query, front, pivot)
        low, high = (
            (front + 1 if front <= best.k else low),
            (front - 1 if front >= best.k else high),
        )
    best.filled[query] = best.k
    _put(best, query, 0, _entry(best, query, best.k))


@inlined
def prefetch_entries(best: TopK, query: int) -> None:
    """Start to load the entries that a push for this query will change."""
    first, last = (
        (0, best.k) if best.k <= SORTED_UP_TO else (best.filled[query], best.filled[query])
    )
    for slot in range(first, last + 1, 8):
        prefetch_at(best.distances, query, slot)
        prefetch_at(best.row_ids, query, slot)
        prefetch_at(best.positions, query, slot)


@inlined
def is_wanted(best: TopK, query: int, distance: float, row_id: int) -> bool:
    """Say whether a row is within a query's cut-off."""
    return _is_farther(best, query, 0, distance, row_id)


@inlined
def push(best: TopK, query: int, distance: float, row_id: int, position: int) -> bool:
    """Keep the row if it is among the nearest so far. Say whether the cut-off may have moved."""
    if not is_wanted(best, query, distance, row_id):
        return False
    if len(best.listed):
        at = best.listed_count[0]
        best.listed_count[0] = at + 1
        if at < len(best.listed):
            best.listed[at, 0], best.listed[at, 1], best.listed[at, 2] = query, row_id, position
            best.listed_distances[at] = distance
        return False
    k = best.k
    if k > SORTED_UP_TO:
        best.filled[query] += 1
        filled = best.filled[query]
        _put(best, query, filled, (distance, row_id, position))
        # The first k rows give the query its first cut-off.
        if is_due := filled == k or filled == best.distances.shape[1] - 1:
            _keep_nearest(best, query)
        return is_due
    insert(best, query, 0, distance, row_id, position)
    return True


@inlined
def insert(best: TopK, query: int, first: int, distance: float, row_id: int, position: int) -> None:
    """Put a row in its place in a sorted list, at the cost of the entry in slot `first`."""
    # Unsigned slots spare each access a test for a negative index.
    slot, last, one = np.uint64(first), np.uint64(best.k - 1), np.uint64(1)
    while slot < last and _is_farther(best, query, slot + one, distance, row_id):
        _put(best, query, slot, _entry(best, query, slot + one))
        slot += one
    _put(best, query, slot, (distance, row_id, position))


@kernel
def _push_all(
    best: TopK, query_ids: np.ndarray, distances: np.ndarray, row_ids: np.ndarray
) -> None:
    for pair in range(len(query_ids)):
        push(best, query_ids[pair], distances[pair], row_ids[pair], pair)


@kernel
def _reverse(best: TopK) -> None:
    """Put each query's sorted entries nearest first, in place."""
    for query in range(len(best.distances)):
        for slot in range(best.k // 2):
            farther = _entry(best, query, slot)
            _put(best, query, slot, _entry(best, query, best.k - 1 - slot))
            _put(best, query, best.k - 1 - slot, farther)
