"""This module has the sums over one row and one query from which the distances are made.

Each is float64, unfused and in a fixed order, so it has the same bits on every machine. Kernels
call each as `f(rows, row, queries, query, later_row, later_query)`. The last two are fetched from
memory a line at a time as the sum goes on, which hides the wait for wide rows far better than
asking for them all at once.
"""

from collections.abc import Callable, Sequence
from typing import Any

from lknn.kernels.simd import F64, I8, I16, I32, I64, Array, Code, Value, Variable, vectorized

_WIDTH, _BYTES = 8, 32


def _reduction(
    terms: Callable[[Value, Value], Sequence[Value]],
    count: int = 1,
    combine: Callable[[Value, Value], Value] = Value.__add__,
) -> Any:
    """Make a function that combines, over the columns, each of the `count` `terms(x, y)`.

    x is the row's value and y the query's. The function returns a float, or a tuple of several.
    """

    def emit(
        code: Code,
        rows: Array,
        row: Value,
        queries: Array,
        query: Value,
        later_row: Value,
        later_query: Value,
    ) -> Any:
        def accumulate(sums: list[Variable], column: Value, lanes: int) -> None:
            x = rows.load((row, column), lanes).to(F64)
            y = queries.load((query, column), lanes).to(F64)
            for total, term in zip(sums, terms(x, y), strict=True):
                total.value = combine(total.value, term)

        zero = code.constant(0, F64)
        width = rows.shape[1]
        whole, paired = width & -_WIDTH, width & -2 * _WIDTH
        totals = [Variable(zero) for _ in range(count)]
        with code.builder.if_then(whole.compare(">", 0).raw):
            # With two sets of sums, an addition need not wait for the one before it.
            even, odd = ([Variable(zero.splat(_WIDTH)) for _ in totals] for _ in range(2))
            with code.loop(0, paired, 2 * _WIDTH) as column:
                rows.prefetch((later_row, column), 2 * _WIDTH)
                queries.prefetch((later_query, column), 2 * _WIDTH)
                accumulate(even, column, _WIDTH)
                accumulate(odd, column + _WIDTH, _WIDTH)
            with code.builder.if_then(whole.compare(">", paired).raw):
                accumulate(even, paired, _WIDTH)
            for total, first, second in zip(totals, even, odd, strict=True):
                total.value = combine(first.value, second.value).fold(combine)
        with code.loop(whole, width) as column:
            accumulate(totals, column, 0)
        return tuple(total.value for total in totals) if count > 1 else totals[0].value

    return vectorized(*[F64] * count)(emit)


def _square(value: Value) -> Value:
    return value * value


_float_squared_gap = _reduction(lambda x, y: [_square(x - y)])


@vectorized(F64)
def squared_gap(
    code: Code,
    rows: Array,
    row: Value,
    queries: Array,
    query: Value,
    later_row: Value,
    later_query: Value,
) -> Value:
    """Sum the squared differences. Those of bytes are summed as integers, with the same result."""
    if (rows.element, queries.element) != (I8, I8):
        return _float_squared_gap.function(code, rows, row, queries, query, later_row, later_query)

    def squares(column: Value, lanes: int) -> Value:
        x, y = (
            a.load((at, column), lanes).to(I16) & 255 for a, at in ((rows, row), (queries, query))
        )
        return _square((x - y).to(I32))

    whole, sums = rows.shape[1] & -_BYTES, Variable(code.constant(0, I32, _BYTES // 2))
    with code.loop(0, whole, _BYTES) as column:
        rows.prefetch((later_row, column), _BYTES)
        queries.prefetch((later_query, column), _BYTES)
        terms = squares(column, _BYTES)  # LLVM makes one instruction of multiplying and pairing.
        sums.value = sums.value + (
            terms.pick(range(0, _BYTES, 2)) + terms.pick(range(1, _BYTES, 2))
        )
    total = Variable(sums.value.to(I64).total())
    with code.loop(whole, rows.shape[1]) as column:
        total.value = total.value + squares(column, 0).to(I64)
    return total.value.to(F64)


summed_gap = _reduction(lambda x, y: [abs(x - y)])
largest_gap = _reduction(lambda x, y: [abs(x - y)], combine=Value.maximum)
unequal_count = _reduction(lambda x, y: [x.compare("!=", y).to(I32).to(F64)])
products = _reduction(lambda x, y: [x * y, x * x, y * y], count=3)
gap_and_product = _reduction(lambda x, y: [_square(x - y), x * y], count=2)


@vectorized(I64)
def popcount(code: Code, word: Value) -> Value:
    """Count the set bits among the low 32 of a word."""
    return word.to(I32).call("llvm.ctpop").to(I64)
