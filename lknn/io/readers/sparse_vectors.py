"""Sparse vectors pass through Arrow in Spark ML's form, which this module makes and reads.

That is a struct of `type` (0 for sparse, 1 for dense), `size`, `indices` and `values`. A row of a
LIBSVM file does not say how long it is, and has a null for its size.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lknn.io.errors import BadCellError
from lknn.io.readers import cells
from lknn.kernels.sparse_rows import SparseRows

_FIELDS = "type", "size", "indices", "values"
_SPARSE = 0


def is_spark_type(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and {field.name for field in kind} == set(_FIELDS)


def as_spark(starts: np.ndarray, columns: Any, values: Any, width: int | None) -> pa.Array:
    """Make a column of sparse vectors from compressed rows."""
    count = len(starts) - 1
    lists = (pa.LargeListArray.from_arrays(starts, own) for own in (columns, values))
    constants = pa.scalar(_SPARSE, pa.int8()), pa.scalar(width, pa.int32())
    return pa.StructArray.from_arrays([*(pa.repeat(c, count) for c in constants), *lists], _FIELDS)


def are_sparse(spark: pa.Array) -> pa.Array:
    return pc.equal(pc.struct_field(spark, "type"), _SPARSE)


def spark_lengths(spark: pa.Array) -> pa.Array:
    stored = pc.list_value_length(pc.struct_field(spark, "values")).cast(pa.int64())
    return pc.if_else(are_sparse(spark), pc.struct_field(spark, "size").cast(pa.int64()), stored)


def open_width(spark: pa.Array) -> int:
    """Give the least length that vectors with no size can have, or 0 if all have a size."""
    unsized = spark.filter(pc.and_(are_sparse(spark), pc.struct_field(spark, "size").is_null()))
    highest = pc.max(pc.struct_field(unsized, "indices").flatten()).as_py()
    return (highest or 0) + 1 if len(unsized) else 0


def read_spark(spark: pa.Array, width: int, gap_width: int) -> Any:
    """Convert vectors to `SparseRows`. A null becomes NaN in the first `gap_width` columns.

    A vector with no size may have columns past `width`.
    """
    indices, values = (pc.struct_field(spark, name) for name in ("indices", "values"))
    is_sparse, is_null = _mask(are_sparse(spark)), _mask(spark.is_null())
    counts, listed = (_filled(pc.list_value_length(own)) for own in (values, indices))
    if len(uneven := np.flatnonzero(is_sparse & (counts != listed))):
        raise BadCellError(int(uneven[0]), "the vector's indices and values differ in number.")
    counts = np.where(is_null, gap_width, counts)
    starts, rows = np.r_[0, np.cumsum(counts)], np.repeat(np.arange(len(spark)), counts)
    # A dense vector and a null have their values in the first columns, in order.
    columns = np.arange(starts[-1]) - starts[rows]
    columns[is_sparse[rows]] = _filled(indices.filter(is_sparse).flatten(), -1)
    given = cells.as_numbers(values.flatten(), ".").to_numpy(zero_copy_only=False)
    numbers = np.full(starts[-1], np.nan, np.result_type(given, np.float32))
    numbers[~is_null[rows]] = given

    has_size = _mask(pc.struct_field(spark, "size").is_valid())
    if (outside := (columns < 0) | (columns >= np.where(has_size, width, 1 << 31)[rows])).any():
        at = outside.argmax()
        raise BadCellError(int(rows[at]), f"the index {columns[at]} lies outside the vector.")
    if (np.diff(keys := rows << 32 | columns) <= 0).any():
        order = np.argsort(keys)
        columns, numbers = columns[order], numbers[order]
        if len(twice := np.flatnonzero(np.diff(keys[order]) == 0)):
            raise BadCellError(int(rows[twice[0]]), f"the index {columns[twice[0]]} appears twice.")
    return SparseRows(starts, columns.astype(np.int32), numbers, width).keep(numbers != 0)


def fold_into_last(rows: Any, p: float) -> Any:
    """Replace each row's values from its last column on by their p-norm, in that column.

    No training row has a value in any of those columns, so that changes no distance but a count.
    """
    if not (is_beyond := rows.columns >= rows.width - 1).any():
        return rows
    owners, sizes = rows.entry_rows[is_beyond], np.abs(rows.values[is_beyond])
    firsts = np.unique(owners, return_index=True)[1]
    norms = np.maximum.reduceat(sizes, firsts)
    with np.errstate(invalid="ignore"):  # A gap stays a gap.
        shares = sizes / np.repeat(norms, np.diff(np.r_[firsts, len(sizes)]))
    norms *= np.add.reduceat(shares**p, firsts) ** (1 / p)
    kept, columns, values = ~is_beyond, rows.columns.copy(), rows.values.copy()
    places = np.flatnonzero(is_beyond)[firsts]
    kept[places], columns[places], values[places] = True, rows.width - 1, norms
    return replace(rows, columns=columns, values=values).keep(kept)


def _mask(flags: pa.Array) -> np.ndarray:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def _filled(numbers: pa.Array, filler: int = 0) -> np.ndarray:
    return numbers.cast(pa.int64()).fill_null(filler).to_numpy()
