"""JSON Lines: one object, or one list of numbers, on each line.

Arrow's reader is not used: it turns text that looks like a date into a timestamp, and refuses a
column that mixes numbers with "NA".
"""

import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa

from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.formats.names import fold
from lknn.formats.problems import no_rows, shown
from lknn.formats.spelling import DecimalMark
from lknn.formats.tables import Chunk, Table
from lknn.formats.text import BLOCK_CHARACTERS, find_encoding, open_lines

BARE_LIST_NAME = "vector"
Objects = dict[int, dict[str, Any]]  # by line


class JsonLinesTable(Table):
    encoding: str

    def __init__(self, location: str, options: ReadOptions) -> None:
        self.location = location
        self.decimal = DecimalMark(location, options.decimal)
        self.encoding = find_encoding(location, options.encoding)
        first = next(self._blocks(), None)
        if first is None:
            raise no_rows(location)
        keys = dict.fromkeys(key for row in first.values() for key in row)
        self.names = list(keys)

    def chunks(self, positions: Sequence[int], numbers: Collection[int]) -> Iterator[Chunk]:
        for objects in self._blocks():
            yield self._chunk(objects, positions)

    def _chunk(self, objects: Objects, positions: Sequence[int]) -> Chunk:
        columns = {at: self._column(objects, self.names[at]) for at in positions}
        lines = list(objects)
        return Chunk(len(lines), columns, lambda row: f"line {lines[row]}")

    def _column(self, objects: Objects, name: str) -> pa.Array:
        values = [row[name] if name in row else _loosely(row, name) for row in objects.values()]
        kinds = set(map(type, values)) - {type(None)}
        if len(kinds) <= 1 or kinds == {int, float}:
            try:
                return pa.array(values)
            except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
                pass  # mixed lists and integers past 64 bits go on as text
        if list not in kinds:
            return pa.array(map(_as_text, values), pa.string())
        for line, value in zip(objects, values, strict=True):
            if not isinstance(value, list | None):
                raise InputError(
                    f"{self.location}, line {line}: {shown(name)} is {shown(value)} here, "
                    "but a list on other lines. Correct the line."
                )
        return pa.array([value and [_as_text(item) for item in value] for value in values])

    def _blocks(self) -> Iterator[Objects]:
        with open_lines(self.location, self.encoding, self.section) as lines:
            while True:
                first, block = lines.line, lines.read(BLOCK_CHARACTERS)
                if not block:
                    return
                numbered = enumerate(block.decode().split("\n"), first)
                objects = {line: self._parse(text, line) for line, text in numbered if text.strip()}
                if objects:
                    yield objects

    def _parse(self, text: str, line: int) -> dict[str, Any]:
        try:
            value = _decoder.decode(text)
        except ValueError as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise self._refusal(line, str(cause)) from error
        if isinstance(value, dict):
            return value
        if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
            return {BARE_LIST_NAME: value}
        raise self._refusal(line, "not an object")

    def _refusal(self, line: int, cause: str) -> InputError:
        return InputError(
            f"{self.location}, line {line}: {cause}. "
            "JSON Lines has one whole JSON object on each line: correct it or save the file again."
        )


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError("a key appears twice")
    return row


_decoder = json.JSONDecoder(object_pairs_hook=_object)


def _loosely(row: dict[str, Any], name: str) -> Any:
    return next((value for key, value in row.items() if fold(key) == fold(name)), None)


def _as_text(value: Any) -> str | None:
    if value is None or value != value:  # Python writes a missing value as NaN
        return None
    return value if isinstance(value, str) else json.dumps(value)
