"""Parquet files, read a few megabytes at a time however large their row groups are."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq

from lknn import paths
from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.formats import cells
from lknn.formats.problems import shown
from lknn.formats.records import ValueType
from lknn.formats.spelling import DecimalMark
from lknn.formats.tables import Chunk, Table

CHUNK_VALUES = 1 << 20
MIN_CHUNK_ROWS = 64


class ParquetTable(Table):
    typed = True
    groups: list[int]

    def __init__(self, location: str, options: ReadOptions) -> None:
        self.location = location
        self.decimal = DecimalMark(location, options.decimal)
        with self._open() as file:
            self._schema = file.schema_arrow
            groups = [file.metadata.row_group(at) for at in range(file.num_row_groups)]
        self.names = self._schema.names
        self.groups = [group.num_rows for group in groups]
        self.rows = sum(self.groups)
        self._values_in_row = next(
            (
                sum(group.column(at).num_values for at in range(group.num_columns)) / group.num_rows
                for group in groups
                if group.num_rows
            ),
            1,
        )

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with paths.filesystem(self.location).open(self.location, "rb", cache_type="none") as stream:
            yield pq.ParquetFile(
                stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )

    def value_type(self, position: int) -> ValueType:
        return cells.value_type(self._schema.field(position).type)

    def chunks(self, positions: Sequence[int], numbers: Collection[int]) -> Iterator[Chunk]:
        return self.chunks_from(0, positions, numbers)[1]

    def chunks_from(
        self, start: int, positions: Sequence[int], numbers: Collection[int]
    ) -> tuple[int, Iterator[Chunk]]:
        starts = [0, *accumulate(self.groups)]
        group = bisect_right(starts, start) - 1
        return starts[group], self._read(group, starts[group], positions)

    def _read(self, first_group: int, row: int, positions: Sequence[int]) -> Iterator[Chunk]:
        size = max(MIN_CHUNK_ROWS, int(CHUNK_VALUES / max(self._values_in_row, 1)))
        names = [self.names[at] for at in positions]
        with self._open() as file:
            for group in range(first_group, len(self.groups)):
                for batch in file.iter_batches(size, [group], names, use_threads=False):
                    columns = {at: self._decoded(batch, self.names[at]) for at in positions}
                    yield Chunk(batch.num_rows, columns, partial(_place, row))
                    row += batch.num_rows

    def _decoded(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        try:
            return cells.decoded(batch[name])
        except pa.ArrowInvalid:
            raise InputError(
                f"{self.location}: column {shown(name)} holds bytes that are not UTF-8 text. "
                "Save it as text, or build with it in --ignore."
            ) from None


def _place(first_row: int, row: int) -> str:
    return f"row {first_row + row}"
