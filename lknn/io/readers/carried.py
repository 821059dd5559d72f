"""A carried column's values get one spelling, whichever program saved them, for filters to compare.

So 7.0 is 7, 1.50 is 1.5 and True is true. A time is in UTC if it has a zone, and loses what is zero
at its end: midnight is its date. Only an empty cell is missing, since NA may be a country.
"""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lknn.io.readers.cells import WHOLE_WITH_POINT, as_categories, as_text

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_DAY = r"^(\d{4}-\d\d-\d\d)"
_ZONED = _DAY + r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d(:?\d\d)?)$"
_DECIMAL_COMMA = r"^([+-]?\d+),(\d+(?:[eE][+-]?\d+)?)$", r"\1.\2"
_RESPELLINGS = [
    (WHOLE_WITH_POINT, r"\1"),
    (r"^(-?\d+\.\d*[1-9])0+$", r"\1"),
    (_DAY + r"[T ](\d\d:\d\d:\d\d)(?:(\.\d*[1-9])0*|\.0+)?$", r"\1 \2\3"),
    (_DAY + r"[T ](\d\d:\d\d)$", r"\1 \2:00"),
    (_DAY + " 00:00:00$", r"\1"),
]


def as_carried(column: pa.Array, mark: str | None = None) -> pa.Array:
    """Convert a column to text, with a null for a missing value. `mark` is its decimal mark."""
    if pa.types.is_integer(column.type):
        return column.cast(pa.string())
    if pa.types.is_floating(column.type):
        return as_categories(column, ())
    if pa.types.is_timestamp(column.type):
        column = _in_utc(column)
    encoded = as_text(column, trim=True).dictionary_encode()
    names = pc.utf8_normalize(encoded.dictionary, "NFC")
    if pc.any(zoned := pc.match_substring_regex(names, _ZONED)).as_py():
        with contextlib.suppress(pa.ArrowInvalid):  # They only look like times.
            times = names.filter(zoned).cast(pa.timestamp("ns", "UTC"))
            names = pc.replace_with_mask(names, zoned, _in_utc(times))
    for pattern, spelling in [_DECIMAL_COMMA] * (mark == ",") + _RESPELLINGS:
        names = pc.replace_substring_regex(names, pattern, spelling)
    is_flag = pc.is_in(lower := pc.ascii_lower(names), pa.array(["true", "false"]))
    return pc.if_else(is_flag, lower, names).take(encoded.indices)


def as_weights(text: pa.Array) -> np.ndarray:
    """Read the values of a carried column as numbers, with NaN for any that is not one."""
    is_number = pc.match_substring_regex(text, _NUMBER)
    return (
        pc.if_else(is_number, pc.utf8_ltrim(text, "+"), None)
        .cast(pa.float64())
        .to_numpy(zero_copy_only=False)
    )


def _in_utc(times: pa.Array) -> pa.Array:
    return times.cast(pa.timestamp(times.type.unit)).cast(pa.string())
