"""This module tells numbers, flags and categories from columns that may not be features."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lknn import limits
from lknn.io.errors import shown
from lknn.io.readers import parsing
from lknn.io.readers.names import may_name_an_id, names_an_id, names_the_rows
from lknn.io.schema.profiles import FEW_NUMBERS, ColumnProfile

Kind = Literal["number", "flag", "category", "vectors", "id"]
Fix = Literal["id", "ignore", "categories"]
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{4}[-/]\d\d$|\d{1,2}:\d\d"
    rf"|\d{{1,2}}[- ]{_MONTH}[-, ]+\d\d|{_MONTH}\.? \d{{1,2}},? \d\d"
)
_NUMBER_WITH_UNIT = r"[-+(]?[$€£¥]? ?[-+]?\d[\d.,' ]*[-)]? ?([^\W\d_]|[%°$€£¥/²³]){0,6}$"
_BEYOND_DETECTION = r"[<>≤≥]=? ?\d*[.,]\d"  # as a laboratory writes <0.1
_MIN_ID_ROWS = 8  # among fewer rows, categories too may all differ
_MANY_VALUES = 20
_SENTENCE_WORDS = 6
_CODE_DIGITS = 3  # shorter zero-padded numbers are more often months, days or hours
# A running number may have lost most of its rows to a split or a filter.
_SPARSEST_RUN = 4
_CHANCE_REPEATS = 10
_MOST_REPEATS = 0.01  # the share of its values that may repeat, as rows entered twice do
_NAMED_RUN_ROWS = 100  # a shorter table may well have one row for each age, year or dose


@dataclass(frozen=True)
class Doubt:
    """A doubt says why a column is not taken as a feature without asking.

    `remedy` lists the options that would settle it, and `fix` is the likeliest of them.
    """

    reason: str
    remedy: str
    fix: Fix = "ignore"
    shows_stray: bool = False  # whether `reason` ends with `ColumnProfile.stray`


def column_kind(column: ColumnProfile, is_measurement: bool, is_alone: bool) -> Kind | Doubt:
    """Decide from its profile what a column holds, or return a doubt if the user must say.

    `is_measurement` is true if an option asks for the column as a feature, so that its numbers are
    not suspected of being ids. `is_alone` is true if it is the only candidate feature.
    """
    if column.other_type:
        return Doubt(f"holds {column.other_type}", "use --ignore, or convert it to a number")
    words = {word: count for word, count in column.lowest_words if parsing.is_word(word)}
    if column.vectors > column.numbers + column.words - missing_numbers(column):
        return "vectors"
    if words and _are_flags(column, words):
        return "flag"
    if column.declared_category and not is_measurement:
        many = len(column.lowest_words) + len(column.lowest) > limits.MAX_CATEGORIES
        return _looks_like("an id or free text", column, "--id or --ignore") if many else "category"
    if words:
        return _text_kind(column, words)
    if not column.numbers:
        return "category" if column.words > 1 and len(column.lowest_words) > 1 else _EMPTY
    return "number" if is_measurement else _number_kind(column, is_alone)


_EMPTY = Doubt("has no value in any row", "use --ignore")


def missing_numbers(column: ColumnProfile) -> int:
    """Count the column's words, such as None, that would mean a missing value among numbers."""
    return sum(count for word, count in column.lowest_words if not parsing.is_word(word))


def _are_flags(column: ColumnProfile, words: dict[str, int]) -> bool:
    """Return whether the column holds only yes, no, true, false, 0 and 1."""
    if not set(map(str.lower, words)) <= {*parsing.TRUE_WORDS, *parsing.FALSE_WORDS}:
        return False
    # A word such as NA that the file's format does not take for missing is a third category.
    literal = any(
        word and word.lower() in parsing.MISSING_CATEGORY for word, _ in column.lowest_words
    )
    return not literal and set(column.lowest.tolist()) <= {0, 1}


def _number_kind(column: ColumnProfile, is_alone: bool) -> Kind | Doubt:
    """Tell measurements from ids, codes and running numbers in a column of numbers."""
    if column.whole < column.numbers:
        return "number"
    name, count = column.name, column.numbers
    distinct = column.distinct_share == 1 and not column.repeats_often
    as_id = "use --id or --ignore, or --numbers if it is a measurement"
    as_code = "use --categories, --ignore or --id, or --numbers if it is a measurement"
    few_codes = len(column.lowest) < FEW_NUMBERS or (
        not column.repeats_often and len(column.lowest) <= limits.MAX_CATEGORIES
    )
    code_fix: Fix = "categories" if few_codes and column.distinct_share < 0.5 else "ignore"
    numbering = may_name_an_id(name) and count >= _MIN_ID_ROWS and _is_dense(column)
    if distinct and (names_an_id(name) or names_the_rows(name) or numbering):
        return "id"
    if names_an_id(name):
        return Doubt("is named as an id, but its numbers repeat", as_code, code_fix)
    if distinct and column.zero_padded and count >= _MIN_ID_ROWS:
        return Doubt("looks like an id (zero-padded numbers that all differ)", as_id, "id")
    if column.zero_padded >= _CODE_DIGITS:
        return Doubt("looks like codes (zero-padded numbers)", as_code, code_fix)
    if distinct and may_name_an_id(name) and count >= _MANY_VALUES:
        return Doubt("looks like an id (whole numbers that all differ)", as_id, "id")
    renumbered = (may_name_an_id(name) or names_the_rows(name)) and _counts_up_again(column)
    if (renumbered or _is_running_number(column)) and not is_alone:
        return Doubt(f"is a running number ({column.low:.0f} to {column.high:.0f})", as_id, "id")
    return "number"


def _span(column: ColumnProfile) -> float:
    return (column.high or 0) - (column.low or 0) + 1


def _is_dense(column: ColumnProfile) -> bool:
    """Return whether the numbers fill their range, including its low end.

    Measurements would thin out there.
    """
    steps = np.diff(column.lowest)
    fills = _span(column) <= _SPARSEST_RUN * column.numbers
    return bool(fills and len(steps) and np.median(steps) <= _SPARSEST_RUN)


def _is_running_number(column: ColumnProfile) -> bool:
    """Return whether the whole numbers barely repeat, though so close that measurements would."""
    count = column.numbers
    if count < _NAMED_RUN_ROWS and not re.fullmatch(r"(column)?\d+", column.name):
        return False
    telling = _is_dense(column) and count * count >= 2 * _CHANCE_REPEATS * _span(column)
    return telling and not column.repeats_often and column.distinct_share >= 1 - _MOST_REPEATS


def _counts_up_again(column: ColumnProfile) -> bool:
    """Return whether consecutive numbers are about equally common, as if each file starts at 1."""
    values, counts = column.lowest[:FEW_NUMBERS], column.lowest_counts[:FEW_NUMBERS]
    unbroken = len(values) == FEW_NUMBERS == values[-1] - values[0] + 1
    return bool(unbroken and _span(column) > _NAMED_RUN_ROWS and counts.max() <= 2 * counts.min())


def _text_kind(column: ColumnProfile, words: dict[str, int]) -> Kind | Doubt:
    """Tell categories from mistyped numbers, dates, numbers with units, ids and free text.

    `words` holds the count of each word in the profile's sample.
    """

    def mostly(pattern: str) -> bool:
        matching = (n for word, n in words.items() if re.match(pattern, word, re.IGNORECASE))
        return 2 * sum(matching) > sum(words.values())

    # One word can fill most rows, as "<0.1" does in a column of concentrations.
    varied_numbers = min(len(column.lowest), FEW_NUMBERS) > len(words)
    outnumbered = column.numbers >= column.words - missing_numbers(column)
    if column.numbers and (outnumbered or varied_numbers or mostly(_BEYOND_DETECTION)):
        remedy = "correct such cells, or use --na-values, --ignore or --categories"
        example = column.stray[0] if column.stray else min(words)
        return Doubt(f"holds numbers, but {shown(example)}", remedy, shows_stray=True)
    distinct = len(words) + min(len(column.lowest), FEW_NUMBERS)
    count = sum(words.values()) + int(column.lowest_counts[:FEW_NUMBERS].sum())
    if mostly(_DATE):
        return _looks_like("dates", column, "--ignore or --categories")
    # A few values such as 2nd or 4WD are categories, but never 10% or $5.
    if (distinct > _MIN_ID_ROWS or mostly(".*[%°$€£¥]")) and mostly(_NUMBER_WITH_UNIT):
        options = "plain numbers, or --id, --ignore or --categories"
        return _looks_like("numbers with units", column, options)
    varied, spaces = 2 * distinct > count, sum(word.count(" ") for word in words)
    if varied and spaces / len(words) + 1 >= _SENTENCE_WORDS:
        return _looks_like("free text", column, "--ignore or --categories")
    all_differ, too_many = distinct == count >= _MIN_ID_ROWS, distinct > limits.MAX_CATEGORIES
    if all_differ or too_many or (varied and distinct > _MANY_VALUES):
        options = "--id or --ignore" if too_many else "--id, --ignore or --categories"
        return _looks_like("an id or free text", column, options, "id" if all_differ else "ignore")
    return "category"


def _looks_like(what: str, column: ColumnProfile, options: str, fix: Fix = "ignore") -> Doubt:
    example = column.stray[0] if column.stray else column.low
    return Doubt(f"looks like {what} ({shown(example)})", f"use {options}", fix)
