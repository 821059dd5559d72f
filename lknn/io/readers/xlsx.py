"""This module reads Excel workbooks. A sheet holds at most a million rows, and is read whole."""

import io
import zipfile
from collections.abc import Collection, Iterator
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lknn import paths
from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.io.errors import import_extra, no_rows, shown
from lknn.io.readers.header import HEADER_ROWS, Record, find_header, refuse_totals
from lknn.io.readers.names import fold
from lknn.io.readers.parsing import is_number, null_where
from lknn.io.readers.tables import Chunk, Table
from lknn.io.readers.workbook import measure, sheet_parts

_PEEKED_ROWS = 5 * HEADER_ROWS


def _load(workbook: Any, name: str, cell_type: str, rows: int | None = None) -> list[pa.Array]:
    """Load a sheet's columns, or their first `rows` rows, with every cell as `cell_type`."""
    sheet = workbook.load_sheet(name, header_row=None, skip_rows=0, n_rows=rows, dtypes=cell_type)
    return list(sheet.to_arrow().columns)


class _Sheet:
    """This holds a sheet, or its first rows, as text. `filled` lists the non-blank rows."""

    def __init__(self, workbook: Any, name: str, rows: int | None = None) -> None:
        self.name = name
        columns = _load(workbook, name, "string", rows)
        self.text = [pc.utf8_trim_whitespace(column.fill_null("")) for column in columns]
        filled = [pc.not_equal(column, "") for column in self.text]
        self.filled = pc.indices_nonzero(reduce(pc.or_, filled) if filled else pa.array([False]))

    def top(self) -> list[Record]:
        """Return the first rows that are not blank."""
        columns = [column.take(self.filled[:HEADER_ROWS]).to_pylist() for column in self.text]
        return [list(record) for record in zip(*columns, strict=True)]

    def continues(self, other: "_Sheet") -> bool:
        """Return whether its first row has numbers in the same columns as `other.top()[-1]`."""
        numbers = list(map(is_number, self.top()[0]))
        return any(numbers) and numbers == list(map(is_number, other.top()[-1]))

    def mentions(self, names: Collection[str]) -> int:
        """Return the largest number of these names that any one of the first rows holds."""
        expected = {fold(name) for name in names if name}
        return max(len(expected.intersection(map(fold, record))) for record in self.top())


class XlsxTable(Table):
    """This is the one sheet of a workbook that holds a table."""

    def __init__(
        self, location: str, options: ReadOptions, known: Collection[str], features: Collection[str]
    ) -> None:
        fastexcel = import_extra("fastexcel", "xlsx", location)
        super().__init__(location, options)
        content = paths.filesystem(location).cat_file(location)
        names, workbook = _loadable_sheets(location, content), fastexcel.read_excel(content)
        if len(names) > 1:
            peeked = [_Sheet(workbook, name, _PEEKED_ROWS) for name in names]
            names = [_data_sheet(location, peeked, known, features).name]
        sheet = _Sheet(workbook, names[0])
        header = find_header(location, sheet.top(), options.header, known)
        self.names, self.has_header = header.names, header.has_header
        self.decimal.presume_point = False
        self._data_rows = sheet.filled[header.records :]
        self.rows = len(self._data_rows)
        if self.rows:
            span = self._data_rows[-1].as_py() - self._data_rows[0].as_py() + 1
            self.skipped_inner_row = span > self.rows
        self._text = sheet.text
        # The text of a number is rounded to nine places, so the sheet is loaded as floats too. That
        # also parses text cells such as 3.750, which a load as booleans tells apart by leaving them
        # null.
        floats, booleans = (_load(workbook, sheet.name, kind) for kind in ("float", "boolean"))
        self._numbers = [
            null_where(stored.is_null(), numbers)
            for numbers, stored in zip(floats, booleans, strict=True)
        ]
        last = sheet.filled[-1].as_py()
        refuse_totals(
            f"{location}, sheet row {last + 1}",
            [column[last].as_py() for column in sheet.text],
            lambda word: sum(pc.sum(pc.equal(column, word)).as_py() for column in sheet.text),
        )

    def _chunks(self, row: int, positions: list[int], numbers: Collection[int]) -> Iterator[Chunk]:
        columns = {at: self._column(at, at in numbers) for at in positions}
        rows = self._data_rows
        yield Chunk(len(rows), columns, lambda at: f"sheet row {rows[at].as_py() + 1}")

    def _column(self, position: int, holds_numbers: bool) -> pa.Array:
        """Return a column's data as floats if numbers are wanted and stored, or else as text."""
        text = self._text[position].take(self._data_rows)
        numbers = self._numbers[position].take(self._data_rows)
        if not holds_numbers:
            return _unrounded(text, numbers)
        if not pc.any(pc.and_(numbers.is_null(), pc.not_equal(text, ""))).as_py():
            return numbers
        # Some numbers are typed as text. The exponent keeps the others from looking grouped.
        exact = numbers.cast(pa.string())
        exact = pc.replace_substring_regex(exact, r"^(-?\d+\.\d+)$", r"\1e0")
        if self.decimal.mark == ",":
            exact = pc.replace_substring(exact, ".", ",")
        return pc.coalesce(exact, text)


def _unrounded(text: pa.Array, numbers: pa.Array) -> pa.Array:
    """Return the text with each fraction written to the fifteen digits that Excel itself keeps."""
    fractional = pc.not_equal(pc.floor(numbers), numbers).fill_null(False)
    fractional = pc.and_(fractional, pc.match_substring_regex(text, r"^-?[\d.]+$"))  # not a time
    spelled = [f"{number:.15g}" for number in numbers.filter(fractional).to_pylist()]
    return pc.replace_with_mask(text, fractional, pa.array(spelled, pa.string()))


def _loadable_sheets(location: str, content: bytes) -> list[str]:
    """Name the sheets that may hold the table: the visible ones, unless those are all empty.

    A sheet whose cells lie too far apart to load is refused, unless it holds only notes.
    """
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        parts = sheet_parts(archive)
        for shown_ones in (True, False):
            names = [name for name, (_, visible) in parts.items() if visible == shown_ones]
            extents = {name: measure(archive.open(parts[name][0])) for name in names}
            if any(extent.cells for extent in extents.values()):
                break
        else:
            return list(parts)  # a cell need not give its address
    loadable = [name for name, extent in extents.items() if extent.cells and not extent.is_vast]
    for name, extent in extents.items():
        # A sheet with one cell to a row holds notes, and can be passed over unseen.
        if extent.is_vast and (extent.cells > extent.filled_rows or not loadable):
            raise InputError(
                f"{location}: sheet {shown(name)} has only {extent.cells:,} values, but they reach "
                f"to row {extent.last_row:,} and column {extent.last_column}, which is too vast "
                "to load.\nClear the cells that lie far from the table, or save it as CSV."
            )
    return loadable


def _data_sheet(
    location: str, sheets: list[_Sheet], known: Collection[str], features: Collection[str]
) -> _Sheet:
    """Choose the one sheet that holds the table among covers and notes, and refuse several."""
    filled = [sheet for sheet in sheets if len(sheet.filled)]
    if not filled:
        raise no_rows(location)
    merits = [(len(sheet.filled) > 1, len(sheet.text) > 1) for sheet in filled]
    tables = [sheet for sheet, merit in zip(filled, merits, strict=True) if merit == max(merits)]
    most = max(sheet.mentions(known) for sheet in tables)
    # Queries may lack the label and the id, so any sheet with all the features can be the one.
    best = [
        sheet
        for sheet in tables
        if sheet.mentions(known) == most or 0 < len(features) == sheet.mentions(features)
    ]
    # A table that is too long for one sheet goes on in the next, often with no header.
    best += [sheet for sheet in tables if sheet not in best and sheet.continues(best[0])]
    if len(best) > 1:
        listed = ", ".join(shown(sheet.name) for sheet in best[:5])
        raise InputError(
            f"{location}: several sheets hold a table ({listed}). "
            "Save the one to use as a file of its own."
        )
    return best[0]
