"""A stored shard reads from an index's partitions only what its searches turn out to need."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from lknn.gpu.rows import RowSource
from lknn.index.cells import Cells
from lknn.index.codes import BLOCKS, Code
from lknn.index.ranges import ROW_IDS, slice_ranges
from lknn.index.shard import Shard
from lknn.kernels.distances import Rows
from lknn.kernels.parts import RUN_ROWS, Codes, Part
from lknn.kernels.tags import NO_TAGS
from lknn.store.codes import StoredCodes
from lknn.store.groups import Group, read_ranges
from lknn.store.layout import Layout, load_cell_shapes, load_encoder
from lknn.store.stored_rows import read_rows, read_tags

_PAYLOAD_ROWS = 1 << 15  # of a payload column, read at once


class _Mapping(list[Part[Any]]):
    """Unlike a plain list, this can be referred to weakly. Its files are unmapped as it ends."""


class StoredShard(Shard):
    """This is partitions `first:last` of an index.

    The scan maps their files into memory only while searches run, so that a worker holds on
    to no file that a later job may delete. The other engines, and partitions that cannot be mapped,
    have their rows read and kept. A shard that `streams` has only one partition's pages in the
    process at a time, so it can be far larger than the worker's memory.
    """

    def __init__(self, layout: Layout, first: int, last: int, streams: bool = False) -> None:
        encoder, partitions = load_encoder(layout.encoder), layout.partitions[first:last]
        edges = layout.partition_cells[first : last + 1].tolist()
        self._set_up(encoder.metric, encoder.projection, load_cell_shapes(partitions), edges)
        if cells := sum(part.cells for part in partitions if part.segment == 0):
            self.first_centroids = self.shapes.centroids[:cells]
        self._layout, self._partitions = layout, {part.location: part for part in partitions}
        self._ranges = layout.ranges[first:last]
        self.tags = read_tags(partitions) if layout.has_tags else NO_TAGS
        tags = np.split(self.tags, np.cumsum([part.rows for part in partitions])[:-1])
        self._codes = [
            StoredCodes.of(Group(part.location), part.numbering, own if part.has_tags else NO_TAGS)
            for part, own in zip(partitions, tags, strict=True)
        ]
        self._columns: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._reading, self._job = threading.Lock(), ""
        self._mappings = weakref.WeakValueDictionary[str, _Mapping]()
        self._streams = streams

    @property
    def is_mapped(self) -> bool:
        return all(self._codes)

    def serve(self, job: str) -> None:
        """Say which job is searching. Files may be damaged between jobs, so each checks its own."""
        if job != self._job:
            for codes in filter(None, self._codes):
                codes.forget_checks()
            self._job = job

    @property
    def cells(self) -> Cells:  # type: ignore[override]
        # A bound method as the key would be a cycle, and keep an evicted shard's rows in memory.
        return self.prepared(cast(Callable[[Shard], Cells], StoredShard._read_cells))

    def _read_cells(self) -> Cells:
        self._codes = [None]  # The rows must not be in memory twice.
        row_ids = [
            read_rows(self._layout, part, [ROW_IDS])[ROW_IDS] for part in self._partitions.values()
        ]
        values = read_ranges(self._ranges, ["values"])["values"]
        return Cells(values, np.concatenate(row_ids), self.shapes, {})

    def row_source(self) -> RowSource:
        """Let a GPU read mapped partitions one at a time. Any others are read once, and kept."""
        if not self.is_mapped:
            return super().row_source()
        # The source must not refer to the shard, or a cycle would keep the GPU's memory in use.
        layout, ranges, partitions = self._layout, self._ranges, self._partitions

        def read(span: range) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for location, start, stop in slice_ranges(ranges, span.start, span.stop):
                arrays = read_rows(layout, partitions[location], ["values", ROW_IDS], start, stop)
                yield arrays["values"], arrays[ROW_IDS]

        none = np.concatenate([Group(location).empty("values", 0) for location in partitions])
        return RowSource(self.metric.rows(none, np.empty(0), self.cell_starts), read)

    @contextlib.contextmanager
    def rows_holding(self, positions: np.ndarray) -> Iterator[tuple[Rows, np.ndarray]]:
        """Yield the mapped rows if there is one partition, and otherwise a copy of those wanted."""
        if not self.is_mapped:
            yield self.rows, positions
            return
        if len(parts := self.parts(BLOCKS)) == 1:
            with parts[0].reading() as reads:
                reads.runs[positions // RUN_ROWS] = True
                yield parts[0].rows, positions
            return
        kind, row_ids = np.result_type(*(p.rows.values for p in parts)), np.empty_like(positions)
        values = np.empty((len(positions), self.projection.row_width), kind)
        for part in parts:
            own = positions - part.rows.first_position
            own = own[places := np.flatnonzero((own >= 0) & (own < len(part.rows.values)))]
            with part.reading() as reads:
                values[places], row_ids[places] = (
                    part.rows.values.take(own, 0),
                    part.rows.row_ids[own],
                )
                reads.runs[own // RUN_ROWS] = True
        yield self.metric.rows(values, row_ids, np.array([0, len(values)])), np.arange(len(values))

    def parts(self, code: Code[Codes]) -> Sequence[Part[Codes]]:
        if not all(stored := self._codes):
            return super().parts(code)
        # Threads share one mapping, since each of their own would count as the worker's memory.
        with self._reading:
            if (mapping := self._mappings.get(code.name)) is None:
                firsts = (self.partition_cells[:-1] - self.span.start).tolist()
                mapping = self._mappings[code.name] = _Mapping(
                    codes.mapped(
                        code, self.metric, cell, int(self.cell_starts[cell]), self._streams
                    )
                    for codes, cell in zip(filter(None, stored), firsts, strict=True)
                )
            return mapping

    def payload_at(self, names: Sequence[str], positions: np.ndarray) -> dict[str, np.ndarray]:
        wanted = [name for name in self._layout.payload if name in names]
        if not wanted:
            return {}
        runs = (
            np.bincount(
                positions // _PAYLOAD_ROWS, minlength=self.cell_starts[-1] // _PAYLOAD_ROWS + 1
            )
            > 0
        )
        runs |= not self.is_mapped  # Where the rows are read whole, a few large reads are best.
        return {name: _gathered(self._column(name, runs), positions) for name in wanted}

    def _column(self, name: str, runs: np.ndarray) -> np.ndarray:
        """Return a payload column in which at least the runs of rows in a mask have been read."""
        with self._reading:
            if name not in self._columns:
                none = read_rows(
                    self._layout, self._partitions[self._ranges[0].location], [name], 0, 0
                )
                empty = np.empty(self.cell_starts[-1], none[name].dtype)
                self._columns[name] = empty, np.zeros(len(runs), bool)
            column, done = self._columns[name]
            edges = np.flatnonzero(np.diff(np.r_[False, runs & ~done, False])) * _PAYLOAD_ROWS
            for at, stop in edges.reshape(-1, 2).tolist():
                for location, first, last in slice_ranges(self._ranges, at, stop):
                    part = read_rows(self._layout, self._partitions[location], [name], first, last)
                    column[at : (at := at + last - first)] = part[name]
            done |= runs
            return column


def _gathered(column: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Take a column's values. NumPy gathers Python strings six times as quickly as its own."""
    is_worth_converting = column.dtype.kind == "T" and len(column) < len(positions)
    return (column.astype(object) if is_worth_converting else column).take(positions, axis=0)
