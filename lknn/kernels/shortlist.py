"""The scan on short codes bounds its pairs' scores from their bytes, and re-ranks the best last."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lknn.kernels.blocks import padded
from lknn.kernels.distances import Rows
from lknn.kernels.jit import aligned_zeros, inlined, kernel
from lknn.kernels.parts import RUN_ROWS, Part, Reads
from lknn.kernels.rerank import Candidates, make_candidates, rerank
from lknn.kernels.sign_codes import LENGTH, SignCodes, SignQueries
from lknn.kernels.sign_tiles import insert_sorted, row_products
from lknn.kernels.simd import prefetch
from lknn.kernels.tiles import SIZE, STEP
from lknn.kernels.topk import ESTIMATES, TopK

# Rounding either vector moves a score by its step * the other's length / sqrt(3), as a standard
# error. The bound is four times the sum of the two, which is at least four of their joint one.
BYTE_ERROR = np.float32(2.31)


class Pairs(NamedTuple):
    """These pairs of a query and a row have passed the signs, and wait for the bytes."""

    queries: np.ndarray
    positions: np.ndarray
    passed: np.ndarray
    kept: np.ndarray
    lowers: np.ndarray
    uppers: np.ndarray


class Shortlist(NamedTuple):
    """This has one part's pairs that the bytes have not ruled out, and what all parts share."""

    pairs: Candidates  # Until they are re-ranked, their `distances` are their lower bounds.
    uppers: np.ndarray  # (queries, k or more): each query's lowest upper bounds, in order
    best: TopK
    work: np.ndarray


def make_pairs(room: int) -> Pairs:
    return Pairs(*np.empty((4, room), np.uint32), *np.empty((2, room), np.float32))


def make_shortlists(
    parts: Sequence[Part[SignCodes]], best: TopK, work: np.ndarray, most_pairs: int
) -> list[Shortlist]:
    """Make an empty shortlist for each part, to which `most_pairs` may be added at once."""
    uppers = aligned_zeros((len(best.distances), padded(best.k)), np.float32)
    uppers[:] = np.inf
    room = 4 * most_pairs + len(uppers) * (2 * best.k + 12) // max(len(parts) // 4, 1)
    return [Shortlist(make_candidates(room), uppers, best, work) for _ in parts]


@inlined
def cutoff_of(shortlist: Shortlist, query: int) -> float:
    return shortlist.uppers[np.uint64(query), np.uint64(shortlist.best.k - 1)]


@inlined
def byte_score(
    codes: SignCodes, queries: SignQueries, query: int, row: int, product: float
) -> tuple[float, float]:
    """Estimate a pair's score from the product of its bytes, and bound the error."""
    step, size, own = codes.terms[row, STEP], codes.terms[row, SIZE], queries.terms[query, STEP]
    error = own * codes.terms[row, LENGTH] + step * queries.terms[query, LENGTH]
    return size - np.float32(2) * step * own * product, BYTE_ERROR * error + np.float32(1e-6) * size


@inlined
def refine(
    rows: Rows,
    codes: SignCodes,
    queries: SignQueries,
    pairs: Pairs,
    held: int,
    out: Shortlist,
    reads: Reads,
) -> None:
    """Bound the scores of `held` pairs, and shortlist those within their cut-offs."""
    for at in range(held):
        prefetch(codes.terms, pairs.positions[at])
    own = queries.words, queries.terms, pairs.queries
    row_products(codes.words, pairs.positions, *own, held, pairs.lowers)
    for at in range(held):
        query = pairs.queries[at]
        score, error = byte_score(codes, queries, query, pairs.positions[at], pairs.lowers[at])
        pairs.lowers[at], pairs.uppers[at] = score - error, score + error
        pairs.passed[at] = score - error <= cutoff_of(out, query)
        reads.coded_runs[pairs.positions[at] // RUN_ROWS] = True
    kept, listed = np.uint64(0), out.pairs
    for at in range(held):  # Inside the loop above, this would make each pair wait for the last.
        pairs.kept[kept], kept = at, kept + pairs.passed[at]
    if listed.held[0] + held > len(listed.queries):
        _prune(out)
        if 4 * listed.held[0] > 3 * len(listed.queries):
            rerank(rows, queries.values, out.best, listed, reads, out.work)
    end = np.uint64(listed.held[0])
    for turn in range(kept):
        at, place = pairs.kept[turn], end + np.uint64(turn)
        listed.queries[place], listed.positions[place] = pairs.queries[at], pairs.positions[at]
        listed.distances[place] = pairs.lowers[at]
        insert_sorted(out.uppers, pairs.queries[at], pairs.uppers[at])
    listed.held[0] = end + kept
    out.work[ESTIMATES] += held


@kernel
def finish(rows: Rows, queries: SignQueries, shortlist: Shortlist, reads: Reads) -> None:
    """Re-rank the pairs that the final cut-offs leave."""
    _prune(shortlist)
    rerank(rows, queries.values, shortlist.best, shortlist.pairs, reads, shortlist.work)


@inlined
def _prune(shortlist: Shortlist) -> None:
    """Drop the pairs that the present cut-offs rule out."""
    kept, listed = np.uint64(0), shortlist.pairs
    for at in range(listed.held[0]):
        query, lower = listed.queries[at], listed.distances[at]
        listed.queries[kept], listed.positions[kept] = query, listed.positions[at]
        listed.distances[kept] = lower
        kept += np.uint64(lower <= cutoff_of(shortlist, query))
    listed.held[0] = kept
