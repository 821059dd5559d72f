"""A source presents any user's file as a stream of batches in the training schema."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeVar

import pyarrow as pa

from lknn import paths
from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.io.errors import BadCellError, reading, shown, wrong_width
from lknn.io.readers import cells
from lknn.io.readers.arrays import Arrays, open_arrays
from lknn.io.readers.binding import bind, carried_purpose
from lknn.io.readers.carried import as_carried
from lknn.io.readers.kept import ALL, KEPT, as_kept
from lknn.io.readers.names import Names
from lknn.io.readers.npy import NpyArray
from lknn.io.readers.opening import is_table, open_table
from lknn.io.readers.pieces import Piece, regroup
from lknn.io.readers.sparse_vectors import fold_into_last
from lknn.io.readers.tables import Chunk
from lknn.io.readers.text import Section
from lknn.io.readers.vectors import as_vectors, prepared
from lknn.io.readers.wide import WideColumns
from lknn.io.records import Batch, Schema, ValueType, carried_array, count_stored
from lknn.io.suffixes import format_of, split_name

Converted = TypeVar("Converted")
MAX_ALIGNED_BYTES = 256 << 20  # larger chunks are decompressed again rather than held


class Source(ABC):
    """A source is one file, checked against the schema. It holds nothing open between calls."""

    location: str
    rows: int | None  # None unless known without reading the file
    splittable: bool  # whether a range of rows can be read without those before it
    id_types: set[ValueType]  # the types of the ids in the rows read so far
    # Among dense rows, a LIBSVM query's higher indices are folded into one column by this norm.
    norm = 2.0
    has_folded = False
    _schema: Schema

    def batches(self, rows: int, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        """Yield data rows `start` to `stop`, in batches of `rows` rows as `regroup` makes them."""
        with reading(self.location):
            yield from regroup(self._pieces(rows, start, stop), rows, self._schema.is_sparse)

    def sections(self, size: int) -> list[Section]:
        """Cut a file that is not `splittable` into parts of about `size` bytes, if it allows that.

        Each part can be read by itself through the `section` of `open_source`.
        """
        return []

    def offset_of(self, row: int) -> int | None:
        """Give the byte at which a row's numbers begin, if a local file has them unconverted."""
        return None

    @property
    def decimal_mark(self) -> str | None:
        """Return the file's decimal mark, or None if nothing has settled it so far."""
        return None

    @property
    def skipped_inner_row(self) -> bool:
        """Return whether reading has so far skipped a row of empty cells that other rows follow."""
        return False

    @abstractmethod
    def split(self, rows: int) -> list[tuple[int, int]]:
        """Cut a splittable file into (start, stop) ranges of about `rows` rows."""

    @abstractmethod
    def _pieces(self, rows: int, start: int, stop: int | None) -> Iterator[Piece]:
        """Yield the converted rows from `start` to `stop`, in whatever sizes suit the reader."""


def open_source(
    location: str,
    schema: Schema,
    options: ReadOptions,
    *,
    training: bool,
    section: Section | None = None,
    keep: tuple[str, ...] = (),
) -> Source:
    """Open a file, and check that it can be read in the training schema.

    Training files must hold the label, target and id columns; query files may. A table is read only
    within `section`, if one is given. The columns in `keep` come with each batch as they are.
    """
    with reading(location):
        if (format_of(location, options.input_format) == "libsvm") != schema.is_libsvm:
            theirs = "the training files are" if schema.is_libsvm else "it is"
            raise InputError(
                f"{location} cannot be matched with the training rows: only {theirs} LIBSVM text, "
                "which does not say whether its indices start at 0 or at 1. Use one format for all."
            )
        if is_table(location, options):
            return TableSource(location, schema, options, training, section, keep)
        return ArraySource(location, schema, options, training, keep)


def _as_targets(column: pa.Array, mark: str | None) -> pa.Array:
    return cells.as_numbers(column, mark).cast(pa.float64(), safe=False)


class TableSource(Source):
    """This source converts a table's columns to the features and answers of the schema."""

    def __init__(
        self,
        location: str,
        schema: Schema,
        options: ReadOptions,
        training: bool,
        section: Section | None,
        keep: tuple[str, ...],
    ) -> None:
        known = [name for name in (*schema.layout, schema.label, schema.target, schema.id) if name]
        table = open_table(location, options, known, [c.name for c in schema.columns])
        if options.decimal is None and table.delimiter == schema.delimiter:
            table.decimal.mark = schema.decimal or table.decimal.mark
        self._binding = binding = bind(table, schema, training, keep)
        table.only_kept = {*binding.positions} - {*replace(binding, kept={}).positions}
        self._table, self._training = table, training
        # In a file whose format has a null of its own, a word such as NA is always a label.
        self._schema = replace(schema, numbered_labels=False) if table.typed else schema
        self._offsets = {binding.numbers[at]: n for at, n in schema.offsets if binding.numbers}
        literal = schema.literal_words
        self._missing_words = [
            {word for word in table.missing_words_of(at) if (c.name, word) not in literal}
            for c, at in zip(schema.categories, binding.categories, strict=True)
        ]
        self.location, self.rows, self.id_types = location, table.rows, set()
        self.splittable = table.groups is not None
        table.section = section

    def sections(self, size: int) -> list[Section]:
        return self._table.sections(size)

    @property
    def decimal_mark(self) -> str | None:
        return self._table.decimal.mark

    @property
    def skipped_inner_row(self) -> bool:
        return self._table.skipped_inner_row

    def split(self, rows: int) -> list[tuple[int, int]]:
        return self._table.split(rows)

    def _pieces(self, rows: int, start: int, stop: int | None) -> Iterator[Piece]:
        binding = self._binding
        as_floats = binding.parsed - self._offsets.keys() - {*binding.kept.values()}
        for row, chunk in self._table.read(binding.positions, as_floats, start):
            if row + chunk.rows > start:
                yield self._piece(chunk)[max(start - row, 0) : None if stop is None else stop - row]
            if stop is not None and row + chunk.rows >= stop:
                return
        self._require_keys()

    def _require_keys(self) -> None:
        """Refuse a JSON Lines query file in which no line turned out to have one of the features.

        That is a mistake, and must not be read as a column of missing values.
        """
        if not self._training and (unseen := self._table.unseen):
            names = Names(self.location, [name for name in self._table.names if name not in unseen])
            for column in self._schema.columns:
                names.require(column.name, "a feature of the training files")
            for name in self._schema.carried:
                names.require(name, carried_purpose(training=False))
            for name in self._binding.kept:
                names.require(name, "--keep")

    def _piece(self, chunk: Chunk) -> Piece:
        """Convert a chunk's columns, naming the row and column of any value that does not fit."""
        table, binding, schema = self._table, self._binding, self._schema

        def convert(at: int, conversion: Callable[..., Converted], *settings: Any) -> Converted:
            try:
                return conversion(chunk.columns[at], *settings)
            except BadCellError as error:
                where = f"{chunk.place(error.row)}, column {shown(table.names[at])}"
                raise InputError(f"{self.location}, {where}: {error}") from None

        def feature(at: int) -> pa.Array:
            if at in binding.flags:
                return convert(at, cells.as_flags)
            if at in self._offsets:
                return convert(at, cells.as_numbers_less, self._offsets[at], mark)
            # A folder's name is written by a program, whatever mark the files below it use.
            return convert(at, cells.as_numbers, "." if at in table.folder_keys else mark)

        # A wide table's reader has parsed these already, if the features need nothing more.
        wide = chunk.columns if isinstance(chunk.columns, WideColumns) else None
        as_matrix = bool(wide) and binding.parsed.issuperset(binding.numbers) and not self._offsets
        as_matrix &= {*binding.kept.values()}.isdisjoint(binding.numbers)
        own = [] if as_matrix else sorted(binding.parsed - table.folder_keys.keys())
        spelled = [at for at in own if isinstance(chunk.columns[at], pa.StringArray)]
        table.decimal.settle({table.names[at]: chunk.columns[at] for at in spelled})
        mark, trim = table.decimal.mark, table.trimmed
        if binding.vectors is not None:
            settings = schema.width, schema.offsets, table.na_values or (), schema.is_sparse
            numbers = convert(binding.vectors, as_vectors, *settings)
            if schema.is_libsvm and not schema.is_sparse:
                stored, numbers = count_stored(numbers), fold_into_last(numbers, self.norm)
                self.has_folded |= count_stored(numbers) < stored
        elif wide and as_matrix:
            numbers = wide.matrix(binding.numbers)
        else:
            numbers = cells.as_matrix(list(map(feature, binding.numbers)), chunk.rows)
        columns: dict[str | int, pa.Array] = {
            order: convert(at, cells.as_categories, self._missing_words[order])
            for order, at in enumerate(binding.categories)
        }
        if binding.label is not None:
            columns["labels"] = convert(binding.label, cells.as_labels, schema, trim)
        if binding.target is not None:
            columns["targets"] = convert(binding.target, _as_targets, mark)
        if binding.id is not None:
            columns["ids"] = convert(binding.id, cells.as_text, trim)
            self._note_id_type(chunk.columns[binding.id].type, columns["ids"])
        for order, at in enumerate(binding.carried):
            columns[carried_array(order)] = convert(at, as_carried, mark)
        for name, at in binding.kept.items():
            columns[KEPT + name] = as_kept(chunk.columns[at], table)
        return Piece(numbers, columns)

    def _note_id_type(self, kind: pa.DataType, ids: pa.Array) -> None:
        if not self._table.typed:
            self.id_types.add("int64" if cells.are_plain_integers(ids) else "string")
        elif kind != pa.null():
            self.id_types.add(cells.value_type(kind))


class ArraySource(Source):
    """This source reads the features and answers from a file of arrays."""

    rows: int

    def __init__(
        self,
        location: str,
        schema: Schema,
        options: ReadOptions,
        training: bool,
        keep: tuple[str, ...],
    ) -> None:
        if schema.categories:
            raise InputError(
                f"{location} holds an array, but the training files have category columns, such "
                f"as {shown(schema.categories[0].name)}. Give a table with the same columns."
            )
        self.location, self._schema, self._options = location, schema, options
        self.splittable = format_of(location, options.input_format) != "npz"
        with open_arrays(location, options) as arrays:
            self._vectors = arrays.features(schema.vectors, training)
            self.rows, width = arrays.shape(self._vectors)
            if width != schema.width:
                raise wrong_width(location, width, schema.width)
            self._label = arrays.role(schema.label, "--label", training, self.rows)
            self._target = arrays.role(schema.target, "--target", training, self.rows)
            self._id = arrays.role(schema.id, "--id", training, self.rows)
            purpose = carried_purpose(training)
            self._carried = [arrays.role(n, purpose, True, self.rows) for n in schema.carried]
            if keep == ALL:
                keep = tuple(n for n, a in arrays.members.items() if tuple(a.shape) == (self.rows,))
            self._kept = [arrays.role(name, "--keep", True, self.rows) or "" for name in keep]
            self.id_types = {arrays.value_type(self._id)} if self._id else set()
            chunk_rows = arrays.chunk_rows(self._vectors)
            chunk_bytes = chunk_rows * width * arrays.members[self._vectors].dtype.itemsize
            member = arrays.members[self._vectors]
        is_plain = self.splittable and not (schema.offsets or options.na_values or schema.is_sparse)
        is_local = not (paths.is_remote(location) or split_name(location)[2])
        self._npy = member if is_plain and is_local and isinstance(member, NpyArray) else None
        self._aligned_rows = chunk_rows if chunk_bytes <= MAX_ALIGNED_BYTES else 1

    def offset_of(self, row: int) -> int | None:
        return self._npy.offset_of(row) if self._npy else None

    def _aligned(self, rows: int) -> int:
        """Round a number of rows to whole stored chunks, so that none is decompressed twice."""
        return max(1, round(rows / self._aligned_rows)) * self._aligned_rows

    def split(self, rows: int) -> list[tuple[int, int]]:
        return list(pairwise([*range(0, self.rows, self._aligned(rows)), self.rows]))

    def _pieces(self, rows: int, start: int, stop: int | None) -> Iterator[Piece]:
        stop = self.rows if stop is None else min(stop, self.rows)
        step = self._aligned(rows)
        with open_arrays(self.location, self._options) as arrays:
            while start < stop:
                end = min(start + step, stop)
                if self._schema.is_sparse:  # Its batch has room for many rows, which may be long.
                    end = arrays.run_end(self._vectors, start, end)
                yield self._piece(arrays, start, end)
                start = end

    def _piece(self, arrays: Arrays, start: int, stop: int) -> Piece:
        codes = self._options.na_values or ()

        def convert(name: str, conversion: Callable[..., pa.Array], *settings: Any) -> pa.Array:
            column = arrays.column(name, start, stop)
            try:
                return conversion(cells.without(column, codes) if codes else column, *settings)
            except BadCellError as error:
                where = f"row {start + error.row}, array {shown(name)}"
                raise InputError(f"{self.location}, {where}: {error}") from None

        columns: dict[str | int, pa.Array] = {}
        if self._label:
            columns["labels"] = convert(self._label, cells.as_labels, self._schema, False)
        if self._target:
            columns["targets"] = convert(self._target, _as_targets, ".")
        if self._id:
            columns["ids"] = convert(self._id, cells.as_text, False)
        for order, name in enumerate(filter(None, self._carried)):
            columns[carried_array(order)] = convert(name, as_carried)
        columns |= {KEPT + name: arrays.column(name, start, stop) for name in self._kept}
        vectors = arrays.vectors(self._vectors, start, stop)
        return Piece(prepared(vectors, self._schema.offsets, codes), columns)
