"""The scan's inner loops: DEPTH queries against a cell's panels of LANES rows.

A tile keeps its sums in registers and only rules rows out. It returns the first panel that
holds a row it cannot rule out, with a mask of such rows for each query in `masks`.

Every tile takes the same arguments:

    words    (panels, words + 1, LANES)  the rows, 32 bits at a time, then a starting sum
    terms    (panels, 2, LANES)          each row's quantisation step and size
    probes   (DEPTH, words or more)      the queries
    bounds   (DEPTH, 3)                  each query's factors and limit
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from lknn.core.simd import (
    DEPTH,
    F32,
    HAS_AVX2,
    HAS_VNNI,
    I8,
    I16,
    I32,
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
FACTOR, SLACK, LIMIT = range(3)

ROW_LEVELS = 127
# Queries are stored unsigned. AVX2 adds pairs of products in 16 bits, which leaves them 7.
QUERY_LEVELS = 63 if HAS_AVX2 and not HAS_VNNI else 127
QUERY_ZERO = QUERY_LEVELS + 1

_ONE_AS_BITS = 127 << 23
# Reading a float's bits as its logarithm, and back, overstates a power by at most 6.15%.
_POWER_LIMIT = 1.07

Excess = Callable[[Code, Array, Array, Array, Array, Value], list[Value]]


def _tile(excesses: Excess) -> Any:
    """Wrap a function that gives, for each query, how far each row's bound is past the limit."""

    def emit(
        code: Code,
        words: Array,
        terms: Array,
        probes: Array,
        bounds: Array,
        masks: Array,
        first: Value,
        stop: Value,
    ) -> Value:
        found = Variable(stop)
        with code.first_where(first, stop) as (panel, after):
            scores = excesses(code, words, terms, probes, bounds, panel)
            # An overflow gives NaN, which must keep the row.
            kept = [
                score.compare("<=", bounds[slot, LIMIT], on_nan=True)
                for slot, score in enumerate(scores)
            ]
            with code.rarely(functools.reduce(operator.or_, kept).mask().compare("!=", 0)):
                for slot, lanes in enumerate(kept):
                    masks[slot] = lanes.mask()
                found.value = panel
                code.jump(after)
        return found.value

    return vectorized(types.int64)(emit)


def _signed_byte(word: Value, position: int) -> Value:
    return (word << (24 - 8 * position)) >> 24


def _add_products(total: Value, rows: Value, query: Value) -> Value:
    """Add to each lane the dot product of its four signed bytes with the query's unsigned four."""
    if not HAS_AVX2:
        for position in range(4):
            total = total + _signed_byte(rows, position) * ((query >> 8 * position) & 255)
        return total
    native = 16 if HAS_VNNI else 8
    if total.lanes > native:
        low, high = zip(total.halves(), rows.halves(), strict=True)
        return _add_products(*low, query).joined(_add_products(*high, query))
    spread = query.splat(native)
    if HAS_VNNI:
        return instruction("llvm.x86.avx512.vpdpbusd.512", total.raw.type, total, spread, rows)
    shorts = ir.VectorType(I16, 16)
    pairs = instruction("llvm.x86.avx2.pmadd.ub.sw", shorts, spread.view(I8), rows.view(I8))
    return total + instruction("llvm.x86.avx2.pmadd.wd", total.raw.type, pairs, pairs.like(1))


def _word_sums(
    code: Code, words: Array, probes: Array, panel: Value, add: Callable[..., Value]
) -> list[Value]:
    count = words.shape[1] - 1
    sums = [Variable(words.load((panel, count, 0), LANES)) for _ in range(DEPTH)]
    with code.loop(0, count) as word:
        rows = words.load((panel, word, 0), LANES)
        for slot, total in enumerate(sums):
            total.value = add(total.value, rows, probes[slot, word])
    return [total.value.to(F32) for total in sums]


@_tile
def dot_tile(
    code: Code, words: Array, terms: Array, probes: Array, bounds: Array, panel: Value
) -> list[Value]:
    """size + step * (factor * dot + slack): a squared distance, less the query's own part."""
    dots = _word_sums(code, words, probes, panel, _add_products)
    step, size = (terms.load((panel, term, 0), LANES) for term in (STEP, SIZE))
    return [
        dot.times_plus(bounds[slot, FACTOR], bounds[slot, SLACK]).times_plus(step, size)
        for slot, dot in enumerate(dots)
    ]


def _count_tile(add: Callable[[Value, Value, Value], Value]) -> Any:
    """factor * count + slack * size."""

    def excesses(
        code: Code, words: Array, terms: Array, probes: Array, bounds: Array, panel: Value
    ) -> list[Value]:
        counts = _word_sums(code, words, probes, panel, add)
        size = terms.load((panel, SIZE, 0), LANES)
        return [
            count.times_plus(bounds[slot, FACTOR], size * bounds[slot, SLACK])
            for slot, count in enumerate(counts)
        ]

    return _tile(excesses)


shared_bits_tile = _count_tile(lambda total, rows, query: total + (rows & query).call("llvm.ctpop"))
equal_words_tile = _count_tile(lambda total, rows, query: total + rows.compare("==", query).to(I32))


def _gap_folds(
    code: Code, words: Array, step: Value, probes: Array, panel: Value, add: Callable[..., Value]
) -> list[Value]:
    """Fold the gaps between decoded rows and queries, which are float32 here."""
    folds = [Variable(step.like(0)) for _ in range(DEPTH)]
    with code.loop(0, words.shape[1] - 1) as word:
        packed = words.load((panel, word, 0), LANES)
        for position in range(4):
            rows = _signed_byte(packed, position).to(F32) * step
            for slot, fold in enumerate(folds):
                gap = abs(rows - probes[slot, word * 4 + position].view(F32))
                fold.value = add(fold.value, gap, slot)
    return [fold.value for fold in folds]


def _norm_tile(add: Callable[[Value, Value], Value]) -> Any:
    """norm + step * slack."""

    def excesses(
        code: Code, words: Array, terms: Array, probes: Array, bounds: Array, panel: Value
    ) -> list[Value]:
        step = terms.load((panel, STEP, 0), LANES)
        norms = _gap_folds(code, words, step, probes, panel, lambda fold, gap, _: add(fold, gap))
        return [step.times_plus(bounds[slot, SLACK], norm) for slot, norm in enumerate(norms)]

    return _tile(excesses)


sum_tile = _norm_tile(Value.__add__)
largest_tile = _norm_tile(Value.maximum)


@_tile
def power_tile(
    code: Code, words: Array, terms: Array, probes: Array, bounds: Array, panel: Value
) -> list[Value]:
    """Sum (gap / allowed) ** p, with p in FACTOR: past 1, the row is too far. Nothing overflows."""
    step = terms.load((panel, STEP, 0), LANES)
    inverses = [
        step.like(1) / (step.like(bounds[slot, LIMIT]) - step * bounds[slot, SLACK])
        for slot in range(DEPTH)
    ]

    def add(total: Value, gap: Value, slot: int) -> Value:
        logarithm = ((gap * inverses[slot]).view(I32) - _ONE_AS_BITS).to(F32)
        exponent = (logarithm * bounds[slot, FACTOR]).maximum(-64 << 23).minimum(1 << 23)
        return total + (exponent.to(I32) + _ONE_AS_BITS).view(F32)

    totals = _gap_folds(code, words, step, probes, panel, add)
    infinity = float("inf")
    return [t.like(infinity).where(t.compare(">", _POWER_LIMIT), -infinity) for t in totals]
