"""This module tells the data from the titles and header above it and the totals below it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

from lknn.errors import InputError
from lknn.io.errors import no_rows, shown
from lknn.io.readers.names import fold
from lknn.io.readers.parsing import is_number, is_word

HEADER_ROWS = 200
TYPED_ROWS = 30  # enough to see which columns hold numbers
_EVEN_NAMES = 5  # fewer numbers may rise evenly by chance
TOTAL_WORDS = ("total", "totals", "grand total")
_UNIT_NAME = (
    r"(?:[pnuµμmcdhkMG]?(?:m|g|s|[lL]|Hz|Pa|W|Wh|V|A|J|N|K|B|mol|bar|cal|eV)|(?i:ppm|ppb|rpm|bpm|"
    r"psi|mph|mmhg|db|deg|rad|px|pcs|count|in|ft|lbs?|oz|sec|min|h|hrs?|(?:day|year|unit)s?|yrs?|"
    r"usd|eur|gbp)|°[CF]?|[%‰$€£¥℃])(?:\^?-?[23]|[²³])?"
)
_UNIT = re.compile(rf"[\[(][^\d].*[\])]|{_UNIT_NAME}(?:[/·* ]{_UNIT_NAME})*")
Record = list[str]


@dataclass(frozen=True)
class Header:
    """This gives a table's column names and where its data begins.

    A file with no header row gets the names column1, column2 and so on.
    """

    names: list[str]
    has_header: bool
    records: int  # how many precede the data: titles, the header and its units


def usual_width(records: Sequence[Record]) -> int:
    """Return the width that accounts for the most cells, preferring one that several rows have.

    Counting cells keeps many short notes from outvoting a small table.
    """
    counts = Counter(map(len, records))
    return max(counts, key=lambda width: (counts[width] > 1, counts[width] * width))


def find_header(
    location: str, records: Sequence[Record], header: bool | None, known: Collection[str]
) -> Header:
    """Find the titles, the header and any row of units at the top of a table.

    `records` are the first rows that are not blank, with their cells trimmed. `header` is the
    user's choice, or None to detect it. `known` are the names that the file is expected to have.
    """
    if not records:
        raise no_rows(location)
    known = dict.fromkeys(fold(name) for name in known if name)
    width = usual_width(records)
    used = max(_extent(record) for record in records if len(record) == width)
    titles = 0
    while titles < len(records) - 1 and _may_be_title(records[titles], width, used):
        titles += 1
    if titles and (header is False or not _is_header(records[titles:], known)):
        # With no header below them, all but one-cell lines may be short rows or a short header.
        lone = [len(record) == 1 and width > 2 for record in records[:titles]]
        titles = [*lone, False].index(False)
    first, body = records[titles], records[titles + 1 :]
    if header is None:
        header = _is_header(records[titles:], known)
    if header is None:
        raise InputError(
            f"{location}: its first row, {shown(', '.join(first))}, may be a header or data.\n"
            "Say which with --header or --no-header."
        )
    if not header:
        names = [f"column{position + 1}" for position in range(len(first))]
        if max(map(_extent, records[titles:])) == len(first) - 1 > 0:
            names[-1] = ""  # a separator at the end of every line
        return Header(names, False, titles)
    if _extent(first) <= width and all(_extent(record) <= len(first) for record in body):
        first = (first + [""] * width)[:width]  # a trailing separator on one side only
    if len(body) > 1 and width > 1 and _is_dashes(body[0]) and not any("-" in r for r in body[1:]):
        raise InputError(
            f"{location}: the row under the header holds only dashes, as a row of units or a rule "
            "does.\nRemove it; or, if it is a row of missing values, write those as NA."
        )
    units = len(body) > 1 and _is_units(body[0], body[1 : TYPED_ROWS + 1])
    return Header(_column_names(first, body), True, titles + 1 + units)


def refuse_totals(where: str, last: Record, occurrences: Callable[[str], int]) -> None:
    """Refuse a last row whose first word is Total, unless other rows have that word too.

    `occurrences` counts how often a word appears in the rows around it, the last one included.
    """
    word = next(filter(is_word, map(str.strip, last)), "")
    how = "begins with" if word == next(filter(None, map(str.strip, last)), "") else "has"
    if fold(word).rstrip(":") in TOTAL_WORDS and occurrences(word) == 1:
        raise InputError(
            f"{where}: the last row {how} {shown(word)}, as a row of totals does.\n"
            "Remove it, or move it up if it is data."
        )


def _is_dashes(record: Record) -> bool:
    return set("".join(record)) == {"-"}


def _is_units(record: Record, body: Sequence[Record]) -> bool:
    """Return whether the row under the header gives the columns' units, and so is not data."""
    if any(map(is_number, record)):
        return False
    filled = {at: cell for at, cell in enumerate(record) if is_word(cell)}
    numeric = {at for at in filled if _mostly_numbers([row[at] for row in body if at < len(row)])}
    units = {at for at, cell in filled.items() if _UNIT.fullmatch(cell)}
    # A word above text may be a label, so it must be a unit. Above numbers, most must be.
    return units >= filled.keys() - numeric and 2 * len(units & numeric) > len(numeric)


def _extent(record: Record) -> int:
    """Return the number of cells up to and including the last that is not empty."""
    return next((end for end in range(len(record), 0, -1) if record[end - 1]), 0)


def _may_be_title(record: Record, width: int, used: int) -> bool:
    """Return whether a record begins with a word and is not shaped like the table's rows.

    `width` is the usual number of cells, and `used` is the largest `_extent` of such rows.
    """
    filled = [cell for cell in record if cell]
    if not filled or not is_word(filled[0]):
        return False
    if len(record) != width:
        return _extent(record) != used
    return _extent(record) < used and len(filled) <= max(2, used // 2)


def _is_header(records: Sequence[Record], known: Collection[str]) -> bool | None:
    """Return whether the first record names the columns, or None if it might equally be data."""
    if by_looks := _looks_like_header(records, known):
        return True
    # Wavelengths or years name columns too, which only the expected names can show.
    expected = list(filter(is_number, known))
    found = [name for name in map(fold, records[0]) if name in known and is_number(name)]
    if 2 * len(found) > len(expected) and len(set(found)) == len(found):
        return True if found == expected and len(found) > 1 else None
    return by_looks


def _looks_like_header(records: Sequence[Record], known: Collection[str]) -> bool | None:
    """Judge the first record by its words and by how it differs from the rows below it.

    The result is as for `_is_header`.
    """
    first, body = records[0], records[1 : TYPED_ROWS + 1]
    # One match among many names may be chance: a label X under a column named x.
    matches = [cell for cell in first if fold(cell) in known]
    if any(map(is_word, matches)) and 2 * len(matches) > min(len(known), len(first)):
        return True
    columns = [[row[at] for row in body if at < len(row) and row[at]] for at in range(len(first))]
    numeric = [at for at, cells in enumerate(columns) if _mostly_numbers(cells)]
    if not numeric:
        repeated = all(cell in cells for cell, cells in zip(first, columns, strict=True))
        return not repeated and not any(map(is_number, first))
    above = [first[at] for at in numeric]
    numbers = [cell for cell in above if is_number(cell)]
    if any(map(is_word, above)):
        # Years and counters name columns, but 1.5 beside a word may be a row with a slip in it.
        mostly_words = 2 * len(numbers) <= len(above)
        return True if mostly_words or all(map(str.isdigit, numbers)) else None
    # pandas numbers the columns of an array from 0.
    counters = [cell for cell in first if is_number(cell)]
    if len(counters) < 2 or counters != [str(count) for count in range(len(counters))]:
        # Years or wavelengths rise in even steps, as a row of measurements would not.
        alone = len(body) > 2 and _rises_evenly(first) and not any(map(_rises_evenly, body))
        return None if alone else False
    fractions = any("." in cell or "," in cell for at in numeric for cell in columns[at])
    expected = all(counter in known for counter in counters)
    return True if expected or not first[0] or (fractions and len(counters) > 2) else None


def _rises_evenly(record: Record) -> bool:
    try:
        steps = {round(b - a, 6) for a, b in pairwise(map(float, filter(None, record)))}
    except ValueError:
        return False
    return len(record) >= _EVEN_NAMES and len(steps) == 1 and steps.pop() > 0


def _mostly_numbers(cells: list[str]) -> bool:
    return sum(map(is_number, cells)) > sum(map(is_word, cells))


def _column_names(header: Record, body: Sequence[Record]) -> list[str]:
    """Return the header's names, with names made up for its empty cells.

    A leading column with no name is an index, and is named as pandas would name it. A later one
    gets a name only if it holds data.
    """
    names = list(header)
    first_named = next((at for at, name in enumerate(names) if name), 0)
    for at in range(first_named):
        names[at] = f"Unnamed: {at}" + (".1" if f"Unnamed: {at}" in header else "")
    for at in range(first_named, len(names)):
        if not names[at] and any(at < len(row) and row[at] for row in body):
            names[at] = f"column{at + 1}"
    return names
