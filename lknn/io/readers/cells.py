"""These functions turn one Arrow column into numbers, flags or text."""

import contextlib
import re
from collections.abc import Collection
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lknn.io.errors import BadCellError, shown
from lknn.io.readers import parsing
from lknn.io.readers.parsing import null_where
from lknn.io.records import Coded, Schema, ValueType
from lknn.preprocessing.offsets import minus

_TEXT_TYPES = {
    *(pa.string(), pa.large_string(), pa.string_view()),
    *(pa.binary(), pa.large_binary(), pa.binary_view()),
}
WHOLE_WITH_POINT = r"^(-?\d+)\.0+$"


def is_bytes(kind: pa.DataType) -> bool:
    tests = pa.types.is_binary, pa.types.is_large_binary, pa.types.is_binary_view
    return any(test(kind) for test in tests) or pa.types.is_fixed_size_binary(kind)


def is_text(kind: pa.DataType) -> bool:
    return kind in _TEXT_TYPES or pa.types.is_fixed_size_binary(kind)


def is_numeric(kind: pa.DataType) -> bool:
    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_null)
    return any(test(kind) for test in tests)


def value_type(kind: pa.DataType) -> ValueType:
    """Return the type to which labels or ids of this Arrow type can be cast back from text."""
    if pa.types.is_dictionary(kind):
        return value_type(kind.value_type)
    if pa.types.is_integer(kind):
        return "uint64" if kind == pa.uint64() else "int64"
    if pa.types.is_floating(kind):
        return "float64"
    return "bool" if kind == pa.bool_() else "string"


def decoded(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return a column as one contiguous array, with no dictionary and one type for all text."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.DictionaryArray):
        column = decoded(column.dictionary).take(column.indices)
    if isinstance(column.type, pa.UuidType):
        return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
    if isinstance(column.type, pa.FixedShapeTensorType):
        return column.storage
    return column.cast(pa.string()) if is_text(column.type) else column


def without(column: pa.Array, na_values: Collection[str]) -> pa.Array:
    """Return the column with a null in place of each of `--na-values`."""
    if column.type == pa.string():
        # A program that writes floats spells the code -999 as -999.0.
        words = [*na_values, *(f"{word}.0" for word in na_values if parsing.is_integer(word))]
        return null_where(pc.is_in(pc.utf8_trim_whitespace(column), pa.array(words)), column)
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        codes = is_missing_code(column.to_numpy(zero_copy_only=False), na_values)
        return null_where(pa.array(codes), column)
    return column


def is_missing_code(numbers: np.ndarray, na_values: Collection[str]) -> np.ndarray:
    """Mark the numbers that `--na-values` names, comparing at the numbers' own precision."""
    mask = np.zeros(numbers.shape, bool)
    for word in na_values:
        with contextlib.suppress(ValueError), np.errstate(over="ignore"):
            mask |= numbers == float(word)
    return mask


def refuse_first(bad: pa.Array, values: pa.Array, cause: str) -> None:
    """Raise a `BadCellError` for the first of the values that the mask `bad` marks, if any."""
    row = pc.index(bad, True).as_py()
    if row >= 0:
        raise BadCellError(row, f"{shown(values[row])} {cause}")


def as_numbers(column: pa.Array, mark: str | None) -> pa.Array:
    """Convert a column to integers or floats, parsing text with `mark` as its decimal mark.

    The mark defaults to a point. Missing values become nulls or NaN, and any other text that is not
    a number raises a `BadCellError`.
    """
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
    if mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):  # most text needs none of the cleaning below
            return column.cast(pa.float64())
    text = parsing.plain(column)
    refuse_first(
        pc.invert(pc.match_substring_regex(text, parsing.number_pattern(mark))),
        column,
        f"is not a number with {mark!r} as its decimal mark.\nCorrect or empty the cell, "
        "set --decimal, or build with the column in --ignore or --categories.",
    )
    text = pc.replace_substring_regex(text, f"[{parsing.OTHER_MARK[mark]} ']", "")
    return pc.replace_substring(text, mark, ".").cast(pa.float64())


def as_numbers_less(column: pa.Array, offset: int, mark: str | None) -> pa.Array:
    """Convert a column to float64 less an offset, subtracting before integers can be rounded."""
    numbers = as_numbers(column, mark)
    shifted = minus(numbers.to_numpy(zero_copy_only=False), offset)
    if not pa.types.is_floating(column.type):
        text = pc.replace_substring_regex(parsing.plain(column.cast(pa.string())), r"\.0*$", "")
        exact = spells_integer(text)
        shifted[exact] = minus(exact_integers(text.filter(exact)), offset)
    return pa.array(shifted)


def spells_integer(text: pa.Array) -> np.ndarray:
    """Mark the values that are digits with an optional sign."""
    matches = pc.match_substring_regex(text, r"^[+-]?[0-9]{1,150}$")
    return matches.fill_null(False).to_numpy(zero_copy_only=False)


def exact_integers(digits: pa.Array) -> np.ndarray:
    """Parse integers as int64 if they all fit, and as Python's integers otherwise."""
    try:
        return digits.cast(pa.int64()).to_numpy()
    except pa.ArrowInvalid:
        return np.array(list(map(int, digits.to_pylist())), object)


def are_plain_integers(text: pa.Array) -> bool:
    """Return whether every value is written just as an int64 prints, which 007 is not."""
    try:
        return text.cast(pa.int64()).cast(pa.string()).equals(text)
    except pa.ArrowInvalid:
        return False


def as_flags(column: pa.Array) -> pa.Array:
    """Convert yes, no, true, false and their short forms to uint8 ones and zeros, keeping nulls."""
    text = parsing.plain(column.cast(pa.string()))
    true = pc.is_in(text, pa.array([*parsing.TRUE_WORDS, "y", "1", "1.0"]))
    false = pc.is_in(text, pa.array([*parsing.FALSE_WORDS, "n", "0", "0.0"]))
    refuse_first(
        pc.and_not(text.is_valid(), pc.or_(true, false)),
        column,
        "is not yes, no, true or false.\n"
        "Correct the cell, or build with the column in --categories.",
    )
    return null_where(text.is_null(), true.cast(pa.uint8()))


def as_text(column: pa.Array, trim: bool) -> pa.Array:
    """Convert labels or ids to strings, with a null for each empty cell or NaN."""
    if pa.types.is_nested(column.type):
        raise BadCellError(0, "it holds lists or records, not one value in each row.")
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float64())
        column = null_where(pc.is_nan(column), column)
    text = column.cast(pa.string())
    if trim:
        text = pc.utf8_trim_whitespace(text)
    return null_where(pc.equal(text, ""), text)


def as_labels(column: pa.Array, schema: Schema, trim: bool) -> pa.Array:
    """Convert labels to text as the training files write them, so True and true are one class."""
    text = as_text(column, trim)
    if schema.numbered_labels:
        text = null_where(pc.is_in(pc.utf8_lower(text), pa.array(parsing.MISSING_CATEGORY)), text)
    if schema.label_type not in ("string", value_type(column.type)):
        # Labels that cannot be cast stay as they are, and match no training class.
        with contextlib.suppress(pa.ArrowInvalid):
            return text.cast(schema.label_type).cast(pa.string())
    return text


def as_categories(column: pa.Array, missing_words: Collection[str]) -> pa.Array:
    """Convert a column to category names that are the same whichever program saved the file.

    The lower-case `missing_words` become nulls.
    """
    if pa.types.is_floating(column.type):
        # Floats get the digits that a text file would have: the fewest, and no exponent.
        encoded = null_where(pc.is_nan(column), column).cast(pa.string()).dictionary_encode()
        names = [f"{Decimal(name):f}" for name in encoded.dictionary.to_pylist()]
    else:
        text = column if column.type == pa.string() else as_text(column, trim=False)
        encoded = pc.utf8_trim_whitespace(text).dictionary_encode()
        names = encoded.dictionary.to_pylist()
    spelled = [None if name.lower() in missing_words else _category_name(name) for name in names]
    return pa.array(spelled, pa.string()).take(encoded.indices)


def _category_name(name: str) -> str:
    # A database pads a whole number to its column's scale.
    return parsing.common_spelling(re.sub(WHOLE_WITH_POINT, r"\1", name))


def as_matrix(columns: list[pa.Array], rows: int) -> np.ndarray:
    """Join number columns into a (rows, columns) array of the narrowest type that holds them all.

    Nulls become NaN.
    """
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
    """Encode text as int32 codes into its distinct values, with -1 for a null."""
    encoded = text.dictionary_encode()
    codes = encoded.indices.fill_null(-1).to_numpy(zero_copy_only=False, writable=True)
    return Coded(codes, tuple(encoded.dictionary.to_pylist()))
