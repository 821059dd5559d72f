"""Every scan ends here: the rows that it could not rule out get their true distances."""

from typing import NamedTuple

import numpy as np

from lknn.kernels.distances import Rows, distance
from lknn.kernels.jit import inlined
from lknn.kernels.parts import RUN_ROWS, Reads
from lknn.kernels.simd import prefetch, prefetch_row
from lknn.kernels.tags import is_eligible
from lknn.kernels.topk import TRUE_DISTANCES, TopK, prefetch_entries, push

FETCHED_AHEAD = 6000  # bytes of rows, which are on their way while a distance is computed


class Candidates(NamedTuple):
    """These are the (query, row) pairs that wait to be re-ranked."""

    held: np.ndarray  # (1,): how many pairs wait
    queries: np.ndarray
    positions: np.ndarray
    distances: np.ndarray


def make_candidates(room: int) -> Candidates:
    queries, positions = np.empty((2, room), np.uint32)
    return Candidates(np.zeros(1, np.int64), queries, positions, np.empty(room))


@inlined
def add_candidate(
    rows: Rows, best: TopK, candidates: Candidates, query: int, position: int
) -> bool:
    """Queue a pair for re-ranking and start to fetch its row, if that is eligible. Say if it is."""
    if not is_eligible(rows.tags, np.uint64(position), best.tags, np.uint64(query)):
        return False
    prefetch_row(rows.values, position)
    at = np.uint64(candidates.held[0])
    candidates.queries[at], candidates.positions[at] = query, position
    candidates.held[0] += 1
    return True


@inlined
def rerank(
    rows: Rows,
    queries: np.ndarray,
    best: TopK,
    candidates: Candidates,
    reads: Reads,
    work: np.ndarray,
) -> None:
    """Compute the candidates' true distances, push the near ones to `best`, and empty the queue.

    All the distances come first, with no branch on any, so that their cache misses overlap.
    """
    held, positions, query_ids = candidates.held[0], candidates.positions, candidates.queries
    ahead = min(FETCHED_AHEAD // rows.values.strides[0] + 1, 8)
    for at in range(held):
        query, position, later = query_ids[at], positions[at], np.uint64(min(at + ahead, held - 1))
        prefetch(best.distances, query)
        prefetch(rows.row_ids, position)
        later_pair = np.int64(positions[later]), np.int64(query_ids[later])
        true = distance(rows, np.int64(position), queries, np.int64(query), *later_pair)
        candidates.distances[at], reads.runs[position // RUN_ROWS] = true, True
    kept = np.uint64(0)
    for at in range(held):
        query, position, true = query_ids[at], positions[at], candidates.distances[at]
        query_ids[kept], positions[kept], candidates.distances[kept] = query, position, true
        kept += np.uint64(true <= best.distances[query, 0])
    for at in range(np.int64(kept)):
        query, position, later = query_ids[at], positions[at], query_ids[min(at + 6, held - 1)]
        prefetch_entries(best, later)
        push(
            best,
            query,
            candidates.distances[at],
            rows.row_ids[position],
            rows.first_position + position,
        )
    work[TRUE_DISTANCES] += candidates.held[0]
    candidates.held[0] = 0
