"""A task on a worker sees a stored index through a `StoredView`, which loads parts on demand."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lknn.index.codes import codes_for
from lknn.index.engines import ENGINES
from lknn.index.engines.inverted import PEAK_COPIES
from lknn.index.queries import QueryBatch, SearchParams
from lknn.index.ranges import ROW_IDS, Range
from lknn.index.searcher import IndexView
from lknn.index.shard import SearchResult
from lknn.learned.linear import CellShapes
from lknn.learned.router import Router
from lknn.runtime import cache
from lknn.store.codes import StoredCodes
from lknn.store.groups import Group, read_ranges, write_range
from lknn.store.layout import Layout, load_cell_shapes, load_encoder, load_hosting_router
from lknn.store.row_ids import UNCHANGED
from lknn.store.stored_shard import StoredShard

Span = tuple[int, int]  # a shard's first partition, and the one after its last


class ShardCache(NamedTuple):
    """This tells a worker how many bytes of shards to keep loaded, and which job it serves."""

    capacity: int
    job: str
    streams: bool = False  # whether the shard is too large to hold; see `StoredShard`


class StoredView(IndexView):
    """This view reads an index from the store, and writes its scratch arrays there too."""

    def __init__(self, layout: Layout, folder: str) -> None:
        """Open the index for one task. The name of all that it writes starts with `folder`."""
        self.layout, self.folder, self._written = layout, folder, itertools.count()
        self.encoder, self.partition_cells = load_encoder(layout.encoder), layout.partition_cells

    @functools.cached_property
    def router(self) -> Router | None:  # type: ignore[override]
        """Load the router on first use, since it can be large and most tasks do without it."""
        layout = self.layout
        return load_hosting_router(layout.router, layout.partitions) if layout.router else None

    def cell_shapes(self) -> CellShapes:
        return load_cell_shapes(self.layout.partitions)

    def read(self, ranges: Sequence[Range], names: Sequence[str]) -> dict[str, np.ndarray]:
        arrays = read_ranges(ranges, names, mapped=["values"])
        numberings = {part.location: part.numbering for part in self.layout.partitions}
        if ROW_IDS in arrays and ranges[0].location in numberings:  # These are the index's rows.
            parts = np.split(arrays[ROW_IDS], np.cumsum([stop - at for _, at, stop in ranges]))
            renumbered = (
                numberings[r.location].apply(p) for r, p in zip(ranges, parts, strict=False)
            )
            arrays[ROW_IDS] = np.concatenate(list(renumbered))
        return arrays

    def write(self, arrays: Mapping[str, np.ndarray]) -> Range:
        # These are beside the folder and not in it, so that each can be removed when it is spent.
        return write_range(f"{self.folder}-{next(self._written)}", arrays)

    def search_shard(
        self,
        span: Span,
        kept: ShardCache,
        batch: QueryBatch,
        params: SearchParams,
        columns: Sequence[str],
    ) -> SearchResult:
        """Search one shard, which the worker then keeps loaded for as long as it has room."""
        layout = self.layout
        key = layout.encoder, layout.vocabulary, layout.partitions[slice(*span)], kept.streams
        size = kept.capacity if kept.streams else loaded_bytes(layout, *span)
        router = self.router if params.engine == "learned" else None
        load = functools.partial(StoredShard, layout, *span, kept.streams)
        with cache.cached(key, size, kept.capacity, load) as shard:
            if shard.is_mapped or not kept.streams:
                shard.serve(kept.job)
                return shard.search(batch, params, router, columns)
        # This worker's CPU is unlike those that the codes suit, so it reads a partition at a time.
        spans, held = itertools.pairwise(range(span[0], span[1] + 1)), kept._replace(streams=False)
        results = (self.search_shard(own, held, batch, params, columns) for own in spans)
        return functools.reduce(functools.partial(SearchResult.merged, k=params.k), results)


def streamed_bytes(layout: Layout, threads: int) -> int | None:
    """Estimate the memory of the whole index as one streamed shard, or None if it is unmappable."""
    encoder, group = load_encoder(layout.encoder), Group(layout.partitions[0].location)
    if not StoredCodes.of(group):
        return None
    metric, projection, row_bytes = (
        encoder.metric,
        encoder.projection,
        group.empty("values", 1).nbytes,
    )
    payload = sum(part.bytes - part.rows * (row_bytes + 8) for part in layout.partitions)
    cell_bytes = 8 * projection.width + 6 * projection.row_width
    # A thread has the pages of one partition's rows, and of one of their codes.
    code_bytes = max(code.row_bytes(metric, projection) for code in codes_for(metric, projection))
    in_use = max(part.rows for part in layout.partitions) * (row_bytes + code_bytes)
    return int(
        payload
        + _tag_bytes(layout) * layout.rows
        + layout.partition_cells[-1] * cell_bytes
        + threads * in_use
    )


def _tag_bytes(layout: Layout) -> int:
    """Estimate what a row takes for its tags, its place among its key's rows and its new id."""
    is_renumbered = any(partition.numbering != UNCHANGED for partition in layout.partitions)
    return (24 if layout.partitions[0].tags else 8 * layout.has_tags) + 8 * is_renumbered


def loaded_bytes(layout: Layout, first: int, last: int) -> int:
    """Estimate the memory of partitions `first:last`, with all that engines prepare from them."""
    encoder = load_encoder(layout.encoder)
    extra = sum(e.row_bytes(encoder.metric, encoder.projection) for e in ENGINES.values())
    extra += _tag_bytes(layout)
    copies = PEAK_COPIES if encoder.metric.is_sparse else 1
    return sum(copies * p.bytes + int((24 + extra) * p.rows) for p in layout.partitions[first:last])
