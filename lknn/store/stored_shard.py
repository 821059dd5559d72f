"""A stored shard reads from an index's partitions only what its searches turn out to need."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from lknn.index.cells import Cells
from lknn.index.codes import Code
from lknn.index.ranges import ROW_IDS, slice_ranges
from lknn.index.shard import Shard
from lknn.kernels.parts import Codes, Part
from lknn.store.codes import StoredCodes
from lknn.store.groups import Group, read_ranges
from lknn.store.layout import Layout, load_cell_shapes, load_encoder

_RUN_ROWS = 1 << 15  # of a payload column, read at once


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
        self._ranges, self._payload = layout.ranges[first:last], layout.payload
        self._groups = {part.location: Group(part.location) for part in partitions}
        self._codes = [StoredCodes.of(group) for group in self._groups.values()]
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
        return self.prepared(self._read_cells)

    def _read_cells(self, _: Shard) -> Cells:
        self._codes = [None]  # The rows must not be in memory twice.
        return Cells.of(read_ranges(self._ranges, ("values", ROW_IDS)), self.shapes)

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
        wanted = [name for name in self._payload if name in names]
        if not wanted:
            return {}
        runs = (
            np.bincount(positions // _RUN_ROWS, minlength=self.cell_starts[-1] // _RUN_ROWS + 1) > 0
        )
        runs |= not self.is_mapped  # Where the rows are read whole, a few large reads are best.
        return {name: self._column(name, runs)[positions] for name in wanted}

    def _column(self, name: str, runs: np.ndarray) -> np.ndarray:
        """Return a payload column in which at least the runs of rows in a mask have been read."""
        with self._reading:
            if name not in self._columns:
                empty = self._groups[self._ranges[0].location].empty(name, self.cell_starts[-1])
                self._columns[name] = empty, np.zeros(len(runs), bool)
            column, done = self._columns[name]
            edges = np.flatnonzero(np.diff(np.r_[False, runs & ~done, False])) * _RUN_ROWS
            for at, stop in edges.reshape(-1, 2).tolist():
                for location, first, last in slice_ranges(self._ranges, at, stop):
                    part = column[at : (at := at + last - first)]
                    self._groups[location].array(name).read_into(part, first)
            done |= runs
            return column
