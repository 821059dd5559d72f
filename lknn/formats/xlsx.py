"""Excel workbooks. A sheet holds at most a million rows, and is read whole."""

from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lknn import paths
from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.formats.heading import HEADING_ROWS, Record, find_heading, refuse_totals
from lknn.formats.names import fold
from lknn.formats.problems import import_extra, no_rows, shown
from lknn.formats.spelling import DecimalMark, null_where
from lknn.formats.tables import Chunk, Table


def _load(workbook: Any, name: str, cell_type: str) -> Any:
    return workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes=cell_type)


class _Sheet:
    """A sheet's cells as text, and which of its rows are not blank."""

    def __init__(self, workbook: Any, name: str) -> None:
        self.name = name
        sheet = _load(workbook, name, "string")
        self.visible = sheet.visible == "visible"
        self.text = [pc.utf8_trim_whitespace(c.fill_null("")) for c in sheet.to_arrow().columns]
        filled = [pc.not_equal(column, "") for column in self.text]
        self.filled = pc.indices_nonzero(reduce(pc.or_, filled) if filled else pa.array([False]))

    def top(self) -> list[Record]:
        columns = [column.take(self.filled[:HEADING_ROWS]).to_pylist() for column in self.text]
        return [list(record) for record in zip(*columns, strict=True)]

    def mentions(self, names: Collection[str]) -> int:
        """In any one row."""
        expected = {fold(name) for name in names if name}
        return max(len(expected.intersection(map(fold, record))) for record in self.top())


class XlsxTable(Table):
    def __init__(
        self, location: str, options: ReadOptions, known: Collection[str], features: Collection[str]
    ) -> None:
        fastexcel = import_extra("fastexcel", "xlsx", location)
        workbook = fastexcel.read_excel(paths.filesystem(location).cat_file(location))
        sheets = [_Sheet(workbook, name) for name in workbook.sheet_names]
        sheet = _data_sheet(location, sheets, known, features)
        heading = find_heading(location, sheet.top(), options.header, known)
        self.location = location
        self.names, self.has_header = heading.names, heading.has_header
        self.decimal = DecimalMark(location, options.decimal, presume_point=False)
        self._data_rows = sheet.filled[heading.records :]
        self.rows = len(self._data_rows)
        self._text = sheet.text
        # The text of a number is rounded to nine places, so numbers are loaded as such too.
        # That load also parses text such as 3.750; loaded as booleans, text cells are null.
        floats, booleans = (_load(workbook, sheet.name, k).to_arrow() for k in ("float", "boolean"))
        self._numbers = [
            null_where(stored.is_null(), numbers)
            for numbers, stored in zip(floats.columns, booleans.columns, strict=True)
        ]
        last = sheet.filled[-1].as_py()
        refuse_totals(
            f"{location}, sheet row {last + 1}",
            [column[last].as_py() for column in sheet.text],
            lambda word: sum(pc.sum(pc.equal(column, word)).as_py() for column in sheet.text),
        )

    def chunks(self, positions: Sequence[int], numbers: Collection[int]) -> Iterator[Chunk]:
        columns = {at: self._column(at, at in numbers) for at in positions}
        rows = self._data_rows
        yield Chunk(len(rows), columns, lambda row: f"sheet row {rows[row].as_py() + 1}")

    def _column(self, position: int, holds_numbers: bool) -> pa.Array:
        text = self._text[position].take(self._data_rows)
        if not holds_numbers:
            return text
        numbers = self._numbers[position].take(self._data_rows)
        if not pc.any(pc.and_(numbers.is_null(), pc.not_equal(text, ""))).as_py():
            return numbers
        # Some numbers are typed as text. The exponent keeps the others from looking grouped.
        exact = numbers.cast(pa.string())
        exact = pc.replace_substring_regex(exact, r"^(-?\d+\.\d+)$", r"\1e0")
        if self.decimal.mark == ",":
            exact = pc.replace_substring(exact, ".", ",")
        return pc.coalesce(exact, text)


def _data_sheet(
    location: str, sheets: list[_Sheet], known: Collection[str], features: Collection[str]
) -> _Sheet:
    """The one sheet that holds the table, among covers, notes and hidden sheets."""
    filled = [sheet for sheet in sheets if len(sheet.filled)]
    if not filled:
        raise no_rows(location)
    merits = [(sheet.visible, len(sheet.filled) > 1, len(sheet.text) > 1) for sheet in filled]
    tables = [sheet for sheet, merit in zip(filled, merits, strict=True) if merit == max(merits)]
    most = max(sheet.mentions(known) for sheet in tables)
    # Queries may lack the label and the id, so any sheet with all the features can be the one.
    best = [
        sheet
        for sheet in tables
        if sheet.mentions(known) == most or 0 < len(features) == sheet.mentions(features)
    ]
    if len(best) > 1:
        listed = ", ".join(shown(sheet.name) for sheet in best[:5])
        raise InputError(
            f"{location}: several sheets hold a table ({listed}). "
            "Save the one to use as a file of its own."
        )
    return best[0]
