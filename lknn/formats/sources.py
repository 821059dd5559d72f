"""Any user's file as a stream of batches in the training schema."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, TypeVar

import pyarrow as pa

from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.formats import cells
from lknn.formats.arrays import Arrays, open_arrays
from lknn.formats.binding import bind
from lknn.formats.opening import open_table
from lknn.formats.pieces import Piece, regroup
from lknn.formats.problems import BadCellError, reading, shown, wrong_width
from lknn.formats.records import Batch, Schema, ValueType
from lknn.formats.suffixes import TABLE_FORMATS, format_of
from lknn.formats.tables import Chunk
from lknn.formats.text import Section, line_sections

Converted = TypeVar("Converted")
MAX_ALIGNED_BYTES = 256 << 20  # larger chunks are decompressed again rather than held


class Source(ABC):
    """One file, checked against the schema. It holds nothing open between calls."""

    location: str
    rows: int | None  # None unless known without reading the file
    splittable: bool  # whether a range of rows can be read without those before it
    id_type: ValueType

    def batches(self, rows: int, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        """Data rows `start` to `stop`. Every batch but the last has exactly `rows` rows."""
        with reading(self.location):
            yield from regroup(self._pieces(rows, start, stop), rows)

    def sections(self, size: int) -> list[Section]:
        """For a text file that can be read from its middle: runs of lines of about `size` bytes.

        One that begins inside a quoted value follows one that ends there, which is an error.
        """
        return []

    @property
    def decimal_mark(self) -> str | None:
        """As far as the rows read so far have shown it."""
        return None

    @abstractmethod
    def split(self, rows: int) -> list[tuple[int, int]]:
        """Ranges of about that many rows that cover a splittable file."""

    @abstractmethod
    def _pieces(self, rows: int, start: int, stop: int | None) -> Iterator[Piece]: ...


def open_source(
    location: str,
    schema: Schema,
    options: ReadOptions,
    *,
    training: bool,
    section: Section | None = None,
) -> Source:
    """Training files must hold the label, target and id columns; query files may."""
    with reading(location):
        if format_of(location) in TABLE_FORMATS:
            return TableSource(location, schema, options, training, section)
        return ArraySource(location, schema, training)


def _as_targets(column: pa.Array, mark: str | None) -> pa.Array:
    return cells.as_numbers(column, mark).cast(pa.float64(), safe=False)


class TableSource(Source):
    def __init__(
        self,
        location: str,
        schema: Schema,
        options: ReadOptions,
        training: bool,
        section: Section | None,
    ) -> None:
        known = [name for name in (*schema.layout, schema.label, schema.target, schema.id) if name]
        self._table = open_table(location, options, known, [c.name for c in schema.columns])
        if options.decimal is None and self._table.delimiter == schema.delimiter:
            self._table.decimal.mark = schema.decimal
        self._binding = bind(self._table, schema, training)
        self._schema = schema
        self._training = training
        self.location = location
        self.rows = self._table.rows
        self.splittable = self._table.groups is not None
        ids = self._binding.id
        self.id_type = schema.id_type if ids is None else self._table.value_type(ids)
        self._table.section = section

    def sections(self, size: int) -> list[Section]:
        encoding = self._table.encoding
        return line_sections(self.location, encoding, size) if encoding else []

    @property
    def decimal_mark(self) -> str | None:
        return self._table.decimal.mark

    def split(self, rows: int) -> list[tuple[int, int]]:
        edges, end = [0], 0
        for size in self._table.groups or ():
            if size and end > edges[-1] and end - edges[-1] + size / 2 > rows:
                edges.append(end)
            end += size
        return list(pairwise([*edges, end]))

    def _pieces(self, rows: int, start: int, stop: int | None) -> Iterator[Piece]:
        binding = self._binding
        row, chunks = self._table.chunks_from(start, binding.positions, binding.parsed)
        for chunk in chunks:
            if chunk.rows and row + chunk.rows > start:
                yield self._piece(chunk)[max(start - row, 0) : None if stop is None else stop - row]
            row += chunk.rows
            if stop is not None and row >= stop:
                return

    def _piece(self, chunk: Chunk) -> Piece:
        table, binding, schema = self._table, self._binding, self._schema

        def convert(at: int, conversion: Callable[..., Converted], *settings: Any) -> Converted:
            try:
                return conversion(chunk.columns[at], *settings)
            except BadCellError as error:
                where = f"{chunk.place(error.row)}, column {shown(table.names[at])}"
                raise InputError(f"{self.location}, {where}: {error}") from None

        spelled = [
            at for at in sorted(binding.parsed) if isinstance(chunk.columns[at], pa.StringArray)
        ]
        table.decimal.settle({table.names[at]: chunk.columns[at] for at in spelled})
        mark, trim = table.decimal.mark, not table.typed
        if binding.vectors is not None:
            numbers = convert(binding.vectors, cells.as_vectors, schema.width)
        else:
            features = [
                convert(at, cells.as_flags)
                if at in binding.flags
                else convert(at, cells.as_numbers, mark)
                for at in binding.numbers
            ]
            numbers = cells.as_matrix(features, chunk.rows)
        columns: dict[str | int, pa.Array] = {
            order: convert(at, cells.as_categories) for order, at in enumerate(binding.categories)
        }
        if binding.label is not None:
            columns["labels"] = convert(
                binding.label, cells.as_labels, schema.label_type, trim, self._training
            )
        if binding.target is not None:
            columns["targets"] = convert(binding.target, _as_targets, mark)
        if binding.id is not None:
            columns["ids"] = convert(binding.id, cells.as_text, trim)
        return Piece(numbers, columns)


class ArraySource(Source):
    rows: int

    def __init__(self, location: str, schema: Schema, training: bool) -> None:
        if schema.categories:
            raise InputError(
                f"{location} holds an array, but the training files have category columns, such "
                f"as {shown(schema.categories[0].name)}. Give a table with the same columns."
            )
        self.location = location
        self.splittable = format_of(location) != "npz"
        self._label_type = schema.label_type
        self._training = training
        with open_arrays(location) as arrays:
            self._vectors = arrays.features(schema.vectors, training)
            self.rows, width = arrays.shape(self._vectors)
            if width != schema.width:
                raise wrong_width(location, width, schema.width)
            self._label = arrays.role(schema.label, "--label", training, self.rows)
            self._target = arrays.role(schema.target, "--target", training, self.rows)
            self._id = arrays.role(schema.id, "--id", training, self.rows)
            self.id_type = arrays.value_type(self._id) if self._id else schema.id_type
            chunk_rows = arrays.chunk_rows(self._vectors)
            chunk_bytes = chunk_rows * width * arrays.members[self._vectors].dtype.itemsize
        self._aligned_rows = chunk_rows if chunk_bytes <= MAX_ALIGNED_BYTES else 1

    def _aligned(self, rows: int) -> int:
        return max(1, round(rows / self._aligned_rows)) * self._aligned_rows

    def split(self, rows: int) -> list[tuple[int, int]]:
        return list(pairwise([*range(0, self.rows, self._aligned(rows)), self.rows]))

    def _pieces(self, rows: int, start: int, stop: int | None) -> Iterator[Piece]:
        stop = self.rows if stop is None else min(stop, self.rows)
        step = self._aligned(rows)
        with open_arrays(self.location) as arrays:
            for first in range(start, stop, step):
                yield self._piece(arrays, first, min(first + step, stop))

    def _piece(self, arrays: Arrays, start: int, stop: int) -> Piece:
        def convert(name: str, conversion: Callable[..., pa.Array], *settings: Any) -> pa.Array:
            try:
                return conversion(arrays.column(name, start, stop), *settings)
            except BadCellError as error:
                where = f"row {start + error.row}, array {shown(name)}"
                raise InputError(f"{self.location}, {where}: {error}") from None

        columns: dict[str | int, pa.Array] = {}
        if self._label:
            columns["labels"] = convert(
                self._label, cells.as_labels, self._label_type, False, self._training
            )
        if self._target:
            columns["targets"] = convert(self._target, _as_targets, ".")
        if self._id:
            columns["ids"] = convert(self._id, cells.as_text, False)
        return Piece(arrays.vectors(self._vectors, start, stop), columns)
