"""This module finds what an xlsx file says of its sheets, without loading any of them.

The library that loads a sheet makes room for the whole rectangle round its cells. One stray cell
far from the table can therefore take gigabytes, and the library cannot be asked about it first.
"""

import posixpath
import re
import zipfile
from dataclasses import dataclass
from typing import IO
from xml.etree import ElementTree

_FILLED_CELL = re.compile(rb'<(?:\w+:)?c\s[^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)>\s*<(?!/)')
_READ_BYTES = 4 << 20
_SMALL_CELLS = 1 << 20  # a rectangle this small is loaded however empty it is
_EMPTINESS = 20  # a larger one must have a value in one cell of so many


@dataclass(frozen=True)
class Extent:
    """An extent counts a sheet's cells that hold values, and says how far they reach."""

    cells: int
    filled_rows: int
    last_row: int
    last_column: str

    @property
    def is_vast(self) -> bool:
        """Return whether the rectangle round the cells is too large and too empty to load."""
        columns = 0
        for letter in self.last_column:
            columns = 26 * columns + ord(letter) - ord("A") + 1
        return self.last_row * columns > max(_SMALL_CELLS, _EMPTINESS * self.cells)


def sheet_parts(archive: zipfile.ZipFile) -> dict[str, tuple[str, bool]]:
    """Map each worksheet's name to its path in the archive and whether it is visible."""
    book = next(iter(_targets(archive, "", "", "officeDocument").values()))
    parts = _targets(archive, *posixpath.split(book), "worksheet")
    sheets = {}
    for sheet in ElementTree.fromstring(archive.read(book)).iterfind(".//{*}sheet"):
        part = next((parts.get(value) for key, value in sheet.items() if key.endswith("}id")), None)
        if part:
            sheets[sheet.attrib["name"]] = part, sheet.get("state", "visible") == "visible"
    return sheets


def measure(sheet: IO[bytes]) -> Extent:
    """Measure a sheet's XML by its cells' addresses, since the size it declares is often wrong."""
    cells, filled_rows, last_row, columns, rest = 0, 0, 0, {b""}, b""
    while block := sheet.read(_READ_BYTES):
        whole_rows, _, rest = (rest + block).rpartition(b"row>")
        if found := _FILLED_CELL.findall(whole_rows):
            letters, numbers = map(set, zip(*found, strict=True))
            cells, filled_rows = cells + len(found), filled_rows + len(numbers)
            last_row = max(last_row, *map(int, numbers))
            columns |= letters
    last_column = max(columns, key=lambda letters: (len(letters), letters))
    return Extent(cells, filled_rows, last_row, last_column.decode())


def _targets(archive: zipfile.ZipFile, folder: str, name: str, kind: str) -> dict[str, str]:
    """Map the ids by which the part `folder/name` refers to parts of one kind to their paths."""
    links = ElementTree.fromstring(archive.read(posixpath.join(folder, "_rels", f"{name}.rels")))
    wanted = [link.attrib for link in links if link.attrib["Type"].endswith(f"/{kind}")]
    return {
        link["Id"]: posixpath.normpath(posixpath.join(folder, link["Target"])).lstrip("/")
        for link in wanted
    }
