"""Sums over one row and one query, from which the distances are made.

Each is float64, unfused and in a fixed order, so it has the same bits on every machine.
"""

from collections.abc import Callable, Sequence
from typing import Any

from numba import types

from lknn.kernels.simd import F64, I32, I64, Array, Code, Value, Variable, vectorized

_WIDTH = 8


def _reduce(
    code: Code,
    pair: tuple[Array, Value, Array, Value],
    terms: Callable[[Value, Value], Sequence[Value]],
    combine: Callable[[Value, Value], Value] = Value.__add__,
) -> Any:
    rows, row, queries, query = pair
    zero = code.constant(0, F64)
    count = len(terms(zero, zero))

    def accumulate(sums: list[Variable], column: Value, lanes: int) -> None:
        x = rows.load((row, column), lanes).to(F64)
        y = queries.load((query, column), lanes).to(F64)
        for total, term in zip(sums, terms(x, y), strict=True):
            total.value = combine(total.value, term)

    width = rows.shape[1]
    whole, paired = width & -_WIDTH, width & -2 * _WIDTH
    totals = [Variable(zero) for _ in range(count)]
    with code.builder.if_then(whole.compare(">", 0).raw):
        # Two sets of sums, so that an addition need not wait for the one before it.
        even, odd = ([Variable(zero.splat(_WIDTH)) for _ in totals] for _ in range(2))
        with code.loop(0, paired, 2 * _WIDTH) as column:
            accumulate(even, column, _WIDTH)
            accumulate(odd, column + _WIDTH, _WIDTH)
        with code.builder.if_then(whole.compare(">", paired).raw):
            accumulate(even, paired, _WIDTH)
        for total, first, second in zip(totals, even, odd, strict=True):
            total.value = combine(first.value, second.value).fold(combine)
    with code.loop(whole, width) as column:
        accumulate(totals, column, 0)
    return tuple(total.value for total in totals) if count > 1 else totals[0].value


def _square(value: Value) -> Value:
    return value * value


@vectorized(types.float64)
def squared_gap(code: Code, rows: Array, row: Value, queries: Array, query: Value) -> Any:
    return _reduce(code, (rows, row, queries, query), lambda x, y: [_square(x - y)])


@vectorized(types.float64)
def summed_gap(code: Code, rows: Array, row: Value, queries: Array, query: Value) -> Any:
    return _reduce(code, (rows, row, queries, query), lambda x, y: [abs(x - y)])


@vectorized(types.float64)
def largest_gap(code: Code, rows: Array, row: Value, queries: Array, query: Value) -> Any:
    return _reduce(code, (rows, row, queries, query), lambda x, y: [abs(x - y)], Value.maximum)


@vectorized(types.float64)
def unequal_count(code: Code, rows: Array, row: Value, queries: Array, query: Value) -> Any:
    return _reduce(
        code, (rows, row, queries, query), lambda x, y: [x.compare("!=", y).to(I32).to(F64)]
    )


@vectorized(types.UniTuple(types.float64, 3))
def products(code: Code, rows: Array, row: Value, queries: Array, query: Value) -> Any:
    """x.y, x.x and y.y."""
    return _reduce(code, (rows, row, queries, query), lambda x, y: [x * y, x * x, y * y])


@vectorized(types.UniTuple(types.float64, 2))
def gap_and_product(code: Code, rows: Array, row: Value, queries: Array, query: Value) -> Any:
    """|x - y| squared, and x.y."""
    return _reduce(code, (rows, row, queries, query), lambda x, y: [_square(x - y), x * y])


@vectorized(types.int64)
def popcount(code: Code, word: Value) -> Value:
    return word.to(I32).call("llvm.ctpop").to(I64)
