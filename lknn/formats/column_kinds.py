"""Telling numbers, flags and categories from columns that should not silently be features."""

from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from lknn import limits
from lknn.formats import cells, spelling
from lknn.formats.problems import shown
from lknn.formats.tables import SAMPLE_ROWS, Chunk

Kind = Literal["number", "flag", "category"]
MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = (
    r"^(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{4}[-/]\d\d$|\d{1,2}:\d\d"
    rf"|\d{{1,2}}[- ]{MONTH}[-, ]+\d\d|{MONTH}\.? \d{{1,2}},? \d\d)"
)
NUMBER_WITH_UNIT = r"^[-+(]?[$€£¥]? ?[-+]?\d[\d.,' ]*[-)]? ?[\pL%°$€£¥/²³]{0,6}$"
MIN_ID_ROWS = 8  # among fewer rows, categories too may all differ
MANY_VALUES = 20
SENTENCE_WORDS = 6


@dataclass(frozen=True)
class Doubt:
    """Why a column is not taken as a feature, and the option that settles it."""

    reason: str
    remedy: str


def column_kind(sample: Chunk, position: int) -> Kind | Doubt:
    column = sample.columns[position][:SAMPLE_ROWS]
    if column.type == pa.bool_():
        return "flag"
    if cells.is_numeric(column.type):
        return "number"
    if pa.types.is_temporal(column.type):
        return Doubt("holds dates or times", "--ignore it, or convert it to a number")
    if not cells.is_text(column.type):
        return Doubt(f"holds {column.type} values", "--ignore it")

    if _is_plain_numbers(column):
        return "number"
    text = spelling.plain(column)
    values = text.drop_null()
    numbers = _count(values, spelling.ANY_NUMBER)
    if numbers == len(values):
        if _count(values, r"^0\d+$") and _count(values, r"^\d+$") == numbers and _differ(values):
            return _looks_like("an id", column, "--id or --ignore")
        return "number"
    flag_words = pa.array(spelling.TRUE_WORDS + spelling.FALSE_WORDS)
    if pc.all(pc.is_in(values, flag_words)).as_py():
        return "flag"
    # One word can fill most rows, as "<0.1" does in a column of concentrations.
    distinct = pc.unique(values)
    if 2 * numbers >= len(values) or 2 * _count(distinct, spelling.ANY_NUMBER) > len(distinct):
        row = pc.index(pc.match_substring_regex(text, spelling.ANY_NUMBER), False).as_py()
        return Doubt(
            f"holds numbers, but {shown(column[row])} at {sample.place(row)}",
            "correct or empty that cell, or use --ignore or --categories",
        )
    return _text_kind(column, values)


def _is_plain_numbers(column: pa.Array) -> bool:
    """A shortcut for wide tables, where matching patterns column by column would take long."""
    try:
        numbers = column.cast(pa.float64())
    except pa.ArrowInvalid:
        return False
    zero_padded = pc.and_(pc.starts_with(column, "0"), pc.greater_equal(numbers, 1.0))
    return not pc.any(zero_padded).as_py()


def _text_kind(column: pa.Array, values: pa.Array) -> Kind | Doubt:
    distinct = pc.count_distinct(values).as_py()
    if 2 * _count(values, DATE) > len(values):
        return _looks_like("dates", column, "--ignore or --categories")
    # A few values such as 2nd or 4WD are categories, but never 10% or $5.
    measured = distinct > MIN_ID_ROWS or 2 * _count(values, "[%°$€£¥]") > len(values)
    if measured and 2 * _count(values, NUMBER_WITH_UNIT) > len(values):
        return _looks_like(
            "numbers with units", column, "plain numbers, or --id, --ignore or --categories"
        )
    varied = 2 * distinct > len(values)
    if varied and pc.mean(pc.count_substring(values, " ")).as_py() + 1 >= SENTENCE_WORDS:
        return _looks_like("free text", column, "--ignore or --categories")
    if distinct > limits.MAX_CATEGORIES:
        return _looks_like("an id or free text", column, "--id or --ignore")
    if _differ(values) or (varied and distinct > MANY_VALUES):
        return _looks_like("an id or free text", column, "--id, --ignore or --categories")
    return "category"


def _count(values: pa.Array, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(values, pattern), min_count=0).as_py()


def _differ(values: pa.Array) -> bool:
    return len(values) >= MIN_ID_ROWS and pc.count_distinct(values).as_py() == len(values)


def _looks_like(what: str, column: pa.Array, options: str) -> Doubt:
    example = column.filter(spelling.plain(column).is_valid())[0]
    return Doubt(f"looks like {what} ({shown(example)})", f"use {options}")
