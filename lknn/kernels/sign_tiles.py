"""These are the inner loops of the scan on short codes.

The tile compares DEPTH queries, which are `visitors[first:]`, with blocks of LANES rows. It counts
the query's large values whose sign is not the row's. With a slot's line of `bounds`, a row's score
is size + step * (FACTOR * count + SLACK), and the row is kept if that is over FLOOR and at most
OFFSET.
"""

from typing import Any

from lknn.kernels.blocks import POINT_LANES
from lknn.kernels.rerank import FETCHED_AHEAD
from lknn.kernels.sign_codes import START
from lknn.kernels.simd import (
    DEPTH,
    F32,
    I32,
    I64,
    LANES,
    Array,
    Code,
    Value,
    Variable,
    prefetch_row,
    vectorized,
)
from lknn.kernels.tiles import FACTOR, OFFSET, SIZE, SLACK, STEP, add_products

FLOOR = 3
_TOGETHER = 4  # pairs whose bytes are multiplied at once


def _scores(
    code: Code,
    signs: Array,
    terms: Array,
    query_signs: Array,
    queries: list[Value],
    bounds: Array,
    block: Value,
) -> list[Value]:
    counts = [Variable(code.constant(0, I32, LANES)) for _ in queries]
    with code.loop(0, signs.shape[1]) as word:
        words = signs.load((block, word, 0), LANES)
        for query, count in zip(queries, counts, strict=True):
            differing = (words ^ query_signs[query, word * 2]) & query_signs[query, word * 2 + 1]
            count.value = count.value + differing.call("llvm.ctpop")
    code.reload()
    step, size = (terms.load((block, term, 0), LANES) for term in (STEP, SIZE))
    return [
        count.value.to(F32)
        .times_plus(bounds[slot, FACTOR], bounds[slot, SLACK])
        .times_plus(step, size)
        for slot, count in enumerate(counts)
    ]


@vectorized(I64)
def sign_tile(
    code: Code,
    signs: Array,
    terms: Array,
    query_signs: Array,
    visitors: Array,
    first: Value,
    bounds: Array,
    hits: Array,
    first_block: Value,
    stop: Value,
) -> Value:
    """Write a hit for each query and block with a row that is kept, and return their count.

    A hit is a mask of those rows, and the tag block * DEPTH + slot.
    """
    queries, count = [visitors[first + slot] for slot in range(DEPTH)], Variable(stop.like(0))
    with code.loop(first_block, stop) as block:
        tag = (block * DEPTH).to(I32)
        for slot, score in enumerate(
            _scores(code, signs, terms, query_signs, queries, bounds, block)
        ):
            is_low = score.compare("<=", bounds[slot, OFFSET])
            hits[count.value, 0] = kept = (is_low & score.compare(">", bounds[slot, FLOOR])).mask()
            hits[count.value, 1] = tag + slot
            count.value = count.value + kept.compare("!=", 0).to(I64)
    return count.value


@vectorized(I64)
def list_hits(
    code: Code, hits: Array, count: Value, first: Value, places: Array, turns: Array, held: Value
) -> Value:
    """Append each hit entry's place, and its query's turn among the visitors. Return the count."""
    end = Variable(held)
    with code.loop(0, count) as hit:
        lanes, tag = hits[hit, 0], hits[hit, 1]
        slot, block = tag & DEPTH - 1, tag >> DEPTH.bit_length() - 1
        turns[end.value] = (first.to(I32) + slot).splat(LANES)
        for start in range(0, LANES, POINT_LANES):
            own = code.vector(range(start, start + POINT_LANES), I32) + block * LANES
            places[end.value] = own.compress(bits := (lanes >> start) & (1 << POINT_LANES) - 1)
            end.value = end.value + bits.call("llvm.ctpop").to(I64)
    return end.value


@vectorized()
def least_scores(
    code: Code,
    signs: Array,
    terms: Array,
    query_signs: Array,
    visitors: Array,
    first: Value,
    bounds: Array,
    out: Array,
    first_block: Value,
    stop: Value,
) -> None:
    """Write to `out`, (DEPTH, LANES), the least score that each query sees in each lane."""
    queries = [visitors[first + slot] for slot in range(DEPTH)]
    for slot in range(DEPTH):
        out[slot, 0] = code.constant(float("inf"), F32, LANES)
    with code.loop(first_block, stop) as block:
        scores = _scores(code, signs, terms, query_signs, queries, bounds, block)
        for slot, score in enumerate(scores):
            out[slot, 0] = score.minimum(out.load((slot, 0), LANES))


def _byte_products(fetches_rows: bool) -> Any:
    """Make a function that multiplies the bytes of `count` pairs of a row and a query.

    Meanwhile it fetches from memory the rows, or else the queries, of later pairs. `out` needs room
    for a few more than `count`.
    """

    def emit(
        code: Code,
        rows: Array,
        row_ids: Array,
        queries: Array,
        terms: Array,
        query_ids: Array,
        count: Value,
        out: Array,
    ) -> None:
        fetched, fetched_ids = (rows, row_ids) if fetches_rows else (queries, query_ids)
        ahead = (count.like(FETCHED_AHEAD // 4) / rows.shape[1]).maximum(_TOGETHER)
        with code.loop(0, ahead.minimum(count)) as pair:
            prefetch_row.function(code, fetched, fetched_ids[pair])
        with code.loop(0, count, _TOGETHER) as first:
            pairs = [(first + offset).minimum(count - 1) for offset in range(_TOGETHER)]
            later = [fetched_ids[(pair + ahead).minimum(count - 1)] for pair in pairs]
            ids = [(row_ids[pair], query_ids[pair]) for pair in pairs]
            sums = [Variable(terms[query, START].to(I32).splat(POINT_LANES)) for _, query in ids]
            with code.loop(0, rows.shape[1], POINT_LANES) as word:
                for (row, query), total, soon in zip(ids, sums, later, strict=True):
                    fetched.prefetch((soon, word))
                    signed = queries.load((query, word), POINT_LANES)
                    total.value = add_products(
                        total.value, signed, rows.load((row, word), POINT_LANES)
                    )
            out[first] = _totals([total.value for total in sums]).to(F32)

    return vectorized()(emit)


def _totals(vectors: list[Value]) -> Value:
    """Sum the lanes of each of some vectors, by adding neighbouring lanes of them all together."""
    joined = vectors[0].joined(vectors[1]).joined(vectors[2].joined(vectors[3]))
    while joined.lanes > len(vectors):
        joined = joined.pick(range(0, joined.lanes, 2)) + joined.pick(range(1, joined.lanes, 2))
    return joined


row_products, centre_products = _byte_products(True), _byte_products(False)


@vectorized()
def insert_sorted(code: Code, lists: Array, row: Value, value: Value) -> None:
    """Insert a value in an ascending list, whose last one falls off."""
    earlier = Variable(code.constant(float("-inf"), F32, POINT_LANES))
    with code.loop(0, lists.shape[1], POINT_LANES) as column:
        entries = lists.load((row, column), POINT_LANES)
        before = earlier.value.pick(range(POINT_LANES - 1, 2 * POINT_LANES - 1), entries)
        lists[row, column], earlier.value = before.maximum(value).minimum(entries), entries
