"""This module reads JSON Lines, with one object or one list of numbers on each line.

Arrow's reader is not used: it turns text that looks like a date into a timestamp, and refuses a
column that mixes numbers with "NA".
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa

from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.io.errors import no_rows, shown
from lknn.io.readers.names import fold
from lknn.io.readers.tables import Chunk, Table
from lknn.io.readers.text import Lines, find_encoding, open_lines

BARE_LIST_NAME = "vector"
Objects = dict[int, dict[str, Any]]  # keyed by line number


class JsonLinesTable(Table):
    """This is a JSON Lines file, whose columns are its objects' keys.

    `names` begins with the keys of the first block of lines, and grows if later lines have others.
    """

    encoding: str
    typed = ragged = True

    def __init__(self, location: str, options: ReadOptions) -> None:
        super().__init__(location, options)
        self.encoding = find_encoding(location, options.encoding)
        with open_lines(location, self.encoding) as lines:
            first = next(self._parsed_blocks(lines), None)
            self.is_long = bool(lines.read())  # if so, more keys may be yet to come
        if first is None:
            raise no_rows(location)
        self.names = _keys(first)

    def read_wanted(self, wanted: Callable[[int], bool], start: int) -> Iterator[tuple[int, Chunk]]:
        row = 0
        for objects in self._blocks():
            self._add_new_keys(objects)
            positions = list(filter(wanted, range(len(self.names))))
            yield row, self._completed(self._chunk(objects, self._own(positions)), row, positions)
            row += len(objects)

    def _add_new_keys(self, objects: Objects) -> None:
        """Append to `names` the keys that first appear in these objects.

        A key that differs from a known one only in case or spacing is new only if some line has
        both.
        """
        known, exact = {fold(name): name for name in self.names}, set(self.names)
        for key in (key for key in _keys(objects) if key not in exact):
            twin = known.setdefault(fold(key), key)
            if twin == key or any(key in row and twin in row for row in objects.values()):
                self.names.append(key)

    def _chunks(self, row: int, positions: list[int], numbers: Collection[int]) -> Iterator[Chunk]:
        return (self._chunk(objects, positions) for objects in self._blocks())

    def _chunk(self, objects: Objects, positions: Sequence[int]) -> Chunk:
        spellings = defaultdict(list)
        for key in _keys(objects):
            spellings[fold(key)].append(key)
        self.unseen = {name for name in self.unseen if fold(name) not in spellings}
        lines, names = list(objects), {at: self.names[at] for at in positions}
        columns = {at: self._column(objects, n, spellings[fold(n)]) for at, n in names.items()}
        return Chunk(len(lines), columns, lambda row: f"line {lines[row]}")

    def _column(self, objects: Objects, name: str, spellings: list[str]) -> pa.Array:
        """Collect one key's values as an Arrow array, which is text if their types are mixed.

        `spellings` are the keys that differ from `name` at most in letter case and spacing.
        """
        values = [row.get(name) for row in objects.values()]
        for other in (key for key in spellings if key != name and key not in self.names):
            pairs = zip(objects.values(), values, strict=True)
            values = [row.get(other) if v is None and name not in row else v for row, v in pairs]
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
            yield from self._parsed_blocks(lines)

    def _parsed_blocks(self, lines: Lines) -> Iterator[Objects]:
        for block in filter(None, lines.numbered_blocks()):
            yield {line: self._parse(text, line) for line, text in block}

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
    """Build a JSON object, refusing a repeated key where `json` would silently keep the last."""
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError("a key appears twice")
    return row


_decoder = json.JSONDecoder(object_pairs_hook=_object)


def _keys(objects: Objects) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(objects.values())))


def _as_text(value: Any) -> str | None:
    if value is None or value != value:  # Python writes a missing value as NaN
        return None
    return value if isinstance(value, str) else json.dumps(value)
