"""This module reads columns with a vector in each cell: lists, Spark ML vectors or text."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lknn.io.errors import BadCellError, shown
from lknn.io.readers import cells, parsing
from lknn.preprocessing.offsets import Offsets, take_off

_LIST_TYPES = (
    *(pa.ListType, pa.LargeListType, pa.FixedSizeListType),
    *(pa.ListViewType, pa.LargeListViewType),
)
_SPARK_FIELDS = {"type", "size", "indices", "values"}
_SPARK_SPARSE = 0
# These patterns match the way Python prints a list or a tuple, NumPy an array, and PostgreSQL an
# array or a pgvector.
_ITEM = r"(np\.\w+\()?([-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf|nan|none|null|\.\.\.)\)?"
_ITEMS = rf"[\s\[]*{_ITEM}([\s,;\[\]]+{_ITEM})+[\s,\]]*"
_SPELLED = rf"(?i)^\s*(\[{_ITEMS}\]|\({_ITEMS}\)|\{{{_ITEMS}\}})\s*$"
_PUNCTUATION = r"np\.\w+\(|[\[\](){},;]"


def is_vector_type(kind: pa.DataType) -> bool:
    is_spark = pa.types.is_struct(kind) and {field.name for field in kind} == _SPARK_FIELDS
    return is_spark or isinstance(kind, (*_LIST_TYPES, pa.FixedShapeTensorType))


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
    if not pa.types.is_struct(column.type):
        return pc.list_value_length(_as_lists(column))
    stored = pc.list_value_length(pc.struct_field(column, "values")).cast(pa.int64())
    return pc.if_else(_is_sparse(column), pc.struct_field(column, "size").cast(pa.int64()), stored)


def as_vectors(
    column: pa.Array, width: int, offsets: Offsets = (), na_values: Collection[str] = ()
) -> np.ndarray:
    """Convert a column of vectors to a (rows, width) array. A null becomes a row of NaN."""
    if cells.is_text(column.type):
        column = _as_lists(column)
    if not is_vector_type(column.type):
        lone = pc.index(pc.is_null(column, nan_is_null=True), False).as_py()
        if lone >= 0:
            raise BadCellError(lone, f"{shown(column[lone])} is not a list of numbers.")
        return np.full((len(column), width), np.nan, np.float32)
    lengths = vector_lengths(column)
    row = pc.index(pc.not_equal(lengths, width), True).as_py()
    if row >= 0:
        raise BadCellError(
            row,
            f"the vector has {lengths[row]} numbers, but most training rows have {width}. "
            "All vectors must be of one length.",
        )
    given = column.drop_null() if column.null_count else column
    try:
        present = _densified(given, width) if pa.types.is_struct(given.type) else _numbers(given)
    except BadCellError as error:
        row = pc.indices_nonzero(column.is_valid())[error.row // width].as_py()
        raise BadCellError(row, str(error)) from None
    present = prepared(present.reshape(-1, width), offsets, na_values)
    if not column.null_count:
        return present
    vectors = np.full((len(column), width), np.nan, np.result_type(present.dtype, np.float32))
    vectors[column.is_valid().to_numpy(zero_copy_only=False)] = present
    return vectors


def prepared(rows: np.ndarray, offsets: Offsets, na_values: Collection[str]) -> np.ndarray:
    """Subtract the offsets from (rows, width) values, and put NaN for each of `--na-values`."""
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


def _is_sparse(spark: pa.Array) -> pa.Array:
    return pc.equal(pc.struct_field(spark, "type"), _SPARK_SPARSE)


def _densified(spark: pa.Array, width: int) -> np.ndarray:
    """Convert Spark ML vectors, sparse or dense, to a (rows, width) float64 array."""
    is_sparse = _is_sparse(spark)
    sparse = is_sparse.to_numpy(zero_copy_only=False)
    values, indices = (pc.struct_field(spark, name) for name in ("values", "indices"))
    vectors = np.zeros((len(spark), width))
    vectors[~sparse] = _numbers(values.filter(pc.invert(is_sparse))).reshape(-1, width)
    if sparse.any():
        values, indices = values.filter(is_sparse), indices.filter(is_sparse)
        rows = np.flatnonzero(sparse)[pc.list_parent_indices(indices).to_numpy()]
        vectors[rows, _numbers(indices).astype(np.int64)] = _numbers(values)
    return vectors
