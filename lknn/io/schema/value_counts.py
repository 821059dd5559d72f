"""This module adds the values of one column to its profile."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lknn.io.errors import BadCellError
from lknn.io.readers import cells, parsing, vectors
from lknn.io.readers.sparse_vectors import is_spark_type, open_width
from lknn.io.schema.profiles import KEPT_NUMBERS, KEPT_WORDS, ColumnProfile
from lknn.kernels.columns import column_ranges
from lknn.preprocessing.offsets import EXACT, may_need_offsets

_GROUPED = r"^[+-]?[1-9]\d{0,2}([%s ']\d{3})+$"


@dataclass(frozen=True)
class ValueCounter:
    """A counter adds values from the file at `location` to column profiles."""

    location: str
    presume_point: bool  # see `parsing.DecimalMark`

    def add_column(
        self, profile: ColumnProfile, column: pa.Array, missing: Sequence[str], typed: bool
    ) -> None:
        """Add a chunk of a column, of any Arrow type, to its profile.

        `missing` lists the words that mean a missing value, and `typed` is as in `Table.typed`.
        """
        profile.rows += len(column)
        self._add_missing(profile, column.null_count)
        if not len(column := column.drop_null() if column.null_count else column):
            return
        profile.types.add(cells.value_type(column.type) if typed else "text")
        if vectors.is_vector_type(column.type):
            _add_vectors(profile, column)
        elif pa.types.is_floating(column.type):
            self.add_numbers(profile, column.to_numpy().astype(np.float64))
        elif pa.types.is_integer(column.type):
            self.add_numbers(profile, column.to_numpy())
        elif column.type in (pa.string(), pa.bool_()) or cells.is_numeric(column.type):
            self._add_spelled(profile, pc.utf8_trim_whitespace(column.cast(pa.string())), missing)
        else:
            is_temporal = pa.types.is_temporal(column.type)
            profile.other_type = "dates or times" if is_temporal else f"{column.type} values"

    def _add_spelled(self, profile: ColumnProfile, text: pa.Array, missing: Sequence[str]) -> None:
        """Sort text values into missing ones, numbers, vectors and words, and count each sort."""
        counted = pc.value_counts(text)
        values, counts = counted.field("values"), counted.field("counts").to_numpy()
        plain = parsing.plain(values)
        is_missing, is_number, is_vector = (
            mask.fill_null(False).to_numpy(zero_copy_only=False)
            for mask in (
                pc.is_in(pc.utf8_lower(values), pa.array(missing, pa.string())),
                pc.match_substring_regex(plain, parsing.ANY_NUMBER),
                vectors.spells_vector(values),
            )
        )
        self._add_missing(profile, int(counts[is_missing].sum()))
        # INF is a category among words and a missing value among numbers, just as None is.
        plain = parsing.null_where(pc.match_substring_regex(plain, parsing.INFINITE), plain)
        is_number = is_number & plain.is_valid().to_numpy(zero_copy_only=False)
        if is_number.any():
            self._add_spelled_numbers(profile, plain.filter(is_number), counts[is_number])
        if is_vector.any():
            _add_vectors(profile, values.filter(is_vector), counts[is_vector])
        if (is_word := ~(is_missing | is_number | is_vector)).any():
            words, counts = values.filter(is_word), counts[is_word]
            stray = pc.min(words.filter(plain.filter(is_word).is_valid())).as_py()
            lowest = pc.bottom_k_unstable(words, KEPT_WORDS).to_numpy()
            profile.words += int(counts.sum())
            profile.add_words(
                list(zip(words.take(lowest).to_pylist(), counts[lowest].tolist(), strict=True)),
                stray and (stray, self.location),
            )

    def _add_spelled_numbers(
        self, profile: ColumnProfile, text: pa.Array, counts: np.ndarray
    ) -> None:
        """Add numbers that are written as text, each as many times as `counts` says.

        The decimal mark is not settled yet, so 1,234 counts as a whole number: it could be an id.
        """
        marks = "," if self.presume_point else ",."
        grouped = pc.match_substring_regex(text, _GROUPED % marks)
        text = pc.if_else(grouped, pc.replace_substring_regex(text, "[., ']", ""), text)
        text = pc.replace_substring_regex(text, r"^([+-]?\d+)[.,]0*$", r"\1")
        padded = pc.binary_length(text.filter(pc.match_substring_regex(text, r"^0\d+$")))
        profile.zero_padded = max(profile.zero_padded, pc.max(padded).as_py() or 0)
        is_integer = cells.spells_integer(text)
        if is_integer.any():
            integers = cells.exact_integers(text.filter(is_integer))
            self.add_numbers(profile, np.repeat(integers, counts[is_integer]))
        # Of the marks that are left in a number, the last is the decimal one.
        rest = pc.replace_substring_regex(text.filter(~is_integer), r"[.,](\d*(e.*)?)$", r"_\1")
        rest = pc.replace_substring(pc.replace_substring_regex(rest, "[., ']", ""), "_", ".")
        self.add_numbers(profile, np.repeat(rest.cast(pa.float64()), counts[~is_integer]))

    def add_numbers(self, profile: ColumnProfile, values: np.ndarray) -> None:
        """Add float64 values or integers of any size. NaN and infinity count as missing."""
        if is_float := values.dtype.kind == "f":
            finite = np.isfinite(values)
            self._add_missing(profile, len(values) - int(finite.sum()))
            values = values if finite.all() else values[finite]
        if not len(values):
            return
        profile.numbers += len(values)
        profile.whole += int((values == np.rint(values)).sum()) if is_float else len(values)
        kind = float if is_float else int
        profile.add_range(kind(values.min()), kind(values.max()))
        if (
            not is_float
            and not profile.is_settled
            and max(-int(values.min()), int(values.max())) > EXACT
        ):
            # Remainders keep neighbouring integers apart, which rounding to float64 would not.
            values = values % EXACT
        _add_lowest(profile, values)

    def add_matrix(self, profiles: Sequence[ColumnProfile], matrix: np.ndarray) -> None:
        """Add each column of a matrix of finite numbers and NaN to its profile, as new rows."""
        measures = zip(*(measure.tolist() for measure in column_ranges(matrix)), strict=True)
        for at, (low, high, whole, count) in enumerate(measures):
            profile = profiles[at]
            profile.rows += len(matrix)
            self._add_missing(profile, len(matrix) - count)
            if count:
                profile.numbers, profile.whole = profile.numbers + count, profile.whole + whole
                profile.add_range(low, high)
                _add_lowest(profile, matrix[:, at])

    def _add_missing(self, profile: ColumnProfile, count: int) -> None:
        profile.missing += count
        profile.first_gap = profile.first_gap or (self.location if count else None)


def _add_lowest(profile: ColumnProfile, values: np.ndarray) -> None:
    if not profile.is_settled:
        lowest, counts = np.unique(values.astype(np.float64), return_counts=True)
        kept = min(KEPT_NUMBERS, len(lowest) - int(np.isnan(lowest[-1])))  # NaN is sorted last.
        profile.add_lowest(lowest[:kept], counts[:kept])


def _add_vectors(
    profile: ColumnProfile, column: pa.Array, counts: np.ndarray | None = None
) -> None:
    profile.vectors += len(column) if counts is None else int(counts.sum())
    if is_spark_type(column.type):
        stored = len(pc.struct_field(column, "values").flatten())
        profile.add_sparse(len(column), stored, open_width(column))
    # A cell that is not a whole vector gets its message, with its line, when the rows are read.
    with contextlib.suppress(BadCellError):
        lengths, ends = pc.value_counts(vectors.vector_lengths(column).drop_null()), None
        if len(lengths) == 1 and vectors.holds_long_integers(column.type):
            ends = integer_range(vectors.as_vectors(column, lengths[0]["values"].as_py()))
        profile.add_vectors([(n["values"], n["counts"]) for n in lengths.to_pylist()], ends)


def integer_range(rows: np.ndarray) -> tuple[list[int], list[int]] | None:
    """Return each column's lowest and highest value, or None unless the dtype may need offsets."""
    if not may_need_offsets(rows.dtype):
        return None
    return rows.min(axis=0).tolist(), rows.max(axis=0).tolist()
