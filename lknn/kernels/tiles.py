"""Tiles are the scan's inner loops. Each compares DEPTH queries with blocks of LANES rows.

A tile keeps its sums in registers and only rules rows out. For each block that holds a row it
cannot rule out, it appends to `hits` a mask of such rows for each query, and then the block.

Every tile takes these arrays and a range of blocks, `first` to `stop`, and returns its hit count:

    words        (blocks, words + 1, LANES)  the rows, 32 bits at a time, then a starting sum
    terms        (blocks, 2, LANES)          each row's quantization STEP and SIZE
    query_words  (DEPTH, words or more)      the queries, as `load_query` writes them
    bounds       (DEPTH, 3)                  each query's FACTOR, SLACK and OFFSET
    hits         (blocks, DEPTH + 1)         the output
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from lknn.kernels.simd import (
    DEPTH,
    F32,
    HAS_AVX2,
    HAS_VNNI,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Array,
    Code,
    Value,
    Variable,
    instruction,
    vectorized,
)

DOT, SUM, LARGEST, POWER, SHARED_BITS, EQUAL_WORDS = range(6)
STEP, SIZE = range(2)
FACTOR, SLACK, OFFSET = range(3)  # OFFSET is minus the limit

ROW_LEVELS = 127
# Queries are stored unsigned. AVX2 adds pairs of products in 16 bits, which leaves 7 bits.
QUERY_LEVELS = 63 if HAS_AVX2 and not HAS_VNNI else 127
QUERY_ZERO = QUERY_LEVELS + 1

SHORTLIST_BITS = 13  # the low bits of a score, which hold the row's offset instead
_ONE_AS_BITS = 127 << 23
# Reading a float's bits as its logarithm, and back, overstates a power by at most 6.15%.
_POWER_LIMIT = 1.07

Scores = tuple[list[Value], Value | float]
ScoreBlock = Callable[[Code, Array, Array, Array, Array, Value], Scores]


def _tile(score_block: ScoreBlock) -> Any:
    """Make a tile from a function that scores one block.

    That function returns a vector of scores for each query, and the highest score at which a row is
    kept. No score may be NaN.
    """

    def emit(
        code: Code,
        words: Array,
        terms: Array,
        query_words: Array,
        bounds: Array,
        hits: Array,
        first: Value,
        stop: Value,
    ) -> Value:
        count = Variable(stop.like(0))
        with code.loop(first, stop) as block:
            scores, allowed = score_block(code, words, terms, query_words, bounds, block)
            with code.rarely(_least(scores).compare("<=", allowed).mask().compare("!=", 0)):
                for slot, score in enumerate(scores):
                    hits[count.value, slot] = score.compare("<=", allowed).mask()
                hits[count.value, DEPTH] = block.to(I32)
                count.value = count.value + 1
        return count.value

    return vectorized(I64)(emit)


def _least(scores: list[Value]) -> Value:
    half = len(scores) // 2
    return _least(scores[:half]).minimum(_least(scores[half:])) if half else scores[0]


def _signed_byte(word: Value, position: int) -> Value:
    return (word << (24 - 8 * position)) >> 24


def add_products(total: Value, signed: Value, unsigned: Value) -> Value:
    """Add to each lane the dot product of its four signed bytes with its four unsigned ones."""
    if not HAS_AVX2:
        for position in range(4):
            total = total + _signed_byte(signed, position) * ((unsigned >> 8 * position) & 255)
        return total
    native = 16 if HAS_VNNI else 8
    if total.lanes > native:
        others = unsigned.halves() if unsigned.lanes else (unsigned, unsigned)
        low, high = zip(total.halves(), signed.halves(), others, strict=True)
        return add_products(*low).joined(add_products(*high))
    spread = total.like(unsigned)
    if HAS_VNNI:
        return instruction("llvm.x86.avx512.vpdpbusd.512", total.raw.type, total, spread, signed)
    shorts = ir.VectorType(I16, 16)
    pairs = instruction("llvm.x86.avx2.pmadd.ub.sw", shorts, spread.view(I8), signed.view(I8))
    return total + instruction("llvm.x86.avx2.pmadd.wd", total.raw.type, pairs, pairs.like(1))


def word_sums(
    code: Code,
    load_words: Callable[[Value], Value],
    count: Value,
    others: Array,
    slots: Sequence[Value | int],
    add: Callable[..., Value] = add_products,
) -> list[Value]:
    """Accumulate `add(total, load_words(word), others[slot, word])`, and give each slot's sums.

    Each total starts at `load_words(count)`, which follows the last word.
    """
    sums = [Variable(load_words(count)) for _ in slots]
    with code.loop(0, count) as word:
        words = load_words(word)
        for slot, total in zip(slots, sums, strict=True):
            total.value = add(total.value, words, others[slot, word])
    code.reload()
    return [total.value.to(F32) for total in sums]


def _word_sums(
    code: Code, words: Array, query_words: Array, block: Value, add: Callable[..., Value]
) -> list[Value]:
    """Give each query's `word_sums` over a block of rows."""

    def load_words(word: Value) -> Value:
        return words.load((block, word, 0), LANES)

    return word_sums(code, load_words, words.shape[1] - 1, query_words, range(DEPTH), add)


@_tile
def dot_tile(
    code: Code, words: Array, terms: Array, query_words: Array, bounds: Array, block: Value
) -> Scores:
    """Keep a row if size + step * (factor * dot + slack) + offset is at most 0.

    That bounds a squared Euclidean distance, or an inner product; see `query_tile.set_bound`.
    """
    dots = _word_sums(code, words, query_words, block, add_products)
    step, size = (terms.load((block, term, 0), LANES) for term in (STEP, SIZE))
    scores = []
    for slot, dot in enumerate(dots):
        factor, slack, offset = (bounds[slot, term] for term in (FACTOR, SLACK, OFFSET))
        scores.append(dot.times_plus(factor, slack).times_plus(step, offset))
    return scores, -size


@vectorized()
def shortlist_tile(
    code: Code,
    words: Array,
    terms: Array,
    query_words: Array,
    bounds: Array,
    nearest: Array,
    first: Value,
    stop: Value,
) -> None:
    """Write to `nearest`, (DEPTH, LANES), the lowest dot score that each query sees in each lane.

    A score's last SHORTLIST_BITS bits are replaced by its row's offset from block `first`.
    """
    lanes = code.vector(range(LANES), I32)
    for slot in range(DEPTH):
        nearest[slot, 0] = code.constant(float("inf"), F32, LANES)
    with code.loop(first, stop) as block:
        dots = _word_sums(code, words, query_words, block, add_products)
        step, size = (terms.load((block, term, 0), LANES) for term in (STEP, SIZE))
        offsets = lanes + ((block - first) * LANES).to(I32)
        for slot, dot in enumerate(dots):
            score = (dot * bounds[slot, FACTOR]).times_plus(step, size).minimum(1e38)
            marked = ((score.view(I32) & -1 << SHORTLIST_BITS) | offsets).view(F32)
            nearest[slot, 0] = marked.minimum(nearest.load((slot, 0), LANES))


@vectorized(I64)
def lowest_lanes(code: Code, scores: Array, slot: Value, count: Value) -> Value:
    """Return a mask of the `count` lowest of a slot's LANES scores, and of any that tie there."""
    vector = scores.load((slot, 0), LANES)
    ranks = Variable(code.constant(0, I32, LANES))
    with code.loop(0, count.like(LANES)) as lane:
        ranks.value = ranks.value + vector.compare(">", scores[slot, lane]).to(I32)
    return ranks.value.compare("<", count.to(I32)).mask().to(I64) & (1 << 32) - 1


def _count_tile(add: Callable[[Value, Value, Value], Value]) -> Any:
    """Make a tile that keeps a row if factor * count + slack * size + offset is at most 0."""

    def score_block(
        code: Code, words: Array, terms: Array, query_words: Array, bounds: Array, block: Value
    ) -> Scores:
        counts = _word_sums(code, words, query_words, block, add)
        size = terms.load((block, SIZE, 0), LANES)
        scores = []
        for slot, count in enumerate(counts):
            factor, slack, offset = (bounds[slot, term] for term in (FACTOR, SLACK, OFFSET))
            scores.append(count.times_plus(factor, size.times_plus(slack, offset)))
        return scores, 0

    return _tile(score_block)


shared_bits_tile = _count_tile(lambda total, rows, query: total + (rows & query).call("llvm.ctpop"))
equal_words_tile = _count_tile(lambda total, rows, query: total + rows.compare("==", query).to(I32))


def _gap_folds(
    code: Code,
    words: Array,
    step: Value,
    query_words: Array,
    block: Value,
    add: Callable[..., Value],
) -> list[Value]:
    """Fold the gaps between decoded rows and queries, which are float32 here."""
    folds = [Variable(step.like(0)) for _ in range(DEPTH)]
    with code.loop(0, words.shape[1] - 1) as word:
        packed = words.load((block, word, 0), LANES)
        for position in range(4):
            rows = _signed_byte(packed, position).to(F32) * step
            for slot, fold in enumerate(folds):
                gap = abs(rows - query_words[slot, word * 4 + position].view(F32))
                fold.value = add(fold.value, gap, slot)
    return [fold.value for fold in folds]


def _norm_tile(add: Callable[[Value, Value], Value]) -> Any:
    """Make a tile that keeps a row if norm + step * slack + offset is at most 0."""

    def score_block(
        code: Code, words: Array, terms: Array, query_words: Array, bounds: Array, block: Value
    ) -> Scores:
        step = terms.load((block, STEP, 0), LANES)
        norms = _gap_folds(
            code, words, step, query_words, block, lambda fold, gap, _: add(fold, gap)
        )
        return [
            step.times_plus(bounds[slot, SLACK], norm) + bounds[slot, OFFSET]
            for slot, norm in enumerate(norms)
        ], 0

    return _tile(score_block)


sum_tile = _norm_tile(Value.__add__)
largest_tile = _norm_tile(Value.maximum)


@_tile
def power_tile(
    code: Code, words: Array, terms: Array, query_words: Array, bounds: Array, block: Value
) -> Scores:
    """Keep a row unless the sum of (gap / allowed) ** p passes 1, where p is in FACTOR.

    The powers are approximate and clamped, so nothing overflows.
    """
    step = terms.load((block, STEP, 0), LANES)
    inverses = [
        step.like(-1) / step.times_plus(bounds[slot, SLACK], bounds[slot, OFFSET])
        for slot in range(DEPTH)
    ]

    def add(total: Value, gap: Value, slot: int) -> Value:
        logarithm = ((gap * inverses[slot]).view(I32) - _ONE_AS_BITS).to(F32)
        exponent = (logarithm * bounds[slot, FACTOR]).maximum(-64 << 23).minimum(1 << 23)
        return total + (exponent.to(I32) + _ONE_AS_BITS).view(F32)

    totals = _gap_folds(code, words, step, query_words, block, add)
    # An empty slot has a positive offset, and must score above the limit.
    loaded = [bounds[slot, OFFSET].compare("<", 0) for slot in range(DEPTH)]
    return [total.where(full, 2) for total, full in zip(totals, loaded, strict=True)], _POWER_LIMIT
