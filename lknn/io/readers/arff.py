"""This module reads Weka's ARFF files, which declare attributes and then list dense or sparse rows.

SciPy's reader is not used: it loads a whole file, and refuses text attributes and sparse rows.
"""

import re
from collections.abc import Collection, Iterator, Sequence

import pyarrow as pa

from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.io.readers.tables import Chunk, Table
from lknn.io.readers.text import find_encoding, open_lines

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\S.*)", re.IGNORECASE)
_VALUE = re.compile(rf"((?:\d+\s+)?(?:{_QUOTED})|[^,]*?)\s*,\s*")
_COMMENT = re.compile(rf"({_QUOTED})|\s%.*")
# The cells in a chunk are limited, because sparse rows can stand for far more than they hold.
_MOST_CELLS = 1 << 20
Row = list[str | None]


class ArffTable(Table):
    """This is an ARFF file. Its values are read as text, and nominal attributes are categories."""

    encoding: str

    def __init__(self, location: str, options: ReadOptions) -> None:
        super().__init__(location, options)
        self.encoding = find_encoding(location, options.encoding)
        self.decimal.mark, self.missing_words = ".", ()  # only a bare ? is missing
        self.names = []
        self._unlisted: Row = []  # what each attribute is in a sparse row that leaves it out
        with open_lines(location, self.encoding) as lines:
            while not (text := lines.read().decode()).strip().lower().startswith("@data"):
                if not text:
                    raise InputError(f"{location} has no @data line, as an ARFF file must.")
                if attribute := _ATTRIBUTE.fullmatch(text.strip()):
                    self._declare(*attribute.groups())
            self._first_data_line = lines.line

    def _declare(self, name: str, kind: str) -> None:
        """Add an attribute as a column.

        Where a sparse row leaves it out, its value is 0 or the first of its nominal values.
        """
        if nominal := kind.startswith("{"):
            self.categories.add(len(self.names))
        self._unlisted.append(_value(_split(kind[1 : kind.rfind("}")])[0]) if nominal else "0")
        self.names.append(_value(name) or name)

    def _chunks(self, row: int, positions: list[int], numbers: Collection[int]) -> Iterator[Chunk]:
        step = max(_MOST_CELLS // max(len(self._unlisted), 1), 1)
        with open_lines(self.location, self.encoding, self.section, self._first_data_line) as lines:
            for block in lines.numbered_blocks():
                data = [(line, text.strip()) for line, text in block if text.lstrip()[0] != "%"]
                for at in range(0, len(data), step):
                    yield self._chunk(data[at : at + step], positions)

    def _chunk(self, lines: list[tuple[int, str]], positions: Sequence[int]) -> Chunk:
        rows = [self._row(line, text) for line, text in lines]
        columns = {at: pa.array([row[at] for row in rows], pa.string()) for at in positions}
        return Chunk(len(rows), columns, lambda row: f"line {lines[row][0]}")

    def _row(self, line: int, text: str) -> Row:
        """Split a dense or sparse data line into one value for each attribute."""
        width = len(self._unlisted)
        if "%" in text:
            text = _COMMENT.sub(lambda match: match[1] or "", text).strip()
        if text[0] != "{":
            if len(cells := _split(text)) == width:
                return list(map(_value, cells))
        elif text[-1] == "}":
            pairs = [cell.split(maxsplit=1) for cell in _split(text[1:-1]) if cell]
            if all(len(p) == 2 and p[0].isdecimal() and int(p[0]) < width for p in pairs):
                row = self._unlisted.copy()
                for position, value in pairs:
                    row[int(position)] = _value(value)
                return row
        raise InputError(
            f"{self.location}, line {line}: this row does not fit the {width} attributes that the "
            "file declares. Correct or remove it."
        )


def _split(text: str) -> list[str]:
    if "'" in text or '"' in text:
        return _VALUE.findall(text.strip() + ",")
    return [cell.strip() for cell in text.split(",")]


def _value(cell: str) -> str | None:
    """Unquote a cell, or return None if it is missing."""
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "'\"":
        return re.sub(r"\\(.)", r"\1", cell[1:-1])
    return None if cell in ("?", "") else cell
