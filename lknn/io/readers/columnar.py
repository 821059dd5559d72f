"""This module reads Parquet and Arrow IPC (Feather) files, which store their columns' types."""

import json
import math
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from lknn import paths
from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.io.errors import shown
from lknn.io.readers import cells
from lknn.io.readers.sparse_vectors import is_spark_type
from lknn.io.readers.tables import Chunk, Table
from lknn.io.readers.text import Section
from lknn.io.readers.vectors import holds_long_integers, is_vector_type

CHUNK_VALUES = 1 << 20
MIN_CHUNK_ROWS = 64
COPIES = b"lknn.copies"  # a note in the schema of a table from memory; see `Table.copies`
_IPC_FILE_MAGIC = b"ARROW1"


class _ColumnarTable(Table):
    """This is the base of the tables that are read as Arrow record batches."""

    typed = True
    trimmed = False

    def _describe(self, schema: pa.Schema) -> None:
        """Take the column names from the schema, and note the indexes, categories and vectors."""
        self.names, notes = list(schema.names), schema.pandas_metadata or {}
        indexes = notes.get("index_columns", ())
        # Parquet keeps a dictionary's type only for text, but pandas notes each categorical.
        unordered = {
            column.get("field_name")
            for column in notes.get("columns", ())
            if column["pandas_type"] == "categorical" and not column["metadata"]["ordered"]
        }
        for at, field in enumerate(schema):
            if field.name in indexes:
                self.indexes.add(at)
            if field.name in unordered or getattr(field.type, "ordered", None) is False:
                self.categories.add(at)
            is_told_early = not (holds_long_integers(field.type) or is_spark_type(field.type))
            if is_vector_type(field.type) and is_told_early:
                self.float_vectors.add(at)
        copies = json.loads((schema.metadata or {}).get(COPIES, "[]"))
        self.copies = set(map(self.names.index, copies))
        for index in indexes:
            if isinstance(index, dict) and index["name"] not in (None, *self.names):
                values = range(index["start"], index["stop"], index["step"])
                # Each file of a partitioned frame describes the whole frame's index, not its own.
                if len(values) == self._count_rows():
                    self.indexes.add(len(self.names))
                    self.ranges[len(self.names)] = values
                    self.names.append(str(index["name"]))

    def _count_rows(self) -> int | None:
        return self.rows

    @abstractmethod
    def _small_batches(self, row: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        """Yield batches of a few megabytes that hold at least these columns, from `row` on."""

    def _chunks(self, row: int, positions: list[int], numbers: Collection[int]) -> Iterator[Chunk]:
        for batch in self._small_batches(row, [self.names[at] for at in positions]):
            columns = {at: self._decoded(batch, at) for at in positions}
            yield Chunk(batch.num_rows, columns, partial(_place, row))
            row += batch.num_rows

    def _decoded(self, batch: pa.RecordBatch, at: int) -> pa.Array:
        column = batch[name := self.names[at]]
        try:
            return (
                column
                if at in self.only_kept and cells.is_bytes(column.type)
                else cells.decoded(column)
            )
        except pa.ArrowInvalid:
            raise InputError(
                f"{self.location}: column {shown(name)} holds bytes that are not UTF-8 text. "
                "Save it as text, or build with it in --ignore."
            ) from None


class ParquetTable(_ColumnarTable):
    """A Parquet file is read a few megabytes at a time, however large its row groups are."""

    groups: list[int]

    def __init__(self, location: str, options: ReadOptions) -> None:
        super().__init__(location, options)
        with self._open() as file:
            schema = file.schema_arrow
            groups = [file.metadata.row_group(at) for at in range(file.num_row_groups)]
        self.groups = [group.num_rows for group in groups]
        self.rows = sum(self.groups)
        self._describe(schema)
        self._chunk_rows = CHUNK_VALUES
        if first := next((group for group in groups if group.num_rows), None):
            values = sum(first.column(at).num_values for at in range(first.num_columns))
            self._chunk_rows = int(CHUNK_VALUES / max(values / first.num_rows, 1))

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with paths.filesystem(self.location).open(self.location, "rb", cache_type="none") as stream:
            yield pq.ParquetFile(
                stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )

    def _small_batches(self, row: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        size = max(MIN_CHUNK_ROWS, self._chunk_rows)
        with self._open() as file:
            for group in range(bisect_right(list(accumulate(self.groups)), row), len(self.groups)):
                yield from file.iter_batches(size, [group], names, use_threads=False)


class ArrowTable(_ColumnarTable):
    """This reads Arrow's stream format and its file format, whose sections are runs of batches."""

    def __init__(self, location: str, options: ReadOptions) -> None:
        super().__init__(location, options)
        with self._open() as (reader, _):
            schema, self._batch_count = reader.schema, getattr(reader, "num_record_batches", 0)
        self._describe(schema)
        if not any(self._batches()):
            self.rows = 0

    def sections(self, size: int) -> list[Section]:
        # A range index follows from the row's number in the whole file, which a section lacks.
        if self.ranges:
            return []
        parts = math.ceil(paths.filesystem(self.location).size(self.location) / size)
        step = max(self._batch_count // parts, 1)
        return list(pairwise([*range(0, self._batch_count, step), self._batch_count]))

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, IO[bytes]]]:
        """Open the file, and yield Arrow's reader together with the byte stream under it."""
        with paths.filesystem(self.location).open(self.location, "rb") as stream:
            is_file = stream.read(len(_IPC_FILE_MAGIC)) == _IPC_FILE_MAGIC
            stream.seek(0)
            open_reader = pa.ipc.open_file if is_file else pa.ipc.open_stream
            yield open_reader(stream, options=pa.ipc.IpcReadOptions(use_threads=False)), stream

    def _batches(self) -> Iterator[pa.RecordBatch]:
        with self._open() as (reader, stream):
            if isinstance(reader, pa.RecordBatchStreamReader):
                yield from reader
                if stream.read(1):
                    raise InputError(
                        f"{self.location} goes on past the end of its Arrow stream. "
                        "Save each stream as a file of its own."
                    )
            else:
                yield from map(reader.get_batch, range(*self.section or [self._batch_count]))

    def _count_rows(self) -> int:
        return sum(map(len, self._batches()))

    def _small_batches(self, row: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        for batch in self._batches():
            size = max(MIN_CHUNK_ROWS, 8 * CHUNK_VALUES * len(batch) // max(batch.nbytes, 1))
            yield from (batch.slice(first, size) for first in range(0, len(batch), size))


def _place(first_row: int, row: int) -> str:
    return f"row {first_row + row}"
