"""This module reads columns with a vector in each cell: lists, Spark ML vectors or text."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lknn.io.errors import BadCellError, shown
from lknn.io.readers import cells, parsing
from lknn.io.readers.sparse_vectors import (
    are_sparse,
    as_spark,
    is_spark_type,
    read_spark,
    spark_lengths,
)
from lknn.kernels.sparse_rows import SparseRows, as_dense
from lknn.preprocessing.offsets import Offsets, take_off

_LIST_TYPES = (
    *(pa.ListType, pa.LargeListType, pa.FixedSizeListType),
    *(pa.ListViewType, pa.LargeListViewType),
)
# These patterns match the way Python prints a list or a tuple, NumPy an array, and PostgreSQL an
# array or a pgvector.
_ITEM = r"(np\.\w+\()?([-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf|nan|none|null|\.\.\.)\)?"
_ITEMS = rf"[\s\[]*{_ITEM}([\s,;\[\]]+{_ITEM})+[\s,\]]*"
_SPELLED = rf"(?i)^\s*(\[{_ITEMS}\]|\({_ITEMS}\)|\{{{_ITEMS}\}})\s*$"
_PUNCTUATION = r"np\.\w+\(|[\[\](){},;]"


def is_vector_type(kind: pa.DataType) -> bool:
    return is_spark_type(kind) or isinstance(kind, (*_LIST_TYPES, pa.FixedShapeTensorType))


def holds_long_integers(kind: pa.DataType) -> bool:
    """Return whether a type is a vector of 64-bit integers, which float64 may round."""
    return is_vector_type(kind) and getattr(kind, "value_type", None) in (pa.int64(), pa.uint64())


def spells_vector(text: pa.Array) -> pa.Array:
    """Mark the cells that look like a printed list of numbers."""
    return pc.match_substring_regex(text, _SPELLED)


def holds_vectors(column: pa.Array) -> bool:
    """Return whether a column has a vector type, or is text with any printed vector in it."""
    if not cells.is_text(column.type):
        return is_vector_type(column.type)
    return bool(pc.any(spells_vector(column)).as_py())


def vector_lengths(column: pa.Array) -> pa.Array:
    """Return the length of each row's vector, or a null where the row has none."""
    if is_spark_type(column.type):
        return spark_lengths(column)
    return pc.list_value_length(_as_lists(column))


def as_vectors(
    column: pa.Array,
    width: int,
    offsets: Offsets = (),
    na_values: Collection[str] = (),
    stays_sparse: bool = False,
) -> np.ndarray:
    """Convert a column of vectors to a (rows, width) array, or to `SparseRows` if any is sparse.

    A null becomes a row of NaN, or one NaN where the rows stay sparse.
    """
    if cells.is_text(column.type):
        column = _as_lists(column)
    if not is_vector_type(column.type):
        lone = pc.index(pc.is_null(column, nan_is_null=True), False).as_py()
        if lone >= 0:
            raise BadCellError(lone, f"{shown(column[lone])} is not a list of numbers.")
        column = pa.nulls(len(column), pa.list_(pa.float32()))
    lengths = vector_lengths(column)
    row = pc.index(pc.not_equal(lengths, width), True).as_py()
    if row >= 0:
        raise BadCellError(
            row,
            f"the vector has {lengths[row]} numbers, but most training rows have {width}. "
            "All vectors must be of one length.",
        )
    if stays_sparse and column.null_count == len(column):  # A lone null has no type of its own.
        column = as_spark(np.zeros(2, np.int64), [0], [0.0], width).take(
            pa.nulls(len(column), "int32")
        )
    if is_spark_type(column.type):
        if stays_sparse or pc.any(are_sparse(column)).as_py():
            return prepared(
                read_spark(column, width, 1 if stays_sparse else width), offsets, na_values
            )
        column = pc.struct_field(column, "values")
    given = column.drop_null() if column.null_count else column
    try:
        present = _numbers(given)
    except BadCellError as error:
        row = pc.indices_nonzero(column.is_valid())[error.row // width].as_py()
        raise BadCellError(row, str(error)) from None
    present = prepared(present.reshape(-1, width), offsets, na_values)
    if not column.null_count:
        return present
    vectors = np.full((len(column), width), np.nan, np.result_type(present.dtype, np.float32))
    vectors[column.is_valid().to_numpy(zero_copy_only=False)] = present
    return vectors


def prepared(rows: Any, offsets: Offsets, na_values: Collection[str]) -> Any:
    """Subtract the offsets from (rows, width) values, and put NaN for each of `--na-values`."""
    if isinstance(rows, SparseRows):
        if not offsets:
            return replace(rows, values=prepared(rows.values, (), na_values))
        rows = as_dense(rows)
    codes = cells.is_missing_code(rows, na_values) if na_values else None
    rows = take_off(rows, offsets)
    return np.where(codes, np.nan, rows) if codes is not None and codes.any() else rows


def _as_lists(column: pa.Array) -> pa.Array:
    """Split printed vectors into lists of strings, and return other columns as they are."""
    if not cells.is_text(column.type):
        return column
    text = parsing.plain(column)
    cells.refuse_first(pc.invert(spells_vector(text)), column, "is not a list of numbers.")
    cells.refuse_first(
        pc.match_substring(text, "..."),
        column,
        "is a vector that NumPy shortened as it printed it. Save the vectors as lists.",
    )
    bare = pc.ascii_trim_whitespace(pc.replace_substring_regex(text, _PUNCTUATION, " "))
    return pc.ascii_split_whitespace(bare)


def _numbers(lists: pa.Array) -> np.ndarray:
    """Return the items of all the lists as one flat array of numbers."""
    return cells.as_numbers(lists.flatten(), ".").to_numpy(zero_copy_only=False)
