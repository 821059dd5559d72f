"""This module splits delimited text into records, and finds its delimiter and how it quotes."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from lknn import limits
from lknn.errors import InputError
from lknn.io.errors import shown
from lknn.io.readers.header import HEADER_ROWS, Record, usual_width
from lknn.io.readers.parsing import is_number, null_where

# On a tie the earlier wins: a comma also appears in numbers and in sentences.
DELIMITERS = ("\t", ";", "|", ",")
DELIMITER_NAMES = {"\\t": "\t", "tab": "\t", "space": " "}
EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*\n', re.IGNORECASE)
_BARE_WORDS = {"na", "nan", "inf", "true", "false"}  # which R writes without quotes
# No file holds this marker, because a zero byte is refused as the lines are read.
_QUOTED_NA = "\0NA"


def _split(lines: Iterator[str], delimiter: str, strict: bool = False) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_BYTES))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def read_records(
    location: str, text: str, line: int, delimiter: str, next_line: Callable[[], bytes]
) -> Iterator[tuple[int, Record]]:
    """Yield the line number and cells of each record that begins in `text` and is not blank.

    `text` begins at `line`. `next_line` supplies more lines if it ends inside quotes.
    """
    spanned: list[str] = []

    def lines() -> Iterator[str]:
        for one in io.StringIO(text):
            spanned.append(one)
            yield one.strip(" \n") + "\n" if delimiter == " " else one
        while spanned and (one := next_line().decode()):
            spanned.append(one)
            yield one

    try:
        for record in _split(lines(), delimiter):
            if len(spanned) > 1 or (record and record[-1].endswith("\n")):
                # A stray quote would otherwise swallow the rows up to the next one.
                next(_split(iter(spanned), delimiter, strict=True))
            # A lone "" is how a table of one column spells a missing value.
            if any(map(str.strip, record)) or spanned[0] == '""\n':
                yield line, record
            line += len(spanned)
            spanned.clear()
    except csv.Error as error:
        raise InputError(
            f"{location}, line {line}: a quote opens here and is not properly closed. The file "
            'may be cut short. A quote inside a quoted value is written twice ("").'
        ) from error


def find_delimiter(sample: str, given: str | None) -> str:
    """Return the `given` delimiter, that of Excel's `sep=` line, or the best fit to `sample`."""
    if given is not None:
        delimiter = DELIMITER_NAMES.get(given.lower(), given)
        if len(delimiter.encode()) != 1 or delimiter in '"\r\n':
            raise InputError(f"--delimiter must be one ASCII character or 'tab': {shown(given)}.")
        return delimiter
    if hint := EXCEL_HINT.match(sample):
        return hint[1]
    fits = {delimiter: _fit(sample, delimiter) for delimiter in DELIMITERS if delimiter in sample}
    best = max(fits, key=fits.__getitem__, default=",")
    if fits and fits[best][0] >= 0.5:
        return best
    last_line = sample.strip().rpartition("\n")[2].split()
    is_vector = "]" in "".join(last_line)
    if len(last_line) > 1 and not is_vector and 2 * sum(map(is_number, last_line)) > len(last_line):
        return " "  # as numpy.savetxt writes
    return best if fits and fits[best][0] > 0 else ","


def quotes_all_text(top: str, data: str, delimiter: str) -> bool:
    """Return whether a file quotes its text and nothing else, as R does.

    A bare NA is then a missing value, and a quoted one is text. `top` is the start of the file, and
    `data` is the part of it below the header.
    """
    edge = re.escape(delimiter)
    if not re.search(rf'(^|{edge})"[^"{edge}\n]+"({edge}|$)', top, re.MULTILINE):
        return False  # it quotes only what it must
    outside = "".join(data.split('"')[::2])
    bare = {cell.strip().lower() for cell in outside.replace("\n", delimiter).split(delimiter)}
    words = {cell for cell in bare if cell[:1].isalpha()}
    return any(bare) and words <= _BARE_WORDS


def mark_quoted_na(block: bytes, delimiter: str) -> bytes:
    """Replace each quoted "NA" with a marker that survives a parser which drops the quotes."""
    edge = re.escape(delimiter).encode()
    quoted = rb'"NA"(?<![^%s\n]"NA")(?=[%s\n])' % (edge, edge)
    return re.sub(quoted, f'"{_QUOTED_NA}"'.encode(), block)


def null_bare_na(column: pa.Array) -> pa.Array:
    """Turn each bare NA into a null, and each marker from `mark_quoted_na` back into NA."""
    if column.type != pa.string():
        return column
    column = null_where(pc.equal(column, "NA"), column)
    return pc.if_else(pc.equal(column, _QUOTED_NA), "NA", column)


def _fit(sample: str, delimiter: str) -> tuple[float, int]:
    """Score a delimiter so that higher is better.

    The score is the share of rows that split into the usual number of cells, followed by the
    negated count of stray quotes.
    """
    records = islice(_split(io.StringIO(sample), delimiter), HEADER_ROWS)
    filled = [record for record in records if any(map(str.strip, record))]
    if not filled or (width := usual_width(filled)) == 1:
        return 0, 0
    stray_quotes = sum("".join(record).count('"') for record in filled)
    return sum(len(record) == width for record in filled) / len(filled), -stray_quotes
