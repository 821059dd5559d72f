"""Turning one Arrow column into numbers, flags, vectors or text."""

import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lknn.formats import spelling
from lknn.formats.problems import BadCellError, shown
from lknn.formats.records import Coded, ValueType
from lknn.formats.spelling import null_where


def is_text(kind: pa.DataType) -> bool:
    spelled = pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()
    return kind in spelled or pa.types.is_fixed_size_binary(kind)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_numeric(kind: pa.DataType) -> bool:
    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_null)
    return any(test(kind) for test in tests)


def value_type(kind: pa.DataType) -> ValueType:
    """The type to which labels or ids of this kind can be cast back from text."""
    if pa.types.is_dictionary(kind):
        return value_type(kind.value_type)
    if pa.types.is_integer(kind):
        return "uint64" if kind == pa.uint64() else "int64"
    if pa.types.is_floating(kind):
        return "float64"
    return "bool" if kind == pa.bool_() else "string"


def decoded(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One contiguous array, with no dictionary and with one type for all text."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    if isinstance(column.type, pa.UuidType):
        return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
    return column.cast(pa.string()) if is_text(column.type) else column


def _refuse_first(bad: pa.Array, values: pa.Array, cause: str) -> None:
    row = pc.index(bad, True).as_py()
    if row >= 0:
        raise BadCellError(row, f"{shown(values[row])} {cause}")


def as_numbers(column: pa.Array, mark: str | None) -> pa.Array:
    kind = column.type
    if kind == pa.bool_():
        return column.cast(pa.uint8())
    if kind == pa.float16():
        return column.cast(pa.float32())
    if pa.types.is_floating(kind) or pa.types.is_integer(kind):
        return column
    if is_numeric(kind):
        return column.cast(pa.string()).cast(pa.float64())  # the direct cast rounds twice
    if not is_text(kind):
        raise BadCellError(0, f"it holds {kind} values, not numbers. Convert the column.")
    mark = mark or "."
    text = spelling.plain(column)
    _refuse_first(
        pc.invert(pc.match_substring_regex(text, spelling.number_pattern(mark))),
        column,
        f"is not a number with {mark!r} as its decimal mark.\nCorrect or empty the cell, "
        "set --decimal, or build with the column in --ignore or --categories.",
    )
    text = pc.replace_substring_regex(text, f"[{spelling.OTHER_MARK[mark]} ']", "")
    return pc.replace_substring(text, mark, ".").cast(pa.float64())


def as_flags(column: pa.Array) -> pa.Array:
    text = spelling.plain(column.cast(pa.string()))
    true = pc.is_in(text, pa.array([*spelling.TRUE_WORDS, "y", "1", "1.0"]))
    false = pc.is_in(text, pa.array([*spelling.FALSE_WORDS, "n", "0", "0.0"]))
    _refuse_first(
        pc.and_not(text.is_valid(), pc.or_(true, false)),
        column,
        "is not yes, no, true or false.\n"
        "Correct the cell, or build with the column in --categories.",
    )
    return null_where(text.is_null(), true.cast(pa.uint8()))


def as_text(column: pa.Array, trim: bool) -> pa.Array:
    """Labels or ids as strings; null where the cell is empty."""
    if pa.types.is_nested(column.type):
        raise BadCellError(0, "it holds lists or records, not one value in each row.")
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float64())
        column = null_where(pc.is_nan(column), column)
    text = column.cast(pa.string())
    if trim:
        text = pc.utf8_trim_whitespace(text)
    return null_where(pc.equal(text, ""), text)


def as_labels(column: pa.Array, label_type: ValueType, trim: bool, training: bool) -> pa.Array:
    """Labels spelled as the first training file spells them: True and true are one class."""
    text = as_text(column, trim)
    if label_type in ("string", value_type(column.type)):
        return text
    try:
        return text.cast(label_type).cast(pa.string())
    except pa.ArrowInvalid as error:
        if not training:
            return text
        raise BadCellError(
            0,
            f"the first training file's labels are {label_type}, and these are not ({error}). "
            "Give the labels one type in every file.",
        ) from error


def as_categories(column: pa.Array) -> pa.Array:
    """Categories spelled alike whichever program saved them."""
    # Floats get the digits that a text file would have: the fewest, and no exponent.
    stored = pa.types.is_floating(column.type)
    text = column.cast(pa.string()) if stored else as_text(column, trim=True)
    encoded = text.dictionary_encode()
    names = encoded.dictionary.to_pylist()
    names = [_category_name(f"{Decimal(name):f}" if stored else name) for name in names]
    return pa.array(names, pa.string()).take(encoded.indices)


def _category_name(name: str) -> str | None:
    if name.lower() in spelling.MISSING_CATEGORY:
        return None
    # A database pads a whole number to its column's scale.
    return spelling.common_spelling(re.sub(r"^(-?\d+)\.0+$", r"\1", name))


def as_vectors(column: pa.Array, width: int) -> np.ndarray:
    """A list column as (rows, width). A null list is a row of missing values."""
    if not is_list(column.type):
        lone = pc.index(column.is_valid(), True).as_py()
        if lone >= 0:
            raise BadCellError(lone, f"{shown(column[lone])} is not a list of numbers.")
        return np.full((len(column), width), np.nan)
    lengths = pc.list_value_length(column)
    row = pc.index(pc.not_equal(lengths, width), True).as_py()
    if row >= 0:
        raise BadCellError(
            row,
            f"the vector has {lengths[row]} numbers, but the first training row has {width}. "
            "All vectors must be of one length.",
        )
    try:
        values = as_numbers(column.flatten(), ".")
    except BadCellError as error:
        raise BadCellError(pc.list_parent_indices(column)[error.row].as_py(), str(error)) from None
    present = values.to_numpy(zero_copy_only=False).reshape(-1, width)
    if not column.null_count:
        return present
    vectors = np.full((len(column), width), np.nan, np.result_type(present.dtype, np.float32))
    vectors[column.is_valid().to_numpy(zero_copy_only=False)] = present
    return vectors


def as_matrix(columns: list[pa.Array], rows: int) -> np.ndarray:
    """Number columns side by side, in the narrowest type that holds them all."""
    if not columns:
        return np.empty((rows, 0))
    kinds = {column.type for column in columns}
    dtypes = [kind.to_pandas_dtype() for kind in kinds]
    has_nulls = any(column.null_count for column in columns)
    common = pa.from_numpy_dtype(np.result_type(*dtypes, *([np.float32] if has_nulls else [])))
    if kinds != {common}:
        columns = [column.cast(common, safe=False) for column in columns]
    batch = pa.RecordBatch.from_arrays(columns, names=[""] * len(columns))
    return batch.to_tensor(null_to_nan=has_nulls, row_major=True).to_numpy()


def coded(text: pa.Array) -> Coded:
    encoded = text.dictionary_encode()
    codes = encoded.indices.fill_null(-1).to_numpy(zero_copy_only=False, writable=True)
    return Coded(codes, tuple(encoded.dictionary.to_pylist()))
