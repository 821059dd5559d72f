"""This module reads CSV and TSV files.

Arrow parses each block of lines, unless it holds a wide table's plain numbers (see `wide`). A
block that Arrow refuses, or might misread, is split by the standard library instead, which is
slower but forgives more and knows each row's line.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.io.errors import no_rows
from lknn.io.readers import dialect, wide
from lknn.io.readers.header import HEADER_ROWS, Record, find_header, refuse_totals
from lknn.io.readers.parsing import MISSING_NUMBER
from lknn.io.readers.tables import Chunk, Table
from lknn.io.readers.text import BLOCK_CHARACTERS, find_encoding, open_lines

HEADER_CHARACTERS = 1 << 16
HEADER_LINES = 10  # read however long they are
NULL_SPELLINGS = sorted(
    {case(word) for word in MISSING_NUMBER for case in (str, str.upper, str.title)}
)


class DelimitedTable(Table):
    """This is a CSV or TSV file, whose encoding, delimiter and header are found from its top."""

    encoding: str
    delimiter: str

    def __init__(self, location: str, options: ReadOptions, known: Collection[str]) -> None:
        super().__init__(location, options)
        self.encoding = find_encoding(location, options.encoding)
        with open_lines(location, self.encoding) as lines:
            top = lines.read(HEADER_CHARACTERS)
            top += b"".join(lines.read() for _ in range(HEADER_LINES))
            self.delimiter = dialect.find_delimiter(top.decode(), options.delimiter)
            numbered = list(islice(self._records(top, 1, lines.read), HEADER_ROWS))
        if dialect.EXCEL_HINT.match(top.decode()):
            del numbered[0]
        records = [[cell.strip() for cell in record] for _, record in numbered]
        header = find_header(location, records, options.header, known)
        if header.records == len(records):
            raise no_rows(location)
        self.names, self.has_header = header.names, header.has_header
        self.decimal.presume_point = self.delimiter != ";"
        self._width, self._first_data_line = len(self.names), numbered[header.records][0]
        data = top.decode().split("\n", self._first_data_line - 1)[-1]
        self._quotes_text = options.na_values is None and dialect.quotes_all_text(
            top.decode(), data, self.delimiter
        )
        if self._quotes_text:
            self.missing_words = tuple(word for word in self.missing_words if word != "na")

    def _chunks(self, row: int, positions: list[int], numbers: Collection[int]) -> Iterator[Chunk]:
        with open_lines(self.location, self.encoding, self.section, self._first_data_line) as lines:

            def read(characters: int = 0) -> bytes:
                block = lines.read(characters)
                return dialect.mark_quoted_na(block, self.delimiter) if self._quotes_text else block

            chunk, filled = None, b""
            is_wide = self._width >= wide.FEWEST_COLUMNS and not (
                self.na_values or self.folder_keys
            )
            while True:
                line, block = lines.line, read(BLOCK_CHARACTERS)
                if not block:
                    break
                block_end = lines.line
                parsed = self._parse_as_matrix(block, line, positions, numbers) if is_wide else None
                is_wide = parsed is not None  # One block that does not suit stands for the rest.
                parsed = parsed or self._parse_with_arrow(block, line, positions, numbers)
                parsed = parsed or self._parse_by_record(block, line, positions, read)
                # A quoted value can take a row past its block, and so past what is searched here.
                if self._quotes_text and (b"NA" in block or lines.line > block_end):
                    columns = {at: dialect.null_bare_na(c) for at, c in parsed.columns.items()}
                    parsed = replace(parsed, columns=columns)
                if parsed.rows:
                    chunk, filled = parsed, block
                    yield chunk
        if chunk is not None:
            self._refuse_totals(chunk, filled)

    def _refuse_totals(self, last: Chunk, block: bytes) -> None:
        """Refuse the file if `block`, its last block of data, ends with a row of totals."""
        text = block.decode()
        line = text.rstrip(f"{self.delimiter} \n").rpartition("\n")[2]
        if "total" in line.lower():
            record = line.replace('"', "").split(self.delimiter)
            refuse_totals(f"{self.location}, {last.place(last.rows - 1)}", record, text.count)

    def _records(
        self, block: bytes, line: int, next_line: Callable[[], bytes] = bytes
    ) -> Iterator[tuple[int, Record]]:
        return dialect.read_records(self.location, block.decode(), line, self.delimiter, next_line)

    def _parse_as_matrix(
        self, block: bytes, line: int, positions: Sequence[int], numbers: Collection[int]
    ) -> Chunk | None:
        """Parse a block of plain numbers that begins at `line`, or return None if it is not one."""
        mark, has_points = self.decimal.mark, b"." in block
        if has_points and not (mark == "." or (mark is None and self.decimal.presume_point)):
            return None
        columns = wide.WideColumns.of(block, self.delimiter, self._width, positions, numbers)
        if columns is None:
            return None
        if mark is None and has_points and (columns.matrix(list(numbers)) % 1 > 0).any():
            self.decimal.mark = "."
        return Chunk(columns.rows, columns, partial(self._place, block, line))

    def _parse_with_arrow(
        self, block: bytes, line: int, positions: Sequence[int], numbers: Collection[int]
    ) -> Chunk | None:
        """Parse a block that begins at `line`, or return None if it must be parsed by record.

        That is so where Arrow fails, or would differ from the standard library: at spaces before a
        quote or around a space delimiter, at values that span lines, and at rows of bare
        separators.
        """
        has_quotes = b'"' in block
        if has_quotes and f'{self.delimiter} "'.encode() in block:
            return None
        if has_quotes and (b'\n "' in block or b'  "' in block or block.startswith(b' "')):
            return None
        if self.delimiter == " " and (b"  " in block or b" \n" in block or b"\n " in block):
            return None
        if self.decimal.mark is None and not self.decimal.presume_point and b"." in block:
            # The columns are read as text, so that their values can settle the decimal mark.
            numbers = ()
        try:
            columns = self._arrow_columns(block, numbers)
        except pa.ArrowInvalid:
            # An unusual number needs only the slower conversion, not the slower split.
            return self._parse_with_arrow(block, line, positions, ()) if numbers else None
        if (has_quotes and any(map(_spans_lines, columns))) or _may_have_blank_row(columns):
            return None
        # A point in a label or an id says nothing of the numbers.
        if self.decimal.mark is None and b"." in block and any(map(_has_fraction, columns)):
            self.decimal.mark = "."
        wanted = {at: columns[at] for at in positions}
        return Chunk(len(columns[0]), wanted, partial(self._place, block, line))

    def _place(self, block: bytes, line: int, row: int) -> str:
        return f"line {next(islice(self._records(block, line), row, None))[0]}"

    def _arrow_columns(self, block: bytes, numbers: Collection[int]) -> list[pa.Array]:
        """Parse every column of a block, those in `numbers` as float64 and the rest as text."""
        types = {
            str(at): pa.float64() if at in numbers else pa.string() for at in range(self._width)
        }
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(
                column_names=list(types), use_threads=False, block_size=len(block) + 1
            ),
            pyarrow.csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=types,
                null_values=NULL_SPELLINGS,
                decimal_point=self.decimal.mark or ".",
            ),
        )
        batches = table.combine_chunks().to_batches()
        return batches[0].columns if batches else [pa.array([], kind) for kind in types.values()]

    def _parse_by_record(
        self, block: bytes, line: int, positions: Sequence[int], next_line: Callable[[], bytes]
    ) -> Chunk:
        """Parse a block as text with the standard library, and refuse a row of the wrong width.

        `next_line` supplies more lines if the block ends inside quotes.
        """
        numbered = list(self._records(block, line, next_line))
        width, edge = self._width, re.escape(self.delimiter)
        if self.delimiter != " " and re.search(
            rf"(?m)^{edge}+\n{edge}*[^{edge}\n]", block.decode()
        ):
            self.skipped_inner_row = True
        for line, record in numbered:
            if len(record) != width:
                raise InputError(
                    f"{self.location}, line {line}: this row has {len(record)} cells, but the "
                    f"{'header' if self.has_header else 'first row'} has {width}.\n"
                    f"Correct or remove it, and quote values that hold {self.delimiter!r}. "
                    "If that is not the file's separator, set --delimiter."
                )
        columns = {at: pa.array([row[at] for _, row in numbered], pa.string()) for at in positions}
        return Chunk(len(numbered), columns, lambda row: f"line {numbered[row][0]}")


def _has_fraction(column: pa.Array) -> bool:
    return column.type == pa.float64() and bool(pc.any(pc.less(pc.floor(column), column)).as_py())


def _spans_lines(column: pa.Array) -> bool:
    return column.type == pa.string() and bool(pc.any(pc.match_substring(column, "\n")).as_py())


def _may_have_blank_row(columns: list[pa.Array]) -> bool:
    """Return whether any row has only empty or null cells.

    A row of bare separators is not a data row, but once parsed it looks like a row of NA.
    """
    blank = pa.scalar(True)
    for column in columns:
        if column.type == pa.string():
            blank = pc.and_(blank, pc.equal(pc.utf8_trim_whitespace(column), ""))
        else:
            blank = pc.and_(blank, column.is_null())
        if not pc.any(blank).as_py():
            return False
    return True
